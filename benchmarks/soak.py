"""Keeps a cell at twice its capacity while its workers and fronts restart, and watches replies and memory."""

import asyncio
import itertools
import math
import random
import signal
import statistics
import sys
import time
from collections import Counter
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import psutil

from benchmarks.cluster import Cluster
from benchmarks.front_faults import Fronts, connect_fronts
from benchmarks.known_requests import KnownRequests
from benchmarks.replies import RequestShape
from benchmarks.report import Report
from benchmarks.resuming_client import RESUMED, ResumingClient
from benchmarks.soak_clients import OVERLOADED, SoakClients
from benchmarks.tier_faults import DAMAGE_SECONDS, TIER_COUNTERS, Disk

MAX_QUEUED_SEQUENCES = 32
MAX_GROWTH = 0.05

_STREAMS = 16
_WORKER_FAULTS = (
    ("prefill", signal.SIGTERM),
    ("decode", signal.SIGKILL),
    ("prefill", signal.SIGKILL),
    ("decode", signal.SIGTERM),
)
_FRONT_FAULTS = (signal.SIGKILL, signal.SIGSTOP, signal.SIGTERM)
_COUNTERS = {"Hand-overs": "tercet_handovers_total", **TIER_COUNTERS}
_SAMPLES_PER_WINDOW = 20
_MIN_WINDOWS = 2  # Of each process that the run began with.


@dataclass(frozen=True)
class Schedule:
    seconds: float
    fault_seconds: float = 300  # From one round of faults to the next.
    warm_up_seconds: float = 120  # Of each process, from when the load first reaches it.
    load: float = 2  # The rate of arrivals, as a multiple of the measured capacity.

    @property
    def window_seconds(self) -> float:
        return self.warm_up_seconds / 4


class _Memory:
    """Each process's resident bytes, as a median for each window after its warm-up."""

    def __init__(self, schedule: Schedule) -> None:
        self.medians: dict[str, list[float]] = {}
        self._schedule = schedule

    async def watch(self, label: str, pid: int) -> None:
        """Ends with the process."""
        process = psutil.Process(pid)
        await asyncio.sleep(self._schedule.warm_up_seconds)
        with suppress(psutil.NoSuchProcess):
            while True:
                samples = []
                for _ in range(_SAMPLES_PER_WINDOW):
                    samples.append(process.memory_info().rss)
                    await asyncio.sleep(self._schedule.window_seconds / _SAMPLES_PER_WINDOW)
                if not process.is_running():
                    return
                self.medians.setdefault(label, []).append(statistics.median(samples))


class _Soak:
    def __init__(self, cluster: Cluster, fronts: Fronts, disk: Disk, schedule: Schedule) -> None:
        self.outcomes = Counter[str]()
        self.memory = _Memory(schedule)
        self.first_pids = {name: member.process.pid for name, member in cluster.members.items()}
        self.first_pids |= {f"front {number}": pid for number, pid in enumerate(fronts.pids, 1)}
        self._cluster, self._fronts, self._disk, self._schedule = cluster, fronts, disk, schedule
        self._watches: list[asyncio.Task[None]] = []

    async def run(self, clients: SoakClients, rate: float, rng: random.Random) -> None:
        """The load lasts until the last round of faults has ended, if that is after the run's time."""

        async def send_one() -> None:
            self.outcomes.update([await clients.any()])

        try:
            async with asyncio.TaskGroup() as tasks:
                for label, pid in self.first_pids.items():
                    self._watch(tasks, label, pid)
                faults = tasks.create_task(self._strike(tasks))
                end = time.monotonic() + self._schedule.seconds
                while time.monotonic() < end or not faults.done():
                    tasks.create_task(send_one())
                    await asyncio.sleep(rng.expovariate(rate))
                for watch in self._watches:
                    watch.cancel()
        except ExceptionGroup as errors:
            raise errors.exceptions[0] from None
        await self._fronts.check()
        await self._cluster.wait_until_nothing_is_held()

    async def _strike(self, tasks: asyncio.TaskGroup) -> None:
        """Each round strikes a front, a worker and the disk. One front is spared, and watched throughout."""
        started, interval = time.monotonic(), self._schedule.fault_seconds
        damage = partial(self._disk.damage, min(DAMAGE_SECONDS, interval / 2))
        disk_faults: list[Callable[[], Awaitable[None]]] = [damage, self._disk.delete]
        for count, front_signal, (worker, worker_signal), harm_disk in zip(
            range(1, math.ceil(self._schedule.seconds / interval)),
            itertools.cycle(_FRONT_FAULTS),
            itertools.cycle(_WORKER_FAULTS),
            itertools.cycle(disk_faults),
        ):
            await asyncio.sleep(started + count * interval - time.monotonic())
            print(f"round {count} of faults, after {dict(self.outcomes)}", file=sys.stderr)
            await self._fronts.strike(self._fronts.pids[-1], front_signal)
            self._watch(tasks, f"front 2, after round {count}", self._fronts.pids[-1])
            await self._cluster.restart(worker, worker_signal)
            await self._cluster.wait_live(worker)
            self._watch(tasks, f"{worker}, after round {count}", self._cluster.members[worker].process.pid)
            await harm_disk()
            self.outcomes.update(["Fronts replaced", "Workers restarted"])

    def _watch(self, tasks: asyncio.TaskGroup, label: str, pid: int) -> None:
        self._watches.append(tasks.create_task(self.memory.watch(label, pid)))


