"""Streamed replies, whose work stops as soon as nobody can read them."""

from typing import Any, Self

import grpc

from tercet._errors import TercetError, translated_errors
from tercet.v1 import inference_pb2 as pb


class _OpenCall:
    def __init__(self, call: Any) -> None:
        self._call = call
        self._closed = False

    def close(self) -> None:
        """Cancels the request if it is still running, and ends the iteration."""
        self._closed = True
        self._call.cancel()

    def __del__(self) -> None:
        self.close()


class Stream(_OpenCall):
    """A reply's messages. Closing it, leaving its `with` block or dropping it cancels the request."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> pb.StreamGenerateResponse:
        try:
            with translated_errors():
                return next(self._call)
        except TercetError:
            if not self._closed:
                raise
        raise StopIteration


class AsyncStream(_OpenCall):
    """A `Stream` for `async for` and `async with`."""

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        self.close()

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> pb.StreamGenerateResponse:
        try:
            with translated_errors():
                if (message := await self._call.read()) is not grpc.aio.EOF:
                    return message
        except TercetError:
            if not self._closed:
                raise
        raise StopAsyncIteration
