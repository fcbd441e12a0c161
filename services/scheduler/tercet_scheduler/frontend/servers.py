"""Starts and stops the HTTP and gRPC servers together, with the same API keys and certificates."""

import asyncio
import logging
import math
import socket

from tercet_common.auth_interceptor import AuthInterceptor
from tercet_common.bearer_keys import BearerKeys
from tercet_common.errors import StartupError
from tercet_common.rpc import RpcServer, join_address, listen
from tercet_common.settings import FrontendSettings
from tercet_common.tls_certificates import Certificates
from tercet_scheduler.frontend.cell_client import CellClient
from tercet_scheduler.frontend.grpc.health_limiter import HealthLimiter
from tercet_scheduler.frontend.grpc.servicer import SERVICE_NAME, InferenceServicer
from tercet_scheduler.frontend.http.server import KEEP_ALIVE_SECONDS, HttpServer
from tercet_scheduler.frontend.idle_connections import ConnectionTracker
from tercet_scheduler.limits import MAX_REQUEST_BYTES
from tercet_scheduler.request_handler import RequestHandler

logger = logging.getLogger(__name__)

_FLUSH_SECONDS = 1.0  # For the last messages of streams to reach their clients.
_MIN_CONNECTION_SECONDS = 1.0
_NO_KEY = "the API key is missing or wrong; send it as the metadata `authorization: Bearer KEY`"


def seconds_until_closed(shutdown_delay: float) -> float:
    """How long `drain_connections` takes, after which no new request is taken."""
    return shutdown_delay and shutdown_delay + _FLUSH_SECONDS


def _rpc_connection_seconds(settings: FrontendSettings) -> float:
    """Keep connections younger than the shutdown delay: a stopping gRPC server cancels calls in transit."""
    if not settings.shutdown_delay:
        return settings.max_connection_age
    within_delay = max(settings.shutdown_delay / 2, _MIN_CONNECTION_SECONDS)
    return min(settings.max_connection_age or within_delay, within_delay)


def _rpc_connection_limits(settings: FrontendSettings, max_open_files: int) -> list[tuple[str, int]]:
    options = [
        ("grpc.max_allowed_incoming_connections", max_open_files * 7 // 8),
        ("grpc.server_handshake_timeout_ms", math.ceil(1000 * settings.client_timeout)),
        ("grpc.max_connection_idle_ms", math.ceil(1000 * KEEP_ALIVE_SECONDS)),  # With no open call.
    ]
    if seconds := _rpc_connection_seconds(settings):  # Calls that are open by then may still finish.
        options.append(("grpc.max_connection_age_ms", math.ceil(1000 * seconds)))
    return options


class FrontendServers:
    def __init__(
        self,
        settings: FrontendSettings,
        handler: RequestHandler,
        cell: CellClient,
        connections: ConnectionTracker,
        shared_socket: socket.socket | None = None,
    ) -> None:
        """With a `shared_socket` for HTTP, other fronts accept from it too, and share the port for gRPC."""
        files = settings.ssl_certfile, settings.ssl_keyfile, settings.ssl_ca_certs
        certificates = Certificates.read(*files) if settings.ssl_certfile else None
        keys = BearerKeys(settings.api_key, settings.admin_key)
        self._socket = shared_socket or listen(settings.host, settings.port, "--port")
        self._http_address = join_address(settings.host, self._socket.getsockname()[1])
        self._connections = connections
        self._http = HttpServer(handler, cell, settings, self._connections)
        self._rpc = RpcServer(
            settings.host,
            settings.grpc_port,
            [SERVICE_NAME],
            max_request_bytes=MAX_REQUEST_BYTES,
            auth_interceptor=AuthInterceptor(keys, _NO_KEY) if keys else None,
            certificates=certificates,
            options=_rpc_connection_limits(settings, connections.max_open_files),
            interceptors=[HealthLimiter(self._connections, settings.client_timeout)],
            shares_port=shared_socket is not None,
        )
        if settings.grpc_socket:
            try:
                self._rpc.server.add_insecure_port(f"unix:{settings.grpc_socket}")
            except RuntimeError as error:
                raise StartupError(f"cannot listen at --grpc-socket {settings.grpc_socket}") from error
        self._rpc.add_probe_port(settings.probe_port)
        self._rpc.warn_if_exposed("--api-key")
        InferenceServicer(handler, cell.status, settings, self._connections).add_to(self._rpc.server)
        self._connections.ports = {self._socket.getsockname()[1], *self._rpc.ports}
        self._watchers: list[asyncio.Task[None]] = []
        self._closing: asyncio.Task[None] | None = None

    async def start(self) -> tuple[str, str]:
        """Start both servers, and return the HTTP address and the gRPC address."""
        await self._rpc.start()
        await self._http.start(self._socket)
        watches = self._connections.watch(), self._http.drop_stalled_readers()
        self._watchers = [asyncio.create_task(watch) for watch in watches]
        return self._http_address, self._rpc.address

    async def set_serving(self, serving: bool) -> None:
        await self._rpc.set_serving(serving)

    async def drain_connections(self, delay: float, grace_seconds: float) -> None:
        """Keep serving for `delay` while load balancers notice, then ask connected clients to leave."""
        if not delay:
            return
        logger.info("no longer ready; taking requests for %g s more", delay)
        self._http.stop_keeping_alive()
        await asyncio.sleep(delay)
        await self._send_clients_away(grace_seconds)

    async def leave_ports(self, grace_seconds: float) -> None:
        """Leave new connections to the other fronts on the same ports, and send connected clients there."""
        self._http.stop_accepting()
        await self._send_clients_away(grace_seconds)

    async def _send_clients_away(self, grace_seconds: float) -> None:
        self._http.close_idle_connections()
        self._closing = asyncio.create_task(self._rpc.server.stop(grace_seconds + 2 * _FLUSH_SECONDS))
        await asyncio.sleep(_FLUSH_SECONDS)  # For calls that were sent before their client heard of it.

    async def stop(self) -> None:
        for watcher in self._watchers:
            watcher.cancel()
        await asyncio.gather(self._http.stop(), self._rpc.stop(_FLUSH_SECONDS))
        if self._closing:
            await self._closing
