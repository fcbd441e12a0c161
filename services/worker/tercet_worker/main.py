"""The life of a worker process: listen, load, serve, stop."""

import asyncio
import gc
import logging
import os
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import uvloop

from tercet.v1 import worker_pb2, worker_pb2_grpc
from tercet_serving.rpc import UNLIMITED, RpcServer
from tercet_serving.settings import WorkerSettings
from tercet_serving.signals import stop_requested
from tercet_worker.loading import load_replica
from tercet_worker.servicer import WorkerServicer

if TYPE_CHECKING:
    from tercet_worker.replica import Replica

logger = logging.getLogger(__name__)

_SERVICE_NAME = worker_pb2.DESCRIPTOR.services_by_name["WorkerService"].full_name
# For the steps on the device to be answered, once the stream is ending.
_GRACE_SECONDS = 5


def run(
    settings: WorkerSettings,
    on_listening: Callable[[str], None],
    load: Callable[[WorkerSettings], "Replica"] = load_replica,
) -> None:
    """Serves until SIGTERM or SIGINT. `on_listening` gets the address before anything slow begins.

    Raises StartupError if the worker cannot start, and StepFailedError if the device fails.
    """
    uvloop.run(_serve(settings, on_listening, load))


async def _serve(
    settings: WorkerSettings, on_listening: Callable[[str], None], load: Callable[[WorkerSettings], "Replica"]
) -> None:
    stop = asyncio.create_task(stop_requested().wait())
    # A plan's size is bounded by the worker's own limits, which are not known yet.
    rpc = RpcServer(settings.host, settings.grpc_port, [_SERVICE_NAME], max_request_bytes=UNLIMITED)
    servicer = WorkerServicer()
    worker_pb2_grpc.add_WorkerServiceServicer_to_server(servicer, rpc.server)
    await rpc.start()
    try:
        on_listening(rpc.address)
        loading = asyncio.create_task(asyncio.to_thread(load, settings))
        if not await _ends_before(loading, stop):
            logger.info("Stopped while loading")
            os._exit(0)  # An import or a compilation cannot be interrupted, and an orderly exit waits for it.
        replica = loading.result()
        gc.freeze()  # A full collection would otherwise walk all of torch and vLLM between two steps.
        servicer.open(replica)
        await rpc.set_serving(True)
        logger.info("Ready: %s", replica.description)

        if not await _ends_before(servicer.failure, stop):
            logger.info("Stopping")
            await rpc.set_serving(False)
            await servicer.close(settings.shutdown_timeout)
    finally:
        await rpc.server.stop(_GRACE_SECONDS)
    if servicer.failure.done():
        servicer.failure.result()


async def _ends_before(work: asyncio.Future[Any], stop: asyncio.Future[Any]) -> bool:
    await asyncio.wait([work, stop], return_when=asyncio.FIRST_COMPLETED)
    return work.done()
