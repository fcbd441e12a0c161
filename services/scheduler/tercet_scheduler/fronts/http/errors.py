"""Failures in OpenAI's shape, under the names that HTTP gives to fields."""

import contextlib
import re
from collections.abc import Iterator, Mapping

import orjson
from starlette.responses import Response

from tercet_scheduler.fronts.http.shapes import ErrorReply
from tercet_scheduler.refusal import Reason, Refusal

_STATUSES = {
    Reason.INVALID: 400,
    Reason.NOT_FOUND: 404,
    Reason.OVERLOADED: 429,
    Reason.UNAVAILABLE: 503,
    Reason.INTERNAL: 500,
}
_CODES = {
    Reason.NOT_FOUND: "model_not_found",
    Reason.OVERLOADED: "queue_full",
    Reason.UNAVAILABLE: "unavailable",
}
_MAX_MESSAGE_CHARS = 8000
_RETRY_AFTER_SECONDS = 1

# Applied in order to a path in the protos. A chat's fields are at the top of an HTTP body.
_CHAT_PATHS = [
    (r"^prompts?(\[0\])?\.(chat\.|(?=add_special_tokens))", ""),
    (r"^(tools\[\d+\]|.*\.tool_calls\[\d+\])\.(name|description|parameters|arguments)", r"\1.function.\2"),
    (r"^tool_name$", "tool_choice"),
    (r"_json$", ""),
    (r"^(structured_outputs\.choice)\.values", r"\1"),
]

INTERNAL_ERROR = "the server failed; its log has the cause"


def error_reply(status: int, message: str, param: str = "", code: str | None = None) -> ErrorReply:
    kind = (
        "server_error" if status >= 500 else "rate_limit_error" if status == 429 else "invalid_request_error"
    )
    text = message[:_MAX_MESSAGE_CHARS].encode(errors="replace").decode()
    return {"error": {"message": text, "type": kind, "param": param or None, "code": code}}


def refusal_reply(refusal: Refusal) -> ErrorReply:
    return error_reply(_STATUSES[refusal.reason], refusal.message, refusal.field, _CODES.get(refusal.reason))


def error_response(status: int, message: str, headers: Mapping[str, str] | None = None) -> Response:
    return Response(orjson.dumps(error_reply(status, message)), status, headers, "application/json")


def refusal_response(refusal: Refusal) -> Response:
    status = _STATUSES[refusal.reason]
    headers = {"retry-after": str(_RETRY_AFTER_SECONDS)} if status in (429, 503) else None
    return Response(orjson.dumps(refusal_reply(refusal)), status, headers, "application/json")


@contextlib.contextmanager
def http_field_names(renamed: Mapping[str, str]) -> Iterator[None]:
    """Rewords the service's refusals. `renamed` maps top-level fields of the proto to the body's."""
    try:
        yield
    except Refusal as refusal:
        if not refusal.field:
            raise
        field = _http_path(refusal.field, renamed)
        message = refusal.message.replace(refusal.field, field, 1)
        if "max_tokens" in renamed:  # Refusals of other fields mention it too.
            message = message.replace("max_tokens", renamed["max_tokens"])
        raise Refusal(refusal.reason, message, field) from None


def _http_path(path: str, renamed: Mapping[str, str]) -> str:
    for pattern, replacement in _CHAT_PATHS:
        path = re.sub(pattern, replacement, path)
    return renamed.get(re.split(r"[.\[]", path)[0], path)
