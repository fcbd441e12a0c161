"""gRPC servers and channels, set up alike for every role."""

import asyncio
import ipaddress
import logging
import socket
from collections.abc import Iterable, Sequence

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from tercet_common.auth_interceptor import AuthInterceptor
from tercet_common.cell_credentials import CellCredentials
from tercet_common.errors import StartupError
from tercet_common.tls_certificates import Certificates

logger = logging.getLogger(__name__)

UNLIMITED = -1
MAX_HEALTH_REQUEST_BYTES = 4096
LIVENESS = "liveness"  # The health service that reports SERVING as long as the event loop runs.

_NO_CREDENTIALS = CellCredentials()
_KEEPALIVE = [
    ("grpc.keepalive_time_ms", 10_000),
    ("grpc.keepalive_timeout_ms", 20_000),
    ("grpc.http2.ping_timeout_ms", 20_000),
    ("grpc.keepalive_permit_without_calls", 1),
    ("grpc.http2.max_pings_without_data", 0),
]
_SERVER_OPTIONS = [
    *_KEEPALIVE,
    ("grpc.http2.max_ping_strikes", 0),  # Clients may ping as often as they like.
    ("grpc.so_reuseport", 0),  # Otherwise a port in use is silently shared.
]


def join_address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def split_address(address: str) -> tuple[str, int]:
    host, _, port = address.rpartition(":")
    return host.strip("[]"), int(port)


def listen(host: str, port: int, flag: str) -> socket.socket:
    """Opens a listening socket, or says which flag to change."""
    try:
        family = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0][0]
        return socket.create_server((host, port), family=family, backlog=2048)
    except (OSError, UnicodeError) as error:
        raise StartupError(
            f"cannot listen on {join_address(host, port)}: {error}. Choose another --host or {flag}."
        ) from error


def reserve_port(host: str, port: int, flag: str) -> socket.socket:
    """Holds a port for several gRPC servers, which cannot inherit a socket and so each bind their own.

    The socket does not listen, so it gets no connection. While it is open, `listen` fails on that port.
    """
    with listen(host, port, flag) as exclusive:
        exclusive.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, 1)
        holder = socket.socket(exclusive.family)
        for option in (socket.SO_REUSEADDR, socket.SO_REUSEPORT):
            holder.setsockopt(socket.SOL_SOCKET, option, 1)
        if exclusive.family == socket.AF_INET6:
            holder.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, 1)
        holder.bind(exclusive.getsockname())
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 0)  # Or a plain listener could take it.
    return holder


def open_channel(
    address: str, credentials: CellCredentials = _NO_CREDENTIALS, role: str = "worker"
) -> grpc.aio.Channel:
    """Opens a channel to another role, which notices a silent peer and finds a restarted one quickly."""
    return credentials.open_channel(
        grpc.aio,
        address,
        role,
        [
            *_KEEPALIVE,
            ("grpc.max_receive_message_length", UNLIMITED),
            ("grpc.initial_reconnect_backoff_ms", 100),
            ("grpc.max_reconnect_backoff_ms", 1000),
            ("grpc.enable_http_proxy", 0),
        ],
    )


def is_serving(address: str) -> bool:
    """Asks another role's health service, and blocks for a second at most."""
    with grpc.insecure_channel(address, options=[("grpc.enable_http_proxy", 0)]) as channel:
        check = health_pb2_grpc.HealthStub(channel).Check  # type: ignore[attr-defined]
        try:
            reply = check(health_pb2.HealthCheckRequest(), timeout=1)
        except grpc.RpcError:
            return False
    return reply.status == health_pb2.HealthCheckResponse.SERVING


def is_ip_address(host: str) -> bool:
    try:
        ipaddress.ip_address(host)
    except ValueError:
        return False
    return True


def is_loopback(host: str) -> bool:
    addresses = socket.getaddrinfo(host, 0, type=socket.SOCK_STREAM)
    return all(ipaddress.ip_address(each[4][0]).is_loopback for each in addresses)


class RpcServer:
    """A bound server with standard health and reflection. Add servicers to `server`, then `start`."""

    def __init__(
        self,
        host: str,
        port: int,
        services: Iterable[str],
        *,
        max_request_bytes: int,
        auth_interceptor: AuthInterceptor | None = None,
        certificates: Certificates | None = None,
        options: Sequence[tuple[str, int]] = (),
        interceptors: Sequence[grpc.aio.ServerInterceptor] = (),
        port_flag: str = "--grpc-port",
        shares_port: bool = False,
    ) -> None:
        """If it `shares_port`, that is one which `reserve_port` holds, in this process or another."""
        options = [*_SERVER_OPTIONS, ("grpc.max_receive_message_length", max_request_bytes), *options]
        if shares_port:
            options = list((dict(options) | {"grpc.so_reuseport": 1}).items())
        if max_request_bytes != UNLIMITED:
            # BDP probing would let calls send megabytes each before they are read.
            options.append(("grpc.http2.bdp_probe", 0))
        self.server = grpc.aio.server(
            options=options, interceptors=[*filter(None, [auth_interceptor]), *interceptors]
        )
        self.address = _bind(self.server, host, port, None if shares_port else port_flag, certificates)
        self.ports = [split_address(self.address)[1]]
        self._host = host
        self._is_authenticated = bool(auth_interceptor or (certificates and certificates.authorities))
        self._servers = [self.server]
        self._services = list(services)
        self._health = health.aio.HealthServicer()
        health_pb2_grpc.add_HealthServicer_to_server(self._health, self.server)
        names = [*self._services, health.SERVICE_NAME, reflection.SERVICE_NAME]
        reflection.enable_server_reflection(names, self.server)

    def add_probe_port(self, port: int | None) -> None:
        """Serves only the health service on `port`, without TLS, which Kubernetes' probes do not speak."""
        if port is not None:
            size_limit = ("grpc.max_receive_message_length", MAX_HEALTH_REQUEST_BYTES)
            probes = grpc.aio.server(options=[*_SERVER_OPTIONS, size_limit])
            health_pb2_grpc.add_HealthServicer_to_server(self._health, probes)
            address = _bind(probes, self._host, port, "--probe-port")
            logger.info("Probes are answered at %s", address)
            self.ports.append(split_address(address)[1])
            self._servers.append(probes)

    def warn_if_exposed(self, remedy: str) -> None:
        if not (self._is_authenticated or is_loopback(self._host)):
            logger.warning("Listening beyond loopback, on %s, with no key: give %s", self._host, remedy)

    async def start(self) -> None:
        await self.set_serving(False)
        await self._health.set(LIVENESS, health_pb2.HealthCheckResponse.SERVING)
        for server in self._servers:
            await server.start()

    async def stop(self, grace_seconds: float) -> None:
        await self.server.stop(grace_seconds)
        await asyncio.gather(*(server.stop(0) for server in self._servers[1:]))

    async def set_serving(self, serving: bool) -> None:
        statuses = health_pb2.HealthCheckResponse
        for service in ("", *self._services):
            await self._health.set(service, statuses.SERVING if serving else statuses.NOT_SERVING)


def _bind(
    server: grpc.aio.Server, host: str, port: int, flag: str | None, certificates: Certificates | None = None
) -> str:
    if flag:
        listen(host, port, flag).close()  # gRPC does not say why it cannot bind; a plain socket does.
    address = join_address(host, port)
    if certificates is None:
        return join_address(host, server.add_insecure_port(address))
    return join_address(host, server.add_secure_port(address, certificates.for_server()))
