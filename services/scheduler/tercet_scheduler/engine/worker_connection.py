"""Keeps the step stream to one worker open, reconnecting when it ends."""

import asyncio
from collections.abc import Awaitable, Callable

import grpc

from tercet.v1 import worker_pb2, worker_pb2_grpc
from tercet_common.cell_credentials import CellCredentials
from tercet_common.protocol import PROTOCOL_VERSION
from tercet_common.rpc import open_channel, split_address
from tercet_common.settings import SchedulerSettings
from tercet_scheduler.core.step import ProtocolError
from tercet_scheduler.engine.engine import Engine
from tercet_scheduler.engine.step_messages import milliseconds
from tercet_scheduler.engine.watchdog import BEATS_PER_TIMEOUT, Watchdog

type _Stream = grpc.aio.StreamStreamCall[worker_pb2.StepRequest, worker_pb2.StepResponse]
type _OnChange = Callable[[], Awaitable[None]]

_REDIAL_SECONDS = 0.25
_HANDSHAKE_SECONDS = 30


async def keep_connected(
    engine: Engine,
    settings: SchedulerSettings,
    credentials: CellCredentials,
    on_change: _OnChange,
    address: str,
    is_wanted: Callable[[], bool],
) -> None:
    """Connect while `is_wanted()`. Calls `on_change` when the worker may have joined, drained or left."""
    hello = worker_pb2.Hello(
        protocol_version=PROTOCOL_VERSION,
        drafter_addresses=settings.drafter_addresses,
        heartbeat_interval_ms=milliseconds(settings.heartbeat_timeout / BEATS_PER_TIMEOUT),
        step_timeout_ms=milliseconds(settings.step_timeout),
        worker_host=split_address(address)[0],
    )
    async with open_channel(address, credentials) as channel:
        stub = worker_pb2_grpc.WorkerServiceStub(channel)
        while is_wanted():
            stream: _Stream = stub.Step(metadata=credentials.metadata)
            try:
                info = await _handshake(stream, hello)
                watchdog = Watchdog(settings.heartbeat_timeout, settings.step_timeout)
                await _exchange(address, stream, info, engine, watchdog, on_change)
            except grpc.aio.AioRpcError as error:
                starting = error.code() == grpc.StatusCode.UNAVAILABLE
                engine.detach(address, error.details() or error.code().name, may_be_starting=starting)
            except ProtocolError as error:
                engine.detach(address, str(error), may_be_starting=False)
            finally:
                stream.cancel()
            await on_change()
            await asyncio.sleep(_REDIAL_SECONDS)


async def _handshake(stream: _Stream, hello: worker_pb2.Hello) -> worker_pb2.WorkerInfo:
    try:
        async with asyncio.timeout(_HANDSHAKE_SECONDS):
            await _write(stream, worker_pb2.StepRequest(hello=hello))
            response = await _read(stream)
    except TimeoutError:
        raise ProtocolError(f"it did not answer the handshake within {_HANDSHAKE_SECONDS} s") from None
    if not response.HasField("info"):
        raise ProtocolError(f"it sent {response.WhichOneof('body')} out of turn")
    return response.info


async def _exchange(
    address: str,
    stream: _Stream,
    info: worker_pb2.WorkerInfo,
    engine: Engine,
    watchdog: Watchdog,
    on_change: _OnChange,
) -> None:
    async def send() -> None:
        capacity = engine.read_handshake(info)
        async for request in engine.weights.catch_up(address, info):
            if not await _write(stream, request):
                return
        engine.attach(address, info, capacity)
        await on_change()
        async for request in engine.outgoing(address):
            watchdog.sent(request)
            if not await _write(stream, request):
                return
        await stream.done_writing()

    async def receive() -> None:
        while True:
            response = await _read(stream)
            watchdog.heard(response)
            engine.receive(address, response)
            if response.heartbeat.draining:
                await on_change()

    try:
        async with asyncio.TaskGroup() as tasks:
            for work in (send(), receive(), watchdog.watch()):
                tasks.create_task(work)
    except ExceptionGroup as errors:
        raise errors.exceptions[0] from None


async def _write(stream: _Stream, request: worker_pb2.StepRequest) -> bool:
    """Send a message and return whether the stream is still open. If not, the next read says why."""
    try:
        await stream.write(request)
    except (grpc.aio.AioRpcError, asyncio.InvalidStateError):
        return False
    return True


async def _read(stream: _Stream) -> worker_pb2.StepResponse:
    response = await stream.read()
    if not isinstance(response, worker_pb2.StepResponse):
        raise ProtocolError("it closed the step stream")
    return response