async def run_soak(
    cluster: Cluster,
    disk_root: Path,
    shape: RequestShape,
    schedule: Schedule,
    vocabulary: Sequence[int],
    seed: int,
) -> Report:
    rng = random.Random(seed)
    requests, disk = KnownRequests(shape, vocabulary, rng), Disk(cluster, disk_root)
    async with connect_fronts(cluster, rng) as fronts:
        client = ResumingClient(cluster.url, fronts)
        await requests.record(client.send)
        clients = SoakClients(client, requests, schedule.window_seconds / 2, rng)
        capacity = await _measure_capacity(clients, schedule.window_seconds * 2)
        counters = {**_COUNTERS, "Drafts accepted": "tercet_draft_tokens_accepted_total"}
        before = await cluster.counters(*counters.values())
        soak = _Soak(cluster, fronts, disk, schedule)
        await soak.run(clients, schedule.load * capacity, rng)
    outcomes = soak.outcomes + client.counts + fronts.counts + disk.counts
    for name, old, new in zip(counters, before, await cluster.counters(*counters.values()), strict=True):
        outcomes[name] = new - old
    medians = soak.memory.medians
    missed = [f'"{name}"' for name in (*_COUNTERS, OVERLOADED, RESUMED) if not outcomes[name]]
    missed += [
        f"{_MIN_WINDOWS} windows of the memory of {name}"
        for name in soak.first_pids
        if len(medians.get(name, ())) < _MIN_WINDOWS
    ]
    return _report(schedule, capacity, outcomes, medians, missed)


async def _measure_capacity(clients: SoakClients, seconds: float) -> float:
    """Requests a second, when each of a full batch of clients sends its next at once."""
    started, count = time.monotonic(), 0

    async def keep_sending() -> None:
        nonlocal count
        while time.monotonic() < started + seconds:
            await clients.plain()
            count += 1

    await asyncio.gather(*(keep_sending() for _ in range(_STREAMS)))
    return count / (time.monotonic() - started)


def _report(
    schedule: Schedule,
    capacity: float,
    outcomes: Counter[str],
    medians: dict[str, list[float]],
    missed: list[str],
) -> Report:
    growth = {name: max(each) / each[0] - 1 for name, each in medians.items()}
    return Report(
        caption=f"{schedule.seconds / 60:g} minutes at {schedule.load * capacity:.1f} requests a second, "
        f"{schedule.load:g} times the capacity measured first. Nothing leaked.",
        header=["Measure", "Value"],
        rows=[
            *([name, str(count)] for name, count in sorted(outcomes.items())),
            *(
                [f"Memory of {name}", f"{own[0] / 1e6:.0f} MB, {growth[name]:+.1%} in {len(own)} windows"]
                for name, own in medians.items()
            ),
        ],
        figures={"capacity": capacity, "outcomes": outcomes, "resident_bytes": medians, "growth": growth},
        failures=[
            *(f"{name} grew by {each:.1%}" for name, each in growth.items() if each > MAX_GROWTH),
            *(f"the run shows too little, as it lacks {each}" for each in missed),
        ],
    )
