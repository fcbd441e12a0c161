"""A fake cell publishes its cache on real sockets."""

import dataclasses
import json
import logging
import socket
from contextlib import contextmanager

import httpx
import msgspec
import pytest
import zmq

from benchmarks.cluster import free_ports
from tercet_cli.cell.child_commands import scheduler_spec
from tercet_common.errors import StartupError
from tercet_common.settings.kv_events import KVEventsConfig
from tercet_scheduler import main
from tercet_scheduler.core.cell import Cell
from tests.cli.test_flags import problems, read, read_launch
from tests.many_cells.subscriber import Subscriber, held_contents, prefixes
from tests.support.endpoints import wait_until
from tests.support.fake_cell import cell_of, fake_cell
from tests.support.fake_tiers import tiered
from tests.support.fake_weights import UpdatableWorker

SIZE, TOPIC = 16, "kv@10.0.0.1:8000@org/model"
KEYS, ADMIN_KEY = ("first-key", "second-key"), "admin-key"
ON = {"enable_kv_cache_events": True}


@pytest.fixture(autouse=True)
def prompt_snapshots(monkeypatch):
    monkeypatch.setattr("tercet_scheduler.kv_events.publisher._SECONDS_BETWEEN_SNAPSHOTS", 0.05)


@pytest.fixture
def cores(monkeypatch):
    """The core of each scheduler that starts, with the sequences that it has had."""
    made = []

    class RecordingCell(Cell):
        def __init__(self, **options):
            super().__init__(**options)
            self.sequences = []
            made.append(self)

        def add(self, sequence):
            self.sequences.append(sequence)
            super().add(sequence)

    monkeypatch.setattr(main, "Cell", RecordingCell)
    return made


@contextmanager
def publishing(workers=None, port=None, **config):
    """A cell that also has `live` and `replay`, where its sockets are, and `post`."""
    live, replay = free_ports(2)
    endpoints = {"endpoint": f"tcp://*:{port or live}", "replay_endpoint": f"tcp://*:{replay}"}
    events = KVEventsConfig(**{"topic": TOPIC, **endpoints, **config})
    with (
        cell_of(
            workers or [UpdatableWorker({})], kv_events_config=events, api_key=KEYS, admin_key=ADMIN_KEY
        ) as cell,
        httpx.Client(base_url=cell.http_url, timeout=60, trust_env=False) as http,
    ):

        def post(path, key=KEYS[0], **body):
            return http.post(path, json=body, headers={"authorization": f"Bearer {key}"}).raise_for_status()

        cell.live, cell.replay, cell.post = (
            f"tcp://127.0.0.1:{port or live}",
            f"tcp://127.0.0.1:{replay}",
            post,
        )
        yield cell


def complete(cell, start, num_blocks=3, **options):
    """Returns what a router would then expect to find on the device."""
    prompt = list(range(start, start + num_blocks * SIZE + 1))
    cell.post("/v1/completions", prompt=prompt, max_tokens=1, **options)
    return {("GPU", 0, each) for each in prefixes(prompt, SIZE)}


def replay(endpoint, first, *bad_requests):
    with zmq.Context.instance().socket(zmq.DEALER) as dealer:
        dealer.linger, dealer.rcvtimeo = 0, 30_000
        dealer.connect(endpoint)
        for frames in (*bad_requests, [b"", first.to_bytes(8)]):
            dealer.send_multipart(frames)
        return [frames[1:] for frames in iter(dealer.recv_multipart, [b"", b"", b"\xff" * 8, b""])]


def decode_as_vllm():
    from tercet_runtime.vllm_bridge import plugin

    plugin.activate()
    from vllm.config.kv_events import KVEventsConfig as VllmConfig
    from vllm.distributed.kv_events import KVEventBatch
    from vllm.v1.kv_cache_interface import KVCacheSpecKind

    own = dataclasses.asdict(KVEventsConfig())
    assert dataclasses.asdict(VllmConfig(**ON)) | {"reveal_cache_salts": False} == own | ON | {
        "publisher": "zmq"
    }
    decoder = msgspec.msgpack.Decoder(KVEventBatch)

    def decode(payload):
        events = decoder.decode(payload).events
        for event, sent in zip(events, msgspec.msgpack.decode(payload)[1], strict=True):
            assert sent.keys() <= {"type", *event.__struct_fields__}
            assert KVCacheSpecKind(sent.get("kv_cache_spec_kind", "mamba")) is not KVCacheSpecKind.UNKNOWN
        return [{"type": type(each).__name__, **msgspec.structs.asdict(each)} for each in events]

    return decode


