"""Calls a function in forked processes, so that one that crashes, hangs or swells loses only its result."""

import contextlib
import multiprocessing
import time
from multiprocessing.connection import wait
from typing import NamedTuple

import psutil

_POLL_SECONDS = 0.2


class Lost(NamedTuple):
    """In place of a result."""

    reason: str


def map_isolated(function, items, *, at_once, max_seconds, max_bytes):
    """Yields (item, result) as each call ends."""
    waiting, running = list(items), {}
    try:
        while waiting or running:
            while waiting and len(running) < at_once:
                item = waiting.pop(0)
                running[_Child(function, item)] = item
            wait([child.pipe for child in running], _POLL_SECONDS)
            for child in list(running):
                if (result := child.poll(max_seconds, max_bytes)) is not None:
                    child.end()
                    yield running.pop(child), result
    finally:
        for child in running:
            child.end()


class _Child:
    def __init__(self, function, item):
        context = multiprocessing.get_context("fork")
        self.pipe, far_end = context.Pipe(duplex=False)
        self._process = context.Process(target=lambda: far_end.send(function(item)))
        self._process.start()
        self._started = time.monotonic()
        far_end.close()

    def poll(self, max_seconds, max_bytes):
        """None while it runs within the limits."""
        if self.pipe.poll():
            with contextlib.suppress(EOFError):
                return self.pipe.recv()
            self._process.join()
            return Lost(f"Its process ended with status {self._process.exitcode}.")
        if time.monotonic() - self._started > max_seconds:
            return Lost(f"It took more than {max_seconds} seconds.")
        if psutil.Process(self._process.pid).memory_info().rss > max_bytes:
            return Lost(f"It took more than {max_bytes // 2**20} MiB of memory.")
        return None

    def end(self):
        self._process.kill()
        self._process.join()
        self.pipe.close()
