"""The scheduler's entry point: builds its parts, serves, and drains."""

import asyncio
import contextlib
import logging
import secrets
from collections.abc import Callable
from functools import partial
from pathlib import Path

from prometheus_client import CollectorRegistry

from tercet_common import model_files
from tercet_common.cell_credentials import CellCredentials
from tercet_common.errors import StartupError
from tercet_common.garbage_collection import (
    trim_memory_periodically,
    tune_gc,
    unmap_large_blocks_on_free,
)
from tercet_common.settings import SchedulerSettings
from tercet_common.signals import stop_signal_event
from tercet_common.tracing import open_tracer
from tercet_scheduler.core.cell import Cell
from tercet_scheduler.engine.engine import Engine
from tercet_scheduler.engine.grammar_masks import GrammarMasks
from tercet_scheduler.engine.worker_connection import keep_connected
from tercet_scheduler.engine.worker_discovery import WorkerDiscovery
from tercet_scheduler.engine.worker_registry import WorkerRegistry
from tercet_scheduler.errors import Reason, RequestError
from tercet_scheduler.event_loop import Loop
from tercet_scheduler.frontend.servers import FrontendServers
from tercet_scheduler.input_processing.text_config import TextConfig
from tercet_scheduler.lora.registry import AdapterRegistry
from tercet_scheduler.metrics import CellMetrics, WeightMetrics
from tercet_scheduler.request_handler import RequestHandler
from tercet_scheduler.status import CellStatus
from tercet_scheduler.telemetry.request_metrics import RequestMetrics
from tercet_scheduler.telemetry.request_record import Telemetry
from tercet_scheduler.telemetry.vllm_metrics import VllmMetrics
from tercet_scheduler.text.without_torch import hide_model_libraries

logger = logging.getLogger(__name__)

type OnListening = Callable[[str, str], None]  # Takes the HTTP address and the gRPC address.


def run(settings: SchedulerSettings, on_listening: OnListening) -> None:
    """Serve until SIGTERM or SIGINT."""
    hide_model_libraries()
    folder = model_files.fetch(settings.source, weights=False)

    tune_gc()
    unmap_large_blocks_on_free()

    def on_started(http_address: str, grpc_address: str) -> None:
        tune_gc()
        on_listening(http_address, grpc_address)

    async def main() -> None:
        await serve(settings, folder, on_started, stop_signal_event())

    asyncio.run(main(), loop_factory=Loop)


async def serve(
    settings: SchedulerSettings, folder: Path, on_listening: OnListening, stop: asyncio.Event
) -> None:
    with open_tracer("scheduler", settings.otlp_traces_endpoint) as tracer:
        credentials = CellCredentials.read(settings.cell_key, settings.cell_tls_dir)
        cell = Cell(
            prefix_caching=settings.enable_prefix_caching,
            min_handover_tokens=settings.min_handover_tokens,
            first_transfer_id=1 + secrets.randbits(62),  # Unlike an earlier scheduler's ids.
        )
        workers = WorkerRegistry(settings.drafter_addresses, model_files.tokenizer_fingerprint(folder))
        adapters = AdapterRegistry(settings, workers.served_model)
        text = TextConfig(folder, settings)
        grammars = GrammarMasks(text.tokenizer, text.eos_token_ids)
        engine = Engine(cell, workers, grammars, adapters.find, settings)
        registry = CollectorRegistry()
        logs_requests = settings.enable_log_requests and not settings.disable_log_requests
        telemetry = Telemetry(RequestMetrics(registry), tracer, logs_requests)
        handler = RequestHandler(engine, text, adapters, settings, telemetry)
        status = CellStatus(cell, workers, engine, handler.served_model_names[0])
        registry.register(metrics := CellMetrics(cell, workers, status.report))
        name = handler.served_model_names[0]
        registry.register(VllmMetrics(metrics, telemetry.metrics, name, lambda: handler.max_model_len))
        registry.register(WeightMetrics(engine.weights, engine.gate))
        servers = FrontendServers(settings, handler, status.report, registry)
        failures: list[StartupError] = []

        async def update_health() -> None:
            try:
                if workers.model:
                    adapters.check_startup_adapters()
            except StartupError as error:
                failures.append(error)
                status.draining = True
                stop.set()
            await servers.set_serving(status.ready)

        connect = partial(keep_connected, engine, settings, credentials, update_health)
        discovery = WorkerDiscovery(settings.worker_addresses, workers, connect)
        on_listening(*await servers.start())
        async with asyncio.TaskGroup() as tasks:
            connections = tasks.create_task(discovery.run())
            trimming = tasks.create_task(trim_memory_periodically())
            await stop.wait()
            trimming.cancel()
            status.draining = True
            await update_health()
            await servers.drain_connections(settings.shutdown_delay, settings.shutdown_timeout)
            logger.info("stopping; open requests have %g s to finish", settings.shutdown_timeout)
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(handler.drain(), settings.shutdown_timeout)
            cause = "the scheduler stopped before the request finished"
            engine.fail_all(RequestError(Reason.UNAVAILABLE, cause))
            await servers.stop()
            connections.cancel()
        grammars.close()
        if failures:
            raise failures[0]
