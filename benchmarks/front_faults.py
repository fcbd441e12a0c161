"""Signals a scheduler's own fronts, and tells exactly which calls a signal may break.

The fronts share their ports. So a call is known by the port of its connection's near end, and the kernel says
which front has the other end.
"""

import asyncio
import random
import signal
from collections import Counter
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

import grpc
import psutil

from benchmarks.cluster import Cluster, poll
from benchmarks.errors import BenchmarkError
from tercet.v1.inference_pb2_grpc import InferenceServiceStub
from tercet_common.rpc import split_address

if TYPE_CHECKING:
    from tercet.v1.inference_pb2_grpc import InferenceServiceAsyncStub

NUM_FRONTS = 2
# A stopping front's streams may be waiting for a worker that is starting.
SCHEDULER_FLAGS = (f"--api-server-count={NUM_FRONTS}", "--shutdown-timeout=600")
SPARED = "Streams that went on at the other front"

_LOST = "tercet_fronts_lost_total"
_OWN_CONNECTION = [("grpc.use_local_subchannel_pool", 1), ("grpc.enable_http_proxy", 0)]


@dataclass(eq=False)
class Call:
    port: int = 0  # Until it has a connection.
    has_tokens: bool = False
    has_lost_front: bool = False
    has_stopping_front: bool = False


class _Link(NamedTuple):
    """A gRPC connection. It takes no call once its front is struck, as it would then reconnect to either."""

    port: int
    stub: "InferenceServiceAsyncStub"


class Fronts:
    """Only one task may call `strike` and `pause`, or use the cluster's own channel meanwhile."""

    def __init__(self, cluster: Cluster, num_lost: int, rng: random.Random) -> None:
        self.counts = Counter[str]()
        self._cluster, self._rng = cluster, rng
        self._links: dict[int, _Link] = {}  # By pid, the oldest front first.
        self._channels: list[grpc.aio.Channel] = []
        self._calls: set[Call] = set()
        self._began: dict[int, asyncio.Event] = {}  # By a link's port.
        self._num_lost = num_lost

    @property
    def pids(self) -> list[int]:
        return list(self._links)

    def draw_link(self) -> _Link:
        return self._rng.choice(list(self._links.values()))

    @contextmanager
    def calling(self) -> Iterator[Call]:
        self._calls.add(call := Call())
        try:
            yield call
        finally:
            self._calls.remove(call)

    def note_tokens(self, call: Call) -> None:
        if not call.has_tokens and call.port in self._began:
            self._began[call.port].set()
        call.has_tokens = True

    async def strike(self, pid: int, number: signal.Signals) -> None:
        """Kill, freeze or stop a front as a stream begins there, and wait until it is replaced."""
        await self._until_stream_begins(pid)
        process, link = psutil.Process(pid), self._links.pop(pid)
        if number is signal.SIGTERM:
            ports = self._ports_at(pid)
            for call in self._calls:
                call.has_stopping_front |= call.port == link.port
        else:
            process.suspend()  # So that it accepts no connection after they are listed.
            await poll(lambda: _is_stopped(process), f"front {pid} did not freeze", interval=0.001)
            ports = self._ports_at(pid)
            for call in self._calls:
                call.has_lost_front |= call.port in ports
            self._num_lost += 1
        process.send_signal(number)
        self.counts[SPARED] += sum(call.has_tokens and call.port not in ports for call in self._calls)
        await poll(lambda: _has_ended(process), f"front {pid} did not end after {number.name}")
        await self.connect()

    async def pause(self, pid: int, seconds: float) -> None:
        """Freeze a front for less than --front-timeout, which may break no call."""
        await self._until_stream_begins(pid)
        (process := psutil.Process(pid)).suspend()
        await asyncio.sleep(seconds)
        process.resume()

    async def connect(self) -> None:
        """Wait for every front, and connect to those that are new."""
        await poll(self._link_another, "a front was not replaced")
        await self.check()

    async def check(self) -> None:
        """Fail if the scheduler has lost any front but those that were killed or frozen."""
        if await self._cluster.counters(_LOST) != [self._num_lost]:
            raise BenchmarkError(f"{_LOST} is not {self._num_lost}")
        if (pids := await self._joined()) != self._links.keys():
            raise BenchmarkError(f"the fronts are {sorted(pids)}, and should be {sorted(self._links)}")

    async def close(self) -> None:
        for channel in self._channels:
            await channel.close()

    async def _until_stream_begins(self, pid: int) -> None:
        port = self._links[pid].port
        await self._began.setdefault(port, asyncio.Event()).wait()
        del self._began[port]

    async def _joined(self) -> set[int]:
        return {each.pid for each in (await self._cluster.status()).fronts}

    async def _link_another(self) -> bool:
        """Open a connection, which the kernel gives to any front. Return whether each now has one."""
        pids = set[int]()
        with suppress(grpc.aio.AioRpcError):  # The cluster's own channel may have been at the lost front.
            pids = await self._joined()
        if len(pids) < NUM_FRONTS:
            return False
        address = self._cluster.members["scheduler"].address
        port = split_address(address)[1]
        before = {(pid, each) for pid in pids for each in self._ports_at(pid, port)}
        channel = grpc.aio.insecure_channel(address, _OWN_CONNECTION)
        await channel.channel_ready()
        match [*{(pid, each) for pid in pids for each in self._ports_at(pid, port)} - before]:
            case [(pid, own_port)] if pid not in self._links:
                self._links[pid] = _Link(own_port, InferenceServiceStub(channel))
                self._channels.append(channel)
            case _:
                await channel.close()
        return len(self._links) == NUM_FRONTS

    def _ports_at(self, pid: int, server_port: int | None = None) -> set[int]:
        """The far ports of a front's connections."""
        connections = psutil.Process(pid).net_connections("tcp")
        return {
            each.raddr.port
            for each in connections
            if each.raddr and each.laddr and server_port in (None, each.laddr.port)
        }


@asynccontextmanager
async def connect_fronts(cluster: Cluster, rng: random.Random) -> AsyncIterator[Fronts]:
    (num_lost,) = await cluster.counters(_LOST)
    fronts = Fronts(cluster, num_lost, rng)
    try:
        await fronts.connect()
        yield fronts
    finally:
        await fronts.close()


async def _is_stopped(process: psutil.Process) -> bool:
    return process.status() == psutil.STATUS_STOPPED


async def _has_ended(process: psutil.Process) -> bool:
    return not process.is_running()
