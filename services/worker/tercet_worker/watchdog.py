"""Ends the process when its device or an image's decoder hangs. Nothing less frees either."""

import logging
import os
import threading
import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NoReturn

logger = logging.getLogger(__name__)

_TICK_MS = 100


class Watchdog:
    """The watchdog has its own thread, since a call to a hung device can block the event loop too.

    Its clock counts ticks, so that time for which the process was paused does not count. While a step with a
    `timeout_factor` is on the device, the clock runs so many times slower, for all that waits behind it too.
    """

    def __init__(self) -> None:
        self._timeout_ms = 0
        self._now_ms = 0.0
        self._waits: dict[int, float] = {}  # When each waiting thread began to wait.
        self._factors: deque[int] = deque()  # Of the steps that have begun and not ended.
        threading.Thread(target=self._watch, name="watchdog", daemon=True).start()

    def restart(self, timeout_ms: int) -> None:
        """Take a new stream's step timeout, once the device is idle. 0 is no limit."""
        self._timeout_ms = timeout_ms
        self._factors.clear()

    def begin_step(self, timeout_factor: int) -> None:
        self._factors.append(timeout_factor)

    def end_step(self) -> None:
        self._factors.popleft()

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Apply the step timeout to a block that may wait for the device, or decodes an image."""
        self._waits[thread := threading.get_ident()] = self._now_ms
        try:
            yield
        finally:
            del self._waits[thread]

    def tick(self) -> bool:
        """Advance the clock, and return whether a wait has lasted too long."""
        waited_ms = self._now_ms - min(self._waits.copy().values(), default=self._now_ms)
        self._now_ms += _TICK_MS / max([1, *self._factors.copy()])
        return 0 < self._timeout_ms <= waited_ms

    def _watch(self) -> NoReturn:
        while not self.tick():
            time.sleep(_TICK_MS / 1000)
        logger.error(
            "The worker has taken more than %g s over a step or an image. Exiting, to be restarted.",
            self._timeout_ms / 1000,
        )
        os._exit(1)
