"""The encrypted path: blocks pass through host memory and a gRPC stream, under the cell's mutual TLS.

Each pull has a connection of its own, so a frozen peer holds up no other and leaves nothing behind.
"""

import asyncio
import math
from collections import deque
from collections.abc import AsyncIterator

import grpc
import jax
import numpy as np
from jax.errors import JaxRuntimeError

from tercet.v1 import blocks_pb2, blocks_pb2_grpc
from tercet_common.cell_credentials import CellCredentials
from tercet_common.errors import StartupError
from tercet_common.lifecycle import role_auth_interceptor
from tercet_common.rpc import RpcServer, join_address, open_channel
from tercet_worker.errors import TransferError
from tercet_worker.kv_transfer import addresses
from tercet_worker.kv_transfer.staging import Awaited
from tercet_worker.kv_transfer.transport import Parcel, Transport

type _FetchCall = grpc.aio.UnaryStreamCall[blocks_pb2.FetchRequest, blocks_pb2.FetchResponse]

# The event loop, which also dispatches steps, copies each message a few times.
_MESSAGE_BYTES = 1 << 20
_MAX_REQUEST_BYTES = 1024
# The caller's own timer ends a pull. The call's later deadline is for the source, if the caller has frozen.
_DEADLINE_MARGIN_SECONDS = 5

_stopping: set[asyncio.Task[None]] = set()  # The event loop keeps only weak references to tasks.


class _Offer:
    """The part of an offer that has not been sent. It alone holds the arrays, so `end` frees them."""

    def __init__(self, arrays: list[jax.Array]) -> None:
        self.is_fetched = False
        self.is_ended = False
        self._arrays = deque(arrays)
        self._unsent = memoryview(b"")  # The rest of the array that is being sent, on the host.

    async def next_bytes(self) -> bytes:
        """Return the next message's bytes, or none once all is sent or the offer has ended."""
        if not self._unsent and self._arrays:
            content = await asyncio.to_thread(_to_host, self._arrays.popleft())
            if not self.is_ended:
                self._unsent = content
        data, self._unsent = self._unsent[:_MESSAGE_BYTES], self._unsent[_MESSAGE_BYTES:]
        return data.tobytes()

    def end(self) -> None:
        self.is_ended = True
        self._arrays.clear()
        self._unsent = memoryview(b"")


class EncryptedTransport(blocks_pb2_grpc.BlockServiceServicer, Transport):
    def __init__(self, credentials: CellCredentials, host: str) -> None:
        self._credentials = credentials
        self._host = host
        self._rpc: RpcServer | None = None
        self._offers: dict[int, _Offer] = {}  # By key.

    async def start(self) -> None:
        if self._rpc:
            return
        try:
            self._rpc = RpcServer(
                addresses.specific_ip(self._host),
                0,
                [],
                max_request_bytes=_MAX_REQUEST_BYTES,
                auth_interceptor=role_auth_interceptor("worker", self._credentials, caller="worker"),
                certificates=self._credentials.certificates,
            )
        except (StartupError, RuntimeError) as error:
            raise TransferError(f"cannot offer blocks on {self._host}: {error.__cause__ or error}") from None
        blocks_pb2_grpc.add_BlockServiceServicer_to_server(self, self._rpc.server)
        await self._rpc.start()

    def offer(self, key: int, peer: str, arrays: list[jax.Array]) -> str:
        assert self._rpc
        self._offers[key] = _Offer(arrays)
        return self._rpc.address

    def end(self, key: int, *, failed: bool) -> None:
        self._offers.pop(key).end()

    def close(self) -> None:
        if self._rpc:
            _stopping.add(task := asyncio.create_task(self._rpc.stop(0)))
            task.add_done_callback(_stopping.discard)

    async def Fetch(
        self,
        request: blocks_pb2.FetchRequest,
        context: "grpc.aio.ServicerContext[blocks_pb2.FetchRequest, blocks_pb2.FetchResponse]",
    ) -> AsyncIterator[blocks_pb2.FetchResponse]:
        offer = self._offers.get(request.transfer_id)
        if offer is None or offer.is_fetched:
            await context.abort(grpc.StatusCode.NOT_FOUND, "the blocks are not on offer")
        offer.is_fetched = True
        try:
            while data := await offer.next_bytes():
                yield blocks_pb2.FetchResponse(data=data)
        except JaxRuntimeError as error:
            await context.abort(grpc.StatusCode.INTERNAL, f"the copy failed: {error}"[:1000])
        if offer.is_ended:
            await context.abort(grpc.StatusCode.ABORTED, "the source ended the transfer")

    async def pull(self, parcel: Parcel, timeout_ms: int, filling: list[Awaited]) -> list[jax.Array]:
        address = join_address(*addresses.parse(parcel.address))
        async with open_channel(address, self._credentials, "worker") as channel:
            call: _FetchCall = blocks_pb2_grpc.BlockServiceStub(channel).Fetch(
                blocks_pb2.FetchRequest(transfer_id=parcel.key),
                timeout=timeout_ms / 1000 + _DEADLINE_MARGIN_SECONDS,
                metadata=self._credentials.metadata,
            )
            try:
                arrays = [await _receive_array(call, shape) for shape in parcel.shapes]
                if isinstance(await call.read(), blocks_pb2.FetchResponse):
                    raise TransferError("the source offered more blocks than were pulled")
            except grpc.aio.AioRpcError as error:
                raise TransferError(f"the pull failed: {error.details()}") from None
            except JaxRuntimeError as error:
                raise TransferError(f"the pull failed: {error}") from None
        return arrays


async def _receive_array(call: _FetchCall, shape: jax.ShapeDtypeStruct) -> jax.Array:
    content = np.empty(math.prod(shape.shape) * shape.dtype.itemsize, np.uint8)
    unfilled = content.data
    while unfilled:
        response = await call.read()
        if not isinstance(response, blocks_pb2.FetchResponse) or len(data := response.data) > len(unfilled):
            raise TransferError("the source offered another number of blocks than were pulled")
        unfilled[: len(data)] = data
        unfilled = unfilled[len(data) :]
    values = content.view(shape.dtype).reshape(shape.shape)
    return await asyncio.to_thread(lambda: jax.device_put(values, shape.sharding).block_until_ready())


def _to_host(array: jax.Array) -> memoryview:
    """Wait for the array, and give its bytes in row-major order."""
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8).data
