"""Answers a failed request in the format of its API, and has it logged and counted."""

import orjson
from starlette.datastructures import Headers
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from tercet_scheduler.errors import RequestError
from tercet_scheduler.frontend.anthropic import errors as anthropic_errors
from tercet_scheduler.frontend.http import admin_routes
from tercet_scheduler.frontend.http.early_response import respond_early
from tercet_scheduler.frontend.http.errors import HttpError
from tercet_scheduler.frontend.http.request_id import request_id_headers
from tercet_scheduler.frontend.openai import errors as openai_errors
from tercet_scheduler.limits import MAX_LABEL_CHARS
from tercet_scheduler.telemetry.request_record import Telemetry

_ANTHROPIC_PATHS = "/v1/messages"
_MAX_PATH_CHARS = 100


def mark_recorded(scope: Scope) -> None:
    """Note that the request handler will log and count this request, however it ends."""
    scope["state"]["is_recorded"] = True


def route_of(scope: Scope) -> str:
    return f"{scope['method']} {scope['path'][:_MAX_PATH_CHARS]}"


class ErrorResponder:
    def __init__(self, telemetry: Telemetry) -> None:
        self._telemetry = telemetry

    def response(self, scope: Scope, error: HttpError) -> Response:
        request_id = Headers(scope=scope).get("x-request-id", "")[:MAX_LABEL_CHARS]
        if not scope["state"].get("is_recorded"):
            self.record(error, route_of(scope), request_id)
        api = anthropic_errors if scope["path"].startswith(_ANTHROPIC_PATHS) else openai_errors
        is_update = scope["path"] == admin_routes.UPDATE_PATH
        body = orjson.dumps(admin_routes.update_error_reply(error) if is_update else api.error_reply(error))
        response = Response(body, error.status, error.headers, "application/json")
        if request_id:
            response.raw_headers += request_id_headers(request_id)
        return response

    async def respond_early(self, scope: Scope, receive: Receive, send: Send, error: HttpError) -> None:
        """Answer a request whose body may still be arriving."""
        await respond_early(self.response(scope, error), receive, send)

    def record(self, error: HttpError, route: str = "", request_id: str = "") -> None:
        self._telemetry.record_refusal(
            RequestError(error.reason, error.message, error.param), route, request_id
        )
