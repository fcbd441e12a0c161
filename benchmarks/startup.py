"""How long a cell takes to become ready, and how much memory it holds besides its KV pool."""

import asyncio
import math
import sys
import time
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager, suppress
from http import HTTPStatus

import httpx

from benchmarks.cluster import free_ports
from benchmarks.errors import BenchmarkError
from benchmarks.memory import Resident, read_resident
from benchmarks.report import Report
from benchmarks.server import GREEDY, connect
from benchmarks.workloads import BATCH, PREFILL, draw_round

_POLL_SECONDS = 0.2
_READY_TIMEOUT_SECONDS = 900


async def measure_startup(
    command: Sequence[str], vocabulary: Sequence[int], pool_tokens: int, pool_bytes: int
) -> Report:
    """Runs `command`, a `tercet serve` with the given pool and no ports chosen."""
    port, grpc_port = free_ports(2)
    url = f"http://127.0.0.1:{port}"
    started = time.perf_counter()
    async with _run([*command, "--port", str(port), "--grpc-port", str(grpc_port)]) as process:
        await _wait_until_ready(url, process)
        ready_seconds = time.perf_counter() - started
        when_ready = read_resident(process.pid)
        await _fill_pool(url, vocabulary, pool_tokens)
        after_work = read_resident(process.pid)

    sizes = [
        (
            "peak_bytes_less_pool",
            "Peak, less the KV pool",
            peak_less_pool(when_ready, after_work, pool_bytes),
        ),
        ("steady_bytes_less_pool", "Steady, less the KV pool", after_work.bytes - pool_bytes),
        ("peak_bytes", "Peak", after_work.peak_bytes),
        ("steady_bytes", "Steady", after_work.bytes),
        ("pool_bytes", f"KV pool of {pool_tokens} tokens", pool_bytes),
    ]
    return Report(
        caption="Memory is resident, summed over the cell's processes. A GB is 10^9 bytes.",
        header=["Measure", "Value"],
        rows=[
            ["Ready in", f"{ready_seconds:.1f} s"],
            *([label, f"{size / 1e9:.2f} GB"] for _, label, size in sizes),
        ],
        figures={"ready_seconds": ready_seconds, **{key: size for key, _, size in sizes}},
    )


def peak_less_pool(when_ready: Resident, after_work: Resident, pool_bytes: int) -> int:
    """Nothing is taken from a peak reached during start-up, when the pool may not have been resident."""
    return max(when_ready.peak_bytes, after_work.peak_bytes - pool_bytes)


async def _fill_pool(url: str, vocabulary: Sequence[int], pool_tokens: int) -> None:
    """Writes more new tokens than the pool holds, since a page that is never touched is not resident."""
    async with connect(url) as server:
        await server.measure(draw_round(BATCH, vocabulary), GREEDY)
        for _ in range(math.ceil(pool_tokens / PREFILL.prompt_tokens)):
            await server.measure(draw_round(PREFILL, vocabulary), GREEDY)


@asynccontextmanager
async def _run(command: Sequence[str]) -> AsyncIterator[asyncio.subprocess.Process]:
    process = await asyncio.create_subprocess_exec(*command, stdout=sys.stderr)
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
