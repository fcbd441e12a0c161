"""The HTTP response for a generation, whole or as server-sent events."""

import asyncio
import logging
from collections.abc import Callable

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from tercet_scheduler.errors import RequestError
from tercet_scheduler.frontend.http.errors import INTERNAL_ERROR, HttpError
from tercet_scheduler.frontend.http.field_names import FieldPaths, with_http_names
from tercet_scheduler.frontend.http.reply_writer import ReplyWriter
from tercet_scheduler.frontend.http.request_id import request_id_headers
from tercet_scheduler.output_processing.generation import Generation

logger = logging.getLogger(__name__)

_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # nginx would otherwise hold tokens back.
]


class GenerationResponse[T](Response):
    """Owns a generation, and closes it however the response ends."""

    def __init__(
        self, generation: Generation, writer: ReplyWriter[T], renamed: FieldPaths, *, stream: bool
    ) -> None:
        super().__init__()
        self._generation = generation
        self._writer = writer
        self._renamed = renamed
        self._stream = stream
        self._id_headers = request_id_headers(generation.request_id)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        with self._generation:
            await self._writer.prepare()
            if self._stream:
                await self._send_events(send)
                return
            body = await self._whole_body()
            await self._writer.commit()
        whole = Response(body, media_type="application/json")
        whole.raw_headers += self._id_headers
        await whole(scope, receive, send)

    async def _whole_body(self) -> bytes:
        try:
            return await self._write(self._writer.whole, await self._generation.wait(self._writer.convert))
        except RequestError as error:
            raise self._fail(error) from None

    async def _send_events(self, send: Send) -> None:
        """Stream the reply. While `send` waits for a slow reader, new tokens gather into one delta."""
        generation, writer = self._generation, self._writer
        headers = [*_STREAM_HEADERS, *self._id_headers]
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        last = b""
        try:
            if events := writer.opening():
                await send({"type": "http.response.body", "body": events, "more_body": True})
            del events  # They may repeat a large request, which could now wait in the queue for long.
            async for deltas in generation.stream(writer.convert, keeps_output=writer.keeps_output):
                if generation.finished:
                    last = await self._write(writer.end, deltas)
                    await writer.commit()
                elif events := await self._write(writer.events, deltas):
                    await send({"type": "http.response.body", "body": events, "more_body": True})
        except RequestError as error:
            last = writer.failure(HttpError.of(self._fail(error)))
        except Exception:
            logger.exception("a stream failed")
            generation.fail(RequestError(INTERNAL_ERROR.reason, INTERNAL_ERROR.message))
            last = writer.failure(INTERNAL_ERROR)
        await send({"type": "http.response.body", "body": last})

    async def _write(self, write: Callable[[list[T]], bytes], deltas: list[T]) -> bytes:
        return await asyncio.to_thread(write, deltas) if self._writer.is_large(deltas) else write(deltas)

    def _fail(self, error: RequestError) -> RequestError:
        """Record the failure, which may be the writer's own, and return what to tell the client."""
        self._generation.fail(error.copy())
        return with_http_names(error.copy(), self._renamed)
