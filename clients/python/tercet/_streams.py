"""Streamed replies, which resume when they break, and whose work stops as soon as nobody can read them."""

import asyncio
import threading
from collections.abc import Callable
from typing import Any, Self

import grpc

from tercet._attempts import Attempts
from tercet._errors import TercetError, translated_errors
from tercet._transcript import Transcript
from tercet.v1 import inference_pb2 as pb


class _OpenCall[E: (threading.Event, asyncio.Event)]:
    _event_type: Callable[[], E]

    def __init__(self, attempts: Attempts, request: pb.GenerateRequest) -> None:
        self._attempts = attempts
        self._transcript = Transcript(request)
        self._woken: E = self._event_type()
        self._closed = False
        self._call: Any = None
        self._start()

    def close(self) -> None:
        """Cancels the request if it is still running, and ends the iteration."""
        self._closed = True
        self._woken.set()
        if self._call is not None:
            self._call.cancel()

    def __del__(self) -> None:
        self.close()

    def _start(self) -> None:
        if self._closed:
            return
        with translated_errors():
            self._call = self._attempts.start(self._transcript.request_for_rest())
        if self._closed:  # By another thread, which may have cancelled the call before this one.
            self._call.cancel()

    def _record(self, message: pb.StreamGenerateResponse) -> pb.StreamGenerateResponse:
        self._attempts.note_answer()
        self._transcript.add(message)
        return message

    def _is_over(self) -> bool:
        """A failure that follows the last message has cost nothing."""
        return self._closed or self._transcript.complete


class Stream(_OpenCall[threading.Event]):
    """A reply's messages. Closing it, leaving its `with` block or dropping it cancels the request."""

    _event_type = threading.Event

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> pb.StreamGenerateResponse:
        while True:
            try:
                with translated_errors():
                    return self._record(next(self._call))
            except TercetError as error:
                if self._is_over():
                    raise StopIteration from None
                self._attempts.pause(error, self._woken)
            self._start()


class AsyncStream(_OpenCall[asyncio.Event]):
    """A `Stream` for `async for` and `async with`."""

    _event_type = asyncio.Event

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        self.close()

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> pb.StreamGenerateResponse:
        while True:
            try:
                with translated_errors():
                    if (message := await self._call.read()) is grpc.aio.EOF:
                        raise StopAsyncIteration
                    return self._record(message)
            except TercetError as error:
                if self._is_over():
                    raise StopAsyncIteration from None
                await self._attempts.pause_async(error, self._woken)
            self._start()
