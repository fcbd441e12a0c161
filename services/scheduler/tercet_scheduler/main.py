"""The scheduler's entry point: builds its parts, serves, and drains."""

import asyncio
import contextlib
import logging
import secrets
from functools import cached_property, partial
from pathlib import Path

from prometheus_client import CollectorRegistry

from tercet_common import model_files
from tercet_common.cell_credentials import CellCredentials
from tercet_common.errors import StartupError
from tercet_common.garbage_collection import trim_memory_periodically
from tercet_common.lifecycle import ends_before
from tercet_common.rpc import RpcServer
from tercet_common.settings import SchedulerSettings
from tercet_common.tracing import open_tracer
from tercet_scheduler.client_limits import ClientLimits
from tercet_scheduler.client_ports import ClientPorts, FrontInProcess, FrontLauncher, NoFront, OwnFronts
from tercet_scheduler.core.cell import Cell
from tercet_scheduler.core.worker_capacity import WorkerCapacity
from tercet_scheduler.engine.engine import Engine
from tercet_scheduler.engine.grammar_masks import GrammarMasks
from tercet_scheduler.engine.worker_connection import keep_connected
from tercet_scheduler.engine.worker_discovery import WorkerDiscovery
from tercet_scheduler.engine.worker_registry import WorkerRegistry
from tercet_scheduler.errors import stopped
from tercet_scheduler.frontend.idle_connections import ConnectionTracker
from tercet_scheduler.frontend.overload_metrics import OverloadMetrics
from tercet_scheduler.frontend.responses.store import ResponseStore
from tercet_scheduler.frontend.servers import FrontendServers
from tercet_scheduler.input_processing.text_config import TextConfig
from tercet_scheduler.kv_events.publisher import EventPublisher
from tercet_scheduler.link.accounts import Accounts
from tercet_scheduler.link.call_answers import CallAnswers
from tercet_scheduler.link.front_registry import FrontRegistry
from tercet_scheduler.link.front_server import FrontServer
from tercet_scheduler.link.identity import identity_of
from tercet_scheduler.local_cell import LocalCell
from tercet_scheduler.lora.registry import AdapterRegistry
from tercet_scheduler.metrics import CellMetrics, WeightMetrics
from tercet_scheduler.process import OnListening, run_until_signal, telemetry_of
from tercet_scheduler.request_handler import RequestHandler
from tercet_scheduler.status import CellStatus
from tercet_scheduler.telemetry.request_record import Telemetry
from tercet_scheduler.telemetry.vllm_metrics import VllmMetrics

logger = logging.getLogger(__name__)


def run(settings: SchedulerSettings, on_listening: OnListening, launcher: FrontLauncher) -> None:
    run_until_signal(settings, partial(serve, settings, launcher=launcher), on_listening)


async def serve(
    settings: SchedulerSettings,
    folder: Path,
    on_listening: OnListening,
    stop: asyncio.Event,
    launcher: FrontLauncher | None = None,
) -> None:
    """An `api_server_count` of None is 1. One above that needs a `launcher`."""
    with open_tracer("scheduler", settings.otlp_traces_endpoint) as tracer:
        scheduler = _Scheduler(settings, folder, telemetry_of(settings, tracer), launcher, stop)
        await scheduler.serve(on_listening)


