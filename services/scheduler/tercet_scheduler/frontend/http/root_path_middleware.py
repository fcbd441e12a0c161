"""ASGI middleware for --root-path: every route answers under that prefix too, as in vLLM."""

from starlette.responses import RedirectResponse
from starlette.types import ASGIApp, Receive, Scope, Send


class RootPathMiddleware:
    """Removes the prefix before anything else reads the path, so a proxy may keep it or strip it."""

    def __init__(self, app: ASGIApp, root_path: str) -> None:
        self._app = app
        self._root_path = root_path

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        path = scope["path"]
        if path == self._root_path and scope["method"] in ("GET", "HEAD"):
            # The web page's links are relative, so its address must end with a slash.
            await RedirectResponse(f"{path}/")(scope, receive, send)
            return
        if path.startswith(f"{self._root_path}/"):
            scope["path"] = path.removeprefix(self._root_path)
        await self._app(scope, receive, send)
