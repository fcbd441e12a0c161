"""ASGI middleware that bounds a request's body and ties its handler's life to the connection's."""

import asyncio

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from tercet_scheduler.fronts.http.errors import error_response
from tercet_scheduler.limits import MAX_REQUEST_BYTES


class _TooLarge(Exception):
    pass


class Exchange:
    """Leaves the body in `request.state.body`, and cancels the handler if the client goes away.

    A client that is waiting in the queue is sent nothing, so no failed write would show that it has gone.
    """

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            body = await _read_body(scope, receive)
        except _TooLarge:
            response = error_response(413, f"the body is larger than {MAX_REQUEST_BYTES} bytes")
            await response(scope, receive, send)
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


async def _read_body(scope: Scope, receive: Receive) -> bytes | None:
    """None if the client left before it had sent all of it."""
    if int(Headers(scope=scope).get("content-length", 0)) > MAX_REQUEST_BYTES:
        raise _TooLarge
    body = bytearray()
    while (message := await receive())["type"] == "http.request":
        body += message["body"]
        if len(body) > MAX_REQUEST_BYTES:
            raise _TooLarge
        if not message["more_body"]:
            return bytes(body)
    return None
