"""The blocking and asyncio clients. They differ only in how they wait."""

# A timeout here is the gRPC deadline, which the cell sees too.
# ruff: noqa: ASYNC109

import threading
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, Self, Unpack

import grpc

from tercet import _requests
from tercet._errors import translated_errors
from tercet._options import ChatOptions, GenerateOptions, JsonObject, Prompts, TokenizeOptions
from tercet._streams import AsyncStream, Stream
from tercet.v1 import inference_pb2 as pb
from tercet.v1.inference_pb2_grpc import InferenceServiceStub

_DEFAULT_ADDRESS = "127.0.0.1:50051"
_CHANNEL_OPTIONS = [
    ("grpc.max_receive_message_length", -1),
    # Notices a cell that has vanished under a quiet stream.
    ("grpc.keepalive_time_ms", 30_000),
    ("grpc.http2.max_pings_without_data", 0),
    # Finds a cell soon after it starts, however long this client or another has been failing.
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 1000),
    ("grpc.use_local_subchannel_pool", 1),
    ("grpc.enable_http_proxy", 0),
]


class _BaseClient[S: (Stream, AsyncStream)](ABC):
    _stream_type: type[S]

    def __init__(self, address: str = _DEFAULT_ADDRESS, *, timeout: float | None = None) -> None:
        """`timeout` is in seconds, for a whole call, and applies to calls that do not give their own."""
        self._address = address
        self._timeout = timeout
        self._connection: tuple[Any, Any] | None = None
        self._connecting = threading.Lock()

    def stream_generate(
        self, prompt: Prompts, *, timeout: float | None = None, **options: Unpack[GenerateOptions]
    ) -> S:
        """Starts `generate`, and gives its reply piece by piece."""
        return self._stream(_requests.generate(prompt, options), timeout)

    def stream_chat(
        self, messages: Sequence[JsonObject], *, timeout: float | None = None, **options: Unpack[ChatOptions]
    ) -> S:
        """Starts `chat`, and gives its reply piece by piece."""
        return self._stream(_requests.chat(messages, options), timeout)

    def _stream(self, request: pb.GenerateRequest, timeout: float | None) -> S:
        wrapped = pb.StreamGenerateRequest(request=request)
        with translated_errors():
            return self._stream_type(self._invoke("StreamGenerate", wrapped, timeout))

    def _invoke(self, method: str, request: object, timeout: float | None) -> Any:
        _, stub = self._connect()
        return getattr(stub, method)(request, timeout=self._timeout if timeout is None else timeout)

    @abstractmethod
    def _open_channel(self) -> Any: ...

    def _connect(self) -> tuple[Any, Any]:
        """Gives the channel and its stub. An asyncio channel belongs to the loop that runs at first use."""
        with self._connecting:
            if self._connection is None:
                channel = self._open_channel()
                self._connection = channel, InferenceServiceStub(channel)
            return self._connection


class Client(_BaseClient[Stream]):
    """A connection to a cell, which threads may share. A call that fails raises `TercetError`."""

    _stream_type = Stream

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Cancels the calls that are still running."""
        channel, _ = self._connect()
        channel.close()

    def generate(
        self, prompt: Prompts, *, timeout: float | None = None, **options: Unpack[GenerateOptions]
    ) -> pb.GenerateResponse:
        """Continues a text or a list of token ids, or each in a list of those."""
        return self._call("Generate", _requests.generate(prompt, options), timeout)

    def chat(
        self, messages: Sequence[JsonObject], *, timeout: float | None = None, **options: Unpack[ChatOptions]
    ) -> pb.GenerateResponse:
        """Answers a conversation of OpenAI-style messages."""
        return self._call("Generate", _requests.chat(messages, options), timeout)

    def tokenize(
        self,
        prompt: str | Sequence[JsonObject],
        *,
        timeout: float | None = None,
        **options: Unpack[TokenizeOptions],
    ) -> pb.TokenizeResponse:
        """Gives the token ids that a text or a conversation would run as."""
        return self._call("Tokenize", _requests.tokenize(prompt, options), timeout)

    def detokenize(
        self, token_ids: Sequence[int], *, model: str | None = None, timeout: float | None = None
    ) -> pb.DetokenizeResponse:
        """Gives the text of token ids, special tokens included."""
        return self._call("Detokenize", _requests.detokenize(token_ids, model), timeout)

    def model_info(self, *, timeout: float | None = None) -> pb.GetModelInfoResponse:
        """Gives the model's names and limits, once a worker has joined."""
        return self._call("GetModelInfo", pb.GetModelInfoRequest(), timeout)

    def status(self, *, timeout: float | None = None) -> pb.GetStatusResponse:
        """Tells whether the cell is ready, and how each worker is doing."""
        return self._call("GetStatus", pb.GetStatusRequest(), timeout)

    def _open_channel(self) -> grpc.Channel:
        return grpc.insecure_channel(self._address, _CHANNEL_OPTIONS)

    def _call(self, method: str, request: object, timeout: float | None) -> Any:
        with translated_errors():
            return self._invoke(method, request, timeout)


class AsyncClient(_BaseClient[AsyncStream]):
    """A `Client` for one asyncio event loop. Cancelling a task cancels the call that it awaits."""

    _stream_type = AsyncStream

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def close(self) -> None:
        """Cancels the calls that are still running."""
        channel, _ = self._connect()
        await channel.close()

    async def generate(
        self, prompt: Prompts, *, timeout: float | None = None, **options: Unpack[GenerateOptions]
    ) -> pb.GenerateResponse:
        """See `Client.generate`."""
        return await self._call("Generate", _requests.generate(prompt, options), timeout)

    async def chat(
        self, messages: Sequence[JsonObject], *, timeout: float | None = None, **options: Unpack[ChatOptions]
    ) -> pb.GenerateResponse:
        """See `Client.chat`."""
        return await self._call("Generate", _requests.chat(messages, options), timeout)

    async def tokenize(
        self,
        prompt: str | Sequence[JsonObject],
        *,
        timeout: float | None = None,
        **options: Unpack[TokenizeOptions],
    ) -> pb.TokenizeResponse:
        """See `Client.tokenize`."""
        return await self._call("Tokenize", _requests.tokenize(prompt, options), timeout)

    async def detokenize(
        self, token_ids: Sequence[int], *, model: str | None = None, timeout: float | None = None
    ) -> pb.DetokenizeResponse:
        """See `Client.detokenize`."""
        return await self._call("Detokenize", _requests.detokenize(token_ids, model), timeout)

    async def model_info(self, *, timeout: float | None = None) -> pb.GetModelInfoResponse:
        """See `Client.model_info`."""
        return await self._call("GetModelInfo", pb.GetModelInfoRequest(), timeout)

    async def status(self, *, timeout: float | None = None) -> pb.GetStatusResponse:
        """See `Client.status`."""
        return await self._call("GetStatus", pb.GetStatusRequest(), timeout)

    def _open_channel(self) -> grpc.aio.Channel:
        return grpc.aio.insecure_channel(self._address, _CHANNEL_OPTIONS)

    async def _call(self, method: str, request: object, timeout: float | None) -> Any:
        with translated_errors():
            return await self._invoke(method, request, timeout)
