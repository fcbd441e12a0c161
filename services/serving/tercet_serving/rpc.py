"""gRPC servers and channels, set up alike for every role."""

import socket
from collections.abc import Iterable

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from tercet_serving.errors import StartupError

UNLIMITED = -1

_KEEPALIVE = [
    ("grpc.keepalive_time_ms", 10_000),
    ("grpc.keepalive_timeout_ms", 20_000),
    ("grpc.http2.ping_timeout_ms", 20_000),
    ("grpc.keepalive_permit_without_calls", 1),
    ("grpc.http2.max_pings_without_data", 0),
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


def open_channel(address: str) -> grpc.aio.Channel:
    """A channel to another role, which notices a silent peer and finds a restarted one quickly."""
    return grpc.aio.insecure_channel(
        address,
        options=[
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


class RpcServer:
    """A bound server with standard health and reflection. Add servicers to `server`, then `start`."""

    def __init__(self, host: str, port: int, services: Iterable[str], *, max_request_bytes: int) -> None:
        self.server = grpc.aio.server(
            options=[
                *_KEEPALIVE,
                ("grpc.max_receive_message_length", max_request_bytes),
                ("grpc.http2.max_ping_strikes", 0),  # Clients may ping as often as they like.
                ("grpc.so_reuseport", 0),  # Otherwise a port in use is silently shared.
            ]
        )
        # gRPC does not say why it cannot bind; a plain socket does.
        listen(host, port, "--grpc-port").close()
        self.address = join_address(host, self.server.add_insecure_port(join_address(host, port)))
        self._services = list(services)
        self._health = health.aio.HealthServicer()
        health_pb2_grpc.add_HealthServicer_to_server(self._health, self.server)
        names = [*self._services, health.SERVICE_NAME, reflection.SERVICE_NAME]
        reflection.enable_server_reflection(names, self.server)

    async def start(self) -> None:
        await self.set_serving(False)
        await self.server.start()

    async def set_serving(self, serving: bool) -> None:
        statuses = health_pb2.HealthCheckResponse
        for service in ("", *self._services):
            await self._health.set(service, statuses.SERVING if serving else statuses.NOT_SERVING)
