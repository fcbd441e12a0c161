"""Reads Tercet's counters."""

from collections import defaultdict
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import aiohttp
from aiohttp.typedefs import LooseHeaders
from prometheus_client.parser import text_string_to_metric_families

from benchmarks.errors import BenchmarkError

COMPILATIONS = "tercet_compilations_total"


async def read_counters(url: str, *names: str, headers: LooseHeaders = ()) -> list[int]:
    """Returns each metric's sum, or that of one `name{label="value"}`. `url` is the server's root."""
    try:
        async with aiohttp.request("GET", f"{url}/metrics", headers=headers, raise_for_status=True) as reply:
            families = text_string_to_metric_families(await reply.text())
    except aiohttp.ClientError as error:
        raise BenchmarkError(f"cannot read {url}/metrics: {error}") from error
    sums: defaultdict[str, float] = defaultdict(float)
    for sample in (sample for family in families for sample in family.samples):
        for selector in ("", *(f'{{{label}="{value}"}}' for label, value in sample.labels.items())):
            sums[sample.name + selector] += sample.value
    for name in names:
        if name not in sums:
            raise BenchmarkError(f"{url}/metrics has no {name}: is this server Tercet?")
    return [int(sums[name]) for name in names]


@asynccontextmanager
async def no_compilations(url: str) -> AsyncIterator[int]:
    """Gives the count, and fails the run if it moves during the block."""
    (before,) = await read_counters(url, COMPILATIONS)
    yield before
    (after,) = await read_counters(url, COMPILATIONS)
    if after != before:
        raise BenchmarkError(f"{COMPILATIONS} of {url} moved from {before} to {after} during the run")
