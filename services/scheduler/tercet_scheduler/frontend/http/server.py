"""Runs the HTTP server on uvicorn, inside its process's own event loop."""

import asyncio
import math
import socket
import ssl
from functools import partial
from typing import cast

import uvicorn
from starlette.types import ASGIApp

from tercet_common.bearer_keys import BearerKeys
from tercet_common.rpc import is_loopback
from tercet_common.settings import FrontendSettings
from tercet_scheduler.frontend.allowed_origins import AllowedOrigins
from tercet_scheduler.frontend.cell_client import CellClient
from tercet_scheduler.frontend.http.app import create_app
from tercet_scheduler.frontend.http.auth_middleware import AuthMiddleware
from tercet_scheduler.frontend.http.connection import MAX_HEAD_BYTES, Connection
from tercet_scheduler.frontend.http.cors_middleware import OriginMiddleware
from tercet_scheduler.frontend.http.drain_middleware import DrainMiddleware
from tercet_scheduler.frontend.http.error_responder import ErrorResponder
from tercet_scheduler.frontend.http.root_path_middleware import RootPathMiddleware
from tercet_scheduler.frontend.http.routes import Routes
from tercet_scheduler.frontend.idle_connections import ConnectionTracker
from tercet_scheduler.frontend.page.static_middleware import StaticMiddleware
from tercet_scheduler.frontend.page.status_route import add_status_route
from tercet_scheduler.request_handler import RequestHandler

# Longer than clients and load balancers keep an idle connection, so they never reuse one as it closes.
KEEP_ALIVE_SECONDS = 650
_STALL_CHECKS_PER_TIMEOUT = 16
# How long `stop` lets replies that are already written reach their clients.
_FLUSH_SECONDS = 1.0


class HttpServer:
    """Drives uvicorn's phases itself, because its `serve` would take over the process's signals."""

    def __init__(
        self,
        handler: RequestHandler,
        cell: CellClient,
        settings: FrontendSettings,
        connections: ConnectionTracker,
    ) -> None:
        self._client_seconds = seconds = settings.client_timeout
        errors = ErrorResponder(handler.telemetry)
        routes = Routes(handler, cell, stores_responses=settings.max_stored_responses_memory > 0)
        app = create_app(routes, handler.budget, connections, errors, seconds)
        add_status_route(app, cell)
        keys = BearerKeys(settings.api_key, settings.admin_key)
        guarded = OriginMiddleware(
            AuthMiddleware(app, keys, errors, opens_metrics=settings.keyless_metrics) if keys else app,
            AllowedOrigins(settings.allowed_origins),
            errors,
            checks_host=not (keys or settings.ssl_certfile) and is_loopback(settings.host),
        )
        site: ASGIApp = StaticMiddleware(guarded)  # Its files need no key, and any origin may read them.
        if settings.root_path:
            app.openapi()["servers"] = [{"url": settings.root_path}]
            site = RootPathMiddleware(site, settings.root_path)
        self._drain = DrainMiddleware(site)
        config = uvicorn.Config(
            self._drain if settings.shutdown_delay else site,
            ssl_certfile=settings.ssl_certfile,
            ssl_keyfile=settings.ssl_keyfile,
            ssl_ca_certs=settings.ssl_ca_certs,
            ssl_cert_reqs=ssl.CERT_REQUIRED if settings.ssl_ca_certs else ssl.CERT_NONE,
            http=partial(Connection, handler.budget, connections, errors, seconds),  # type: ignore[arg-type]
            h11_max_incomplete_event_size=MAX_HEAD_BYTES,
            limit_connection_max_age=math.ceil(settings.max_connection_age) or None,
            ws="none",
            lifespan="off",
            log_config=None,
            log_level="error",
            access_log=False,
            proxy_headers=False,
            server_header=False,
            timeout_keep_alive=KEEP_ALIVE_SECONDS,
        )
        config.load()
        self._server = uvicorn.Server(config)
        self._server.lifespan = config.lifespan_class(config)
        self._ticker: asyncio.Task[None] | None = None

    async def start(self, sock: socket.socket) -> None:
        await self._server.startup([sock])
        self._ticker = asyncio.create_task(self._server.main_loop())  # Keeps the Date header current.

    async def drop_stalled_readers(self) -> None:
        """Scan for clients that have stopped reading, until cancelled. A timer for each write costs more."""
        while True:
            await asyncio.sleep(self._client_seconds / _STALL_CHECKS_PER_TIMEOUT)
            for connection in list(self._server.server_state.connections):
                cast(Connection, connection).drop_if_stalled()

    def stop_keeping_alive(self) -> None:
        """Close each connection after its next reply, so that its client returns to the load balancer."""
        self._drain.is_draining = True

    def stop_accepting(self) -> None:
        for server in self._server.servers:
            server.close()

    def close_idle_connections(self) -> None:
        for connection in list(self._server.server_state.connections):
            cast(Connection, connection).close_when_idle()

    async def stop(self) -> None:
        """Close the socket and every connection. Generations that are still running are cut off."""
        if self._ticker is None:
            return
        self._ticker.cancel()
        shutdown = asyncio.create_task(self._server.shutdown())
        await asyncio.wait([shutdown], timeout=_FLUSH_SECONDS)
        for connection in list(self._server.server_state.connections):
            connection.transport.abort()
        await shutdown
