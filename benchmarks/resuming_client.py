"""Sends requests over gRPC and HTTP, and resumes one only if its own front was struck."""

import asyncio
import socket
from collections import Counter
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing, asynccontextmanager
from typing import Any

import aiohttp
import grpc
import orjson
from google.protobuf.json_format import MessageToDict

from benchmarks.errors import BenchmarkError
from benchmarks.front_faults import Call, Fronts
from benchmarks.replies import Reply
from tercet.v1 import inference_pb2 as pb

RESUMED = "Streams cut by a front's death, and resumed"
RESENT = "Requests sent again, with no token yet"

type Api = Callable[[pb.GenerateRequest, Call], AsyncGenerator[Reply]]

_REPLY_SECONDS = 600  # Past this, a request counts as stuck.
_RETRY_SECONDS = 0.1


class OverloadError(BenchmarkError):
    """A refusal for want of room, with a hint of when to try again."""


class BadRequestError(BenchmarkError):
    pass


class _CutError(BenchmarkError):
    """A call ended in the way that the fault of its front allows."""


class ResumingClient:
    def __init__(self, url: str, fronts: Fronts) -> None:
        self.counts = Counter[str]()
        self._url, self._fronts = url, fronts

    async def send(
        self,
        request: pb.GenerateRequest,
        api: Api | None = None,
        *,
        pause_seconds: float = 0,
        on_first_token: Callable[[], None] = lambda: None,
    ) -> Reply:
        """Return the whole reply, which it stops reading for `pause_seconds` at its first token."""
        reply, was_cut = Reply(), False
        while True:
            request.resume_token_ids[:] = reply.token_ids
            try:
                with self._fronts.calling() as call:
                    async with aclosing((api or self.over_grpc)(request, call)) as pieces:
                        async for piece in pieces:
                            is_first, reply = piece.token_ids and not reply.token_ids, reply.plus(piece)
                            if piece.token_ids:
                                self._fronts.note_tokens(call)
                            if is_first:
                                on_first_token()
                            if is_first and pause_seconds:
                                await asyncio.sleep(pause_seconds)
                return reply
            except _CutError:
                was_cut = True
                self.counts[RESUMED if reply.token_ids else RESENT] += 1
            except OverloadError:
                if not was_cut:
                    raise
                await asyncio.sleep(_RETRY_SECONDS)

    async def over_grpc(self, request: pb.GenerateRequest, call: Call) -> AsyncGenerator[Reply]:
        call.port, stub = self._fronts.draw_link()
        stream = stub.StreamGenerate(pb.StreamGenerateRequest(request=request), timeout=_REPLY_SECONDS)
        has_begun = False
        try:
            async for response in stream:
                has_begun = True
                for choice in response.choices:
                    yield Reply.of(choice)
        except grpc.aio.AioRpcError as error:
            may_be_cut = call.has_lost_front or (call.has_stopping_front and not has_begun)
            raise _grpc_error(error, may_be_cut=may_be_cut) from error
        finally:
            stream.cancel()

    async def over_http(self, request: pb.GenerateRequest, call: Call) -> AsyncGenerator[Reply]:
        async with self._post(request, call, stream=False) as response:
            yield _read_completion(await response.json())

    async def over_http_stream(self, request: pb.GenerateRequest, call: Call) -> AsyncGenerator[Reply]:
        async with self._post(request, call, stream=True) as response:
            async for line in response.content:
                if line.startswith(b"data: {"):
                    yield _read_completion(orjson.loads(line.removeprefix(b"data: ")))

    @asynccontextmanager
    async def _post(
        self, request: pb.GenerateRequest, call: Call, *, stream: bool
    ) -> AsyncGenerator[aiohttp.ClientResponse]:
        def open_socket(address: aiohttp.AddrInfoType) -> socket.socket:
            (own := socket.socket(*address[:3])).bind(("127.0.0.1", 0))
            call.port = own.getsockname()[1]
            return own

        body = MessageToDict(request, preserving_proto_field_name=True)
        body |= {"prompt": body.pop("prompts")[0]["token_ids"]["ids"], "seed": request.seed}
        body |= {"return_token_ids": True, "stream": stream}
        connector, timeout = aiohttp.TCPConnector(socket_factory=open_socket), _REPLY_SECONDS
        try:
            async with (
                aiohttp.ClientSession(connector=connector, timeout=aiohttp.ClientTimeout(timeout)) as session,
                session.post(f"{self._url}/v1/completions", json=body) as response,
            ):
                if response.status != 200:
                    is_overload = response.status == 429 and "retry-after" in response.headers
                    cause = f"a request failed with {response.status}: {await response.text()}"
                    raise (OverloadError if is_overload else BenchmarkError)(cause)
                yield response
        except aiohttp.ClientError as error:
            kind = _CutError if call.has_lost_front else BenchmarkError
            raise kind(f"a request over HTTP failed: {error!r}") from error


def _grpc_error(error: grpc.aio.AioRpcError, *, may_be_cut: bool) -> BenchmarkError:
    cause = f"a request failed with {error.code().name}: {error.details()}"
    match error.code():
        case grpc.StatusCode.UNAVAILABLE if may_be_cut:
            return _CutError(cause)
        case grpc.StatusCode.RESOURCE_EXHAUSTED if "grpc-retry-pushback-ms" in error.trailing_metadata():
            return OverloadError(cause)
        case grpc.StatusCode.INVALID_ARGUMENT:
            return BadRequestError(cause)
    return BenchmarkError(cause)


def _read_completion(completion: dict[str, Any]) -> Reply:
    if "error" in completion:
        raise BenchmarkError(f"a stream ended with {completion['error']}")
    (choice,) = completion["choices"]
    logprobs = choice["logprobs"]["token_logprobs"] if choice["logprobs"] else ()
    return Reply(choice["text"], tuple(choice["token_ids"] or ()), tuple(logprobs))
