"""tercet.v1.InferenceService over gRPC."""

import contextlib
import itertools
from collections.abc import AsyncIterator, Callable, Iterator
from typing import Any

import grpc
from google.protobuf.message import Message
from google.protobuf.unknown_fields import UnknownFieldSet
from google.rpc import error_details_pb2, status_pb2

from tercet.v1 import inference_pb2 as pb
from tercet.v1 import inference_pb2_grpc
from tercet_scheduler.refusal import Reason, Refusal, invalid
from tercet_scheduler.service import Service

type Context = grpc.aio.ServicerContext[Any, Any]

_CODES = {
    Reason.INVALID: grpc.StatusCode.INVALID_ARGUMENT,
    Reason.NOT_FOUND: grpc.StatusCode.NOT_FOUND,
    Reason.OVERLOADED: grpc.StatusCode.RESOURCE_EXHAUSTED,
    Reason.UNAVAILABLE: grpc.StatusCode.UNAVAILABLE,
    Reason.INTERNAL: grpc.StatusCode.INTERNAL,
}

# Clients drop trailers past 8 KiB. These hold the text three times, once percent-encoded.
_MAX_TRAILER_TEXT_BYTES = 800
# Looking for an unknown field runs in Python, and a request can hold millions of empty messages.
_MAX_MESSAGES_SEARCHED = 1000


class InferenceServicer(inference_pb2_grpc.InferenceServiceServicer):
    """gRPC cancels a handler when its call is cancelled or late, which closes its generation."""

    def __init__(self, service: Service, status: Callable[[], pb.GetStatusResponse]) -> None:
        self._service = service
        self._status = status

    async def Generate(self, request: pb.GenerateRequest, context: Context) -> pb.GenerateResponse:
        async with _refusals_as_status(context):
            _refuse_unknown_fields(request)
            with await self._service.generate(request) as generation:
                return await generation.collect()

    async def StreamGenerate(  # type: ignore[override]
        self, request: pb.StreamGenerateRequest, context: Context
    ) -> None:
        # Not a generator: one that is cancelled at a `yield` keeps its blocks until it is collected.
        async with _refusals_as_status(context):
            _refuse_unknown_fields(request.request)
            _refuse_unknown_fields(request)
            with await self._service.generate(request.request) as generation:
                response = pb.StreamGenerateResponse(
                    request_id=generation.request_id, model=generation.model, seed=generation.seed
                )
                async for choices in generation:
                    response.choices.extend(choices)
                    if generation.finished:
                        response.usage.CopyFrom(generation.usage)
                    await context.write(response)
                    response = pb.StreamGenerateResponse()

    async def Tokenize(self, request: pb.TokenizeRequest, context: Context) -> pb.TokenizeResponse:
        async with _refusals_as_status(context):
            _refuse_unknown_fields(request)
            return await self._service.tokenize(request)

    async def Detokenize(self, request: pb.DetokenizeRequest, context: Context) -> pb.DetokenizeResponse:
        async with _refusals_as_status(context):
            _refuse_unknown_fields(request)
            return await self._service.detokenize(request)

    async def GetModelInfo(
        self, request: pb.GetModelInfoRequest, context: Context
    ) -> pb.GetModelInfoResponse:
        async with _refusals_as_status(context):
            _refuse_unknown_fields(request)
            return self._service.model_info()

    async def GetStatus(self, request: pb.GetStatusRequest, context: Context) -> pb.GetStatusResponse:
        async with _refusals_as_status(context):
            _refuse_unknown_fields(request)
            return self._status()


@contextlib.asynccontextmanager
async def _refusals_as_status(context: Context) -> AsyncIterator[None]:
    try:
        yield
    except Refusal as refusal:
        code, message = _CODES[refusal.reason], _clip(refusal.message)
        status = status_pb2.Status(code=code.value[0], message=message)
        if refusal.field:
            bad_request = error_details_pb2.BadRequest()
            bad_request.field_violations.add(field=_clip(refusal.field), description=message)
            status.details.add().Pack(bad_request)
        await context.abort(code, message, (("grpc-status-details-bin", status.SerializeToString()),))


def _clip(text: str) -> str:
    return text.encode(errors="replace")[:_MAX_TRAILER_TEXT_BYTES].decode(errors="ignore")


def _refuse_unknown_fields(request: Message) -> None:
    """Protobuf would skip an option that a newer client has set, and the client would never know."""
    sent = request.SerializeToString()
    request.DiscardUnknownFields()
    if request.ByteSize() == len(sent):
        return
    for path, message in itertools.islice(_walk(request.FromString(sent), ""), _MAX_MESSAGES_SEARCHED):
        if unknown := UnknownFieldSet(message):
            number = unknown[0].field_number
            raise invalid(
                f"{path}{number}",
                f"field {number} of {message.DESCRIPTOR.full_name} is not known to this version of Tercet",
            )
    raise invalid("", "the request sets a field that is not known to this version of Tercet")


def _walk(message: Message, path: str) -> Iterator[tuple[str, Message]]:
    """Yields a message and those within it, each with the prefix of its fields' paths."""
    yield path, message
    for field, value in message.ListFields():
        if isinstance(value, Message):
            yield from _walk(value, f"{path}{field.name}.")
        elif field.message_type and not field.message_type.GetOptions().map_entry:
            for index, item in enumerate(value):
                yield from _walk(item, f"{path}{field.name}[{index}].")