class _Scheduler:
    def __init__(
        self,
        settings: SchedulerSettings,
        folder: Path,
        telemetry: Telemetry,
        launcher: FrontLauncher | None,
        stop: asyncio.Event,
    ) -> None:
        self._settings, self._folder, self._telemetry, self._stop = settings, folder, telemetry, stop
        self._num_fronts = 1 if settings.api_server_count is None else settings.api_server_count
        self._credentials = CellCredentials.read(settings.cell_key, settings.cell_tls_dir)
        self._failure: StartupError | None = None
        self._events = None
        if config := settings.kv_events_config:
            self._events = EventPublisher(config, settings.host, self._capacity_of)
        self._cell = cell = Cell(
            prefix_caching=settings.enable_prefix_caching,
            min_handover_tokens=settings.min_handover_tokens,
            first_transfer_id=1 + secrets.randbits(62),  # Unlike an earlier scheduler's ids.
            observer=self._events.ledger if self._events else None,
        )
        self._workers = workers = WorkerRegistry(
            settings.drafter_addresses, model_files.tokenizer_fingerprint(folder)
        )
        self._adapters = adapters = AdapterRegistry(settings, workers.served_model)
        self._text = text = TextConfig(folder, settings)
        self._grammars = GrammarMasks(text.tokenizer, text.eos_token_ids)
        self._engine = engine = Engine(cell, workers, self._grammars, adapters.find, settings)
        self._status = CellStatus(cell, workers, engine, settings.base_names[0])
        self._limits = ClientLimits(settings)
        self._connections = ConnectionTracker.for_queue(settings.max_queued_sequences)
        self._accounts = Accounts(self._limits, self._connections, telemetry.metrics)
        self._fronts = FrontRegistry(
            self._status, workers, adapters, self._accounts, has_front_in_process=self._num_fronts == 1
        )
        self._local_cell = self._build_local_cell()
        self._ports = self._bind_client_ports(launcher)
        self._front_port = self._bind_front_port()

    async def serve(self, on_listening: OnListening) -> None:
        async with contextlib.AsyncExitStack() as started:
            started.callback(self._grammars.close)
            if self._front_port:
                await self._front_port.start()
                started.push_async_callback(self._front_port.stop, 0)
            async with asyncio.TaskGroup() as tasks:
                with contextlib.ExitStack() as running:
                    await self._start(on_listening)
                    for work in (self._connect_workers(), trim_memory_periodically()):
                        running.callback(tasks.create_task(work).cancel)
                    if self._events:
                        running.callback(tasks.create_task(self._events.run(self._engine)).cancel)
                    serving = tasks.create_task(self._keep_serving())
                    await self._stop.wait()
                    serving.cancel()
                    await self._drain()
        if self._failure:
            raise self._failure

    def _capacity_of(self, worker: str) -> WorkerCapacity:
        return self._cell.workers[worker].capacity

    def _build_local_cell(self) -> LocalCell:
        settings, workers, requests = self._settings, self._workers, self._telemetry.metrics
        registry, cell_metrics = CollectorRegistry(), CellMetrics(self._cell, workers, self._status.report)

        def max_model_len() -> int | None:
            return workers.model.max_sequence_len if workers.model else None

        for collector in (
            requests,
            cell_metrics,
            VllmMetrics(cell_metrics, requests, settings.base_names[0], max_model_len),
            WeightMetrics(self._engine.weights, self._engine.gate),
            OverloadMetrics(self._limits.budget, self._limits.quota, self._connections),
            self._fronts,
        ):
            registry.register(collector)
        store = ResponseStore(settings.max_stored_responses_memory, registry)
        return LocalCell(self._status, cell_metrics, registry, store, self._fronts)

    def _bind_client_ports(self, launcher: FrontLauncher | None) -> ClientPorts:
        settings = self._settings
        if self._num_fronts == 0:
            return NoFront(settings)
        if self._num_fronts > 1:
            assert launcher
            return OwnFronts(settings, self._front_server, self._fronts, launcher)
        handler = RequestHandler(
            self._engine, self._text, self._adapters, settings, self._telemetry, self._limits
        )
        servers = FrontendServers(settings, handler, self._local_cell, self._connections)
        return FrontInProcess(settings, servers, handler)

    def _bind_front_port(self) -> RpcServer | None:
        if (port := self._settings.front_port) is None:
            return None
        rpc = self._front_server.bind(self._settings.host, port, self._credentials, for_own=False)
        logger.info("fronts may join at %s", rpc.address)
        return rpc

    @cached_property
    def _front_server(self) -> FrontServer:
        """Set up what only fronts in other processes need."""
        self._engine.enforce(self._limits.quota)
        self._adapters.tell_fronts = self._fronts.publish_and_wait
        answers = CallAnswers(self._engine, self._local_cell, self._adapters, self._text, self._limits.quota)
        identity = identity_of(self._settings, self._folder, self._text)
        return FrontServer(self._fronts, answers, self._accounts, identity, self._settings.front_timeout)

    async def _start(self, on_listening: OnListening) -> None:
        """Start the fronts. Those in other processes take seconds, for which a signal does not wait."""
        starting, stopping = asyncio.create_task(self._ports.start()), asyncio.create_task(self._stop.wait())
        try:
            if self._num_fronts <= 1 or await ends_before(starting, stopping):
                addresses: tuple[str | None, str] | None = await starting
                if addresses is None and self._front_port:
                    addresses = None, self._front_port.address
                assert addresses, "a scheduler with no front has a --front-port"
                on_listening(*addresses)
        except StartupError as error:
            self._fail(error)
        finally:
            starting.cancel()
            stopping.cancel()

    async def _connect_workers(self) -> None:
        connect = partial(
            keep_connected, self._engine, self._settings, self._credentials, self._update_health
        )
        await WorkerDiscovery(self._settings.worker_addresses, self._workers, connect).run()

    async def _keep_serving(self) -> None:
        try:
            await self._ports.keep_serving()
        except StartupError as error:
            self._fail(error)

    async def _update_health(self) -> None:
        try:
            if self._workers.model:
                self._adapters.check_startup_adapters()
        except StartupError as error:
            self._fail(error)
        self._fronts.publish()
        await self._ports.set_serving(self._status.ready)
        if self._front_port:
            await self._front_port.set_serving(self._status.ready)

    def _fail(self, error: StartupError) -> None:
        self._failure = self._failure or error
        self._status.draining = True
        self._stop.set()

    async def _drain(self) -> None:
        self._status.draining = True
        await self._update_health()
        await self._ports.drain_connections()
        logger.info("stopping; open requests have %g s to finish", self._settings.shutdown_timeout)
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(self._settings.shutdown_timeout):
                await asyncio.gather(self._ports.drain_requests(), self._fronts.close())
        self._engine.fail_all(stopped())
        await self._fronts.gather_counts()  # A front that answers has had those failures.
        await self._ports.stop()
