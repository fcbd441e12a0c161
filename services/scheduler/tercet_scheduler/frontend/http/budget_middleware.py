"""ASGI middleware that charges a request to the memory budget, and cancels it if the client disconnects."""

import asyncio
from collections.abc import Awaitable
from functools import partial

from starlette.datastructures import Headers
from starlette.requests import Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from tercet_scheduler import memory_estimates
from tercet_scheduler.errors import Reason, RequestError
from tercet_scheduler.frontend.http.auth_middleware import is_probe
from tercet_scheduler.frontend.http.error_responder import ErrorResponder
from tercet_scheduler.frontend.http.errors import HttpError
from tercet_scheduler.frontend.idle_connections import ConnectionTracker, peer_of
from tercet_scheduler.limits import MAX_REQUEST_BYTES
from tercet_scheduler.memory_budget import MemoryBudget, Reservation, Use
from tercet_scheduler.tenant_shares import ONLY_TENANT

_SLICE_BYTES = 64 * 1024
_STORED_RESPONSES = "/v1/responses/"  # The only replies to a GET whose size a client chooses.
_TOO_LARGE = HttpError(Reason.INVALID, 413, f"the body is larger than {MAX_REQUEST_BYTES} bytes")


def take_body(request: Request) -> bytearray:
    """Remove the body from the scope and return it. An open connection keeps its last request's scope."""
    return request.scope["state"].pop("body")


def reservation_of(request: Request) -> Reservation:
    return request.scope["state"]["reservation"]


class BudgetMiddleware:
    """Reads a POST's body for `take_body`, and cancels its handler if the client goes away.

    A client that is waiting in the queue is sent nothing, so no failed write would show that it has gone.
    """

    def __init__(
        self,
        app: ASGIApp,
        budget: MemoryBudget,
        connections: ConnectionTracker,
        errors: ErrorResponder,
        upload_seconds: float,
    ) -> None:
        self._app = app
        self._budget = budget
        self._connections = connections
        self._errors = errors
        self._upload_seconds = upload_seconds

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        # Probes need no key, so their bodies must not use the budget.
        if is_probe(scope) or not (scope["method"] == "POST" or scope["path"].startswith(_STORED_RESPONSES)):
            await self._app(scope, receive, send)
            return
        state = scope["state"]
        with Reservation(self._budget, state.get("tenant", ONLY_TENANT)) as reservation:
            rejection = await self._read_body(scope, receive, reservation)
            if "body" in state:
                state["reservation"] = reservation
                with self._connections.in_use(peer_of(*scope["client"]) if scope["client"] else None):
                    await self._handle_while_connected(scope, receive, partial(_send, send, reservation))
        if rejection:
            await self._errors.respond_early(scope, receive, send, rejection)

    async def _read_body(self, scope: Scope, receive: Receive, reservation: Reservation) -> HttpError | None:
        """Read the body into the scope. Returns an error if it is too large or too slow."""
        if int(Headers(scope=scope).get("content-length", 0)) > MAX_REQUEST_BYTES:
            return _TOO_LARGE
        body = bytearray()
        try:
            reservation.hold(Use.OVERHEAD, memory_estimates.of_open_request(scope["headers"]))
            async with asyncio.timeout(self._upload_seconds):
                while (message := await receive())["type"] == "http.request":
                    if (size := len(body) + len(message["body"])) > MAX_REQUEST_BYTES:
                        return _TOO_LARGE
                    # Only what has arrived is charged, so a declared length takes no room from others.
                    reservation.hold(Use.BODY, size)
                    body += message.pop("body")
                    if not message["more_body"]:
                        scope["state"]["body"] = body
                        break
        except RequestError as rejection:
            return HttpError.of(rejection)
        except TimeoutError:
            return HttpError.of(self._connections.drop_slow_upload(self._upload_seconds))
        return None

    async def _handle_while_connected(self, scope: Scope, receive: Receive, send: Send) -> None:
        handler = asyncio.ensure_future(self._app(scope, receive, send))
        disconnect = asyncio.ensure_future(receive())  # After the body, nothing else can arrive.
        try:
            await asyncio.wait([handler, disconnect], return_when=asyncio.FIRST_COMPLETED)
        finally:
            disconnect.cancel()
            handler.cancel()
            scope["state"].pop("body", None)  # Still there if no route matched.
        await asyncio.wait([handler])
        if not handler.cancelled():
            handler.result()


def _send(send: Send, reservation: Reservation, message: Message) -> Awaitable[None]:
    if len(message.get("body", b"")) <= _SLICE_BYTES:
        return send(message)
    return _send_in_slices(send, reservation, message)


async def _send_in_slices(send: Send, reservation: Reservation, message: Message) -> None:
    """Send a large body in slices. Given all at once, the transport would hold it past the request."""
    body = message["body"]
    reservation.record(Use.SENDING, len(body))
    for start in range(0, len(body), _SLICE_BYTES):
        end = start + _SLICE_BYTES
        more_body = end < len(body) or message.get("more_body", False)
        await send({"type": "http.response.body", "body": body[start:end], "more_body": more_body})
    reservation.release(Use.SENDING)
