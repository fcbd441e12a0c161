"""Reads the requests of gRPC calls within the budget and a deadline.

gRPC does not tell a message's size until all of it has arrived. A call that is not being read can send one
flow-control window, and a call that is being read can send the largest message. So a few calls at a time get
a short turn to read, and one that needs longer is charged for the largest message until it is whole.
Such slow reads may fill only a part of the budget, since a call that sends nothing at all is one of them.
"""

import asyncio
from collections import Counter, defaultdict
from collections.abc import Awaitable, Callable

from tercet_scheduler.errors import Reason, RequestError
from tercet_scheduler.limits import MAX_REQUEST_BYTES
from tercet_scheduler.memory_budget import MemoryBudget, Reservation, Use

_WINDOW_BYTES = 64 * 1024
_TURNS_AT_ONCE = 8
_TURN_SECONDS = 0.5
_SLOW_READS_SHARE = 1 / 4  # Of the most that a tenant may hold. A cell's fronts divide it equally.
_PROTECTED_TURNS = 10  # A slow read that has lasted this many more turns gives up its place to a newer one.

type _Fail = Callable[[RequestError], None]  # Ends a read with this error.


class RequestReader:
    def __init__(
        self,
        budget: MemoryBudget,
        seconds: float,
        turns_at_once: int = _TURNS_AT_ONCE,
        turn_seconds: float = _TURN_SECONDS,
    ) -> None:
        self._budget = budget
        self._seconds = seconds
        self._turn_seconds = turn_seconds
        self._num_free_turns = turns_at_once
        self._turns_held: Counter[int] = Counter()  # By tenant.
        self._waiting: dict[int, dict[asyncio.Event, None]] = {}  # By tenant, oldest first.
        # By tenant, oldest first: when each read outlasted its turn.
        self._slow_reads: defaultdict[int, dict[_Fail, float]] = defaultdict(dict)

    async def read[T](self, read: Callable[[], Awaitable[T]], reservation: Reservation) -> T:
        """Await `read` in its turn. Raises a RequestError if the budget is full, TimeoutError if late."""
        reservation.hold(Use.BODY, _WINDOW_BYTES)
        loop, has_turn, failure = asyncio.get_running_loop(), True, None

        def fail(error: RequestError) -> None:
            nonlocal failure
            if not deadline.expired():
                failure = error.copy()
                deadline.reschedule(loop.time())

        def outlast_turn() -> None:
            nonlocal has_turn
            has_turn = False
            self._end_turn(reservation.tenant)
            try:
                reservation.hold(Use.BODY, MAX_REQUEST_BYTES)
            except RequestError as error:
                fail(error)
            else:
                self._add_slow_read(reservation.tenant, fail, loop.time())

        # The read has no task of its own. On a busy loop, the extra passes would slow all admissions.
        try:
            async with asyncio.timeout(self._seconds) as deadline:
                await self._wait_for_turn(reservation.tenant)
                timer = loop.call_later(self._turn_seconds, outlast_turn)
                try:
                    return await read()
                finally:
                    timer.cancel()
                    if has_turn:
                        self._end_turn(reservation.tenant)
                    else:
                        self._slow_reads[reservation.tenant].pop(fail, None)
        except TimeoutError:
            if failure:
                raise failure.copy() from None
            raise

    def _add_slow_read(self, tenant: int, fail: _Fail, now: float) -> None:
        """If the tenant now has too many, fail its oldest or, while that is still protected, this one."""
        reads = self._slow_reads[tenant]
        reads[fail] = now
        shares = self._budget.shares
        if len(reads) > max(
            1, int(_SLOW_READS_SHARE * shares.max_share / shares.num_fronts / MAX_REQUEST_BYTES)
        ):
            oldest = next(iter(reads))
            loser = oldest if now - reads[oldest] > _PROTECTED_TURNS * self._turn_seconds else fail
            del reads[loser]
            self._budget.refusals[Use.BODY] += 1
            message = (
                "the scheduler's memory for clients has no room for more gRPC requests that are slow "
                "to arrive (--max-client-memory); try again later"
            )
            loser(RequestError(Reason.OVERLOADED, message))

    async def _wait_for_turn(self, tenant: int) -> None:
        turn = asyncio.Event()
        self._waiting.setdefault(tenant, {})[turn] = None
        self._hand_out_turns()
        try:
            await turn.wait()
        except asyncio.CancelledError:
            if turn.is_set():
                self._end_turn(tenant)
            else:
                del self._waiting[tenant][turn]
            raise

    def _end_turn(self, tenant: int) -> None:
        self._turns_held[tenant] -= 1
        self._num_free_turns += 1
        self._hand_out_turns()

    def _hand_out_turns(self) -> None:
        """Give a turn to the tenant with the fewest, for its newest call: older ones may all be stalled."""
        while self._num_free_turns and (tenants := [each for each, calls in self._waiting.items() if calls]):
            tenant = min(tenants, key=self._turns_held.__getitem__)
            self._waiting[tenant] = calls = self._waiting.pop(tenant)  # Moves it last, for ties.
            turn, _ = calls.popitem()
            self._turns_held[tenant] += 1
            self._num_free_turns -= 1
            turn.set()
