"""The three things that may be behind a scheduler's ports for clients, as --api-server-count chooses."""

import asyncio
import dataclasses
import logging
import secrets
from collections.abc import Callable, Container, Sequence
from typing import Protocol

from tercet_common.cell_credentials import CellCredentials
from tercet_common.rpc import MAX_HEALTH_REQUEST_BYTES, RpcServer, join_address, listen, reserve_port
from tercet_common.settings import FrontendSettings, FrontSettings, SchedulerSettings
from tercet_scheduler.frontend.grpc.servicer import SERVICE_NAME
from tercet_scheduler.frontend.servers import FrontendServers, seconds_until_closed
from tercet_scheduler.link.front_registry import FrontRegistry
from tercet_scheduler.link.front_server import FrontServer
from tercet_scheduler.request_handler import RequestHandler

logger = logging.getLogger(__name__)

_EXIT_SECONDS = 3  # For a front with no open request.


class ClientPorts(Protocol):
    """The scheduler calls these in order, and `set_serving` whenever that may have changed."""

    async def start(self) -> tuple[str, str] | None:
        """Return any HTTP and gRPC addresses, once they serve."""

    async def set_serving(self, serving: bool) -> None: ...

    async def keep_serving(self) -> None:
        """Run until cancelled, or until there is nothing to do. Raises a StartupError if it cannot go on."""

    async def drain_connections(self) -> None:
        """Serve through any --shutdown-delay."""

    async def drain_requests(self) -> None:
        """Refuse new requests in this process, and return once the open ones have ended."""

    async def stop(self) -> None: ...


class FrontLauncher(Protocol):
    """Runs the fronts that a scheduler starts itself."""

    async def start(self, fronts: Sequence[FrontSettings]) -> None:
        """Return once all of them listen. Raises a StartupError if one ends first."""

    async def keep_running(self, joined_pids: Callable[[], Container[int]]) -> None:
        """Replace any that ends, or that stays away from the scheduler, until cancelled."""

    def terminate(self) -> None:
        """Have each drain and exit."""

    async def stop(self, seconds: float) -> None:
        """Give them so long to exit, and then kill them."""


class FrontInProcess:
    def __init__(
        self, settings: SchedulerSettings, servers: FrontendServers, handler: RequestHandler
    ) -> None:
        self._settings = settings
        self._servers = servers
        self.start, self.set_serving, self.stop = servers.start, servers.set_serving, servers.stop
        self.drain_requests = handler.drain

    async def keep_serving(self) -> None:
        """It lasts as long as its process does."""

    async def drain_connections(self) -> None:
        await self._servers.drain_connections(self._settings.shutdown_delay, self._settings.shutdown_timeout)


class NoFront:
    """All fronts join from elsewhere, and the scheduler answers only its probes."""

    def __init__(self, settings: SchedulerSettings) -> None:
        self._settings = settings
        self._probes = None
        if (port := settings.probe_port) is not None:
            self._probes = RpcServer(
                settings.host,
                port,
                [SERVICE_NAME],
                max_request_bytes=MAX_HEALTH_REQUEST_BYTES,
                port_flag="--probe-port",
            )

    async def start(self) -> tuple[str, str] | None:
        if self._probes:
            logger.info("Probes are answered at %s", self._probes.address)
            await self._probes.start()
        return None

    async def set_serving(self, serving: bool) -> None:
        if self._probes:
            await self._probes.set_serving(serving)

    async def keep_serving(self) -> None:
        """Whoever started the fronts restarts them."""

    async def drain_connections(self) -> None:
        await asyncio.sleep(seconds_until_closed(self._settings.shutdown_delay))

    async def drain_requests(self) -> None:
        """This process has none."""

    async def stop(self) -> None:
        if self._probes:
            await self._probes.stop(0)


class OwnFronts(NoFront):
    """Fronts in child processes, which join over loopback with a key that is made up for them.

    They accept from one socket for HTTP, so a connection goes to whichever is free, never to a dead one.
    gRPC cannot take a socket, so each binds its port, and the kernel deals the connections out.
    """

    def __init__(
        self, settings: SchedulerSettings, server: FrontServer, fronts: FrontRegistry, launcher: FrontLauncher
    ) -> None:
        super().__init__(settings)
        self._fronts, self._launcher = fronts, launcher
        self._http_socket = listen(settings.host, settings.port, "--port")
        self._grpc_holder = reserve_port(settings.host, settings.grpc_port, "--grpc-port")
        self._key = secrets.token_urlsafe()
        loopback = "::1" if settings.host == "::1" else "127.0.0.1"
        self._link_server = server.bind(loopback, 0, CellCredentials(self._key), for_own=True)

    async def start(self) -> tuple[str, str]:
        await super().start()
        await self._link_server.start()
        settings, first = self._settings, self._front_settings()
        others = [dataclasses.replace(first, grpc_socket=None)] * ((settings.api_server_count or 1) - 1)
        await self._launcher.start([first, *others])
        return join_address(settings.host, first.port), join_address(settings.host, first.grpc_port)

    async def keep_serving(self) -> None:
        await self._launcher.keep_running(lambda: self._fronts.own_pids)

    async def drain_connections(self) -> None:
        await self._fronts.settle()  # They must know that the whole cell is stopping.
        self._launcher.terminate()
        self._http_socket.close()  # Or it would go on queueing connections when no front is left.
        await super().drain_connections()

    async def stop(self) -> None:
        await self._launcher.stop(_EXIT_SECONDS)
        await self._link_server.stop(0)
        for each in (self._http_socket, self._grpc_holder):
            each.close()
        await super().stop()

    def _front_settings(self) -> FrontSettings:
        shared = {
            each.name: getattr(self._settings, each.name) for each in dataclasses.fields(FrontendSettings)
        }
        own = {
            "port": self._http_socket.getsockname()[1],
            "grpc_port": self._grpc_holder.getsockname()[1],
            "shared_socket_fd": self._http_socket.fileno(),
            "probe_port": None,
            "scheduler_address": self._link_server.address,
            "cell_key": self._key,
            "cell_tls_dir": None,
        }
        return FrontSettings(**shared | own)