@pytest.mark.slow_after(1)
@pytest.mark.parametrize("make_decoder", [lambda: None, decode_as_vllm], ids=["plainly", "as vLLM"])
def test_the_events_rebuild_the_cache_after_evictions_tier_moves_and_a_workers_death(make_decoder, cores):
    shape = {"groups": {None: 12, 32: 40}, "max_num_batched_tokens": 64, "data_ranks": 2} | tiered(24, 60)
    workers = [UpdatableWorker({}, **shape) for _ in range(2)]
    with (
        publishing(workers, reveal_cache_salts=True) as cell,
        Subscriber(cell.live, "kv@", decode=make_decoder()) as subscriber,
    ):

        async def held():
            return held_contents(cores[0], cores[0].sequences, SIZE)

        def rebuilt():
            cell.wait_idle()
            return wait_until(lambda: (own := cell.run(held())) == subscriber.read() and own)

        first = complete(cell, 100, 5)
        assert first <= rebuilt()
        for number in range(12):
            prompts = [[*range(1000, 1032), *[number * 4 + each + 10] * 70] for each in range(4)]
            options = {"key": KEYS[number % 2], "cache_salt": "salt" * (number % 3 == 0)}
            cell.post("/v1/completions", prompt=prompts, max_tokens=20, **options)
            before = rebuilt()
        assert not first & before and {each[:2] for each in before} == {
            (medium, group) for medium in ("GPU", "CPU", "STORAGE") for group in (0, 1)
        }
        assert {each["medium"] for each in subscriber.events if each["type"] == "BlockRemoved"} == {
            "GPU",
            "CPU",
            "STORAGE",
        }
        cell.run(workers[0].stop())
        wait_until(lambda: sum(each.live for each in cell.status().workers) == 1)
        assert rebuilt() < before
    numbers = [int.from_bytes(frames[1]) for frames in subscriber.frames]
    assert numbers == list(range(numbers[0], numbers[-1] + 1))
    assert {frames[0] for frames in subscriber.frames} == {TOPIC.encode()}


def test_a_late_subscriber_is_told_everything_but_no_secret(cores):
    with publishing() as cell:
        expected = complete(cell, 100)
        complete(cell, 100, key=KEYS[1])
        complete(cell, 100, cache_salt="a secret salt")
        with Subscriber(cell.live) as subscriber:
            wait_until(lambda: len(subscriber.read()) == 2 * len(expected))
            assert expected < subscriber.read()
    sent = b"".join(part for frames in subscriber.frames for part in frames)
    scopes = {each.cache_salt.split(":")[-2] for each in cores[0].sequences}  # Digests of the keys.
    assert len(scopes) == len(KEYS)
    assert not any(secret.encode() in sent for secret in (*KEYS, *scopes, ADMIN_KEY, "secret"))


def test_a_reset_and_new_weights_clear_the_cache():
    with publishing([UpdatableWorker({"new": 2})]) as cell, Subscriber(cell.live) as subscriber:
        for path, body in (("/reset_prefix_cache", {}), ("/update_weights_from_disk", {"model_path": "new"})):
            expected = complete(cell, 100)
            wait_until(lambda expected=expected: subscriber.read() == expected)
            cell.post(path, ADMIN_KEY, **body)
            wait_until(lambda: not subscriber.read())
        expected = complete(cell, 500)
        wait_until(lambda: subscriber.read() == expected)


@pytest.mark.slow
def test_a_subscriber_follows_a_restart_of_the_scheduler():
    (port,) = free_ports(1)
    with Subscriber(f"tcp://127.0.0.1:{port}") as subscriber:
        for start in (100, 500):
            with publishing(port=port) as cell:
                expected = complete(cell, start)
                wait_until(lambda expected=expected: subscriber.read() == expected)
            wait_until(lambda: not subscriber.read())


