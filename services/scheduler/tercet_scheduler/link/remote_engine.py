"""The engine, as a front in another process reaches it."""

from collections.abc import Sequence

from tercet.v1 import front_pb2
from tercet.v1 import inference_pb2 as pb
from tercet_scheduler.engine.interface import (
    EngineOutput,
    EngineRequest,
    Failure,
    OnOutput,
    ServedModel,
    TokenOutput,
    UpdateResult,
)
from tercet_scheduler.errors import Reason, RequestError, no_worker_yet, shutting_down
from tercet_scheduler.link.output_messages import decode_model
from tercet_scheduler.link.request_messages import encode_requests
from tercet_scheduler.link.scheduler_link import SchedulerLink, no_scheduler


class RemoteEngine:
    """Implements `EngineClient`. When the link ends, every open request fails, and may be sent again."""

    _on_output: OnOutput

    def __init__(self, link: SchedulerLink) -> None:
        self._link = link
        self._model: ServedModel | None = None
        self._open_ids: set[int] = set()
        link.on_output = self._receive
        link.on_state.append(self._follow_state)

    def connect(self, on_output: OnOutput) -> None:
        self._on_output = on_output

    def served_model(self) -> ServedModel:
        """Every request begins with this, so it also refuses them while the scheduler cannot serve."""
        if self._link.state.is_closing:
            raise shutting_down()
        if not self._link.is_joined:
            raise no_scheduler()
        if self._model is None:
            raise no_worker_yet()
        return self._model

    async def add_requests(self, requests: Sequence[EngineRequest]) -> str:
        call, request_ids = (
            front_pb2.SchedulerCall(),
            [each.request_id for each in requests if not each.check_only],
        )
        encode_requests(requests, call.add_requests)
        self._open_ids.update(request_ids)
        try:
            return (await self._link.call(call)).weight_version
        except BaseException:
            for request_id in request_ids:  # A cancellation may come too late to keep them from the queue.
                self.abort(request_id)
            raise

    def abort(self, request_id: int) -> None:
        if request_id in self._open_ids:
            self._open_ids.remove(request_id)
            self._link.abort(request_id)

    def fail_all(self, error: RequestError) -> None:
        """End this front's requests, and no other's."""
        for request_id in list(self._open_ids):
            if request_id in self._open_ids:  # One choice's failure aborts the others of its request.
                self.abort(request_id)
                self._on_output(Failure(request_id, error))

    async def update_weights(self, path: str, label: str, *, aborts_requests: bool) -> UpdateResult:
        update = pb.UpdateWeightsFromDiskRequest(
            model_path=path, weight_version=label, abort_all_requests=aborts_requests
        )
        reply = await self._link.call(front_pb2.SchedulerCall(update_weights=update))
        return UpdateResult(*(getattr(reply.updated_weights, name) for name in UpdateResult._fields))

    async def pause(self, *, aborts_requests: bool) -> None:
        mode = pb.PAUSE_MODE_ABORT if aborts_requests else pb.PAUSE_MODE_WAIT
        await self._link.call(front_pb2.SchedulerCall(pause=pb.PauseRequest(mode=mode)))

    async def resume(self) -> None:
        await self._link.call(front_pb2.SchedulerCall(resume=pb.ResumeRequest()))

    async def reset_prefix_cache(self) -> None:
        await self._link.call(front_pb2.SchedulerCall(reset_prefix_cache=pb.ResetPrefixCacheRequest()))

    def _receive(self, output: EngineOutput) -> None:
        if output.finished if isinstance(output, TokenOutput) else isinstance(output, Failure):
            self._open_ids.discard(output.request_id)
        self._on_output(output)

    def _follow_state(self) -> None:
        if self._link.is_joined:
            state = self._link.state
            self._model = decode_model(state.model) if state.HasField("model") else None
        else:
            cause = "the front lost its scheduler before the request finished"
            self.fail_all(RequestError(Reason.UNAVAILABLE, cause))
