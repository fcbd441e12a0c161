"""Decides when each stream writes what it has gained."""

import asyncio
from collections import OrderedDict

_TURN_SECONDS = 0.002
_MIN_STREAMS_PER_TURN = 16
_SHARE_PER_TURN = 1 / 12  # Of the streams that wait, if that is more.


class Pacer:
    """Wakes streams' readers a few at a time, longest waiting first.

    A message costs several times what a token does. If every step woke every stream, the loop would be
    writing when the worker needs its next plan. A stream that waits for its turn sends more tokens at once.
    """

    def __init__(self) -> None:
        self._waiting: OrderedDict[asyncio.Event, None] = OrderedDict()

    def wake(self, reader: asyncio.Event) -> None:
        if not self._waiting:
            asyncio.get_running_loop().call_soon(self._take_turn)
        self._waiting[reader] = None

    def _take_turn(self) -> None:
        waiting = self._waiting
        count = max(_MIN_STREAMS_PER_TURN, int(len(waiting) * _SHARE_PER_TURN))
        for _ in range(min(count, len(waiting))):
            waiting.popitem(last=False)[0].set()
        if waiting:
            asyncio.get_running_loop().call_later(_TURN_SECONDS, self._take_turn)
