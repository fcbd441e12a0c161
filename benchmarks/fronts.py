"""What a token costs the engine when its fronts are apart, against the whole scheduler with one front."""

import asyncio
import json
import os
import random
import sys
import time
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass
from pathlib import Path
from statistics import median
from typing import NamedTuple, cast
from urllib.parse import urlsplit

import psutil

from benchmarks.cluster import TERCET, Cluster, RoleProcess, free_ports
from benchmarks.control import OUTPUT_TOKENS, PROMPT_TOKENS
from benchmarks.errors import BenchmarkError
from benchmarks.interleaving import rotations
from benchmarks.report import Report
from benchmarks.sleeping_worker import STEP_SECONDS
from tercet_common.garbage_collection import tune_gc
from tercet_common.rpc import open_channel
from tercet_scheduler.frontend.idle_connections import raise_open_file_limit

WHOLE, APART, BASELINE = "One front", "Fronts apart", "Baseline"

_HEAD = b"POST /v1/completions HTTP/1.1\r\nhost: localhost\r\ncontent-length: %d\r\n\r\n%b"
_LAST_CHUNK = b"\r\n0\r\n\r\n"
_TAIL_BYTES = 1024  # Holds the event with the usage.


@dataclass(frozen=True)
class Crowd:
    fronts: int = 2
    workers: int = 8
    streams: int = 2048
    seconds: float = 6


class _Round(NamedTuple):
    tokens_per_second: float
    tokens_per_message: float
    scheduler_microseconds: float  # For each token.
    fronts_microseconds: float


def tercet_in(checkout: Path) -> tuple[str, ...]:
    """The `tercet` command of another checkout, with this environment's libraries."""
    root = checkout.resolve()
    if not (root / "cli" / "tercet_cli").is_dir():  # Or Python would find this checkout's.
        raise BenchmarkError(f"--baseline {checkout} is not a checkout of Tercet")
    folders = [root / "cli", root / "clients" / "python", *root.glob("libs/*"), *root.glob("services/*")]
    return "env", f"PYTHONPATH={os.pathsep.join(map(str, folders))}", *TERCET


async def measure_fronts(
    schedulers: Mapping[str, Sequence[str]],
    worker: Sequence[str],
    crowd: Crowd,
    vocabulary: Sequence[int],
    rounds: int,
) -> Report:
    """Each of `schedulers` is a command. In every round, each starts anew before the same workers."""
    raise_open_file_limit()
    tune_gc()
    with ExitStack() as stack:
        workers = {
            f"worker-{number}": stack.enter_context(closing(RoleProcess(worker, port)))
            for number, port in enumerate(free_ports(crowd.workers), 1)
        }
        results: dict[str, list[_Round]] = {name: [] for name in schedulers}
        for number, order in rotations(list(schedulers), rounds):
            for name in order:
                results[name].append(await _measure(schedulers[name], workers, crowd, vocabulary))
                print(f"{number}/{rounds}, {name}: {results[name][-1]}", file=sys.stderr)
    medians = {name: _Round._make(map(median, zip(*own, strict=True))) for name, own in results.items()}
    reference = BASELINE if BASELINE in medians else WHOLE
    shares = {
        name: median(
            ours.scheduler_microseconds / theirs.scheduler_microseconds
            for ours, theirs in zip(own, results[reference], strict=True)
        )
        for name, own in results.items()
    }
    return Report(
        caption=f"Medians of {rounds} rounds of {crowd.seconds:g} s, with {crowd.streams:,} HTTP streams "
        f"and {crowd.workers} workers whose steps take {STEP_SECONDS * 1000:g} ms. Apart, there are "
        f"{crowd.fronts} fronts. Processor time is for each output token. Ratios are within a round.",
        header=[
            "Cell",
            "Tokens/s",
            "Tokens a message",
            "Scheduler, µs",
            f"To {reference.lower()}",
            "Fronts, µs",
        ],
        rows=[
            [
                name,
                f"{rate:,.0f}",
                f"{batch:.1f}",
                f"{own:.1f}",
                f"{shares[name]:.2f}×",
                f"{fronts:.1f}" if name == APART else "",
            ]
            for name, (rate, batch, own, fronts) in medians.items()
        ],
        figures={
            "rounds": {name: [each._asdict() for each in own] for name, own in results.items()},
            "shares": shares,
        },
    )


