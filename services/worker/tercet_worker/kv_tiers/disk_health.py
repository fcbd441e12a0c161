"""Keeps a failing disk from holding up anything else, or from flooding the log."""

import logging
import queue
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

logger = logging.getLogger(__name__)

HUNG_SECONDS = 5.0
_WARNING_SECONDS = 60


class DiskHealth:
    """Any thread may call it."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._started: dict[int, float] = {}  # By thread, for those that are using the disk.
        self._next_warnings: dict[str, float] = {}  # Both by subject.
        self._num_unlogged: Counter[str] = Counter()

    @contextmanager
    def watching(self) -> Iterator[None]:
        self._started[threading.get_ident()] = time.monotonic()
        try:
            yield
        finally:
            del self._started[threading.get_ident()]

    def is_hung(self) -> bool:
        now = time.monotonic()
        if hung := now - min(self._started.copy().values(), default=now) > HUNG_SECONDS:
            self.warn("Not using", f"the disk has not answered for {HUNG_SECONDS:g} s")
        return hung

    def warn(self, subject: str, cause: object) -> None:
        """Log at most one line a minute for each subject, such as "Cannot read"."""
        if (now := time.monotonic()) < self._next_warnings.get(subject, now):
            self._num_unlogged[subject] += 1
            return
        self._next_warnings[subject] = now + _WARNING_SECONDS
        count = self._num_unlogged.pop(subject, 0)
        more = f" ({count:,} more times since the last such line)" if count else ""
        logger.warning(
            "%s KV blocks in %s, so they will be recomputed: %s%s", subject, self._path, cause, more
        )


class DaemonThreads:
    """Like a `ThreadPoolExecutor`, which would keep the process from exiting while a call is stuck."""

    def __init__(self, count: int, name: str) -> None:
        self._calls: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._count = count
        for _ in range(count):
            threading.Thread(target=self._run, name=name, daemon=True).start()

    def submit[T](self, function: Callable[..., T], *arguments: Any) -> Future[T]:
        future: Future[T] = Future()
        self._calls.put(partial(_call, future, function, arguments))
        return future

    def close(self) -> None:
        for _ in range(self._count):
            self._calls.put(None)

    def _run(self) -> None:
        while call := self._calls.get():
            call()
            del call  # Its result may hold blocks.


def _call[T](future: Future[T], function: Callable[..., T], arguments: tuple[Any, ...]) -> None:
    if future.set_running_or_notify_cancel():
        try:
            future.set_result(function(*arguments))
        except Exception as error:
            future.set_exception(error)
            del future  # The error's traceback would keep this frame, and so make a cycle.
