"""The drafter's child, which the cell can do without, and so restarts instead of ending."""

import logging
import time
from collections.abc import Callable

from tercet_cli.cell.child import Child, Launch, describe_end

logger = logging.getLogger(__name__)

_FIRST_DELAY_SECONDS = 0.5
_LONGEST_DELAY_SECONDS = 60
# Well past the time to load a head, so that a drafter which fails at its first draft backs off too.
_STEADY_SECONDS = 600


class RestartingDrafter:
    def __init__(self, launch: Callable[[int], Launch]) -> None:
        """`launch` takes the port to listen on."""
        self._launch = launch
        self.first = Child("drafter", launch(0))
        self._child: Child | None = self.first
        self._started = time.monotonic()  # While there is no child, when the next one is due.
        self._delay = _FIRST_DELAY_SECONDS

    def keep_running(self) -> None:
        """Call it often, once the first child has announced its address."""
        if self._child is None:
            if time.monotonic() >= self._started:
                self._restart()
        elif (code := self._child.poll()) is not None:
            self._back_off(f"{self._child.name} {describe_end(code)}")

    def close(self) -> None:
        if self._child is not None:
            self._child.close()
            self._child = None

    def _restart(self) -> None:
        port = int(self.first.addresses["gRPC"].rpartition(":")[2])  # The workers keep dialling it.
        try:
            self._child = Child("drafter", self._launch(port))
        except OSError as error:
            self._back_off(f"no drafter could be started ({error})")

    def _back_off(self, cause: str) -> None:
        self.close()
        now = time.monotonic()
        if now - self._started > _STEADY_SECONDS:
            self._delay = _FIRST_DELAY_SECONDS
        logger.warning("%s; going on without drafts, and starting another in %g s", cause, self._delay)
        self._started = now + self._delay
        self._delay = min(2 * self._delay, _LONGEST_DELAY_SECONDS)
