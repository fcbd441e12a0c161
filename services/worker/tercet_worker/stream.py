"""One scheduler's step stream, after the handshake: plans and masks in, results out."""

import asyncio
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from concurrent.futures import Executor
from typing import TYPE_CHECKING

from tercet.v1 import worker_pb2
from tercet_worker.errors import ProtocolError, StepFailedError
from tercet_worker.inbox import Inbox, InboxClosedError

if TYPE_CHECKING:
    from tercet_worker.pipeline import Pipeline
    from tercet_worker.results import Outcome

# A scheduler with work left sends its next plan far sooner than this after a result.
_IDLE_SECONDS = 0.5


class StepStream:
    """Plans are dispatched on the event loop. Only the wait for their outputs needs another thread."""

    def __init__(self, pipeline: "Pipeline", collector: Executor, max_steps_in_flight: int) -> None:
        self._pipeline = pipeline
        self._collector = collector
        self._inbox = Inbox(max_steps_in_flight)
        # In order: drafts and outcomes, which the steps in flight bound, then an error or None to end.
        self._outbox: asyncio.Queue[worker_pb2.Drafts | Awaitable[Outcome] | Exception | None] = (
            asyncio.Queue()
        )
        self._last_answer_time = -_IDLE_SECONDS
        self._is_draining = False

    async def run(
        self,
        requests: AsyncIterator[worker_pb2.StepRequest],
        send: Callable[[worker_pb2.StepResponse], Awaitable[None]],
    ) -> None:
        """Ends with the requests, or after `drain`. Steps on the device are answered first, errors or not."""
        work = self._read(requests), self._dispatch(), self._pipeline.keep_drafters_linked()
        tasks = [asyncio.create_task(each) for each in work]
        try:
            while (item := await self._outbox.get()) is not None:
                if isinstance(item, Exception):
                    raise item
                if isinstance(item, worker_pb2.Drafts):
                    await send(worker_pb2.StepResponse(drafts=item))
                else:
                    await send(await self._answer(item))
        finally:
            for task in tasks:
                task.cancel()

    async def drain(self, seconds: float) -> None:
        """Lets the sequences here run on until they finish, time is up, or the scheduler adds another.

        Ending the stream is the only way to refuse a sequence, and the scheduler then moves them all.
        """
        self._is_draining = True
        deadline = time.monotonic() + seconds
        while (now := time.monotonic()) < deadline:
            if not self._inbox.num_unanswered and now - self._last_answer_time > _IDLE_SECONDS:
                break
            await asyncio.sleep(_IDLE_SECONDS / 10)
        self._outbox.put_nowait(None)

    async def _read(self, requests: AsyncIterator[worker_pb2.StepRequest]) -> None:
        try:
            async for request in requests:
                if self._is_draining and request.plan.added:
                    break
                self._inbox.put(request)
        except ProtocolError as error:
            self._inbox.close(error)
        except Exception as error:  # The call itself broke, which is no fault of the device.
            self._outbox.put_nowait(error)
        else:
            self._inbox.close(InboxClosedError())

    async def _dispatch(self) -> None:
        loop = asyncio.get_running_loop()
        try:
            async for item in self._pipeline.run(self._inbox):
                if isinstance(item, worker_pb2.Drafts):
                    self._outbox.put_nowait(item)
                else:
                    self._outbox.put_nowait(loop.run_in_executor(self._collector, item.collect))
        except InboxClosedError:
            self._outbox.put_nowait(None)
        except ProtocolError as error:
            self._outbox.put_nowait(error)
        except Exception as error:
            failure = StepFailedError(error)
            failure.__cause__ = error
            self._outbox.put_nowait(failure)

    async def _answer(self, collecting: Awaitable["Outcome"]) -> worker_pb2.StepResponse:
        try:
            outcome = await collecting
        except Exception as error:
            raise StepFailedError(error) from error
        self._inbox.mark_answered()
        self._last_answer_time = time.monotonic()
        return self._pipeline.settle(outcome)
