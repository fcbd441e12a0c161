"""Prometheus metrics on why requests are refused and clients are dropped, read at each scrape."""

from collections.abc import Iterator, Mapping

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from tercet_scheduler.frontend.idle_connections import ConnectionTracker
from tercet_scheduler.memory_budget import MemoryBudget
from tercet_scheduler.sequence_quota import SequenceQuota


class OverloadMetrics(Collector):
    def __init__(self, budget: MemoryBudget, quota: SequenceQuota, connections: ConnectionTracker) -> None:
        self._budget = budget
        self._quota = quota
        self._connections = connections

    def collect(self) -> Iterator[Metric]:
        budget, quota = self._budget, self._quota
        memory = GaugeMetricFamily("tercet_client_memory_bytes", "Memory that clients hold.", labels=["use"])
        for use, size in budget.used_bytes.items():
            memory.add_metric([use.value], size)
        yield memory
        yield GaugeMetricFamily(
            "tercet_client_memory_limit_bytes", "The budget for that memory.", budget.shares.capacity
        )
        yield GaugeMetricFamily(
            "tercet_queued_sequences", "Sequences that hold a place in the queue.", quota.shares.used
        )
        yield GaugeMetricFamily("tercet_queued_sequences_limit", "The queue's places.", quota.shares.capacity)
        refusals = quota.refusals | {
            f"memory_for_{use.value}": count for use, count in budget.refusals.items()
        }
        yield _by_cause("overload_refusals", "Refusals for want of room.", refusals)
        drops = {cause.value: count for cause, count in self._connections.drops.items()}
        yield _by_cause("clients_dropped", "Clients that were too slow.", drops)


def _by_cause(name: str, meaning: str, counts: Mapping[str, int]) -> Metric:
    family = CounterMetricFamily(f"tercet_{name}", meaning, labels=["cause"])
    for cause, count in counts.items():
        family.add_metric([cause], count)
    return family