@pytest.mark.slow
def test_a_named_host_is_connected_to_and_a_socket_file_is_bound(tmp_path):
    central = f"tcp://127.0.0.1:{free_ports(1)[0]}"
    for endpoint, binds in ((central, True), (f"ipc://{tmp_path}/s", False)):
        with publishing(endpoint=endpoint) as cell:
            expected = complete(cell, 100)
            with Subscriber(endpoint, binds=binds) as subscriber:
                wait_until(lambda expected=expected, subscriber=subscriber: subscriber.read() == expected)


def test_a_replay_has_the_last_batches_and_outlasts_bad_requests():
    with publishing(buffer_steps=4) as cell, Subscriber(cell.live) as subscriber:
        for start in range(100, 700, 100):
            expected = complete(cell, start)
            wait_until(lambda expected=expected: expected <= subscriber.read())
        last = int.from_bytes(subscriber.frames[-1][1])
        assert replay(cell.replay, 0, [b"?"], [b"", b"short"], [b""] * 5) == subscriber.frames[-4:]
        assert replay(cell.replay, last) == subscriber.frames[-1:]
        assert replay(cell.replay, last + 1) == []


@pytest.mark.slow
def test_a_subscriber_that_reads_nothing_misses_batches_and_holds_nobody_up(tmp_path, monkeypatch):
    monkeypatch.setattr("tercet_scheduler.kv_events.ledger._BATCH_TOKENS", 4 * SIZE)
    with (
        publishing(endpoint=f"ipc://{tmp_path}/s", hwm=2, max_queue_size=1) as cell,
        Subscriber(f"ipc://{tmp_path}/s", rcvhwm=1, decode=lambda _: []) as stalled,
    ):
        assert stalled.socket.poll(30_000)
        for start in range(300, 320):
            complete(cell, start, 400)
        wait_until(lambda: replay(cell.replay, 2000))

        def has_caught_up():
            complete(cell, 9000 + len(stalled.frames))
            stalled.read()
            return int.from_bytes(stalled.frames[-1][1]) > 2000

        wait_until(has_caught_up)
    assert len(stalled.frames) < 2000


def test_events_listen_only_where_the_scheduler_does_and_a_taken_port_is_named(caplog):
    with caplog.at_level(logging.INFO), publishing() as cell:
        assert f"the endpoint listens at {cell.live}" in caplog.text and "whoever" not in caplog.text
    with socket.create_server(("127.0.0.1", 0)) as taken:
        config = KVEventsConfig(endpoint=f"tcp://*:{taken.getsockname()[1]}")
        with (
            pytest.raises(StartupError, match=r"--kv-events-config.*in use"),
            fake_cell(kv_events_config=config),
        ):
            pass


def test_the_flag_has_vllms_spellings_and_reaches_the_scheduler():
    given = ON | {
        "publisher": "zmq",
        "endpoint": "tcp://picker:5557",
        "topic": "kv@a@b",
        "hwm": 8000,
        "replay_endpoint": None,
    }
    whole = read(["serve", "m", "--kv-events-config", json.dumps(given)])
    dotted = "enable_kv_cache_events True", "endpoint tcp://picker:5557", "topic=kv@a@b", "hwm 8k"
    assert read("serve m " + " ".join(f"--kv-events-config.{each}" for each in dotted)) == whole
    config = KVEventsConfig(endpoint="tcp://picker:5557", topic="kv@a@b", hwm=8000)
    launch = scheduler_spec(whole, {}, ["a:1"], [])
    assert whole["kv_events_config"] == read_launch(launch)["kv_events_config"] == config
    for off in ({"topic": "t"}, ON | {"publisher": "null"}):
        assert "kv_events_config" not in read(["serve", "m", "--kv-events-config", json.dumps(off)])


@pytest.mark.parametrize(
    "bad",
    [
        {"enable_kv_cache_events": "false"},
        {"publisher": "kafka"},
        {"endpoint": "inproc://events"},
        {"endpoint": "tcp://*:70000"},
        {"replay_endpoint": 5558},
        {"hwm": 0},
        {"buffer_steps": True},
        {"topic": "\ud800"},
        {"topik": "t"},
    ],
    ids=str,
)
def test_a_bad_key_is_named(bad):
    (problem,) = problems(["serve", "m", "--kv-events-config", json.dumps(ON | bad)])
    assert problem.startswith("--kv-events-config") and next(iter(bad)) in problem