async def _measure(
    command: Sequence[str],
    workers: dict[str, RoleProcess],
    crowd: Crowd,
    vocabulary: Sequence[int],
) -> _Round:
    http_port, grpc_port = free_ports(2)
    flags = [f"--port={http_port}", f"--max-queued-sequences={2 * crowd.streams}", "--disable-log-requests"]
    flags += ["--worker-addresses", *(each.address for each in workers.values())]
    with closing(RoleProcess([*command, *flags], grpc_port)) as scheduler:
        async with open_channel(scheduler.address) as channel:
            cluster = Cluster(workers | {"scheduler": scheduler}, channel, f"http://127.0.0.1:{http_port}")
            await cluster.wait_live(*workers)
            with closing(_Clients(vocabulary)) as clients:
                await clients.connect(cluster.url, crowd.streams)
                await asyncio.sleep(crowd.seconds)  # Until all their first prompts have been prefilled.
                return await _run_round(cluster, clients, crowd.seconds)


async def _run_round(cluster: Cluster, clients: "_Clients", seconds: float) -> _Round:
    scheduler = psutil.Process(cluster.members["scheduler"].process.pid)
    fronts = [psutil.Process(each.pid) for each in (await cluster.status()).fronts]

    async def read_totals() -> list[float]:
        tokens = (await cluster.status()).generation_tokens
        of_fronts = sum(sum(each.cpu_times()[:2]) for each in fronts)
        return [tokens, clients.num_messages, sum(scheduler.cpu_times()[:2]), of_fronts, time.perf_counter()]

    before = await read_totals()
    await asyncio.sleep(seconds)
    after = await read_totals()
    tokens, messages, own, of_fronts, elapsed = (now - then for now, then in zip(after, before, strict=True))
    if clients.failure or not messages:
        raise BenchmarkError(clients.failure or "no stream had a message")
    return _Round(tokens / elapsed, tokens / messages, 1e6 * own / tokens, 1e6 * of_fronts / tokens)


class _Clients:
    """Streams that read only the end of each reply. A whole HTTP client would cost more than a front."""

    def __init__(self, vocabulary: Sequence[int]) -> None:
        self.vocabulary = vocabulary
        self.num_messages = 0
        self.failure = ""
        self._transports: list[asyncio.Transport] = []

    async def connect(self, url: str, count: int) -> None:
        parts, loop = urlsplit(url), asyncio.get_running_loop()
        assert parts.hostname and parts.port
        for _ in range(count):
            transport, _ = await loop.create_connection(lambda: _Stream(self), parts.hostname, parts.port)
            self._transports.append(transport)

    def close(self) -> None:
        for transport in self._transports:
            transport.abort()


class _Stream(asyncio.Protocol):
    """Asks for one reply after another, on one connection."""

    def __init__(self, clients: _Clients) -> None:
        self._clients = clients
        self._tail = b""

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self._ask(random.randrange(1, OUTPUT_TOKENS.stop))  # As if it had begun earlier.

    def data_received(self, data: bytes) -> None:
        if not self._tail and not data.startswith(b"HTTP/1.1 200"):
            self._clients.failure = f"a request was refused: {data[:300]!r}"
        self._clients.num_messages += data.count(b"data: {")
        self._tail = (self._tail + data)[-_TAIL_BYTES:]
        if self._tail.endswith(_LAST_CHUNK):
            if b'"completion_tokens":%d,' % self._length not in self._tail:
                self._clients.failure = f"a reply of {self._length} tokens ended with {self._tail!r}"
            self._ask(random.choice(OUTPUT_TOKENS))

    def connection_lost(self, exc: Exception | None) -> None:
        self._clients.failure = self._clients.failure or "a connection was closed"

    def _ask(self, length: int) -> None:
        self._length, self._tail = length, b""
        prompt = random.choices(self._clients.vocabulary, k=PROMPT_TOKENS)
        options = {"ignore_eos": True, "stream": True, "stream_options": {"include_usage": True}}
        body = json.dumps({"prompt": prompt, "max_tokens": length, **options}).encode()
        self._transport.write(_HEAD % (len(body), body))
