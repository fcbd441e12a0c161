"""Runs slow work off the event loop, with a bound on how much may wait."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

from tercet_scheduler.limits import MAX_BACKLOG_BYTES
from tercet_scheduler.refusal import Reason, Refusal

# What a waiting call is taken to hold besides its input, so that tiny inputs are bounded too.
_CALL_OVERHEAD_BYTES = 4096


class BoundedThreads:
    def __init__(
        self, activity: str, num_threads: int, max_backlog_bytes: int, *, inline_bytes: int = 0
    ) -> None:
        """Work on less input than `inline_bytes` runs on the loop, as a thread would cost more."""
        self._activity = activity
        self._executor = ThreadPoolExecutor(num_threads, thread_name_prefix=activity)
        # Calls wait here, since the executor's own queue would keep the input of a cancelled one.
        self._idle_threads = asyncio.Semaphore(num_threads)
        self._max_backlog_bytes = max_backlog_bytes
        self._inline_bytes = inline_bytes
        self._backlog_bytes = 0

    async def run[T](self, work: Callable[[], T], input_bytes: int) -> T:
        """Cancelling drops work that has not begun. Work that has begun keeps its thread until it ends."""
        if input_bytes < self._inline_bytes:
            return work()
        await self._wait_for_thread(input_bytes + _CALL_OVERHEAD_BYTES)
        result = asyncio.get_running_loop().run_in_executor(self._executor, work)
        result.add_done_callback(self._release_thread)
        try:
            return await asyncio.shield(result)
        finally:
            del result  # Its exception refers to this frame, and the cycle would keep the input.

    async def _wait_for_thread(self, num_bytes: int) -> None:
        if self._backlog_bytes + num_bytes > self._max_backlog_bytes:
            raise Refusal(
                Reason.OVERLOADED,
                f"{self._backlog_bytes} bytes of other requests wait for {self._activity}, "
                f"and the limit is {self._max_backlog_bytes}; try again later",
            )
        self._backlog_bytes += num_bytes
        try:
            await self._idle_threads.acquire()
        finally:
            self._backlog_bytes -= num_bytes

    def _release_thread[T](self, result: asyncio.Future[T]) -> None:
        self._idle_threads.release()
        result.exception()  # If the caller has left, asyncio would log it as never retrieved.


def parsing_thread() -> BoundedThreads:
    """For a front. Each further thread would only take turns with the event loop at the interpreter."""
    return BoundedThreads("parsing", 1, MAX_BACKLOG_BYTES, inline_bytes=32 * 1024)
