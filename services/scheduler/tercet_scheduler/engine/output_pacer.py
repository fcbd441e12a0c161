"""Spreads the sending of outputs over time, so that many streams do not delay the next step."""

import asyncio
import time
from collections.abc import Callable, Collection
from itertools import islice

_TURN_SECONDS = 0.002
_MIN_PER_TURN = 16
_MAX_TURNS_PER_ROUND = 15


def round_seconds(num_sequences: int) -> float:
    """The least time between two outputs of a sequence, when so many have tokens to send."""
    return _TURN_SECONDS * min(_MAX_TURNS_PER_ROUND, (num_sequences - 1) // _MIN_PER_TURN)


class OutputPacer:
    """Serves sequences a few at a time, least recently served first.

    A message costs many times what a token does. If every step made one for every stream, the loop would be
    writing when the worker needs its next plan. A stream that waits for its turn sends more tokens at once.
    """

    def __init__(self, serve: Callable[[int], None]) -> None:
        self._serve = serve
        self._waiting: set[int] = set()
        # The round-robin order. A served sequence keeps its place, or each step would reshuffle it.
        self._order: dict[int, None] = {}

    def add(self, sequence_ids: Collection[int]) -> None:
        if sequence_ids and not self._waiting:
            asyncio.get_running_loop().call_soon(self._take_turn, time.monotonic())
        self._waiting.update(sequence_ids)
        self._order.update(dict.fromkeys(sequence_ids))

    def _take_turn(self, due: float) -> None:
        order = self._order
        for sequence_id in list(islice(order, max(_MIN_PER_TURN, -(-len(order) // _MAX_TURNS_PER_ROUND)))):
            del order[sequence_id]
            if sequence_id in self._waiting:
                self._waiting.remove(sequence_id)
                order[sequence_id] = None
                self._serve(sequence_id)
        if not self._waiting:
            order.clear()
            return
        # Catch up on at most one round of delay, with earlier turns: larger ones would delay a step.
        now = time.monotonic()
        due = max(due + _TURN_SECONDS, now - _MAX_TURNS_PER_ROUND * _TURN_SECONDS)
        asyncio.get_running_loop().call_later(max(0, due - now), self._take_turn, due)
