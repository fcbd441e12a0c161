"""Tercet beside other servers of the same weights."""

from collections.abc import Mapping, Sequence
from contextlib import AsyncExitStack
from statistics import median

from benchmarks.report import Report, format_rates, summarize_rates
from benchmarks.server import GREEDY, connect
from benchmarks.turns import Contender, Rates, take_turns
from benchmarks.workloads import Workload


async def compare_peers(
    urls: Mapping[str, str], workloads: Sequence[Workload], vocabulary: Sequence[int], rounds: int
) -> Report:
    """`urls` is by server name, with Tercet first."""
    async with AsyncExitStack() as stack:
        contenders = [
            Contender(name, await stack.enter_async_context(connect(url)), GREEDY)
            for name, url in urls.items()
        ]
        results = {
            workload: await take_turns(contenders, workload, vocabulary, rounds) for workload in workloads
        }

    rows = []
    figures = {}
    for workload, rates in results.items():
        ratio = ratio_to_best_peer(rates)
        shown_ratio = "no peer" if ratio is None else f"{ratio:.2f}×"
        rows.append([workload.name, workload.counts, *map(format_rates, rates.values()), shown_ratio])
        figures[workload.name] = {
            "tokens_per_second": {name: summarize_rates(each) for name, each in rates.items()},
            "ratio_to_best_peer": ratio,
        }
    return Report(
        caption=f"Tokens per second: the median of {rounds} rounds, with the slowest and the fastest.",
        header=["Workload", "Tokens counted", *urls, "Ratio to best peer"],
        rows=rows,
        figures={"workloads": figures},
    )


def ratio_to_best_peer(rates: Rates) -> float | None:
    ours, *peers = map(median, rates.values())
    return ours / max(peers) if peers else None
