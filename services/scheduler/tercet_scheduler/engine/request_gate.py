"""Decides whether a new request enters the queue now, later or not at all, and which cache it may read."""

import asyncio
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from tercet_scheduler.engine.cache_epoch import CacheEpoch
from tercet_scheduler.engine.weights.link import Weights
from tercet_scheduler.errors import Reason, RequestError


class Changes:
    """Lets tasks wait for conditions. Whatever may have changed one calls `notify`."""

    def __init__(self) -> None:
        self._event = asyncio.Event()

    def notify(self) -> None:
        self._event.set()
        self._event.clear()

    async def until(self, condition: Callable[[], object]) -> None:
        while not condition():
            await self._event.wait()


class RequestGate:
    """A pause refuses new requests. A hold, which lasts until a switch of weights, makes them wait."""

    def __init__(self) -> None:
        self.is_paused = False
        self.is_holding = False
        self.num_held = 0
        self.cache_epoch = CacheEpoch()
        self._changes = Changes()

    async def admit(self) -> None:
        """Return once a request may enter. The caller must queue it without yielding."""
        self.num_held += 1
        try:
            await self._changes.until(lambda: self.is_paused or not self.is_holding)
        finally:
            self.num_held -= 1
        if self.is_paused:
            raise RequestError(Reason.UNAVAILABLE, "the cell is paused, and takes no request until /resume")

    def set_paused(self, is_paused: bool) -> None:
        self.is_paused = is_paused
        self._changes.notify()

    @contextmanager
    def holding(self) -> Iterator[None]:
        self.is_holding = True
        try:
            yield
        finally:
            self.is_holding = False
            self._changes.notify()

    def cache_salt(self, weights: Weights, own_salt: str) -> str:
        """The salt of a request that enters now. What was cached before a switch or a reset has another.

        The prefix cache, the encoder cache and the drafters' caches all key their entries by it. Entries that
        no request can name any more are the least recently used, and so the first to be evicted.
        Workers keep every part but the last, so a scheduler that restarts gives the same salt.
        """
        return f"{weights.fingerprint}:{weights.updated_at_ns}:{self.cache_epoch.value}:{own_salt}"
