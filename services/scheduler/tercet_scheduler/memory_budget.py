"""Bounds the memory that clients can make the scheduler hold (--max-client-memory)."""

import enum
from collections.abc import Hashable
from typing import Self

from tercet_scheduler.errors import Reason, RequestError
from tercet_scheduler.tenant_shares import TenantShares

SMALL_REQUEST_BYTES = 256 * 1024
_LARGE_CHANGE_DIVISOR = 256


class Use(enum.Enum):
    """What the memory holds. The value is the label in the metrics."""

    HEADERS = "headers"  # Bytes that came over HTTP and are not yet part of a request.
    OVERHEAD = "overhead"  # An open request's tasks, connection and headers.
    BODY = "bodies"  # A body, from its first byte until its prompts are tokenized.
    FETCHED = "fetched_images"  # Images that a request names by URL, for as long as its body.
    TOKENIZING = "tokenizing"  # The working memory for a long text, or for images and embeddings.
    PROMPTS = "prompts"  # The tokens, images, embeddings, options and grammars of a request's sequences.
    HISTORY = "histories"  # What a response or a ranking keeps of its request, to repeat or to store.
    REPLY = "replies"  # Output that the client has not been sent yet.
    SENDING = "sending"  # A large message on its way to the client.


# How much of its tenant's limit each use may fill. New large requests are refused first, which leaves room
# for accepted requests to finish. Small requests may fill all of it, so large ones cannot lock them out.
_MAX_FILL = dict.fromkeys(Use, 3 / 4) | {Use.HEADERS: 1 / 16, Use.REPLY: 15 / 16}


class MemoryBudget:
    def __init__(self, capacity_bytes: int, num_tenants: int) -> None:
        self.shares = TenantShares(capacity_bytes, num_tenants)
        # A cell's other fronts must hear at once of a change above this.
        self.large_change_bytes = capacity_bytes // _LARGE_CHANGE_DIVISOR
        self.used_bytes = dict.fromkeys(Use, 0)
        self.refusals = dict.fromkeys(Use, 0)  # Keyed by the use that did not fit.
        # By tenant and value: the charge for a shared value, and the requests that hold it.
        self.shared: dict[tuple[int, Hashable], tuple[Reservation, set[Reservation]]] = {}

    def check_room(self, tenant: int, use: Use, more_bytes: int, request_bytes: int) -> None:
        """Raise a RequestError unless a request may grow by `more_bytes`, to `request_bytes` in all."""
        is_small = request_bytes <= SMALL_REQUEST_BYTES and use is not Use.HEADERS
        fill = 1 if is_small else _MAX_FILL[use]
        if use is Use.HEADERS:  # They need no key, so fronts take equal parts and cannot race for the room.
            needed = (self.shares.used_here_by(tenant) + more_bytes) * self.shares.num_fronts
        else:
            needed = self.shares.used_by(tenant) + more_bytes
        if needed <= fill * self.shares.limit_of(tenant):
            return
        if request_bytes > (most := int(fill * self.shares.max_share)):
            raise RequestError(
                Reason.INVALID,
                f"the request needs {request_bytes} bytes of the scheduler's memory for its {use.value}, "
                f"but one request may have {most}; split it, or raise --max-client-memory",
            )
        self.refusals[use] += 1
        raise RequestError(
            Reason.OVERLOADED,
            f"the scheduler's memory for clients has no room for {more_bytes} more bytes of {use.value} "
            "(--max-client-memory); try again later",
        )


class Reservation:
    """The part of the budget that one request holds. Use it on the event loop only, and close it."""

    def __init__(self, budget: MemoryBudget, tenant: int) -> None:
        self.tenant = tenant
        self._budget = budget
        self._held: dict[Use, int] = {}
        self._total = 0
        self._shared: set[Hashable] = set()

    def held(self, use: Use) -> int:
        return self._held.get(use, 0)

    def hold(self, use: Use, num_bytes: int) -> None:
        """Set the bytes held for one use. If they do not fit, raise a RequestError and change nothing."""
        if (more := num_bytes - self._held.get(use, 0)) > 0:
            self._budget.check_room(self.tenant, use, more, self._total + more)
        self.record(use, num_bytes)

    def record(self, use: Use, num_bytes: int) -> None:
        """Set the bytes held for one use without a check, for memory that replaces some already held."""
        change = num_bytes - self._held.get(use, 0)
        self._held[use] = num_bytes
        self._total += change
        self._budget.used_bytes[use] += change
        self._budget.shares.add(self.tenant, change)

    def hold_shared(self, value: Hashable, use: Use, num_bytes: int) -> None:
        """Charge once for a value that several of a tenant's requests share, until the last is closed."""
        key = self.tenant, value
        if key not in self._budget.shared:
            charge = Reservation(self._budget, self.tenant)
            charge.hold(use, num_bytes)
            self._budget.shared[key] = charge, set()
        self._budget.shared[key][1].add(self)
        self._shared.add(value)

    def release(self, *uses: Use) -> None:
        for use in uses:
            if self._held.get(use):
                self.record(use, 0)

    def close(self) -> None:
        self.release(*self._held)
        while self._shared:
            key = self.tenant, self._shared.pop()
            charge, holders = self._budget.shared[key]
            holders.remove(self)
            if not holders:
                del self._budget.shared[key]
                charge.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
