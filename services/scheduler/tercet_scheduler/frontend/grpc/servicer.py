"""Implements tercet.v1.InferenceService over gRPC."""

import asyncio
import itertools
from collections.abc import Awaitable, Callable, Iterator
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from typing import Any, NoReturn
from urllib.parse import unquote

import grpc
from google.protobuf.message import DecodeError, Message
from google.protobuf.unknown_fields import UnknownFieldSet
from google.rpc import error_details_pb2, status_pb2

from tercet.v1 import inference_pb2 as pb
from tercet_common.bearer_keys import BearerKeys
from tercet_common.rpc import split_address
from tercet_common.settings import FrontendSettings
from tercet_scheduler import memory_estimates
from tercet_scheduler.errors import RETRY_SECONDS, Reason, RequestError, as_request_error, invalid
from tercet_scheduler.frontend.allowed_origins import AllowedOrigins
from tercet_scheduler.frontend.grpc.pooling_replies import serialized_reply
from tercet_scheduler.frontend.grpc.request_reader import RequestReader
from tercet_scheduler.frontend.grpc.response_writer import ResponseWriter
from tercet_scheduler.frontend.idle_connections import ConnectionTracker, DropCause, Peer, peer_of
from tercet_scheduler.input_processing.pooling.requests import PoolingRequest
from tercet_scheduler.memory_budget import Reservation, Use
from tercet_scheduler.output_processing.generation import Generation
from tercet_scheduler.request_handler import RequestHandler
from tercet_scheduler.tenant_shares import ONLY_TENANT
from tercet_scheduler.thread_pool import parsing_thread

type Context = grpc.aio.ServicerContext[Any, Any]

SERVICE_NAME = pb.DESCRIPTOR.services_by_name["InferenceService"].full_name

_CODES = {
    Reason.INVALID: grpc.StatusCode.INVALID_ARGUMENT,
    Reason.NOT_FOUND: grpc.StatusCode.NOT_FOUND,
    Reason.FORBIDDEN: grpc.StatusCode.PERMISSION_DENIED,
    Reason.TIMED_OUT: grpc.StatusCode.DEADLINE_EXCEEDED,
    Reason.OVERLOADED: grpc.StatusCode.RESOURCE_EXHAUSTED,
    Reason.UNAVAILABLE: grpc.StatusCode.UNAVAILABLE,
    Reason.ABORTED: grpc.StatusCode.ABORTED,
    Reason.INTERNAL: grpc.StatusCode.INTERNAL,
}

# Clients drop trailers past 8 KiB. These hold the text three times, once percent-encoded.
_MAX_TRAILER_TEXT_BYTES = 800
# Looking for an unknown field runs in Python, and a request can hold millions of empty messages.
_MAX_MESSAGES_SEARCHED = 1000


@dataclass
class _Call:
    context: Context
    headers: dict[str, str]
    reservation: Reservation
    is_recorded: bool = False  # The request handler will log and count it, however it ends.


type _Answer = Callable[[_Call, ResponseWriter], Awaitable[None]]


