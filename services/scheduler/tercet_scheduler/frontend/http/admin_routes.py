"""The HTTP routes for trainers, with the paths and replies that SGLang and vLLM give them."""

from collections.abc import Awaitable, Callable
from typing import Annotated, Any, Literal, NotRequired, TypedDict

import orjson
from starlette.requests import Request
from starlette.responses import Response

from tercet.v1 import inference_pb2 as pb
from tercet_common import flag_types
from tercet_scheduler.admin import Admin
from tercet_scheduler.errors import Reason, RequestError, bad_field, quoted
from tercet_scheduler.frontend.http.body_fields import Body, Ignored, Unsupported
from tercet_scheduler.frontend.http.body_reader import BodyReader
from tercet_scheduler.frontend.http.errors import HttpError

UPDATE_PATH = "/update_weights_from_disk"
# The routes by which vLLM and SGLang take tensors straight from the GPUs of a trainer.
GPU_TRANSFER_PATHS = (
    "/init_weight_transfer_engine",
    "/shutdown_weight_transfer_engine",
    "/start_weight_update",
    "/start_draft_weight_update",
    "/update_weights",
    "/finish_weight_update",
    "/collective_rpc",
    "/init_weights_update_group",
    "/update_weights_from_distributed",
    "/update_weights_from_tensor",
)

_PAUSE_MODES = {"abort": pb.PAUSE_MODE_ABORT, "wait": pb.PAUSE_MODE_WAIT}


class UpdateWeightsRequest(Body):
    model_path: str
    weight_version: str | int | None = None
    abort_all_requests: bool | None = None
    load_format: Literal["auto", "safetensors"] | None = None

    recapture_cuda_graph: Ignored = None
    token_step: Ignored = None
    torch_empty_cache: Ignored = None

    flush_cache: Annotated[Any, Unsupported(True)] = None
    is_async: Annotated[Any, Unsupported(False)] = None
    keep_pause: Annotated[Any, Unsupported(False)] = None

    def to_proto(self) -> pb.UpdateWeightsFromDiskRequest:
        return pb.UpdateWeightsFromDiskRequest(
            model_path=self.model_path,
            weight_version="" if self.weight_version is None else str(self.weight_version),
            abort_all_requests=bool(self.abort_all_requests),
        )


class WeightsUpdated(TypedDict):
    success: bool
    message: str
    num_paused_requests: int
    weight_version: NotRequired[str]
    load_seconds: NotRequired[float]
    wait_seconds: NotRequired[float]


class PauseChanged(TypedDict):
    status: Literal["paused", "resumed"]


class PauseState(TypedDict):
    is_paused: bool


class CacheReset(TypedDict):
    success: bool


class WeightInfo(TypedDict):
    weight_version: str


def update_error_reply(error: HttpError) -> WeightsUpdated:
    return WeightsUpdated(success=False, message=error.safe_message, num_paused_requests=0)


class AdminRoutes:
    """Docstrings of the public methods describe the routes in /openapi.json."""

    def __init__(
        self, admin: Admin, status: Callable[[], Awaitable[pb.GetStatusResponse]], reader: BodyReader
    ) -> None:
        self._admin = admin
        self._status = status
        self._read = reader.read

    async def update_weights_from_disk(self, request: Request) -> Response:
        """Loads new weights from within --weights-dir into every worker, and answers once they serve."""
        self._authorize(request)
        proto, _ = await self._read(request, UpdateWeightsRequest, lambda body: (body.to_proto(), None))
        result = await self._admin.update_weights(proto)
        return _json(
            WeightsUpdated(
                success=True,
                message=f"The cell's weights are now {result.weight_version}.",
                num_paused_requests=result.num_paused_requests,
                weight_version=result.weight_version,
                load_seconds=result.load_seconds,
                wait_seconds=result.wait_seconds,
            )
        )

    async def pause(self, request: Request) -> Response:
        """Refuses new requests until /resume. Open ones are aborted or, with ?mode=wait, waited for."""
        self._authorize(request)
        if (mode := request.query_params.get("mode", "abort")) not in _PAUSE_MODES:
            why = ": a reply that was kept across an update would mix two versions" if mode == "keep" else ""
            raise bad_field("mode", f"is {quoted(mode)}, but only abort and wait are supported{why}")
        try:
            clear_cache = flag_types.boolean.parse(request.query_params.get("clear_cache", "true"))
        except ValueError:
            raise bad_field("clear_cache", "must be true or false") from None
        await self._admin.pause(pb.PauseRequest(mode=_PAUSE_MODES[mode], clear_cache=clear_cache))
        return _json(PauseChanged(status="paused"))

    async def resume(self, request: Request) -> Response:
        """Takes requests again after /pause."""
        self._authorize(request)
        await self._admin.resume(pb.ResumeRequest())
        return _json(PauseChanged(status="resumed"))

    async def is_paused(self, request: Request) -> Response:
        """Tells whether the cell is paused."""
        self._authorize(request)
        return _json(PauseState(is_paused=(await self._status()).paused))

    async def reset_prefix_cache(self, request: Request) -> Response:
        """No later request reads a prefix or an image that was cached before this."""
        self._authorize(request)
        await self._admin.reset_prefix_cache(pb.ResetPrefixCacheRequest())
        return _json(CacheReset(success=True))

    async def weight_info(self, request: Request) -> Response:
        """Names the version of the weights that a new request would get."""
        self._authorize(request)
        return _json(WeightInfo(weight_version=(await self._status()).weight_version))

    async def refuse_gpu_transfer(self, request: Request) -> Response:
        message = (
            f"{request.url.path} needs NCCL or CUDA, which Tercet does not use. Save the weights within "
            "--weights-dir and call POST /update_weights_from_disk, as docs/reinforcement-learning.md shows"
        )
        raise RequestError(Reason.INVALID, message)

    def _authorize(self, request: Request) -> None:
        self._admin.authorize(request.headers.get("authorization", ""))


def _json(reply: object) -> Response:
    return Response(orjson.dumps(reply), media_type="application/json")
