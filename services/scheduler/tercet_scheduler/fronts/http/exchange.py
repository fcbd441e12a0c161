"""ASGI middleware that bounds a request's body and ties its handler's life to the connection's."""

import asyncio

from starlette.datastructures import Headers
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import ASGIApp, Receive, Scope, Send

from tercet_scheduler.fronts.http.errors import error_response, refusal_response
from tercet_scheduler.fronts.http.lingering import refuse_early
from tercet_scheduler.limits import MAX_BACKLOG_BYTES, MAX_REQUEST_BYTES
from tercet_scheduler.refusal import Reason, Refusal

# A client that has vanished would otherwise keep its share of the arriving bytes for good.
_MAX_PAUSE_SECONDS = 60.0


def take_body(request: Request) -> bytes:
    """Works once, since a connection keeps its last request's scope for as long as it is open."""
    return request.scope["state"].pop("body")


class Exchange:
    """Reads a POST's body for `take_body`, and cancels its handler if the client goes away.

    A client that is waiting in the queue is sent nothing, so no failed write would show that it has gone.
    """

    def __init__(self, app: ASGIApp, max_pause_seconds: float = _MAX_PAUSE_SECONDS) -> None:
        self._app = app
        self._max_pause_seconds = max_pause_seconds
        self._arriving_bytes = 0  # Of the bodies that are not yet whole.

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["method"] != "POST":  # Probes need no key, so a body of theirs must count for nothing.
            await self._app(scope, receive, send)
        elif refusal := await self._read_body(scope, receive):
            await refuse_early(refusal, receive, send)
        elif "body" in scope["state"]:
            await self._handle_while_connected(scope, receive, send)

    async def _read_body(self, scope: Scope, receive: Receive) -> Response | None:
        """Leaves it in the scope, unless the client leaves first or there is a refusal to give."""
        if int(Headers(scope=scope).get("content-length", 0)) > MAX_REQUEST_BYTES:
            return _too_large()
        body = bytearray()
        try:
            while True:
                async with asyncio.timeout(self._max_pause_seconds):
                    message = await receive()
                if message["type"] != "http.request":
                    return None
                body += message["body"]
                self._arriving_bytes += len(message["body"])
                if len(body) > MAX_REQUEST_BYTES:
                    return _too_large()
                if not message["more_body"]:
                    scope["state"]["body"] = bytes(body)
                    return None
                if self._arriving_bytes > MAX_BACKLOG_BYTES:
                    cause = f"over {MAX_BACKLOG_BYTES} bytes of requests are arriving; try again later"
                    return refusal_response(Refusal(Reason.OVERLOADED, cause))
        except TimeoutError:
            cause = f"no more of the body came for {self._max_pause_seconds:g} s"
            return error_response(408, cause, {"connection": "close"})
        finally:
            self._arriving_bytes -= len(body)

    async def _handle_while_connected(self, scope: Scope, receive: Receive, send: Send) -> None:
        handler = asyncio.ensure_future(self._app(scope, receive, send))
        disconnect = asyncio.ensure_future(receive())  # After the body, nothing else can arrive.
        try:
            await asyncio.wait([handler, disconnect], return_when=asyncio.FIRST_COMPLETED)
        finally:
            disconnect.cancel()
            handler.cancel()
            scope["state"].pop("body", None)  # That of a route that does not exist.
        await asyncio.wait([handler])
        if not handler.cancelled():
            handler.result()


def _too_large() -> Response:
    return error_response(413, f"the body is larger than {MAX_REQUEST_BYTES} bytes")
