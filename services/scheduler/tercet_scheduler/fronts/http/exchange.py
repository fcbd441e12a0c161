"""ASGI middleware that bounds a request's body and ties its handler's life to the connection's."""

import asyncio

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from tercet_scheduler.fronts.http.errors import error_response, refusal_response
from tercet_scheduler.limits import MAX_BACKLOG_BYTES, MAX_REQUEST_BYTES
from tercet_scheduler.refusal import Reason, Refusal


class _TooLarge(Exception):
    pass


class Exchange:
    """Leaves the body in `request.state.body`, and cancels the handler if the client goes away.

    A client that is waiting in the queue is sent nothing, so no failed write would show that it has gone.
    """

    def __init__(self, app: ASGIApp) -> None:
        self._app = app
        self._arriving_bytes = 0  # Of the bodies that are not yet whole.

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            body = await self._read_body(scope, receive)
        except _TooLarge:
            response = error_response(413, f"the body is larger than {MAX_REQUEST_BYTES} bytes")
            await response(scope, receive, send)
            return
        except Refusal as refusal:
            await refusal_response(refusal)(scope, receive, send)
            return
        if body is None:
            return
        scope["state"]["body"] = body
        handler = asyncio.ensure_future(self._app(scope, receive, send))
        disconnect = asyncio.ensure_future(receive())  # After the body, nothing else can arrive.
        try:
            await asyncio.wait([handler, disconnect], return_when=asyncio.FIRST_COMPLETED)
        finally:
            disconnect.cancel()
            handler.cancel()
        await asyncio.wait([handler])
        if not handler.cancelled():
            handler.result()

    async def _read_body(self, scope: Scope, receive: Receive) -> bytes | None:
        """None if the client left before it had sent all of it."""
        if int(Headers(scope=scope).get("content-length", 0)) > MAX_REQUEST_BYTES:
            raise _TooLarge
        body = bytearray()
        try:
            while (message := await receive())["type"] == "http.request":
                body += message["body"]
                self._arriving_bytes += len(message["body"])
                if len(body) > MAX_REQUEST_BYTES:
                    raise _TooLarge
                if not message["more_body"]:
                    return bytes(body)
                if self._arriving_bytes > MAX_BACKLOG_BYTES:
                    cause = f"over {MAX_BACKLOG_BYTES} bytes of requests are arriving; try again later"
                    raise Refusal(Reason.OVERLOADED, cause)
            return None
        finally:
            self._arriving_bytes -= len(body)
