"""Subscribers that read slowly, or join again and again, cost the scheduler little memory and time."""

import asyncio
import contextlib
from itertools import pairwise
from types import SimpleNamespace

import psutil
import zmq
import zmq.asyncio

from tercet_common.settings.kv_events import KVEventsConfig
from tercet_scheduler.core.sequence import Sequence
from tercet_scheduler.kv_events import publisher
from tercet_scheduler.kv_events.sockets import EventSockets
from tests.many_cells.test_ledger import CAPACITY, SIZE, store

MIB = 2**20


@contextlib.contextmanager
def sockets_and_peers(folder):
    """The peers that it opens take in one message at a time."""
    config = KVEventsConfig(endpoint=f"ipc://{folder}/live", replay_endpoint=f"ipc://{folder}/replay")
    context = zmq.asyncio.Context()

    def connect(kind):
        peer = context.socket(kind)
        peer.rcvhwm, peer.rcvtimeo = 1, 30_000
        peer.connect(config.endpoint if kind == zmq.SUB else config.replay_endpoint)
        return peer

    with contextlib.closing(EventSockets(config, "127.0.0.1")) as sockets:
        try:
            yield sockets, connect
        finally:
            context.destroy(linger=0)


async def test_far_fewer_batches_wait_for_a_slow_subscriber_than_vllms_default_allows(tmp_path):
    with sockets_and_peers(tmp_path) as (sockets, connect):
        (slow := connect(zmq.SUB)).subscribe(b"")
        while not await slow.poll(10):
            await sockets.send(b"hello")
        for _ in range(5000):
            await sockets.send(bytes(4096))
        num_received = 0
        while (payload := (await slow.recv_multipart())[2]) != b"end":
            num_received += len(payload) == 4096
            await sockets.send(b"end")
    assert 1000 < num_received < 2500


async def test_replays_that_nobody_reads_share_one_copy_of_the_batches(tmp_path):
    with sockets_and_peers(tmp_path) as (sockets, connect):
        serving = asyncio.create_task(sockets.serve_replays())
        for _ in range(128):
            await sockets.send(b"x" * (MIB // 8))
        before, peers = psutil.Process().memory_info().rss, []
        for _ in range(20):
            peers.append(peer := connect(zmq.DEALER))
            await peer.send_multipart([b"", bytes(8)])
            await peer.recv_multipart()
        growth = psutil.Process().memory_info().rss - before
        serving.cancel()
    assert growth < 100 * MIB  # A copy for each would take 320.


class BusyLoop:
    """The publisher's clock, on which a batch takes 5 ms. A subscriber joins during every sleep."""

    def __init__(self, events):
        self.now, self.pauses, self.snapshots = 100.0, [], []
        self._events, self._take_events = events, events.ledger.take_events
        events.ledger.take_events = self._take_slowly

    def monotonic(self):
        return self.now

    time = monotonic

    async def sleep(self, seconds):
        if self.now > 130:
            raise TimeoutError
        self.now += seconds
        self.pauses.append(seconds)
        self.snapshots.append((self.now, self._events.ledger.is_in_snapshot))
        self._events._note_subscriber()

    def _take_slowly(self):
        self.now += 0.005
        return self._take_events()


async def test_subscribers_that_keep_joining_leave_the_engine_its_time_and_routers_their_index(
    tmp_path, monkeypatch
):
    monkeypatch.setattr("tercet_scheduler.kv_events.ledger._BATCH_TOKENS", SIZE)
    config = KVEventsConfig(endpoint=f"ipc://{tmp_path}/live", max_queue_size=10)
    events = publisher.EventPublisher(config, "127.0.0.1", lambda _: CAPACITY)
    store(events.ledger, Sequence(1, range(200 * SIZE), max_tokens=1), range(200))
    loop = BusyLoop(events)
    monkeypatch.setattr(publisher, "time", loop)
    monkeypatch.setattr(publisher, "asyncio", loop)
    gate = SimpleNamespace(cache_salt=lambda *_: "")
    with contextlib.closing(events._sockets), contextlib.suppress(TimeoutError):
        await events._publish(SimpleNamespace(gate=gate, weights=SimpleNamespace(current=None)))
    spans = list(pairwise(loop.snapshots))
    assert sum(is_in and not was_in for (_, was_in), (_, is_in) in spans) >= 2
    assert sum(end - start for (start, _), (end, is_in) in spans if is_in) < 30 / 4
    assert min(loop.pauses) > 0.004
