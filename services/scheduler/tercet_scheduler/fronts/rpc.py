"""tercet.v1.InferenceService over gRPC."""

import itertools
import logging
from collections.abc import Awaitable, Callable, Iterator
from functools import partial
from typing import Any, NoReturn

import grpc
from google.protobuf.message import DecodeError, Message
from google.protobuf.unknown_fields import UnknownFieldSet
from google.rpc import error_details_pb2, status_pb2

from tercet.v1 import inference_pb2 as pb
from tercet_scheduler.fronts.turns import Turns
from tercet_scheduler.refusal import RETRY_SECONDS, Reason, Refusal, internal, invalid
from tercet_scheduler.service import Generation, Service
from tercet_scheduler.threads import parsing_thread

logger = logging.getLogger(__name__)

type Context = grpc.aio.ServicerContext[Any, Any]
type _Handler[T] = Callable[[Context], Awaitable[T]]

SERVICE_NAME = pb.DESCRIPTOR.services_by_name["InferenceService"].full_name

_CODES = {
    Reason.INVALID: grpc.StatusCode.INVALID_ARGUMENT,
    Reason.NOT_FOUND: grpc.StatusCode.NOT_FOUND,
    Reason.FORBIDDEN: grpc.StatusCode.PERMISSION_DENIED,
    Reason.OVERLOADED: grpc.StatusCode.RESOURCE_EXHAUSTED,
    Reason.UNAVAILABLE: grpc.StatusCode.UNAVAILABLE,
    Reason.ABORTED: grpc.StatusCode.ABORTED,
    Reason.INTERNAL: grpc.StatusCode.INTERNAL,
}

# Clients drop trailers past 8 KiB. These hold the text three times, once percent-encoded.
_MAX_TRAILER_TEXT_BYTES = 800
# Looking for an unknown field runs in Python, and a request can hold millions of empty messages.
_MAX_MESSAGES_SEARCHED = 1000


class RpcFront:
    """gRPC cancels a handler when its call is cancelled or late, which closes its generation.

    Handlers read their own request, as if it were a stream, which is the same on the wire. The generated ones
    would all read at once, parse on the event loop, and answer UNKNOWN if that fails.
    """

    def __init__(self, service: Service, status: Callable[[], pb.GetStatusResponse]) -> None:
        self._service = service
        self._status = status
        self._parser = parsing_thread()
        self._turns = Turns()

    def add_to(self, server: grpc.aio.Server) -> None:
        handlers: dict[str, grpc.RpcMethodHandler[Any, Any]] = {
            "Generate": grpc.stream_unary_rpc_method_handler(_with_status(self._generate)),
            "StreamGenerate": grpc.stream_stream_rpc_method_handler(_with_status(self._stream_generate)),
            "Tokenize": self._unary(pb.TokenizeRequest, self._service.tokenize),
            "Detokenize": self._unary(pb.DetokenizeRequest, self._service.detokenize),
            "GetModelInfo": self._unary(pb.GetModelInfoRequest, self._get_model_info),
            "GetStatus": self._unary(pb.GetStatusRequest, self._get_status),
            "LoadLoraAdapter": self._unary(pb.LoadLoraAdapterRequest, self._load_adapter),
            "UnloadLoraAdapter": self._unary(pb.UnloadLoraAdapterRequest, self._unload_adapter),
        }
        server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler(SERVICE_NAME, handlers)])

    def _unary[M: Message](
        self, kind: type[M], answer: Callable[[M], Awaitable[Message]]
    ) -> "grpc.RpcMethodHandler[Any, Any]":
        async def handle(context: Context) -> bytes:
            return (await answer(await self._read(kind, context))).SerializeToString()

        return grpc.stream_unary_rpc_method_handler(_with_status(handle))

    async def _generate(self, context: Context) -> bytes:
        with await self._start(await self._read(pb.GenerateRequest, context), context) as generation:
            return (await generation.collect()).SerializeToString()

    async def _stream_generate(self, context: Context) -> None:
        # Not a generator: one that is cancelled at a `yield` keeps its blocks until it is collected.
        wrapper = await self._read(pb.StreamGenerateRequest, context)
        with await self._start(wrapper.request, context) as generation:
            response = pb.StreamGenerateResponse(
                request_id=generation.request_id, model=generation.model, seed=generation.seed
            )
            async for choices in generation:
                response.choices.extend(choices)
                if generation.finished:
                    response.usage.CopyFrom(generation.usage)
                    response.timing.CopyFrom(generation.timing())
                await context.write(response.SerializeToString())
                response = pb.StreamGenerateResponse()

    async def _start(self, request: pb.GenerateRequest, context: Context) -> Generation:
        headers = {key: value for key, value in context.invocation_metadata() or () if isinstance(value, str)}
        request.request_id = request.request_id or headers.get("x-request-id", "")
        return await self._service.generate(request, headers)

    async def _get_model_info(self, request: pb.GetModelInfoRequest) -> pb.GetModelInfoResponse:
        return self._service.model_info()

    async def _get_status(self, request: pb.GetStatusRequest) -> pb.GetStatusResponse:
        return self._status()

    async def _load_adapter(self, request: pb.LoadLoraAdapterRequest) -> pb.LoadLoraAdapterResponse:
        return await self._service.adapters.load(request)

    async def _unload_adapter(self, request: pb.UnloadLoraAdapterRequest) -> pb.UnloadLoraAdapterResponse:
        return await self._service.adapters.unload(request)

    async def _read[M: Message](self, kind: type[M], context: Context) -> M:
        async with self._turns.take():
            if not isinstance(raw := await context.read(), bytes):
                raise invalid("", "the call has no request")
            return await self._parser.run(partial(_parse, kind, raw), len(raw))


