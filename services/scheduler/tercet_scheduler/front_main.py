"""The entry point of a front in a process of its own: joins its scheduler, serves clients, and drains."""

import asyncio
import contextlib
import logging
import socket
from collections.abc import Coroutine
from functools import partial
from pathlib import Path
from typing import Any, NoReturn

from tercet_common.cell_credentials import CellCredentials
from tercet_common.errors import StartupError
from tercet_common.garbage_collection import trim_memory_periodically
from tercet_common.lifecycle import ends_before
from tercet_common.settings import FrontSettings
from tercet_common.tracing import open_tracer
from tercet_scheduler.client_limits import ClientLimits
from tercet_scheduler.errors import stopped
from tercet_scheduler.frontend.idle_connections import ConnectionTracker
from tercet_scheduler.frontend.servers import FrontendServers
from tercet_scheduler.input_processing.text_config import TextConfig
from tercet_scheduler.link.accounts import Accounts
from tercet_scheduler.link.identity import identity_of
from tercet_scheduler.link.remote_cell import RemoteAdapters, RemoteCell
from tercet_scheduler.link.remote_engine import RemoteEngine
from tercet_scheduler.link.scheduler_link import SchedulerLink
from tercet_scheduler.process import OnListening, run_until_signal, telemetry_of
from tercet_scheduler.request_handler import RequestHandler
from tercet_scheduler.telemetry.request_record import Telemetry

logger = logging.getLogger(__name__)


def run(settings: FrontSettings, on_listening: OnListening) -> None:
    run_until_signal(settings, partial(serve, settings), on_listening)


async def serve(
    settings: FrontSettings, folder: Path, on_listening: OnListening, stop: asyncio.Event
) -> None:
    # A request's trace is the same wherever its front runs, so the service is the scheduler.
    with open_tracer("scheduler", settings.otlp_traces_endpoint) as tracer:
        front = _Front(settings, folder, telemetry_of(settings, tracer))
        try:
            await front.serve(on_listening, stop)
        except* StartupError as errors:
            raise errors.exceptions[0] from None


class _Front:
    def __init__(self, settings: FrontSettings, folder: Path, telemetry: Telemetry) -> None:
        self._settings = settings
        self._shared_socket = _inherited_socket(settings.shared_socket_fd)
        credentials = CellCredentials.read(settings.cell_key, settings.cell_tls_dir)
        text, limits = TextConfig(folder, settings), ClientLimits(settings)
        self._connections = ConnectionTracker.for_queue(settings.max_queued_sequences)
        accounts = Accounts(limits, self._connections, telemetry.metrics)
        identity = identity_of(settings, folder, text)
        self._link = link = SchedulerLink(settings.scheduler_address, credentials, identity, accounts)
        self._engine, self._cell = RemoteEngine(link), RemoteCell(link)
        adapters = RemoteAdapters(link, settings.base_names)
        self._handler = RequestHandler(self._engine, text, adapters, settings, telemetry, limits, self._cell)

    async def serve(self, on_listening: OnListening, stop: asyncio.Event) -> None:
        async with asyncio.TaskGroup() as tasks:
            with contextlib.ExitStack() as running:

                def start[T](work: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
                    running.callback((task := tasks.create_task(work)).cancel)
                    return task

                start(self._link.keep_joined())
                start(trim_memory_periodically())
                if not self._shared_socket:  # A scheduler's own front leaves only once its ports are closed.
                    start(self._leave_when_closing())
                if self._shared_socket and not await ends_before(start(self._join()), start(stop.wait())):
                    return
                servers = FrontendServers(
                    self._settings, self._handler, self._cell, self._connections, self._shared_socket
                )
                on_listening(*await servers.start())
                start(self._report_health(servers))
                await stop.wait()
                await self._drain(servers)

    async def _join(self) -> None:
        """On shared ports it listens only once it has joined, or it would refuse what others could serve."""
        await self._link.changes.until(lambda: self._link.is_joined or self._link.refusal)
        if self._link.refusal:
            raise StartupError(f"the scheduler refuses this front: {self._link.refusal}")

    async def _report_health(self, servers: FrontendServers) -> NoReturn:
        while True:
            await servers.set_serving(is_ready := self._cell.is_ready)
            await self._link.changes.until(lambda: self._cell.is_ready != is_ready)

    async def _leave_when_closing(self) -> NoReturn:
        """A scheduler that is stopping waits for its fronts to leave."""
        link = self._link
        while True:
            await link.changes.until(lambda: link.is_joined and link.state.is_closing)
            await self._handler.until_idle()
            if link.state.is_closing:  # Otherwise that scheduler has gone, and this is the next one's state.
                await link.leave()

    async def _drain(self, servers: FrontendServers) -> None:
        settings = self._settings
        if self._shared_socket and not self._link.state.is_draining:
            # Only this front is stopping. It stays ready, as its health passes for all who share its ports.
            await servers.leave_ports(settings.shutdown_timeout)
        else:
            self._cell.is_draining = True
            self._link.changes.notify()
            await servers.drain_connections(settings.shutdown_delay, settings.shutdown_timeout)
        logger.info("stopping; open requests have %g s to finish", settings.shutdown_timeout)
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(self._handler.drain(), settings.shutdown_timeout)
        self._engine.fail_all(stopped())
        await servers.stop()
        await self._link.leave()


def _inherited_socket(fd: int | None) -> socket.socket | None:
    try:
        return None if fd is None else socket.socket(fileno=fd)
    except OSError as error:
        raise StartupError(f"--shared-socket-fd {fd} is not a socket: {error.strerror}") from None
