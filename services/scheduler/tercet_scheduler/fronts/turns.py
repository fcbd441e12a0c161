"""Lets a few calls at a time read their requests: gRPC bounds each message, but not their sum."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

_AT_ONCE = 8
_TURN_SECONDS = 1.0


class Turns:
    """A turn runs out, and the latest caller is next, so calls that send nothing delay others little."""

    def __init__(self, at_once: int = _AT_ONCE, seconds: float = _TURN_SECONDS) -> None:
        self._at_once = at_once
        self._seconds = seconds
        self._waiting: dict[asyncio.Event, None] = {}
        self._held: dict[asyncio.Event, asyncio.TimerHandle] = {}

    @asynccontextmanager
    async def take(self) -> AsyncIterator[None]:
        turn = asyncio.Event()
        self._waiting[turn] = None
        self._hand_out()
        try:
            await turn.wait()
            yield
        finally:
            self._end(turn)

    def _hand_out(self) -> None:
        while self._waiting and len(self._held) < self._at_once:
            turn, _ = self._waiting.popitem()
            self._held[turn] = asyncio.get_running_loop().call_later(self._seconds, self._end, turn)
            turn.set()

    def _end(self, turn: asyncio.Event) -> None:
        self._waiting.pop(turn, None)
        if timer := self._held.pop(turn, None):
            timer.cancel()
        self._hand_out()
