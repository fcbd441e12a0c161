"""Keeps the step stream to one worker open."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import NoReturn

import grpc

from tercet.v1 import worker_pb2, worker_pb2_grpc
from tercet_scheduler.core.step import ProtocolError
from tercet_scheduler.engine.engine import Engine
from tercet_serving.rpc import open_channel

type _Stream = grpc.aio.StreamStreamCall[worker_pb2.StepRequest, worker_pb2.StepResponse]

_REDIAL_SECONDS = 0.25
_HANDSHAKE_SECONDS = 30


async def keep_linked(address: str, engine: Engine, on_change: Callable[[], Awaitable[None]]) -> NoReturn:
    """Dials the worker until cancelled, and calls `on_change` whenever it may have joined or left."""
    async with open_channel(address) as channel:
        stub = worker_pb2_grpc.WorkerServiceStub(channel)
        while True:
            stream: _Stream = stub.Step()
            try:
                engine.attach(address, await _shake_hands(stream, engine.hello()))
                await on_change()
                await _exchange(address, stream, engine)
            except grpc.aio.AioRpcError as error:
                # UNAVAILABLE is how a worker that is still starting answers.
                starting = error.code() == grpc.StatusCode.UNAVAILABLE
                engine.detach(address, error.details() or error.code().name, expected=starting)
            except ProtocolError as error:
                engine.detach(address, str(error), expected=False)
            finally:
                stream.cancel()
            await on_change()
            await asyncio.sleep(_REDIAL_SECONDS)


async def _shake_hands(stream: _Stream, hello: worker_pb2.Hello) -> worker_pb2.WorkerInfo:
    try:
        async with asyncio.timeout(_HANDSHAKE_SECONDS):
            await _write(stream, worker_pb2.StepRequest(hello=hello))
            return (await _read(stream, "info")).info
    except TimeoutError:
        raise ProtocolError(f"it did not answer the handshake within {_HANDSHAKE_SECONDS} s") from None


async def _exchange(address: str, stream: _Stream, engine: Engine) -> None:
    async def send() -> None:
        async for request in engine.outgoing(address):
            if not await _write(stream, request):
                return

    async def receive() -> None:
        while True:
            response = await _read(stream, "result", "drafts")
            if response.HasField("result"):
                engine.receive_result(address, response.result)
            else:
                engine.receive_drafts(address, response.drafts)

    try:
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(send())
            tasks.create_task(receive())
    except ExceptionGroup as errors:
        raise errors.exceptions[0] from None


async def _write(stream: _Stream, request: worker_pb2.StepRequest) -> bool:
    """Tells whether the stream is still open. If not, the next read says why."""
    try:
        await stream.write(request)
    except (grpc.aio.AioRpcError, asyncio.InvalidStateError):
        return False
    return True


async def _read(stream: _Stream, *bodies: str) -> worker_pb2.StepResponse:
    response = await stream.read()
    if not isinstance(response, worker_pb2.StepResponse):
        raise ProtocolError("it closed the step stream")
    if response.WhichOneof("body") not in bodies:
        raise ProtocolError(f"it sent {response.WhichOneof('body')} out of turn")
    return response
