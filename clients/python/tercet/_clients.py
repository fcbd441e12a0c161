"""The blocking and asyncio clients. They differ only in how they wait."""

# A timeout here is the gRPC deadline, which the cell sees too.
# ruff: noqa: ASYNC109

import asyncio
import os
import re
import threading
from collections.abc import Sequence
from functools import partial
from typing import Any, Literal, Self, Unpack

import grpc

from tercet import _pooling, _requests
from tercet._connection import Connection
from tercet._errors import TercetError, invalid, translated_errors
from tercet._options import (
    ChatOptions,
    ClassifyOptions,
    EmbedOptions,
    GenerateOptions,
    Inputs,
    JsonObject,
    Prompts,
    RerankOptions,
    ScoreOptions,
    Texts,
    TokenizeOptions,
)
from tercet._retries import Retrier
from tercet._streams import AsyncStream, Stream
from tercet.v1 import inference_pb2 as pb

_DEFAULT_ADDRESS = "127.0.0.1:50051"
_PROBES = ("GetModelInfo", "GetStatus")  # These ask how the cell is now, so they are not retried.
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


class _BaseClient[S: (Stream, AsyncStream)]:
    _stream_type: type[S]
    _grpc: Any  # The module that opens its channels.

    def __init__(
        self,
        address: str = _DEFAULT_ADDRESS,
        *,
        timeout: float | None = None,
        resume_timeout: float = 60.0,
        api_key: str | None = None,
        credentials: grpc.ChannelCredentials | None = None,
    ) -> None:
        """`timeout` is in seconds, for a whole call, and applies to calls that do not give their own.

        A call that meets UNAVAILABLE is resumed or retried for `resume_timeout` seconds. 0 turns that off.

        For TLS, give `credentials` from `grpc.ssl_channel_credentials`.
        """
        if not (isinstance(resume_timeout, int | float) and resume_timeout >= 0):
            raise invalid("resume_timeout", f"must be 0 or more seconds, not {resume_timeout!r}")
        if api_key is not None and not (isinstance(api_key, str) and re.fullmatch(r"[!-~]+", api_key)):
            raise invalid("api_key", "must be printable ASCII with no spaces")
        self._timeout = timeout
        self._resume_timeout = resume_timeout
        secure = credentials and partial(self._grpc.secure_channel, address, credentials)
        open_channel = secure or partial(self._grpc.insecure_channel, address)
        self._connection = Connection(partial(open_channel, _CHANNEL_OPTIONS), api_key)

    def stream_generate(
        self, prompt: Prompts, *, timeout: float | None = None, **options: Unpack[GenerateOptions]
    ) -> S:
        """Starts `generate`, and streams its reply."""
        return self._stream(_requests.generate(prompt, options), timeout)

    def stream_chat(
        self, messages: Sequence[JsonObject], *, timeout: float | None = None, **options: Unpack[ChatOptions]
    ) -> S:
        """Starts `chat`, and streams its reply."""
        return self._stream(_requests.chat(messages, options), timeout)

    def _stream(self, request: pb.GenerateRequest, timeout: float | None) -> S:
        return self._stream_type(self._retrier("StreamGenerate", timeout), request)

    def _retrier(self, method: str, timeout: float | None) -> Retrier:
        retry_seconds = 0 if method in _PROBES else self._resume_timeout
        return Retrier(self._connection, method, self._timeout if timeout is None else timeout, retry_seconds)


