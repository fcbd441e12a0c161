"""Divides a capacity among tenants, so that none of them can take all of it.

A tenant is the holder of one API key, numbered by the key's position. A cell without keys has one tenant.
"""

from collections import Counter
from collections.abc import Callable, Hashable, Mapping

ONLY_TENANT = 0
NO_TENANT = -1  # A client that has not shown its key yet. Nothing is set aside for it.

_SET_ASIDE_DIVISOR = 4


class TenantShares:
    """Reserves a quarter of the capacity for the tenants in equal parts. Any of them may use the rest.

    If a cell has several processes, each has a copy, which also counts what the others last reported.
    """

    def __init__(self, capacity: int, num_tenants: int) -> None:
        self.capacity = capacity
        self.used = 0
        self.used_elsewhere = 0  # The part of `used` that other processes hold.
        self.num_fronts = 1  # Those that share the capacity.
        self.on_change: Callable[[], None] | None = None
        part = max(1, capacity // (_SET_ASIDE_DIVISOR * num_tenants))
        self._set_aside = part if 1 < num_tenants <= capacity else 0  # For each tenant.
        self._common = capacity - num_tenants * self._set_aside
        self._common_used = 0
        self._used_by: Counter[int] = Counter()
        self._reports: dict[Hashable, Mapping[int, int]] = {}  # By the process that sent it.

    @property
    def max_share(self) -> int:
        """The most that a tenant can hold, when the others hold nothing."""
        return self._set_aside + self._common

    def used_by(self, tenant: int) -> int:
        return self._used_by[tenant]

    def used_here_by(self, tenant: int) -> int:
        """The part of `used_by` that this process holds."""
        return self._used_by[tenant] - sum(report.get(tenant, 0) for report in self._reports.values())

    def limit_of(self, tenant: int) -> int:
        """The most that a tenant can hold, given what the others hold now."""
        taken_by_others = self._common_used - self._common_used_by(tenant)
        return self._set_aside_for(tenant) + max(0, self._common - taken_by_others)

    def add(self, tenant: int, amount: int) -> None:
        """Record what a tenant takes, or returns if `amount` is negative. The caller checks the limit."""
        before = self._common_used_by(tenant)
        self._used_by[tenant] += amount
        self._common_used += self._common_used_by(tenant) - before
        self.used += amount
        if self.on_change:
            self.on_change()

    def take_report(self, source: Hashable, used_by: Mapping[int, int]) -> None:
        """Count what another process holds for each tenant, in place of its last report."""
        before = self._reports.pop(source, {})
        if used_by:
            self._reports[source] = used_by
        for tenant in before.keys() | used_by.keys():
            if change := used_by.get(tenant, 0) - before.get(tenant, 0):
                self.used_elsewhere += change
                self.add(tenant, change)

    def report_for(self, reader: Hashable) -> dict[int, int]:
        """What each tenant holds, less what the reader has itself reported."""
        own = self._reports.get(reader, {})
        return {tenant: rest for tenant, used in self._used_by.items() if (rest := used - own.get(tenant, 0))}

    def _set_aside_for(self, tenant: int) -> int:
        return 0 if tenant == NO_TENANT else self._set_aside

    def _common_used_by(self, tenant: int) -> int:
        return max(0, self._used_by[tenant] - self._set_aside_for(tenant))
