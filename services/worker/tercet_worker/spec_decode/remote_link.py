"""Keeps the stream to a drafter in another process open."""

import asyncio
from typing import NoReturn

import grpc

from tercet.v1 import drafter_pb2, drafter_pb2_grpc
from tercet_common.cell_credentials import CellCredentials
from tercet_common.rpc import open_channel
from tercet_worker.spec_decode.link import MAX_DETAIL_CHARACTERS, DrafterLink
from tercet_worker.spec_decode.session import DrafterError, Session

type _Stream = grpc.aio.StreamStreamCall[drafter_pb2.DraftRequest, drafter_pb2.DraftResponse]

_REDIAL_SECONDS = 0.25
_HANDSHAKE_SECONDS = 30


class RemoteLink(DrafterLink):
    is_shared = True

    def __init__(self, address: str, target: drafter_pb2.Target, credentials: CellCredentials) -> None:
        super().__init__(f"the drafter at {address!r}")
        self._credentials = credentials
        self._address = address
        self._target = target

    async def keep_open(self) -> NoReturn:
        async with open_channel(self._address, self._credentials, "drafter") as channel:
            stub = drafter_pb2_grpc.DrafterServiceStub(channel)
            while True:
                stream: _Stream = stub.Draft(metadata=self._credentials.metadata)
                try:
                    await self._serve_stream(stream)
                except grpc.aio.AioRpcError as error:
                    is_starting = self.session is None and error.code() == grpc.StatusCode.UNAVAILABLE
                    self._lose(error.details() or error.code().name, expected=is_starting)
                except DrafterError as error:
                    self._lose(str(error))
                finally:
                    stream.cancel()
                await asyncio.sleep(_REDIAL_SECONDS)

    async def _serve_stream(self, stream: _Stream) -> NoReturn:
        info = await _handshake(stream, self._target)
        self.session = session = Session(info, self._target.vocab_size)
        self.detail = info.method[:MAX_DETAIL_CHARACTERS]
        # A write to a paused drafter can block, and an open read is what notices a dead one.
        writer = asyncio.create_task(_write_batches(stream, session))
        try:
            while True:
                session.receive((await _read(stream, "proposals")).proposals)
                self._last_warning = ""
        finally:
            writer.cancel()


async def _handshake(stream: _Stream, target: drafter_pb2.Target) -> drafter_pb2.DrafterInfo:
    try:
        async with asyncio.timeout(_HANDSHAKE_SECONDS):
            await _write(stream, drafter_pb2.DraftRequest(target=target))
            return (await _read(stream, "info")).info
    except TimeoutError:
        raise DrafterError(f"it did not answer the handshake within {_HANDSHAKE_SECONDS} s") from None


async def _write_batches(stream: _Stream, session: Session) -> None:
    while await _write(stream, await session.next_request()):
        pass


async def _write(stream: _Stream, request: drafter_pb2.DraftRequest) -> bool:
    """Write a request. Return False if the stream has closed; a read then says why."""
    try:
        await stream.write(request)
    except (grpc.aio.AioRpcError, asyncio.InvalidStateError):
        return False
    return True


async def _read(stream: _Stream, body: str) -> drafter_pb2.DraftResponse:
    response = await stream.read()
    if not isinstance(response, drafter_pb2.DraftResponse):
        raise DrafterError("it closed the stream")
    if not response.HasField(body):  # type: ignore[arg-type]
        raise DrafterError(f"it sent {response.WhichOneof('body')} in place of {body}")
    return response
