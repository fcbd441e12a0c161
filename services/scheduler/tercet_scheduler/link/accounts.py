"""Keeps limits and metrics the cell's: each front reports to the scheduler, which sums the reports."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

from tercet.v1 import front_pb2
from tercet_scheduler.client_limits import ClientLimits
from tercet_scheduler.frontend.idle_connections import ConnectionTracker
from tercet_scheduler.link.link_end import LAZY_SECONDS
from tercet_scheduler.memory_budget import Use
from tercet_scheduler.telemetry.request_metrics import RequestMetrics


class Accounts:
    """One process's use of the limits, and its counters."""

    def __init__(self, limits: ClientLimits, connections: ConnectionTracker, metrics: RequestMetrics) -> None:
        self.memory, self.large_change_bytes = limits.budget.shares, limits.budget.large_change_bytes
        # By the field of LimitUsage.
        self.shares = {
            "memory_bytes": self.memory,
            "sequences": limits.quota.shares,
            "open_files": connections.open_files,
        }
        self._exchanges: set[UsageExchange] = set()
        self._limits = limits
        self._histograms = metrics.histograms
        self._counters: list[dict[Any, int]] = [
            *metrics.counters,
            limits.budget.refusals,
            limits.quota.refusals,
            connections.drops,
        ]

    def set_num_fronts(self, count: int) -> None:
        for shares in self.shares.values():
            shares.num_fronts = max(1, count)

    def open_exchange(self, flush_within: Callable[[float], None]) -> "UsageExchange":
        """Begin to exchange usage over a link. Until one is open, a change costs nothing more."""
        self._exchanges.add(exchange := UsageExchange(self, flush_within))
        for shares in self.shares.values():
            shares.on_change = self._note_change
        return exchange

    def close_exchange(self, exchange: "UsageExchange") -> None:
        """Forget all that the other end holds."""
        self._exchanges.remove(exchange)
        exchange.receive(front_pb2.LimitUsage())

    def take_counts(self, counts: front_pb2.FrontCounts) -> None:
        """Move what has been counted here into a message. Only the scheduler has totals, so none can fall."""
        for histogram in self._histograms:
            counts.increments.extend(histogram.take())
        for counter in self._counters:
            counts.increments.extend(counter.values())
            counter.update(dict.fromkeys(counter, 0))
        counts.memory_bytes.extend(self._limits.budget.used_bytes.values())

    def add_counts(self, increments: Iterator[float]) -> None:
        for histogram in self._histograms:
            histogram.add(increments)
        for counter in self._counters:
            for key, increment in zip(counter, increments, strict=False):
                counter[key] += int(increment)

    def replace_memory(self, before: Sequence[int], now: Sequence[int]) -> None:
        """Update the gauges of memory for one front's report."""
        for use, old, new in zip(Use, before, now, strict=True):
            self._limits.budget.used_bytes[use] += new - old

    def _note_change(self) -> None:
        for exchange in self._exchanges:
            exchange.note_change()


class UsageExchange:
    """Tells the other end of one link what everyone else holds, and counts what that end reports."""

    def __init__(self, accounts: Accounts, flush_within: Callable[[float], None]) -> None:
        self._shares, self._memory = accounts.shares, accounts.memory
        self._large_change_bytes = accounts.large_change_bytes
        self._flush_within = flush_within
        self.num_sequences = 0  # That the other end holds.
        self._has_changed = True
        self._told: dict[str, dict[int, int]] | None = None
        self._memory_when_told = self._memory.used

    def note_change(self) -> None:
        if abs(self._memory.used - self._memory_when_told) > self._large_change_bytes:
            self._flush_within(0)
        elif not self._has_changed:
            self._flush_within(LAZY_SECONDS)
        self._has_changed = True

    def report(self, usage: front_pb2.LimitUsage) -> None:
        """Fill in a message's `usage`, unless the other end knows it already."""
        if not self._has_changed:
            return
        self._has_changed, self._memory_when_told = False, self._memory.used
        if (report := {name: shares.report_for(self) for name, shares in self._shares.items()}) != self._told:
            self._told = report
            usage.SetInParent()
            for name, used_by in report.items():
                getattr(usage, name).update(used_by)

    def receive(self, usage: front_pb2.LimitUsage) -> None:
        self.num_sequences = sum(usage.sequences.values())
        for name, shares in self._shares.items():
            shares.take_report(self, dict(getattr(usage, name)))