class Client(_BaseClient[Stream]):
    """A connection to a cell, which threads may share. A call that fails raises `TercetError`."""

    _stream_type = Stream
    _grpc = grpc

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Cancels the calls that are still running."""
        self._connection.close()

    def generate(
        self, prompt: Prompts, *, timeout: float | None = None, **options: Unpack[GenerateOptions]
    ) -> pb.GenerateResponse:
        """Continues a text, a list of token ids or {"prompt_embeds": ARRAY}, or each in a list of those."""
        return self._call("Generate", _requests.generate(prompt, options), timeout)

    def chat(
        self, messages: Sequence[JsonObject], *, timeout: float | None = None, **options: Unpack[ChatOptions]
    ) -> pb.GenerateResponse:
        """Answers a conversation of OpenAI-style messages."""
        return self._call("Generate", _requests.chat(messages, options), timeout)

    def embed(
        self, inputs: Inputs, *, timeout: float | None = None, **options: Unpack[EmbedOptions]
    ) -> pb.EmbedResponse:
        """Embeds a text, a list of token ids or {"messages": [...]}, or each in a list of those."""
        return self._call("Embed", _pooling.embed(inputs, options), timeout)

    def classify(
        self, inputs: Inputs, *, timeout: float | None = None, **options: Unpack[ClassifyOptions]
    ) -> pb.ClassifyResponse:
        """Returns each input's score for each of the model's labels. It takes what `embed` does."""
        return self._call("Classify", _pooling.classify(inputs, options), timeout)

    def score(
        self,
        queries: Texts,
        documents: Texts,
        *,
        timeout: float | None = None,
        **options: Unpack[ScoreOptions],
    ) -> pb.ScoreResponse:
        """Scores each document against one query, or against its own."""
        return self._call("Score", _pooling.score(queries, documents, options), timeout)

    def rerank(
        self, query: str, documents: Texts, *, timeout: float | None = None, **options: Unpack[RerankOptions]
    ) -> pb.RerankResponse:
        """Returns the documents' indices and scores, the most relevant first."""
        return self._call("Rerank", _pooling.rerank(query, documents, options), timeout)

    def tokenize(
        self,
        prompt: str | Sequence[JsonObject],
        *,
        timeout: float | None = None,
        **options: Unpack[TokenizeOptions],
    ) -> pb.TokenizeResponse:
        """Returns the token ids that a text or a conversation would run as."""
        return self._call("Tokenize", _requests.tokenize(prompt, options), timeout)

    def detokenize(
        self, token_ids: Sequence[int], *, model: str | None = None, timeout: float | None = None
    ) -> pb.DetokenizeResponse:
        """Returns the text of token ids, special tokens included."""
        return self._call("Detokenize", _requests.detokenize(token_ids, model), timeout)

    def model_info(self, *, timeout: float | None = None) -> pb.GetModelInfoResponse:
        """Returns the model's names and limits, once a worker has joined."""
        return self._call("GetModelInfo", pb.GetModelInfoRequest(), timeout)

    def status(self, *, timeout: float | None = None) -> pb.GetStatusResponse:
        """Tells whether the cell is ready, and how each worker is doing."""
        return self._call("GetStatus", pb.GetStatusRequest(), timeout)

    def load_lora_adapter(
        self, lora_name: str, lora_path: str, *, load_inplace: bool = False, timeout: float | None = None
    ) -> pb.LoadLoraAdapterResponse:
        """Loads a LoRA adapter from within the cell's --lora-dir, for requests to name as `model`."""
        request = _requests.load_lora_adapter(lora_name, lora_path, load_inplace)
        return self._call("LoadLoraAdapter", request, timeout)

    def unload_lora_adapter(
        self, lora_name: str, *, timeout: float | None = None
    ) -> pb.UnloadLoraAdapterResponse:
        """Unloads a LoRA adapter. Requests that have begun with it finish with it."""
        return self._call("UnloadLoraAdapter", _requests.unload_lora_adapter(lora_name), timeout)

    def update_weights_from_disk(
        self,
        model_path: str | os.PathLike[str],
        *,
        weight_version: str | int | None = None,
        abort_all_requests: bool = False,
        timeout: float | None = None,
    ) -> pb.UpdateWeightsFromDiskResponse:
        """Moves the cell to a checkpoint within its --weights-dir. `api_key` must be its --admin-key."""
        request = _requests.update_weights(model_path, weight_version, abort_all_requests)
        return self._call("UpdateWeightsFromDisk", request, timeout)

    def pause(
        self,
        mode: Literal["abort", "wait"] = "abort",
        *,
        clear_cache: bool = True,
        timeout: float | None = None,
    ) -> pb.PauseResponse:
        """Has the cell refuse new requests until `resume`, and aborts or waits for the open ones."""
        return self._call("Pause", _requests.pause(mode, clear_cache), timeout)

    def resume(self, *, timeout: float | None = None) -> pb.ResumeResponse:
        """Ends a pause."""
        return self._call("Resume", pb.ResumeRequest(), timeout)

    def reset_prefix_cache(self, *, timeout: float | None = None) -> pb.ResetPrefixCacheResponse:
        """Has later requests compute their prompts afresh."""
        return self._call("ResetPrefixCache", pb.ResetPrefixCacheRequest(), timeout)

    def _call(self, method: str, request: object, timeout: float | None) -> Any:
        retrier = self._retrier(method, timeout)
        while True:
            try:
                with translated_errors():
                    reply = retrier.start(request)
            except TercetError as error:
                retrier.pause(error, threading.Event())
            else:
                retrier.record_reply()
                return reply


