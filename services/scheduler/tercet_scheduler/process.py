"""What the process of a scheduler and that of a front both do to start."""

import asyncio
from collections.abc import Awaitable, Callable
from pathlib import Path

from opentelemetry import trace

from tercet_common import model_files
from tercet_common.garbage_collection import tune_gc, unmap_large_blocks_on_free
from tercet_common.settings import FrontendSettings
from tercet_common.signals import stop_signal_event
from tercet_scheduler.event_loop import Loop
from tercet_scheduler.telemetry.request_metrics import RequestMetrics
from tercet_scheduler.telemetry.request_record import Telemetry
from tercet_scheduler.text.without_torch import hide_model_libraries

type OnListening = Callable[[str | None, str], None]  # Takes any HTTP address, and the gRPC address.
# Takes the model's folder, and serves until the event is set.
type Serve = Callable[[Path, OnListening, asyncio.Event], Awaitable[None]]


def run_until_signal(settings: FrontendSettings, serve: Serve, on_listening: OnListening) -> None:
    """Serve until SIGTERM or SIGINT."""
    hide_model_libraries()
    folder = model_files.fetch(settings.source, weights=False)

    tune_gc()
    unmap_large_blocks_on_free()

    def on_started(http_address: str | None, grpc_address: str) -> None:
        tune_gc()
        on_listening(http_address, grpc_address)

    async def main() -> None:
        await serve(folder, on_started, stop_signal_event())

    asyncio.run(main(), loop_factory=Loop)


def telemetry_of(settings: FrontendSettings, tracer: trace.Tracer | None) -> Telemetry:
    return Telemetry(
        RequestMetrics(), tracer, settings.enable_log_requests and not settings.disable_log_requests
    )
