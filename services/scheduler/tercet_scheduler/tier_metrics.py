"""Prometheus metrics of the KV tiers, and of prefixes that workers pull from each other."""

from collections.abc import Iterator, Mapping

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from tercet.v1 import inference_pb2 as pb
from tercet_scheduler.core.cell import Cell

_TIERS = ("host", "disk")
_SOURCES = (*_TIERS, "p2p")  # As vLLM names them.
_TIER_GAUGES = {
    "blocks": "KV blocks in the live workers' tiers.",
    "used_bytes": "The size of those blocks.",
    "size_bytes": "The most that the live workers' tiers hold.",
}


def tier_metrics(cell: Cell, workers: list[pb.WorkerStatus]) -> Iterator[Metric]:
    totals, tiers = cell.tier_totals, [tier for worker in workers for tier in worker.tiers]
    for field, meaning in _TIER_GAUGES.items():
        gauge = GaugeMetricFamily(f"tercet_kv_tier_{field}", meaning, labels=["tier"])
        for name in _TIERS:
            gauge.add_metric([name], sum(getattr(each, field) for each in tiers if each.name == name))
        yield gauge
    num_listing = sum(worker.listing_tiers for worker in workers)
    yield GaugeMetricFamily("tercet_kv_tiers_listing", "Workers that are listing their tiers.", num_listing)
    cached = _by_source(
        "cached_tokens_by_source", "Cached tokens, by where they were.", totals.restored_tokens
    )
    cached.add_metric(["device"], cell.totals.cached_tokens - totals.restored_tokens.total())
    yield cached
    yield _by_source("kv_restores", "Prefixes that were restored.", totals.restores)
    yield _by_source("kv_restore_failures", "Restores that failed.", totals.failed_restores)
    yield _by_source("kv_restored_bytes", "KV blocks that restores brought.", totals.restored_bytes)
    yield _by_source("kv_restore_seconds", "Time spent on bringing them.", totals.restore_seconds)
    for name, meaning, value in (
        ("kv_restores_declined", "Prefixes that were computed, as the faster way.", totals.declined_restores),
        ("kv_saved_bytes", "KV blocks copied from devices to tiers.", totals.saved_bytes),
        ("kv_save_failures", "Copies to the tiers that failed.", totals.failed_saves),
        ("kv_unsaved_blocks", "Blocks that left a device before they were saved.", totals.unsaved_blocks),
    ):
        yield CounterMetricFamily(f"tercet_{name}", meaning, value)


def _by_source(name: str, meaning: str, values: Mapping[str, float]) -> CounterMetricFamily:
    counter = CounterMetricFamily(f"tercet_{name}", meaning, labels=["source"])
    for source in _SOURCES:
        counter.add_metric([source], values.get(source, 0))
    return counter
