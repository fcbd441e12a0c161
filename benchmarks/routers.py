"""What a cache-aware router gains over round-robin, before two cells, on conversations of many turns."""

import asyncio
import json
import os
import random
import sys
import time
from collections.abc import AsyncIterator, Sequence
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from dataclasses import dataclass
from statistics import mean, median
from typing import NamedTuple

import httpx

from benchmarks.cluster import TERCET, Cluster, free_ports, run_cluster
from benchmarks.conversations import ConversationShape, Turn, play_round, start_conversations
from benchmarks.errors import BenchmarkError
from benchmarks.report import Report
from benchmarks.server import connect

BASELINE = "round_robin"
# The first matches text. The second follows KV events, and asks /render.
POLICIES = ("cache_aware", "kv_aware")
# vllm-router's kv_aware goes by load alone for a request that has the field return_token_ids.
SHAPE = ConversationShape(
    num_conversations=8, num_turns=5, opening_tokens=768, reply_tokens=8, return_token_ids=False
)

_NUM_CELLS = 2
_AT_ONCE = 2  # With one request at a time, a router that balances load would use one cell.
_POOL_SHARE = 0.75  # Of all the conversations' tokens: a cell has room for its own, but not for everyone's.
_START_SECONDS = 60


@dataclass(frozen=True)
class _Cell:
    cluster: Cluster
    events: str  # Where a subscriber finds them.


class _Outcome(NamedTuple):
    median_first_token_seconds: float
    mean_first_token_seconds: float
    cached_share: float
    seconds: float
    prompt_tokens_by_cell: list[int]


def pool_tokens(shape: ConversationShape) -> int:
    return int(_POOL_SHARE * shape.total_tokens)


def worker_command(model: str, shape: ConversationShape) -> list[str]:
    """Each cell's worker gets its share of the cores. Small limits leave few buckets to compile."""
    threads = max(1, len(os.sched_getaffinity(0)) // _NUM_CELLS)
    sizes = [f"--kv-cache-tokens={pool_tokens(shape)}", f"--max-model-len={2 * shape.conversation_tokens}"]
    return [
        "env",
        f"TERCET_CPU_THREADS={threads}",
        *TERCET,
        "worker",
        model,
        *sizes,
        f"--max-num-seqs={_AT_ONCE}",
    ]


async def compare_routers(
    router: Sequence[str],
    policies: Sequence[str],
    scheduler: Sequence[str],
    worker: Sequence[str],
    shape: ConversationShape,
    words: Sequence[str],
) -> Report:
    """`router` is a program with vllm-router's flags. Each policy gets conversations of its own."""
    async with AsyncExitStack() as stack:
        cells = [await stack.enter_async_context(_cell(scheduler, worker)) for _ in range(_NUM_CELLS)]
        outcomes = {}
        for seed, policy in enumerate(dict.fromkeys([BASELINE, *policies])):
            async with _router(router, policy, cells) as url:
                outcomes[policy] = await _converse(url, cells, shape, words, seed)
    baseline = outcomes[BASELINE]
    return Report(
        caption=f"{shape.num_conversations} conversations of {shape.num_turns} turns, which grow to "
        f"{shape.conversation_tokens:,} tokens, {_AT_ONCE} requests at a time in a shuffled order. "
        f"Each cell has a pool of {pool_tokens(shape):,} tokens. First turns are not counted.",
        header=[
            "Policy",
            "Prompt tokens cached",
            "First token, median ms",
            "Mean, ms",
            "All turns, s",
            "By cell",
        ],
        rows=[[policy, *_format(each)] for policy, each in outcomes.items()],
        figures={policy: each._asdict() for policy, each in outcomes.items()},
        failures=[
            f"{policy} found no more of the prompts cached than {BASELINE}"
            for policy, each in outcomes.items()
            if each is not baseline and each.cached_share <= baseline.cached_share
        ],
    )


def _format(outcome: _Outcome) -> list[str]:
    total = sum(outcome.prompt_tokens_by_cell)
    return [
        f"{outcome.cached_share:.0%}",
        f"{1000 * outcome.median_first_token_seconds:.0f}",
        f"{1000 * outcome.mean_first_token_seconds:.0f}",
        f"{outcome.seconds:.1f}",
        ", ".join(f"{each / total:.0%}" for each in outcome.prompt_tokens_by_cell),
    ]


async def _converse(
    url: str, cells: Sequence[_Cell], shape: ConversationShape, words: Sequence[str], seed: int
) -> _Outcome:
    """In a fixed order, round-robin would send each conversation to the same cell every time, by luck."""
    conversations, order = start_conversations(shape, words, seed), random.Random(0)
    turns: list[Turn] = []
    async with connect(url) as server:
        await play_round(server, conversations, _AT_ONCE)
        before, started = await _prompt_tokens(cells), time.perf_counter()
        for _ in range(shape.num_turns - 1):
            turns += await play_round(server, order.sample(conversations, len(conversations)), _AT_ONCE)
        seconds = time.perf_counter() - started
    waits = [turn.first_token_seconds for turn in turns]
    cached_share = sum(turn.cached_tokens for turn in turns) / sum(turn.prompt_tokens for turn in turns)
    by_cell = [late - early for early, late in zip(before, await _prompt_tokens(cells), strict=True)]
    return _Outcome(median(waits), mean(waits), cached_share, seconds, by_cell)


async def _prompt_tokens(cells: Sequence[_Cell]) -> list[int]:
    return [(await cell.cluster.counters("tercet_prompt_tokens_total"))[0] for cell in cells]


@asynccontextmanager
async def _cell(scheduler: Sequence[str], worker: Sequence[str]) -> AsyncIterator[_Cell]:
    (port,) = free_ports(1)
    config = json.dumps({"enable_kv_cache_events": True, "endpoint": f"tcp://*:{port}"})
    async with run_cluster((*scheduler, f"--kv-events-config={config}"), {"worker": worker}) as cluster:
        yield _Cell(cluster, f"tcp://127.0.0.1:{port}")


@asynccontextmanager
async def _router(program: Sequence[str], policy: str, cells: Sequence[_Cell]) -> AsyncIterator[str]:
    """Runs it at its defaults, with both of its listeners on loopback."""
    port, metrics_port = free_ports(2)
    command = [*program, f"--policy={policy}", "--worker-urls", *(cell.cluster.url for cell in cells)]
    command += ["--host=127.0.0.1", f"--port={port}"]
    command += ["--prometheus-host=127.0.0.1", f"--prometheus-port={metrics_port}"]
    if policy == "kv_aware":
        command.append(f"--kv-event-model={(await cells[0].cluster.status()).model}")
        command += [f"--kv-event-source={cell.cluster.url}={cell.events}" for cell in cells]
    process = await asyncio.create_subprocess_exec(*command, stdout=sys.stderr)
    try:
        await _wait_until_ready(url := f"http://127.0.0.1:{port}", process)
        yield url
    finally:
        with suppress(ProcessLookupError):
            process.kill()
        await process.wait()


async def _wait_until_ready(url: str, process: asyncio.subprocess.Process) -> None:
    deadline = time.monotonic() + _START_SECONDS
    async with httpx.AsyncClient(trust_env=False) as client:
        while process.returncode is None and time.monotonic() < deadline:
            with suppress(httpx.TransportError):
                if (await client.get(f"{url}/v1/models")).is_success:
                    return
            await asyncio.sleep(0.1)
    raise BenchmarkError(f"the router did not start to serve; its exit status is {process.returncode}")
