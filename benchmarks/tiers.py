"""What the KV tiers gain on conversations that outgrow the pool, and cost when nothing is reused."""

import asyncio
import os
import signal
import sys
import tempfile
import time
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import mean, median, stdev
from typing import NamedTuple

import psutil

from benchmarks.cluster import TERCET, Cluster, run_cluster
from benchmarks.conversations import Conversation, ConversationShape, Turn, read_words, start_conversations
from benchmarks.errors import BenchmarkError
from benchmarks.interleaving import log_rate, rotations
from benchmarks.metrics import no_compilations
from benchmarks.report import Report
from benchmarks.server import GREEDY, Server, connect
from benchmarks.workloads import BATCH, PREFILL, Workload, draw_round

POOLS_IN_TOTAL = 4
# Prefill makes blocks fastest, and so is the worst case.
_WORST_CASE = replace(PREFILL, streams=4)

_PLAIN, _TIERED = "without tiers", "with tiers"
_SETTLE_SECONDS = 0.6  # For the last blocks to reach the disk, and not in the other cell's time.
_LISTING_SECONDS = 60


class Trial(NamedTuple):
    shape: ConversationShape
    rounds: int  # With no reuse. The worst case has twice as many.
    parent: Path | None  # Of the disk tier's folder.


@dataclass(frozen=True)
class Cell:
    name: str
    server: Server
    processor_seconds: Callable[[], float]  # Of all its processes so far.


async def measure_tiers(
    model: str, folder: Path, token_bytes: int, vocabulary: Sequence[int], trial: Trial
) -> Report:
    """Each tier is twice the conversations' size, so the rounds with no reuse also make both evict."""
    shape, rounds, parent = trial
    size = 2 * shape.total_tokens * token_bytes / 2**30
    scheduler = (*TERCET, "scheduler", model, "--disable-log-requests")
    worker = (*TERCET, "worker", model, f"--kv-cache-tokens={shape.total_tokens // POOLS_IN_TOTAL}")
    with tempfile.TemporaryDirectory(dir=parent) as disk:
        tiers = (
            f"--kv-offloading-size={size}",
            f"--kv-offloading-dir={disk}",
            f"--kv-offloading-disk-size={size}",
        )
        async with (
            run_cluster(scheduler, {"worker": worker}) as plain,
            run_cluster(scheduler, {"worker": (*worker, *tiers)}) as tiered,
            connect(plain.url) as plain_server,
            connect(tiered.url) as tiered_server,
        ):
            cells = (
                Cell(_PLAIN, plain_server, lambda: _processor_seconds(plain)),
                Cell(_TIERED, tiered_server, lambda: _processor_seconds(tiered)),
            )
            turns = await converse(cells, shape, read_words(folder), lambda: _restart(tiered, Path(disk)))
            async with no_compilations(tiered.url):
                costs = {
                    workload.name: await price(cells, workload, vocabulary, count)
                    for workload, count in ((_WORST_CASE, 2 * rounds), (BATCH, rounds))
                }
    return summarize(shape, turns, costs)


async def converse(
    cells: Sequence[Cell],
    shape: ConversationShape,
    words: Sequence[str],
    restart: Callable[[], Awaitable[None]],
) -> list[list[list[Turn]]]:
    """Gives each cell's turns, by round. The cells alternate, and the last round follows `restart`."""
    by_cell = [start_conversations(shape, words, seed=0) for _ in cells]
    for number in range(1, shape.num_turns + 1):
        if number == shape.num_turns:
            await restart()
        for copies in zip(*by_cell, strict=True):
            for cell, conversation in zip(cells, copies, strict=True):
                await conversation.take_turn(cell.server)
        times = [median(each.turns[-1].first_token_seconds for each in own) for own in by_cell]
        print(f"turn {number}/{shape.num_turns}:", *(f"{each:.3f} s" for each in times), file=sys.stderr)
    return [_by_round(own) for own in by_cell]


