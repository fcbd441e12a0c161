"""A drafter inside the worker's process, which the worker calls with no RPC."""

import asyncio
import queue
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from itertools import chain
from typing import Any, NoReturn, Protocol

from tercet.v1 import drafter_pb2
from tercet_worker.spec_decode.link import DrafterLink
from tercet_worker.spec_decode.session import Session

# Steps stopped waiting long before this. It only decides when the drafter is reported as not live.
_HUNG_SECONDS = 30.0
# A restart allocates the drafter's KV pool, so the delay doubles while it keeps failing.
_FIRST_RESTART_SECONDS, _MAX_RESTART_SECONDS = 0.25, 30.0


class MethodSession(Protocol):
    def propose(self, batch: drafter_pb2.DraftBatch) -> list[Sequence[int]]: ...

    def close(self) -> None: ...


class Method(Protocol):
    """What the worker uses of `tercet_drafter`'s methods. Roles never import each other."""

    description: str
    memory_bytes: int  # Its weights and its KV pool, counted as `Meshes.footprint` does.

    def info(self) -> drafter_pb2.DrafterInfo: ...

    def open(self, target: drafter_pb2.Target) -> MethodSession: ...

    def restart(self) -> None: ...


class OwnDrafter:
    """Calls a method on a thread of its own, so that one that hangs stops no step and no heartbeat."""

    def __init__(self, method: Method) -> None:
        self.method = method
        self.is_busy = False
        self._calls: queue.SimpleQueue[tuple[Callable[[], Any], asyncio.Future[Any]]] = queue.SimpleQueue()
        # An executor's thread would cost more for each call, and the process would wait for it as it exits.
        threading.Thread(target=self._run_calls, name="drafter", daemon=True).start()

    def submit[T](self, call: Callable[[], T]) -> asyncio.Future[T]:
        """Queue a call behind all earlier ones. It runs even if its future is cancelled."""
        future = asyncio.get_running_loop().create_future()
        self._calls.put((call, future))
        return future

    def _run_calls(self) -> NoReturn:
        while True:
            call, future = self._calls.get()
            self.is_busy = True
            try:
                settle = partial(future.set_result, call())
            except Exception as error:
                settle = partial(future.set_exception, error)
            self.is_busy = False
            with suppress(RuntimeError):  # The loop has closed.
                future.get_loop().call_soon_threadsafe(_unless_cancelled, future, settle)


class OwnLink(DrafterLink):
    is_shared = False

    def __init__(self, drafter: OwnDrafter, target: drafter_pb2.Target) -> None:
        super().__init__("the worker's own drafter")
        self._drafter = drafter
        self._target = target
        self._restart_seconds = _FIRST_RESTART_SECONDS
        self._is_hung = False

    @property
    def is_live(self) -> bool:
        return super().is_live and not self._is_hung

    async def keep_open(self) -> NoReturn:
        has_failed = False
        while True:
            try:
                if has_failed:
                    await self._call(self._drafter.method.restart)
                await self._serve_session()
            except Exception as error:
                self._lose(f"it raised {type(error).__name__}: {error}", error=error)
            has_failed = True
            await asyncio.sleep(self._restart_seconds)
            self._restart_seconds = min(2 * self._restart_seconds, _MAX_RESTART_SECONDS)

    async def _serve_session(self) -> NoReturn:
        method = self._drafter.method
        info = await self._call(method.info)
        opened = await self._call(partial(method.open, self._target))
        info.ClearField("compilations")  # The worker's own count includes them.
        self.session = session = Session(info, self._target.vocab_size)
        self.detail = detail = f"{info.method}, inside the worker"
        try:
            while True:
                request = await session.next_request()
                session.receive(await self._call(partial(_propose, opened, request.batch)))
                self.detail, self._last_warning, self._restart_seconds = detail, "", _FIRST_RESTART_SECONDS
        finally:
            self._drafter.submit(opened.close)

    async def _call[T](self, call: Callable[[], T]) -> T:
        """Wait for as long as the call takes: a draft model may be reading a long prompt."""
        answer = self._drafter.submit(call)
        timer = asyncio.get_running_loop().call_later(_HUNG_SECONDS, self._report_hung)
        try:
            return await answer
        finally:
            timer.cancel()
            self._is_hung = False

    def _report_hung(self) -> None:
        self._is_hung = True
        self._report(f"it has not answered for {_HUNG_SECONDS:g} s")


def _propose(session: MethodSession, batch: drafter_pb2.DraftBatch) -> drafter_pb2.Proposals:
    """Return the drafts as a remote drafter would, so that they meet the same checks."""
    drafts = session.propose(batch)
    return drafter_pb2.Proposals(counts=map(len, drafts), token_ids=chain.from_iterable(drafts))


def _unless_cancelled(future: asyncio.Future[Any], settle: Callable[[], None]) -> None:
    if not future.cancelled():
        settle()
