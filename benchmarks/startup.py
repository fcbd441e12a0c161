"""How long a cell takes to give its first reply, and how much memory it holds besides its KV pool."""

import asyncio
import math
import os
import sys
import tempfile
import time
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager, suppress
from http import HTTPStatus
from typing import NamedTuple

import httpx

from benchmarks.cluster import free_ports
from benchmarks.errors import BenchmarkError
from benchmarks.memory import Resident, read_resident
from benchmarks.report import Report
from benchmarks.server import GREEDY, Server, connect
from benchmarks.workloads import BATCH, PREFILL, Workload, draw_round

_FIRST_REQUEST = Workload("first", streams=1, prompt_tokens=16, output_tokens=8)
_POLL_SECONDS = 0.1
_READY_TIMEOUT_SECONDS = 900


class _Start(NamedTuple):
    first_reply_seconds: float
    peak_bytes_less_pool: int
    steady_bytes_less_pool: int


async def measure_startup(
    command: Sequence[str], vocabulary: Sequence[int], pool_tokens: int, pool_bytes: int
) -> Report:
    """Runs `command`, a `tercet serve` with the given pool and no ports, on an empty cache and again."""
    with tempfile.TemporaryDirectory() as cache:
        starts = {
            name: await _start(command, cache, vocabulary, pool_tokens, pool_bytes)
            for name in ("cold", "warm")
        }
    return Report(
        caption=f"Resident memory of all the cell's processes, less a KV pool of {pool_bytes / 1e9:.2f} GB.",
        header=["Start", "First reply, s", "Peak memory, GB", "Steady memory, GB"],
        rows=[
            [name, f"{seconds:.1f}", f"{peak / 1e9:.2f}", f"{steady / 1e9:.2f}"]
            for name, (seconds, peak, steady) in starts.items()
        ],
        figures={"pool_bytes": pool_bytes} | {name: start._asdict() for name, start in starts.items()},
    )


async def _start(
    command: Sequence[str], cache: str, vocabulary: Sequence[int], pool_tokens: int, pool_bytes: int
) -> _Start:
    port, grpc_port = free_ports(2)
    url = f"http://127.0.0.1:{port}"
    started = time.perf_counter()
    async with _run([*command, "--port", str(port), "--grpc-port", str(grpc_port)], cache) as process:
        await _wait_until_ready(url, process)
        async with connect(url) as server:
            await server.measure(draw_round(_FIRST_REQUEST, vocabulary), GREEDY)
            seconds = time.perf_counter() - started
            when_ready = read_resident(process.pid)
            await _fill_pool(server, vocabulary, pool_tokens)
        after_work = read_resident(process.pid)
    return _Start(seconds, peak_less_pool(when_ready, after_work, pool_bytes), after_work.bytes - pool_bytes)


def peak_less_pool(when_ready: Resident, after_work: Resident, pool_bytes: int) -> int:
    """Nothing is taken from a peak reached during start-up, when the pool may not have been resident."""
    return max(when_ready.peak_bytes, after_work.peak_bytes - pool_bytes)


async def _fill_pool(server: Server, vocabulary: Sequence[int], pool_tokens: int) -> None:
    """Writes more new tokens than the pool holds, since a page that is never touched is not resident."""
    await server.measure(draw_round(BATCH, vocabulary), GREEDY)
    for _ in range(math.ceil(pool_tokens / PREFILL.prompt_tokens)):
        await server.measure(draw_round(PREFILL, vocabulary), GREEDY)


@asynccontextmanager
async def _run(command: Sequence[str], cache: str) -> AsyncIterator[asyncio.subprocess.Process]:
    environment = os.environ | {"TERCET_COMPILATION_CACHE_DIR": cache}
    process = await asyncio.create_subprocess_exec(*command, stdout=sys.stderr, env=environment)
    try:
        yield process
    finally:
        with suppress(ProcessLookupError):
            process.terminate()
        await process.wait()


async def _wait_until_ready(url: str, process: asyncio.subprocess.Process) -> None:
    deadline = time.monotonic() + _READY_TIMEOUT_SECONDS
    async with httpx.AsyncClient() as client:
        while process.returncode is None:
            with suppress(httpx.TransportError):
                if (await client.get(f"{url}/health")).status_code == HTTPStatus.OK:
                    return
            if time.monotonic() > deadline:
                raise BenchmarkError(f"the cell was not ready within {_READY_TIMEOUT_SECONDS} s")
            await asyncio.sleep(_POLL_SECONDS)
    raise BenchmarkError(f"the cell exited with status {process.returncode} before it was ready")