class InferenceServicer:
    """Serves each call. gRPC cancels the handler of a cancelled or late call, which closes its generation.

    Handlers read their own request and write their own reply, as if both were streams, which is the same on
    the wire. The generated ones would all read at once, parse on the event loop, answer UNKNOWN if that
    fails, and leave a reply with gRPC for as long as its client does not read it.
    """

    def __init__(
        self,
        handler: RequestHandler,
        status: Callable[[], Awaitable[pb.GetStatusResponse]],
        settings: FrontendSettings,
        connections: ConnectionTracker,
    ) -> None:
        self._handler = handler
        self._status = status
        self._connections = connections
        self._keys = BearerKeys(settings.api_key, settings.admin_key)
        self._origins = AllowedOrigins(settings.allowed_origins)
        self._client_seconds = settings.client_timeout
        self._uploads = RequestReader(handler.budget, settings.client_timeout)
        self._parser = parsing_thread()

    def add_to(self, server: grpc.aio.Server) -> None:
        admin = self._handler.admin
        answers: dict[str, _Answer] = {
            "Generate": self._generate,
            "StreamGenerate": self._stream_generate,
            "Embed": partial(self._pool, pb.EmbedRequest),
            "Classify": partial(self._pool, pb.ClassifyRequest),
            "Score": partial(self._pool, pb.ScoreRequest),
            "Rerank": partial(self._pool, pb.RerankRequest),
            "Tokenize": self._tokenize,
            "Detokenize": self._detokenize,
            "GetModelInfo": self._unary(pb.GetModelInfoRequest, self._get_model_info),
            "GetStatus": self._unary(pb.GetStatusRequest, self._get_status),
            "LoadLoraAdapter": self._unary(pb.LoadLoraAdapterRequest, self._handler.adapters.load),
            "UnloadLoraAdapter": self._unary(pb.UnloadLoraAdapterRequest, self._handler.adapters.unload),
            "UpdateWeightsFromDisk": self._for_admin(pb.UpdateWeightsFromDiskRequest, admin.update_weights),
            "Pause": self._for_admin(pb.PauseRequest, admin.pause),
            "Resume": self._for_admin(pb.ResumeRequest, admin.resume),
            "ResetPrefixCache": self._for_admin(pb.ResetPrefixCacheRequest, admin.reset_prefix_cache),
        }
        handlers = {name: self._method_handler(name, answer) for name, answer in answers.items()}
        server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler(SERVICE_NAME, handlers)])

    def _method_handler(self, name: str, answer: _Answer) -> "grpc.RpcMethodHandler[Any, Any]":
        """Wrap a method: charge each call to its tenant's budget, and turn a failure into a status."""

        async def handle(requests: object, context: Context) -> None:
            metadata = context.invocation_metadata() or ()
            headers = {key: value for key, value in metadata if isinstance(value, str)}
            tenant = self._keys.find(headers.get("authorization", "")) if self._keys else ONLY_TENANT
            assert tenant is not None  # The guard has refused calls that have no key.
            with Reservation(self._handler.budget, tenant) as reservation:
                call = _Call(context, headers, reservation)
                try:
                    if "origin" in headers:
                        self._origins.check_origin(headers["origin"])
                    reservation.hold(Use.OVERHEAD, memory_estimates.of_open_request(metadata))
                    return await self._answer_with_read_timeout(answer, call)
                except grpc.aio.BaseError:  # A write to a call that has ended.
                    raise
                except Exception as error:
                    failure = as_request_error(error)
                reservation.release(Use.BODY, Use.REPLY)
                if not call.is_recorded:
                    self._handler.telemetry.record_refusal(failure, name, headers.get("x-request-id", ""))
                # gRPC keeps an abort's frames in a cycle, so none of them may hold the request.
                await _abort(context, failure)

        return grpc.stream_stream_rpc_method_handler(handle)

    async def _answer_with_read_timeout(self, answer: _Answer, call: _Call) -> None:
        peer, seconds = _peer(call.context), self._client_seconds
        try:
            async with asyncio.timeout(None) as deadline:
                writer = ResponseWriter(call.context, call.reservation, seconds, deadline)
                with self._connections.in_use(peer), closing(writer):
                    await answer(call, writer)
        except TimeoutError:
            if not deadline.expired():
                raise
            self._connections.drops[DropCause.STALLED_READER] += 1
            # gRPC cannot reset one stream: it keeps the unread message for as long as the connection.
            if peer:
                self._connections.close_when_unused(peer)
            cause = f"the client read nothing of the reply for {seconds:g} s (--client-timeout)"
            raise RequestError(Reason.UNAVAILABLE, cause) from None

    def _unary[M: Message](self, kind: type[M], respond: Callable[[M], Awaitable[Message]]) -> _Answer:
        async def answer(call: _Call, writer: ResponseWriter) -> None:
            await _write_whole(await respond(await self._read(kind, call)), call, writer)

        return answer

    def _for_admin[M: Message](self, kind: type[M], respond: Callable[[M], Awaitable[Message]]) -> _Answer:
        async def answer(call: _Call, writer: ResponseWriter) -> None:
            request = await self._read(kind, call)
            self._handler.admin.authorize(call.headers.get("authorization", ""))
            await _write_whole(await respond(request), call, writer)

        return answer

    async def _tokenize(self, call: _Call, writer: ResponseWriter) -> None:
        response = await self._handler.tokenize(await self._read(pb.TokenizeRequest, call), call.reservation)
        await _write_whole(response, call, writer)

    async def _detokenize(self, call: _Call, writer: ResponseWriter) -> None:
        tenant = call.reservation.tenant
        response = await self._handler.detokenize(await self._read(pb.DetokenizeRequest, call), tenant)
        await _write_whole(response, call, writer)

    async def _generate(self, call: _Call, writer: ResponseWriter) -> None:
        with await self._start(await self._read(pb.GenerateRequest, call), call) as generation:
            reply = (await generation.collect()).SerializeToString()
        del generation
        await writer.write(reply)

    async def _stream_generate(self, call: _Call, writer: ResponseWriter) -> None:
        # Not a generator: one that is cancelled at a `yield` keeps its blocks until it is collected.
        with await self._start(
            (await self._read(pb.StreamGenerateRequest, call)).request, call
        ) as generation:
            response = pb.StreamGenerateResponse(
                request_id=generation.request_id,
                model=generation.model,
                seed=generation.seed,
                weight_version=generation.weight_version,
            )
            async for choices in generation:
                response.choices.extend(choices)
                choices.clear()
                if generation.finished:
                    response.usage.CopyFrom(generation.usage)
                    response.timing.CopyFrom(generation.timing())
                message, response = response.SerializeToString(), pb.StreamGenerateResponse()
                await writer.write(message)
                del message

    async def _start(self, request: pb.GenerateRequest, call: _Call) -> Generation:
        request.request_id = request.request_id or call.headers.get("x-request-id", "")
        call.is_recorded = True
        return await self._handler.generate(request, call.reservation, call.headers)

    async def _pool(self, kind: type[PoolingRequest], call: _Call, writer: ResponseWriter) -> None:
        request = await self._read(kind, call)
        request.options.request_id = request.options.request_id or call.headers.get("x-request-id", "")
        call.is_recorded = True
        write = partial(serialized_reply, request)
        await writer.write(await self._handler.pooling.pool(request, write, call.reservation, call.headers))

    async def _get_model_info(self, request: pb.GetModelInfoRequest) -> pb.GetModelInfoResponse:
        return self._handler.model_info()

    async def _get_status(self, request: pb.GetStatusRequest) -> pb.GetStatusResponse:
        return await self._status()

    async def _read[M: Message](self, kind: type[M], call: _Call) -> M:
        try:
            raw = await self._uploads.read(call.context.read, call.reservation)
        except TimeoutError:
            raise self._connections.drop_slow_upload(self._client_seconds) from None
        if not isinstance(raw, bytes):
            raise invalid("", "the call has no request")
        call.reservation.hold(Use.BODY, len(raw))

        def parse() -> tuple[M, int]:
            request = _parse(kind, raw)
            return request, memory_estimates.of_message(request)

        request, size = await self._parser.run(parse, len(raw), tenant=call.reservation.tenant)
        call.reservation.hold(Use.BODY, size)
        return request