def _with_status[T](handler: _Handler[T]) -> Callable[[object, Context], Awaitable[T]]:
    """Turns a handler's failure into its call's status."""

    async def handle(requests: object, context: Context) -> T:
        try:
            return await handler(context)
        except Refusal as refusal:
            failure = refusal.copy()
        except grpc.aio.BaseError:  # A write to a call that has ended.
            raise
        except Exception:
            logger.exception("a call failed")
            failure = internal()
        # gRPC keeps an abort's frames in a cycle, so none of them may hold the request.
        await _abort(context, failure)

    return handle


async def _abort(context: Context, refusal: Refusal) -> NoReturn:
    code, message = _CODES[refusal.reason], _clip(refusal.message)
    status = status_pb2.Status(code=code.value[0], message=message)
    if refusal.field:
        bad_request = error_details_pb2.BadRequest()
        bad_request.field_violations.add(field=_clip(refusal.field), description=message)
        status.details.add().Pack(bad_request)
    hint = []
    if seconds := RETRY_SECONDS.get(refusal.reason):
        status.details.add().Pack(error_details_pb2.RetryInfo(retry_delay={"seconds": seconds}))
        hint = [("grpc-retry-pushback-ms", str(1000 * seconds))]
    await context.abort(code, message, (("grpc-status-details-bin", status.SerializeToString()), *hint))


def _clip(text: str) -> str:
    return text.encode(errors="replace")[:_MAX_TRAILER_TEXT_BYTES].decode(errors="ignore")


def _parse[M: Message](kind: type[M], raw: bytes) -> M:
    try:
        request = kind.FromString(raw)
    except DecodeError:
        cause = "its bytes are malformed, or it has a string that is not UTF-8"
        raise invalid("", f"the request is not a {kind.DESCRIPTOR.full_name}: {cause}") from None
    # Protobuf would skip an option that a newer client has set, and the client would never know.
    size = request.ByteSize()
    request.DiscardUnknownFields()
    if request.ByteSize() < size:
        raise _unknown_field(kind.FromString(raw))
    return request


def _unknown_field(request: Message) -> Refusal:
    for path, message in itertools.islice(_walk(request, ""), _MAX_MESSAGES_SEARCHED):
        if unknown := UnknownFieldSet(message):
            number = unknown[0].field_number
            return invalid(
                f"{path.removeprefix('request.')}{number}",  # A stream names fields as a unary call does.
                f"field {number} of {message.DESCRIPTOR.full_name} is not known to this version of Tercet",
            )
    return invalid("", "the request sets a field that is not known to this version of Tercet")


def _walk(message: Message, path: str) -> Iterator[tuple[str, Message]]:
    """Yields a message and those within it, each with the prefix of its fields' paths."""
    yield path, message
    for field, value in message.ListFields():
        if isinstance(value, Message):
            yield from _walk(value, f"{path}{field.name}.")
        elif field.message_type and not field.message_type.GetOptions().map_entry:
            for index, item in enumerate(value):
                yield from _walk(item, f"{path}{field.name}[{index}].")
