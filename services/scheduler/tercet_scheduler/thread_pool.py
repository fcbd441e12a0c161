"""Runs slow work off the event loop, on a bounded number of threads that tenants share fairly."""

import asyncio
import itertools
import time
from collections import Counter
from collections.abc import Awaitable, Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from tercet_scheduler.tenant_shares import ONLY_TENANT

# Work on a large input takes many times its size in memory, so only one thread at a time does any.
_LARGE_INPUT_BYTES = 1024 * 1024
_SLICE_SECONDS = 0.002
INLINE_PARSING_BYTES = 32 * 1024


class FairThreadPool:
    """Serves tenants round-robin. Within a tenant, the smallest and the oldest call alternate."""

    def __init__(self, activity: str, num_threads: int, *, inline_bytes: int = 0) -> None:
        """Work on fewer than `inline_bytes` of input runs on the loop, where it costs less than a thread."""
        self._executor = ThreadPoolExecutor(num_threads, thread_name_prefix=activity)
        self._inline_bytes = inline_bytes
        self._num_idle = num_threads
        self._runs_large_input = False
        self._turn_numbers = itertools.count(1)
        self._last_turn: Counter[int] = Counter()  # By tenant.
        self._num_turns: Counter[int] = Counter()
        # Calls wait here, since the executor's own queue would keep the input of a cancelled one.
        self._waiting: dict[asyncio.Event, tuple[int, int]] = {}  # Tenant and input size, oldest first.

    async def run[T](
        self,
        work: Callable[[], T],
        input_bytes: int,
        on_thread: Callable[[], Awaitable[None]] | None = None,
        *,
        tenant: int = ONLY_TENANT,
    ) -> T:
        """Run `work` on a thread. Cancelling drops it if it has not begun, and otherwise lets it end.

        `on_thread` is awaited on the loop once the work has a thread, and may raise to keep it from running.
        """
        if input_bytes < self._inline_bytes:
            return work()
        await self._wait_for_thread(tenant, input_bytes)
        try:
            if on_thread:
                await on_thread()
        except BaseException:
            self._release_thread(input_bytes)
            raise
        result = asyncio.get_running_loop().run_in_executor(self._executor, work)
        result.add_done_callback(partial(self._finish, input_bytes))
        try:
            return await asyncio.shield(result)
        finally:
            del result  # Its exception refers to this frame, and the cycle would keep the input.

    async def run_in_slices(self, steps: Iterator[None], input_bytes: int, tenant: int) -> None:
        """Exhaust an iterator that holds the GIL, in slices between which the loop and other work run."""

        def run_slice() -> bool:
            end = time.monotonic() + _SLICE_SECONDS
            return any(time.monotonic() > end for _ in steps)

        while await self.run(run_slice, input_bytes, tenant=tenant):
            pass

    async def _wait_for_thread(self, tenant: int, input_bytes: int) -> None:
        has_thread = asyncio.Event()
        self._waiting[has_thread] = tenant, input_bytes
        self._assign_threads()
        try:
            await has_thread.wait()
        except asyncio.CancelledError:
            if self._waiting.pop(has_thread, None) is None:
                self._release_thread(input_bytes)
            raise

    def _assign_threads(self) -> None:
        waiting = self._waiting
        while self._num_idle:
            ready: dict[int, list[asyncio.Event]] = {}  # By tenant.
            for call, (tenant, size) in waiting.items():
                if size < _LARGE_INPUT_BYTES or not self._runs_large_input:
                    ready.setdefault(tenant, []).append(call)
            if not ready:
                return
            tenant = min(ready, key=self._last_turn.__getitem__)
            calls = ready[tenant]
            call = min(calls, key=waiting.__getitem__) if self._num_turns[tenant] % 2 else calls[0]
            self._num_turns[tenant] += 1
            self._last_turn[tenant] = next(self._turn_numbers)
            self._runs_large_input |= waiting.pop(call)[1] >= _LARGE_INPUT_BYTES
            self._num_idle -= 1
            call.set()

    def _finish[T](self, input_bytes: int, result: asyncio.Future[T]) -> None:
        self._release_thread(input_bytes)
        result.exception()  # If the caller has left, asyncio would log it as never retrieved.

    def _release_thread(self, input_bytes: int) -> None:
        self._num_idle += 1
        if input_bytes >= _LARGE_INPUT_BYTES:
            self._runs_large_input = False
        self._assign_threads()


def parsing_thread() -> FairThreadPool:
    """Create a server's thread for parsing. More threads would only compete with the loop for the GIL."""
    return FairThreadPool("parsing", 1, inline_bytes=INLINE_PARSING_BYTES)