async def price(
    cells: Sequence[Cell], workload: Workload, vocabulary: Sequence[int], rounds: int
) -> dict[str, list[float]]:
    """Gives the second cell's seconds over the first's in each round: on the clock, and of the processor."""
    ratios: dict[str, list[float]] = {"clock": [], "processor": []}
    for cell in cells:
        await cell.server.measure(draw_round(workload.warm_up(), vocabulary), GREEDY)
        await asyncio.sleep(_SETTLE_SECONDS)
    for number, order in rotations(cells, rounds):
        round_, seconds = draw_round(workload, vocabulary), {}
        for cell in order:
            before = cell.processor_seconds()
            rate = await cell.server.measure(round_, GREEDY)
            await asyncio.sleep(_SETTLE_SECONDS * (cell is cells[1]))
            seconds[cell.name] = workload.counted_tokens / rate, cell.processor_seconds() - before
            log_rate(workload.name, number, rounds, cell.name, rate)
        for own, first, second in zip(ratios.values(), *(seconds[cell.name] for cell in cells), strict=True):
            own.append(second / first)
    return ratios


def summarize(
    shape: ConversationShape, turns: list[list[list[Turn]]], costs: dict[str, dict[str, list[float]]]
) -> Report:
    rows, figures = [], dict[str, object]()
    for tier, label, span in (("host", "host memory", slice(1, -1)), ("disk", "disk", slice(-1, None))):
        plain, tiered = ([turn for each in own[span] for turn in each] for own in turns)
        slow, fast = (median(turn.first_token_seconds for turn in own) for own in (plain, tiered))
        cached = [
            sum(turn.cached_tokens for turn in own) / sum(turn.prompt_tokens for turn in own)
            for own in (plain, tiered)
        ]
        rows.append(
            [
                f"First token from {label}, ms",
                f"{1000 * slow:.0f}",
                f"{1000 * fast:.0f}",
                f"{slow / fast:.1f}× sooner",
            ]
        )
        rows.append(["Its prompt's cached share", *(f"{each:.0%}" for each in cached), ""])
        figures[tier] = {"seconds": [slow, fast], "ratio": slow / fast, "cached_shares": cached}
    for name, ratios in costs.items():
        rows += [
            [f"No reuse, {name}: {kind} time", "", "", _format_cost(own)] for kind, own in ratios.items()
        ]
    plain_replies, replies = (
        [(turn.token_ids, turn.logprobs) for each in own for turn in each] for own in turns
    )
    num_same = sum(
        bool(ours[1]) and ours == theirs for ours, theirs in zip(replies, plain_replies, strict=True)
    )
    return Report(
        caption=f"{shape.num_conversations} conversations of {shape.num_turns} turns and "
        f"{shape.conversation_tokens:,} tokens. First tokens are medians. Those from disk are of the last "
        "turns, after the scheduler and the worker were killed, and the files were dropped from the page "
        "cache. A cost is the mean over pairs of rounds, with its standard error. "
        f"{num_same} of {len(replies)} replies had the same tokens and logprobs.",
        header=["Measure", _PLAIN.capitalize(), _TIERED.capitalize(), "Change"],
        rows=rows,
        figures=figures | {"no_reuse_ratios": costs, "same_replies": num_same, "replies": len(replies)},
        failures=[] if num_same == len(replies) else ["the tiers changed some tokens or logprobs"],
    )


def _format_cost(ratios: list[float]) -> str:
    return f"{mean(ratios) - 1:+.1%} ± {stdev(ratios) / len(ratios) ** 0.5:.1%}"


def _by_round(conversations: Sequence[Conversation]) -> list[list[Turn]]:
    return [list(each) for each in zip(*(conversation.turns for conversation in conversations), strict=True)]


async def _restart(cluster: Cluster, disk: Path) -> None:
    await asyncio.sleep(_SETTLE_SECONDS)
    for name in ("scheduler", "worker"):
        await cluster.restart(name, signal.SIGKILL)
    _drop_page_cache(disk)
    await cluster.wait_live("worker")
    deadline = time.monotonic() + _LISTING_SECONDS
    while not all(each.live and not each.listing_tiers for each in (await cluster.status()).workers):
        if time.monotonic() > deadline:
            raise BenchmarkError(f"the worker had not listed its disk after {_LISTING_SECONDS} s")
        await asyncio.sleep(0.05)


def _drop_page_cache(folder: Path) -> None:
    for path in folder.iterdir():
        with path.open("rb") as file:
            os.fsync(file)  # Only clean pages can be dropped.
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def _processor_seconds(cluster: Cluster) -> float:
    return sum(sum(psutil.Process(each.process.pid).cpu_times()[:2]) for each in cluster.members.values())