async def _write_whole(response: Message, call: _Call, writer: ResponseWriter) -> None:
    call.reservation.hold(Use.REPLY, memory_estimates.of_whole_reply(response))
    await writer.write(response.SerializeToString())


def _peer(context: Context) -> Peer | None:
    """Parse an address such as "ipv6:%5B::1%5D:5000". Returns None for a Unix socket."""
    scheme, _, address = context.peer().partition(":")
    return peer_of(*split_address(unquote(address))) if scheme in ("ipv4", "ipv6") else None


async def _abort(context: Context, error: RequestError) -> NoReturn:
    code, message = _CODES[error.reason], _clip(error.message)
    status = status_pb2.Status(code=code.value[0], message=message)
    if error.field:
        bad_request = error_details_pb2.BadRequest()
        bad_request.field_violations.add(field=_clip(error.field), description=message)
        status.details.add().Pack(bad_request)
    hint = []
    if seconds := RETRY_SECONDS.get(error.reason):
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


def _unknown_field(request: Message) -> RequestError:
    for path, message in itertools.islice(_walk(request, ""), _MAX_MESSAGES_SEARCHED):
        if unknown := UnknownFieldSet(message):
            number = unknown[0].field_number
            return invalid(
                f"{path.removeprefix('request.')}{number}",  # A stream names fields as a unary call does.
                f"field {number} of {message.DESCRIPTOR.full_name} is not known to this version of Tercet",
            )
    return invalid("", "the request sets a field that is not known to this version of Tercet")


def _walk(message: Message, path: str) -> Iterator[tuple[str, Message]]:
    """Yield a message and those nested in it, each with the prefix of its fields' paths."""
    yield path, message
    for field, value in message.ListFields():
        if isinstance(value, Message):
            yield from _walk(value, f"{path}{field.name}.")
        elif field.message_type and not field.message_type.GetOptions().map_entry:
            for index, item in enumerate(value):
                yield from _walk(item, f"{path}{field.name}[{index}].")
