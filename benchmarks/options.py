"""What sampling and a JSON schema cost Tercet, against its own greedy speed."""

from collections.abc import Sequence
from statistics import median

import httpx
from prometheus_client.parser import text_string_to_metric_families

from benchmarks.errors import BenchmarkError
from benchmarks.report import Report, format_rates, summarize_rates
from benchmarks.server import GREEDY, Options, connect
from benchmarks.turns import Contender, take_turns
from benchmarks.workloads import BATCH

_COMPILATIONS = "tercet_compilations_total"

_PERSON = {
    "type": "object",
    "properties": {
        # Bounded, or a reply tends to spend all of its tokens in one value, under one mask.
        "name": {"type": "string", "maxLength": 24},
        "age": {"type": "integer", "minimum": 0, "maximum": 120},
        "score": {"type": "number", "minimum": 0, "maximum": 100},
    },
    "required": ["name", "age", "score"],
    "additionalProperties": False,
}
# A finished grammar ends a reply early. Every person takes several tokens, so none can finish.
SCHEMA = {"type": "array", "items": _PERSON, "minItems": BATCH.output_tokens}

VARIANTS: dict[str, Options] = {
    "greedy": GREEDY,
    # A top_k from the model's defaults would leave top_p little to do.
    "temperature and top_p": {"temperature": 0.8, "top_p": 0.95, "top_k": -1},
    "JSON schema": {**GREEDY, "structured_outputs": {"json": SCHEMA}},
}


async def compare_options(url: str, vocabulary: Sequence[int], rounds: int) -> Report:
    async with connect(url) as server:
        # The variants share each round's prompts; the salt keeps one from using another's blocks.
        contenders = [
            Contender(name, server, {**options, "cache_salt": name}) for name, options in VARIANTS.items()
        ]
        before = await _count_compilations(url)
        rates = await take_turns(contenders, BATCH, vocabulary, rounds)
        after = await _count_compilations(url)
    if after != before:
        raise BenchmarkError(f"{_COMPILATIONS} moved from {before} to {after} during the run")

    shares = {name: median(each) / median(rates["greedy"]) for name, each in rates.items()}
    return Report(
        caption=f"The median of {rounds} rounds of the batch workload, with the slowest and the fastest. "
        f"`{_COMPILATIONS}` stayed at {after}.",
        header=["Options", "Output tokens per second", "Share of greedy"],
        rows=[[name, format_rates(each), f"{shares[name]:.0%}"] for name, each in rates.items()],
        figures={
            "tokens_per_second": {name: summarize_rates(each) for name, each in rates.items()},
            "share_of_greedy": shares,
            "compilations": after,
        },
    )


async def _count_compilations(url: str) -> int:
    async with httpx.AsyncClient() as client:
        response = await client.get(f"{url}/metrics")
    families = text_string_to_metric_families(response.text) if response.is_success else []
    counts = [each.value for family in families for each in family.samples if each.name == _COMPILATIONS]
    if not counts:
        raise BenchmarkError(f"{url}/metrics has no {_COMPILATIONS}: is this server Tercet?")
    return int(sum(counts))
