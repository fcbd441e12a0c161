"""Signals a cell's processes and harms its disk under load, and checks that no reply shows it."""

import asyncio
import itertools
import random
import signal
import sys
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from benchmarks.cluster import Cluster
from benchmarks.errors import BenchmarkError
from benchmarks.front_faults import SPARED, Fronts, connect_fronts
from benchmarks.known_requests import KnownRequests
from benchmarks.replies import RequestShape
from benchmarks.report import Report
from benchmarks.resuming_client import RESUMED, ResumingClient
from benchmarks.tier_faults import DAMAGE_FOUND, TIER_COUNTERS, Disk

WORKERS = ("prefill", "decode")
ROLES = (*WORKERS, "drafter")
SIGNALS = ("SIGKILL", "SIGSTOP", "SIGTERM")
STREAMS = 8
CHECKED = "Replies, all equal to their undisturbed ones"

# A front that gets SIGSTOP stays frozen until it is replaced. One that is paused thaws in time.
_KINDS = (
    *itertools.product((*ROLES, "front"), SIGNALS),
    ("front", "pause"),
    ("disk", "damage"),
    ("disk", "deletion"),
)
LAP = len(_KINDS)
_COUNTERS = {
    "Hand-overs": "tercet_handovers_total",
    "Hand-overs cut short": "tercet_kv_transfer_failures_total",
    "Migrations": "tercet_migrations_total",
    "Drafts accepted": "tercet_draft_tokens_accepted_total",
    **TIER_COUNTERS,
}


class Fault(NamedTuple):
    victim: str
    action: str
    mid_transfer: bool  # Sent the moment that a long prompt's first token arrives, as its pull begins.


@dataclass(frozen=True)
class Load:
    shape: RequestShape
    freeze_seconds: float  # Of a worker's freeze in mid-transfer. A pause, and the others, last a quarter.


def draw_faults(count: int, rng: random.Random) -> list[Fault]:
    """Each lap has every kind of fault once. Every other lap strikes workers mid-transfer."""
    faults = [
        Fault(victim, action, mid_transfer=lap % 2 == 0 and victim in WORKERS)
        for lap in range(count // LAP + 1)
        for victim, action in rng.sample(_KINDS, LAP)
    ]
    return faults[:count]


class _Streams:
    """Sends the same few requests over and over, and compares each reply with its first."""

    def __init__(self, cluster: Cluster, client: ResumingClient, requests: KnownRequests) -> None:
        self.num_checked = 0
        self.is_stopping = False
        self._cluster, self._client, self._requests = cluster, client, requests
        self._pull_began = asyncio.Event()
        self._replied = asyncio.Event()

    async def keep_sending(self, *, over_http: bool) -> None:
        api = self._client.over_http_stream if over_http else self._client.over_grpc
        while not self.is_stopping:
            known = self._requests.draw()
            on_first_token = self._pull_began.set if known.is_new else lambda: None
            known.check(await self._client.send(known.request, api, on_first_token=on_first_token))
            self.num_checked += 1
            self._replied.set()

    async def check_hand_over(self) -> None:
        """Recomputing gives the same replies, and would hide a pair that can no longer transfer."""
        names = "tercet_handovers_total", "tercet_kv_transfer_failures_total"
        handovers, failures = await self._cluster.counters(*names)
        known = self._requests.new()
        known.check(await self._client.send(known.request))
        if await self._cluster.counters(*names) != [handovers + 1, failures]:
            raise BenchmarkError("a long prompt was not handed over once every role was back")

    async def wait(self, *, for_pull: bool) -> None:
        event = self._pull_began if for_pull else self._replied
        event.clear()
        await event.wait()


@dataclass(frozen=True)
class _Chaos:
    cluster: Cluster
    fronts: Fronts
    disk: Disk
    streams: _Streams
    freeze_seconds: float
    rng: random.Random

    async def run_lap(self, faults: Sequence[Fault]) -> None:
        """A worker's count of blocks goes with it, so a leak is looked for after every lap."""
        self.streams.is_stopping = False
        try:
            async with asyncio.TaskGroup() as tasks:
                for number in range(STREAMS):
                    tasks.create_task(self.streams.keep_sending(over_http=number % 3 == 1))
                for fault in faults:
                    await self._strike(fault)
                    print(f"{fault}, after {self.streams.num_checked} replies", file=sys.stderr)
                self.streams.is_stopping = True
        except ExceptionGroup as errors:
            raise errors.exceptions[0] from None
        await self.cluster.wait_live(*ROLES)
        await self.fronts.check()
        await self.cluster.wait_until_nothing_is_held()
        await self.streams.check_hand_over()

    async def _strike(self, fault: Fault) -> None:
        match fault:
            case Fault("front", "pause"):
                await self.fronts.pause(self.rng.choice(self.fronts.pids), self.freeze_seconds / 4)
            case Fault("front", action):
                await self.fronts.strike(self.rng.choice(self.fronts.pids), signal.Signals[action])
            case Fault("disk", action):
                await self.cluster.wait_live(*WORKERS)
                await (self.disk.damage() if action == "damage" else self.disk.delete())
            case _:
                await self._strike_role(fault)

    async def _strike_role(self, fault: Fault) -> None:
        await self.cluster.wait_live(*(ROLES if fault.mid_transfer else [fault.victim]))
        await self.streams.wait(for_pull=fault.mid_transfer)
        if fault.action == "SIGSTOP":
            process = self.cluster.members[fault.victim].process
            process.send_signal(signal.SIGSTOP)
            await asyncio.sleep(self.freeze_seconds / (1 if fault.mid_transfer else 4))
            process.send_signal(signal.SIGCONT)
        else:
            await self.cluster.restart(fault.victim, signal.Signals[fault.action])


async def run_chaos(
    cluster: Cluster, disk_root: Path, load: Load, num_faults: int, vocabulary: Sequence[int], seed: int
) -> Report:
    faults, rng = draw_faults(num_faults, random.Random(seed)), random.Random(seed)
    requests, disk = KnownRequests(load.shape, vocabulary, rng), Disk(cluster, disk_root)
    async with connect_fronts(cluster, rng) as fronts:
        client = ResumingClient(cluster.url, fronts)
        await requests.record(client.send)
        streams = _Streams(cluster, client, requests)
        for lap in itertools.batched(faults, LAP):
            await _Chaos(cluster, fronts, disk, streams, load.freeze_seconds, rng).run_lap(lap)

    counts = {
        **Counter(fault.action for fault in faults if fault.action in SIGNALS),
        "Of those, aimed at a transfer": sum(fault.mid_transfer for fault in faults),
        "Of those, to a front": sum(fault.victim == "front" and fault.action in SIGNALS for fault in faults),
        "Pauses of a front": sum(fault.action == "pause" for fault in faults),
        **disk.counts,
        CHECKED: streams.num_checked,
        **client.counts,
        **fronts.counts,
        **dict(zip(_COUNTERS, await cluster.counters(*_COUNTERS.values()), strict=True)),
    }
    missed = [name for name in (*_COUNTERS, RESUMED, SPARED, DAMAGE_FOUND) if not counts.get(name)]
    return Report(
        caption=f"{num_faults} faults under {STREAMS} streams, with seed {seed}. Nothing leaked.",
        header=["Event", "Count"],
        rows=[[name, str(count)] for name, count in counts.items()],
        figures=counts,
        failures=[f'the run shows too little, as it had no "{name}"' for name in missed],
    )
