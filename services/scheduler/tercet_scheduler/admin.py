"""The calls of a trainer, for any API: new weights, pausing, and emptying the prefix cache."""

import re

from tercet.v1 import inference_pb2 as pb
from tercet_common.bearer_keys import BearerKeys
from tercet_scheduler.engine.interface import EngineClient
from tercet_scheduler.errors import Reason, RequestError, bad_field
from tercet_scheduler.input_processing.validation import check_size

_MAX_PATH_CHARS = 4096
_LABEL = re.compile(r"[\w.:+-]{0,64}", re.ASCII)  # It goes into a header and a metric's label.


class Admin:
    """A frontend calls `authorize` before any other method."""

    def __init__(self, engine: EngineClient, admin_key: str | None) -> None:
        self._engine = engine
        self._key = BearerKeys([admin_key] if admin_key else [])

    def authorize(self, authorization: str) -> None:
        if not self._key:
            raise RequestError(
                Reason.FORBIDDEN, "this call is off unless the cell is started with --admin-key"
            )
        if self._key.find(authorization) is None:
            message = "this call needs the cell's --admin-key, as `Authorization: Bearer KEY`"
            raise RequestError(Reason.FORBIDDEN, message)

    async def update_weights(
        self, request: pb.UpdateWeightsFromDiskRequest
    ) -> pb.UpdateWeightsFromDiskResponse:
        check_size("model_path", len(request.model_path), _MAX_PATH_CHARS, "characters")
        if not request.model_path or "\0" in request.model_path:
            raise bad_field("model_path", "must name a folder within --weights-dir")
        if not _LABEL.fullmatch(request.weight_version):
            raise bad_field("weight_version", "may have up to 64 letters, digits and the marks _ . : + -")
        if not self._engine.served_model().takes_new_weights:
            message = "the weights cannot be updated unless the workers are started with --weights-dir"
            raise RequestError(Reason.FORBIDDEN, message)
        result = await self._engine.update_weights(
            request.model_path, request.weight_version, aborts_requests=request.abort_all_requests
        )
        return pb.UpdateWeightsFromDiskResponse(**result._asdict())

    async def pause(self, request: pb.PauseRequest) -> pb.PauseResponse:
        if request.mode not in pb.PauseMode.values():
            raise bad_field("mode", f"is {request.mode}, which is not a PauseMode")
        await self._engine.pause(aborts_requests=request.mode != pb.PAUSE_MODE_WAIT)
        if request.clear_cache or not request.HasField("clear_cache"):
            await self._engine.reset_prefix_cache()
        return pb.PauseResponse()

    async def resume(self, request: pb.ResumeRequest) -> pb.ResumeResponse:
        await self._engine.resume()
        return pb.ResumeResponse()

    async def reset_prefix_cache(self, request: pb.ResetPrefixCacheRequest) -> pb.ResetPrefixCacheResponse:
        await self._engine.reset_prefix_cache()
        return pb.ResetPrefixCacheResponse()
