"""A step stream's messages about weights."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from concurrent.futures import Future
from functools import partial

from tercet.v1 import worker_pb2
from tercet_worker.errors import ProtocolError
from tercet_worker.inbox import Inbox
from tercet_worker.weight_updates.reading import NewWeights, OutsideError, WeightsError
from tercet_worker.weight_updates.staging import StagedWeights

logger = logging.getLogger(__name__)


class WeightMessages:
    """Each message takes effect in its place among the plans."""

    def __init__(self, staged: StagedWeights | None, info: worker_pb2.WorkerInfo, inbox: Inbox) -> None:
        """`info` is the replica's own, from which any later scheduler learns of a switch."""
        self._staged = staged
        self._info = info
        self._inbox = inbox
        self._answers: asyncio.Queue[worker_pb2.WeightsStaged] = asyncio.Queue()

    def take(self, request: worker_pb2.StepRequest) -> None:
        if self._staged is None:
            raise ProtocolError("this worker has no --weights-dir")
        match request.WhichOneof("body"):
            case "stage_weights":
                self._inbox.put_action(partial(self._stage, self._staged, request.stage_weights))
            case "switch_weights":
                self._inbox.put_action(partial(self._switch, self._staged, request.switch_weights))
            case _:
                self._inbox.put_action(self._staged.drop)

    async def answer(self, send: Callable[[worker_pb2.StepResponse], Awaitable[None]]) -> None:
        while True:
            await send(worker_pb2.StepResponse(weights_staged=await self._answers.get()))

    def close(self) -> None:
        if self._staged:
            self._staged.drop()

    def _stage(self, staged: StagedWeights, stage: worker_pb2.StageWeights) -> None:
        def report(load: Future[NewWeights]) -> None:
            if not (load.cancelled() or loop.is_closed()):
                loop.call_soon_threadsafe(self._answers.put_nowait, _answer(stage, load))

        loop = asyncio.get_running_loop()
        staged.stage(stage.path).add_done_callback(report)

    def _switch(self, staged: StagedWeights, switch: worker_pb2.SwitchWeights) -> None:
        if staged.fingerprint != switch.fingerprint:
            raise ProtocolError(f"no weights with the fingerprint {switch.fingerprint} are staged")
        staged.switch()
        self._info.weights_fingerprint = switch.fingerprint
        self._info.last_update.CopyFrom(switch.update)
        logger.info("Switched to the weights %s, from %r", switch.fingerprint, switch.update.path)


def _answer(stage: worker_pb2.StageWeights, load: Future[NewWeights]) -> worker_pb2.WeightsStaged:
    if (error := load.exception()) is None:
        path, fingerprint, _ = load.result()
        return worker_pb2.WeightsStaged(load_id=stage.load_id, fingerprint=fingerprint, path=path)
    cause = str(error) if isinstance(error, WeightsError) else repr(error)
    logger.warning("Not using the weights in %r: %s", stage.path, cause)
    return worker_pb2.WeightsStaged(
        load_id=stage.load_id,
        error=cause.encode(errors="replace").decode(),  # It may quote a file's name, which need not be UTF-8.
        is_outside=isinstance(error, OutsideError),
    )
