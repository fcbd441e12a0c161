"""One scheduler's step stream, after the handshake: plans and masks in, results out."""

import asyncio
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from concurrent.futures import Executor
from typing import TYPE_CHECKING

from tercet.v1 import worker_pb2
from tercet_worker.errors import ProtocolError, StepFailedError

if TYPE_CHECKING:
    from tercet_worker.results import StepOutputs
    from tercet_worker.runner import StepRunner

# A scheduler with work left sends its next plan far sooner than this after a result.
_IDLE_SECONDS = 0.5


class StepStream:
    """Plans are dispatched on the event loop. Only the wait for their outputs needs another thread."""

    def __init__(self, runner: "StepRunner", collector: Executor, max_steps_in_flight: int) -> None:
        self._runner = runner
        self._collector = collector
        self._max_steps_in_flight = max_steps_in_flight
        # In order: results to come, which the steps in flight bound, then an error or None to end.
        self._outbox: asyncio.Queue[Awaitable[worker_pb2.StepResponse] | Exception | None] = asyncio.Queue()
        self._num_unanswered = 0
        self._last_answer_time = -_IDLE_SECONDS
        self._is_draining = False

    async def run(
        self,
        requests: AsyncIterator[worker_pb2.StepRequest],
        send: Callable[[worker_pb2.StepResponse], Awaitable[None]],
    ) -> None:
        """Ends with the requests, or after `drain`. Steps on the device are answered first, errors or not."""
        reader = asyncio.create_task(self._read(requests))
        try:
            while (item := await self._outbox.get()) is not None:
                if isinstance(item, Exception):
                    raise item
                try:
                    response = await item
                except Exception as error:
                    raise StepFailedError(error) from error
                self._num_unanswered -= 1
                self._last_answer_time = time.monotonic()
                await send(response)
        finally:
            reader.cancel()

    async def drain(self, seconds: float) -> None:
        """Lets the sequences here run on until they finish, time is up, or the scheduler adds another.

        Ending the stream is the only way to refuse a sequence, and the scheduler then moves them all.
        """
        self._is_draining = True
        deadline = time.monotonic() + seconds
        while (now := time.monotonic()) < deadline:
            if not self._num_unanswered and now - self._last_answer_time > _IDLE_SECONDS:
                break
            await asyncio.sleep(_IDLE_SECONDS / 10)
        self._outbox.put_nowait(None)

    async def _read(self, requests: AsyncIterator[worker_pb2.StepRequest]) -> None:
        loop = asyncio.get_running_loop()
        try:
            async for request in requests:
                if self._is_draining and request.plan.added:
                    break
                for outputs in self._dispatch(request):
                    self._outbox.put_nowait(loop.run_in_executor(self._collector, outputs.collect))
        except Exception as error:
            self._outbox.put_nowait(error)
        else:
            self._outbox.put_nowait(None)

    def _dispatch(self, request: worker_pb2.StepRequest) -> list["StepOutputs"]:
        try:
            match request.WhichOneof("body"):
                case "plan":
                    if self._num_unanswered == self._max_steps_in_flight:
                        raise ProtocolError(f"{self._num_unanswered} plans are already unanswered")
                    self._num_unanswered += 1
                    return self._runner.take_plan(request.plan)
                case "masks":
                    return self._runner.take_masks(request.masks)
            raise ProtocolError("only plans and masks may follow Hello")
        except ProtocolError:
            raise
        except Exception as error:
            raise StepFailedError(error) from error
