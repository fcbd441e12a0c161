"""Reads Tercet's counters."""

from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager

import openai
from prometheus_client.parser import text_string_to_metric_families

from benchmarks.errors import BenchmarkError
from benchmarks.server import Server

COMPILATIONS = "tercet_compilations_total"


async def read_counters(server: Server, *names: str) -> list[int]:
    url = f"{server.url}/metrics"
    try:
        return parse_counters(await server.client.get(url, cast_to=str), url, names)
    except openai.APIError as error:
        raise BenchmarkError(f"cannot read {url}: {error}") from error


def parse_counters(metrics: str, url: str, names: Sequence[str]) -> list[int]:
    samples = [sample for family in text_string_to_metric_families(metrics) for sample in family.samples]
    for name in names:
        if not any(sample.name == name for sample in samples):
            raise BenchmarkError(f"{url} has no {name}: is this server Tercet?")
    return [int(sum(sample.value for sample in samples if sample.name == name)) for name in names]


@asynccontextmanager
async def no_compilations(server: Server) -> AsyncIterator[int]:
    """Gives the count, and fails the run if it moves during the block."""
    (before,) = await read_counters(server, COMPILATIONS)
    yield before
    (after,) = await read_counters(server, COMPILATIONS)
    if after != before:
        raise BenchmarkError(f"{COMPILATIONS} of {server.url} moved from {before} to {after} during the run")
