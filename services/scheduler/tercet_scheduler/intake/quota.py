"""Bounds the sequences that requests hold, from their arrival until their replies are closed."""

import asyncio

from tercet_scheduler.refusal import Reason, Refusal, invalid


class SequenceQuota:
    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._num_held = 0
        self._draining = False
        self._emptied = asyncio.Event()

    def take(self, num_prompts: int, n: int) -> int:
        """Gives the number of sequences to `release` later."""
        count = num_prompts * n
        if self._draining:
            raise Refusal(Reason.UNAVAILABLE, "the server is shutting down")
        if count > self._capacity:
            raise invalid(
                "n" if n > 1 else "prompts",
                f"{num_prompts} prompts with n={n} make {count} sequences, "
                f"but the limit is {self._capacity} (--max-queued-sequences)",
            )
        if self._num_held + count > self._capacity:
            raise Refusal(
                Reason.OVERLOADED,
                f"the queue is full: it holds {self._num_held} sequences, the request has {count}, "
                f"and the limit is {self._capacity}; try again later",
            )
        self._num_held += count
        return count

    def release(self, count: int) -> None:
        self._num_held -= count
        if self._draining and not self._num_held:
            self._emptied.set()

    async def drain(self) -> None:
        self._draining = True
        if self._num_held:
            await self._emptied.wait()
