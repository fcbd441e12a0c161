"""One scheduler's step stream, after the handshake: messages in, answers and heartbeats out."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Awaitable, Callable
from concurrent.futures import Executor
from typing import TYPE_CHECKING

from tercet.v1 import worker_pb2
from tercet_worker.errors import DrainTimeoutError, ProtocolError, StepFailedError
from tercet_worker.inbox import Inbox, InboxClosedError

if TYPE_CHECKING:
    from tercet_worker.inputs.image_loader import ImageLoader
    from tercet_worker.kv_transfer.transfers import Transfers
    from tercet_worker.lora.slots import LoraSlots
    from tercet_worker.step_loop import StepLoop
    from tercet_worker.step_output import StepOutput
    from tercet_worker.weight_updates.messages import WeightMessages

type Send = Callable[[worker_pb2.StepResponse], Awaitable[None]]

_DRAINING = worker_pb2.StepResponse(heartbeat=worker_pb2.Heartbeat(draining=True))


class StepStream:
    """Plans are dispatched on the event loop. Only the wait for their outputs needs another thread."""

    def __init__(
        self,
        inbox: Inbox,
        step_loop: "StepLoop",
        transfers: "Transfers",
        adapters: "LoraSlots",
        images: "ImageLoader",
        weights: "WeightMessages",
        collector: Executor,
        info: worker_pb2.WorkerInfo,
        hello: worker_pb2.Hello,
    ) -> None:
        self._inbox = inbox
        self._step_loop = step_loop
        self._transfers = transfers
        self._adapters = adapters
        self._images = images
        self._weights = weights
        self._collector = collector
        self._info = info
        self._heartbeat_seconds = hello.heartbeat_interval_ms / 1000 or None
        # In order: drafts and step outputs, which the steps in flight bound, then an error or None to end.
        self._outbox: asyncio.Queue[worker_pb2.Drafts | Awaitable[StepOutput] | Exception | None] = (
            asyncio.Queue()
        )
        self._writing = asyncio.Lock()  # A call takes one write at a time.
        self._draining = asyncio.Event()
        self._ended = asyncio.Event()

    async def run(self, requests: AsyncIterator[worker_pb2.StepRequest], write: Send) -> None:
        """Serve until the requests end or a drain times out. Queued steps are answered before any error."""

        async def send(response: worker_pb2.StepResponse) -> None:
            async with self._writing:
                await write(response)

        tasks = []
        try:
            await send(worker_pb2.StepResponse(info=self._info))
            work = (
                self._read(requests),
                self._dispatch(),
                self._send_heartbeats(send),
                self._answer_transfers(send),
                _until_call_breaks(self._images.answer, send),
                _until_call_breaks(self._weights.answer, send),
                self._transfers.keep_sweeping(),
                self._step_loop.drafters.keep_linked(),
            )
            tasks = [asyncio.create_task(each) for each in work]
            while (item := await self._outbox.get()) is not None and not isinstance(item, Exception):
                if isinstance(item, worker_pb2.Drafts):
                    await send(worker_pb2.StepResponse(drafts=item))
                else:
                    await send(await self._answer(item))
            await self._writing.acquire()  # The status must not overtake a write.
            if item is not None:
                raise item
        finally:
            self._ended.set()
            for task in tasks:
                task.cancel()
            self._transfers.close()
            self._images.close()
            self._weights.close()

    async def drain(self, seconds: float) -> None:
        """Tell the scheduler that the worker is stopping, and wait `seconds` for it to close the stream."""
        self._draining.set()
        try:
            await asyncio.wait_for(self._ended.wait(), seconds)
        except TimeoutError:
            self._outbox.put_nowait(DrainTimeoutError())

    async def _send_heartbeats(self, send: Send) -> None:
        """Send heartbeats. Each is made only once the last is written, so none pile up."""
        # The reader reports a broken call.
        with contextlib.suppress(Exception):
            while not self._draining.is_set():
                try:
                    await asyncio.wait_for(self._draining.wait(), self._heartbeat_seconds)
                except TimeoutError:
                    heartbeat = worker_pb2.Heartbeat(
                        drafters=self._step_loop.drafters.states(),
                        staging_blocks_used=self._transfers.num_staged_blocks,
                    )
                    await send(worker_pb2.StepResponse(heartbeat=heartbeat))
            await send(_DRAINING)
            while self._heartbeat_seconds:
                await asyncio.sleep(self._heartbeat_seconds)
                await send(_DRAINING)

    async def _answer_transfers(self, send: Send) -> None:
        with contextlib.suppress(Exception):  # The reader reports a broken call.
            self._fail(await self._transfers.answer(send))

    async def _read(self, requests: AsyncIterator[worker_pb2.StepRequest]) -> None:
        try:
            async for request in requests:
                self._route(request)
        except ProtocolError as error:
            self._inbox.close(error)
        except Exception as error:  # The call itself broke, which is no fault of the device.
            self._outbox.put_nowait(error)
        else:
            self._inbox.close(InboxClosedError())

    def _route(self, request: worker_pb2.StepRequest) -> None:
        match request.WhichOneof("body"):
            case "plan":
                self._images.claim(request.plan)
                self._inbox.put_plan(request.plan)
            case "masks":
                self._inbox.put_masks(request.masks)
            case "offer":
                self._transfers.offer(request.offer)
            case "pull":
                self._transfers.pull(request.pull)
            case "end_transfer":
                self._transfers.end(request.end_transfer)
            case "save":
                self._transfers.save(request.save)
            case "touch":
                self._transfers.tiers.touch(request.touch)
            case "open_tiers":
                self._transfers.tiers.open(request.open_tiers)
            case "adapter_part":
                self._adapters.add_part(request.adapter_part)
            case "fill_slot":
                self._adapters.fill(request.fill_slot)
            case "load_image":
                self._images.load(request.load_image)
            case "drop_image":
                self._images.drop(request.drop_image.image_id)
            case "stage_weights" | "switch_weights" | "drop_weights":
                self._weights.take(request)
            case _:
                raise ProtocolError(
                    "only plans, masks, transfers, adapters, images and weights may follow Hello"
                )

    async def _dispatch(self) -> None:
        loop = asyncio.get_running_loop()
        try:
            async for item in self._step_loop.run(self._inbox):
                if isinstance(item, worker_pb2.Drafts):
                    self._outbox.put_nowait(item)
                else:
                    self._outbox.put_nowait(
                        loop.run_in_executor(self._collector, self._step_loop.collect, item)
                    )
        except InboxClosedError:
            self._outbox.put_nowait(None)
        except ProtocolError as error:
            self._outbox.put_nowait(error)
        except Exception as error:
            self._fail(error)

    def _fail(self, error: BaseException) -> None:
        failure = StepFailedError(error)
        failure.__cause__ = error
        self._outbox.put_nowait(failure)

    async def _answer(self, collecting: Awaitable["StepOutput"]) -> worker_pb2.StepResponse:
        try:
            output = await collecting
        except Exception as error:
            raise StepFailedError(error) from error
        self._inbox.mark_answered()
        return self._step_loop.apply(output)


async def _until_call_breaks(answer: Callable[[Send], Awaitable[None]], send: Send) -> None:
    with contextlib.suppress(Exception):  # The reader reports a broken call.
        await answer(send)
