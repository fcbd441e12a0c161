"""Bounds the sequences that are waiting or running (--max-queued-sequences), and each tenant's share."""

from tercet_scheduler.errors import Reason, RequestError, invalid
from tercet_scheduler.tenant_shares import TenantShares

_WINDOW_DIVISOR = 4


class QueueSlots:
    """One request's share of the quota: a slot for each of its sequences that has not ended."""

    def __init__(self, shares: TenantShares, tenant: int, count: int) -> None:
        self._shares = shares
        self._tenant = tenant
        self.count = count
        shares.add(tenant, count)

    def release(self, count: int) -> None:
        self._shares.add(self._tenant, -count)
        self.count -= count

    def fit_window(self, num_left: int, num_running: int) -> None:
        """Resize for a list whose sequences take turns in the slots. It keeps one, and those in use.

        It takes only a part of the room that others leave, so that a few lists cannot fill the queue.
        """
        room = self._shares.limit_of(self._tenant) - self._shares.used_by(self._tenant) + self.count
        self.release(self.count - max(1, num_running, min(num_left, room // _WINDOW_DIVISOR)))


class SequenceQuota:
    """A front knows only late what others hold, so with several the engine keeps a count of its own."""

    def __init__(self, capacity: int, num_tenants: int) -> None:
        self.shares = TenantShares(capacity, num_tenants)  # From a request's arrival.
        self.in_engine = TenantShares(capacity, num_tenants)  # From when the engine is given it.
        self.refusals = {"queue": 0}  # By the label in the metrics.

    def take(self, tenant: int, num_prompts: int, n: int) -> QueueSlots:
        """Give a request its slots, unless this process knows for sure that the queue is full."""
        count, shares = num_prompts * n, self.shares
        if count > shares.max_share:
            scope = "" if shares.max_share == shares.capacity else " for one API key"
            raise invalid(
                "n" if n > 1 else "prompts",
                f"{num_prompts} prompts with n={n} make {count} sequences, "
                f"but the limit{scope} is {shares.max_share} (--max-queued-sequences)",
            )
        self._check(shares, tenant, count, unsure=shares.used_elsewhere)
        self.check_engine(tenant, count)
        return QueueSlots(shares, tenant, count)

    def seems_overfull(self, tenant: int) -> bool:
        """Whether a tenant holds more than it may, going by what other fronts last reported."""
        return self.shares.used_by(tenant) > self.shares.limit_of(tenant)

    def take_for_list(self, tenant: int) -> QueueSlots:
        """Give a list to pool the one slot from which its window grows. The engine never refuses those."""
        self._check(self.shares, tenant, 1)
        return QueueSlots(self.shares, tenant, 1)

    def check_engine(self, tenant: int, count: int) -> None:
        """Raise a RequestError unless the engine has room. Only the scheduler's process has that count."""
        self._check(self.in_engine, tenant, count)

    def take_in_engine(self, tenant: int, count: int) -> QueueSlots:
        self.check_engine(tenant, count)
        return QueueSlots(self.in_engine, tenant, count)

    def _check(self, shares: TenantShares, tenant: int, count: int, unsure: int = 0) -> None:
        """`unsure` of the slots in use may have been released since they were reported."""
        if count > (room := max(0, shares.limit_of(tenant) - shares.used_by(tenant) + unsure)):
            self.refusals["queue"] += 1
            raise RequestError(
                Reason.OVERLOADED,
                f"the queue is full: it has room for {room} sequences, and the request has {count} "
                "(--max-queued-sequences); try again later",
            )