class AsyncClient(_BaseClient[AsyncStream]):
    """A `Client` for one asyncio event loop. Cancelling a task cancels the call that it awaits."""

    _stream_type = AsyncStream
    _grpc = grpc.aio

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def close(self) -> None:
        """Cancels the calls that are still running."""
        await self._connection.close()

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

    async def embed(
        self, inputs: Inputs, *, timeout: float | None = None, **options: Unpack[EmbedOptions]
    ) -> pb.EmbedResponse:
        """See `Client.embed`."""
        return await self._call("Embed", _pooling.embed(inputs, options), timeout)

    async def classify(
        self, inputs: Inputs, *, timeout: float | None = None, **options: Unpack[ClassifyOptions]
    ) -> pb.ClassifyResponse:
        """See `Client.classify`."""
        return await self._call("Classify", _pooling.classify(inputs, options), timeout)

    async def score(
        self,
        queries: Texts,
        documents: Texts,
        *,
        timeout: float | None = None,
        **options: Unpack[ScoreOptions],
    ) -> pb.ScoreResponse:
        """See `Client.score`."""
        return await self._call("Score", _pooling.score(queries, documents, options), timeout)

    async def rerank(
        self, query: str, documents: Texts, *, timeout: float | None = None, **options: Unpack[RerankOptions]
    ) -> pb.RerankResponse:
        """See `Client.rerank`."""
        return await self._call("Rerank", _pooling.rerank(query, documents, options), timeout)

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

    async def load_lora_adapter(
        self, lora_name: str, lora_path: str, *, load_inplace: bool = False, timeout: float | None = None
    ) -> pb.LoadLoraAdapterResponse:
        """See `Client.load_lora_adapter`."""
        request = _requests.load_lora_adapter(lora_name, lora_path, load_inplace)
        return await self._call("LoadLoraAdapter", request, timeout)

    async def unload_lora_adapter(
        self, lora_name: str, *, timeout: float | None = None
    ) -> pb.UnloadLoraAdapterResponse:
        """See `Client.unload_lora_adapter`."""
        return await self._call("UnloadLoraAdapter", _requests.unload_lora_adapter(lora_name), timeout)

    async def update_weights_from_disk(
        self,
        model_path: str | os.PathLike[str],
        *,
        weight_version: str | int | None = None,
        abort_all_requests: bool = False,
        timeout: float | None = None,
    ) -> pb.UpdateWeightsFromDiskResponse:
        """See `Client.update_weights_from_disk`."""
        request = _requests.update_weights(model_path, weight_version, abort_all_requests)
        return await self._call("UpdateWeightsFromDisk", request, timeout)

    async def pause(
        self,
        mode: Literal["abort", "wait"] = "abort",
        *,
        clear_cache: bool = True,
        timeout: float | None = None,
    ) -> pb.PauseResponse:
        """See `Client.pause`."""
        return await self._call("Pause", _requests.pause(mode, clear_cache), timeout)

    async def resume(self, *, timeout: float | None = None) -> pb.ResumeResponse:
        """See `Client.resume`."""
        return await self._call("Resume", pb.ResumeRequest(), timeout)

    async def reset_prefix_cache(self, *, timeout: float | None = None) -> pb.ResetPrefixCacheResponse:
        """See `Client.reset_prefix_cache`."""
        return await self._call("ResetPrefixCache", pb.ResetPrefixCacheRequest(), timeout)

    async def _call(self, method: str, request: object, timeout: float | None) -> Any:
        retrier = self._retrier(method, timeout)
        while True:
            try:
                with translated_errors():
                    reply = await retrier.start(request)
            except TercetError as error:
                await retrier.pause_async(error, asyncio.Event())
            else:
                retrier.record_reply()
                return reply
