"""ASGI middleware that checks the API key, before any of the body is read."""

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from tercet_common.bearer_keys import BearerKeys
from tercet_scheduler.errors import Reason
from tercet_scheduler.frontend.http.error_responder import ErrorResponder
from tercet_scheduler.frontend.http.errors import HttpError

OPEN_PATHS = ("/health", "/livez", "/ping", "/version")

_NO_KEY = HttpError(
    Reason.FORBIDDEN,
    401,
    "the API key is missing or wrong: send it as the header `Authorization: Bearer KEY` or `X-Api-Key: KEY`",
    code="invalid_api_key",
    headers={"www-authenticate": "Bearer"},
)


def is_probe(scope: Scope) -> bool:
    """Whether the request needs no key. SageMaker may also POST to /ping."""
    method, path = scope["method"], scope["path"]
    return path in OPEN_PATHS and (method == "GET" or (method, path) == ("POST", "/ping"))


class AuthMiddleware:
    def __init__(
        self, app: ASGIApp, keys: BearerKeys, errors: ErrorResponder, *, opens_metrics: bool
    ) -> None:
        self._app = app
        self._opens_metrics = opens_metrics
        self._keys = keys
        self._errors = errors

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if is_probe(scope) or (
            self._opens_metrics and (scope["method"], scope["path"]) == ("GET", "/metrics")
        ):
            await self._app(scope, receive, send)
        elif (tenant := self._find_tenant(Headers(scope=scope))) is not None:
            scope["state"]["tenant"] = tenant
            await self._app(scope, receive, send)
        else:
            await self._errors.respond_early(scope, receive, send, _NO_KEY)

    def _find_tenant(self, headers: Headers) -> int | None:
        """Try OpenAI's header, and then Anthropic's. Some clients send both, one with a placeholder."""
        tenant = self._keys.find(headers.get("authorization", ""))
        if tenant is None and (key := headers.get("x-api-key")):
            return self._keys.find(f"Bearer {key}")
        return tenant
