"""What computing a token and moving a byte take on one worker. Events bring the times: there is no clock."""

import math
from collections import defaultdict

from tercet_scheduler.core.tiers import Tier

_DECAY = 0.9  # A measurement's weight, after each later one.
# A slow route is tried again after this many times as long in prefill as its last tries took. So one that has
# recovered is found out, and one that stays slow costs a twentieth of the worker's prefill.
_RETRY_FACTOR = 20
_MAX_RETRY_SECONDS = 300
# A transfer may wait for the steps in flight, so it has the time of a few full ones.
_PATIENCE_STEPS = 4
_MIN_PATIENCE_SECONDS = 2


class Rate:
    """Seconds for each unit, mostly from the latest and largest measurements."""

    def __init__(self) -> None:
        self._seconds = self._units = 0.0
        self.expiry = 0.0  # When a route is measured afresh, in the worker's total seconds of prefill.

    @property
    def value(self) -> float | None:
        return self._seconds / self._units if self._units else None

    def add(self, seconds: float, units: float, *, afresh: bool = False) -> None:
        if afresh or self._seconds == math.inf:
            self._seconds = self._units = 0.0
        self._seconds = seconds + _DECAY * self._seconds
        self._units = units + _DECAY * self._units


class Costs:
    """A route is one of the worker's own tiers, or the name of a worker that it pulls from."""

    def __init__(self, max_num_batched_tokens: int) -> None:
        self.decode_seconds = 0.0  # Of the last step that had no prompt.
        self._max_num_batched_tokens = max_num_batched_tokens
        self._prefill = Rate()
        self._prefill_seconds = 0.0
        self._routes: defaultdict[Tier | str, Rate] = defaultdict(Rate)

    @property
    def token_seconds(self) -> float | None:
        """None until a prompt has been computed."""
        return self._prefill.value

    @property
    def patience(self) -> float:
        """How long a restore's transfer may take, in seconds."""
        if (token_seconds := self.token_seconds) is None:
            return math.inf
        return max(_MIN_PATIENCE_SECONDS, _PATIENCE_STEPS * token_seconds * self._max_num_batched_tokens)

    def measured(self, route: Tier | str) -> float | None:
        """The seconds for a byte, or None if the route is untried. Infinite after a failure."""
        return self._routes[route].value

    def byte_seconds(self, route: Tier | str) -> float:
        """The same, but 0 if the route is due a try: the only way to measure it."""
        rate = self._routes[route]
        return 0 if self._prefill_seconds > rate.expiry else rate.value or 0

    def record_prefill(self, seconds: float, num_tokens: int) -> None:
        self._prefill.add(seconds, num_tokens)
        self._prefill_seconds += seconds

    def record_transfer(self, route: Tier | str, seconds: float, num_bytes: int) -> None:
        rate = self._routes[route]
        rate.add(seconds, num_bytes, afresh=self._prefill_seconds > rate.expiry)
        wait = max(0, rate.expiry - self._prefill_seconds) + _RETRY_FACTOR * seconds
        rate.expiry = self._prefill_seconds + min(wait, _MAX_RETRY_SECONDS)

    def record_failure(self, route: Tier | str) -> None:
        rate = self._routes[route]
        rate.add(math.inf, 1, afresh=True)
        rate.expiry = self._prefill_seconds + _RETRY_FACTOR * _MIN_PATIENCE_SECONDS

    def forget(self, peer: str) -> None:
        self._routes.pop(peer, None)
