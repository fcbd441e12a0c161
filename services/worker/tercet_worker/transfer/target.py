"""The target's side: pulls blocks into staging arrays, and writes them only once all have arrived."""

import asyncio
import time

import jax
from jax.errors import JaxRuntimeError
from jax.experimental.transfer import TransferConnection, TransferServer

from tercet.v1 import worker_pb2
from tercet_worker.device import Device, is_ready
from tercet_worker.errors import TransferError
from tercet_worker.transfer import addresses
from tercet_worker.transfer.pieces import BlocksByGroup, Piece
from tercet_worker.transfer.servers import RECEIVING_BUFFERS, PerPeer, start_server
from tercet_worker.transfer.staging import Staging

# Polling leaves no thread waiting for a frozen peer. It slows in proportion to the time waited.
_MIN_POLL_SECONDS = 0.001
_POLL_SHARE = 0.02

type _Link = tuple[TransferConnection, TransferServer]


class Target:
    def __init__(self, device: Device, staging: Staging, host: str) -> None:
        self._device = device
        self._staging = staging
        self._host = host
        self._links = PerPeer[_Link]()

    async def pull(
        self, pull: worker_pb2.Pull, block_ids: BlocksByGroup, in_turn: asyncio.Event, deadline: float
    ) -> int:
        """Gives the bytes written. It writes nothing if it is cancelled or raises TransferError.

        `in_turn` is set once the plans sent before it, which may still use its blocks, are on the device.
        """
        link = await self._link_to(pull.address)
        reservation = self._staging.reserve(pull.address, self._device.staged(list(map(len, block_ids))))
        awaited: list[jax.Array] = []
        try:
            try:
                pieces: list[Piece] = link[0].pull(pull.transfer_id, self._device.piece_shapes(block_ids))
                await _arrival(awaited := jax.tree.leaves(pieces))
            except JaxRuntimeError as error:
                self._links.retire(pull.address, link)
                raise TransferError(f"the pull failed: {error}") from None
            except asyncio.CancelledError:
                self._links.retire(pull.address, link)
                raise
            await in_turn.wait()
            await self._device.room_to_copy(block_ids)
            if time.monotonic() > deadline:  # As when this process was itself paused.
                raise TransferError(f"the blocks took more than {pull.timeout_ms} ms")
            awaited = self._device.write_blocks(pull.data_rank, block_ids, pieces)
            return self._device.transfer_bytes(block_ids)
        finally:
            self._staging.release(reservation, awaited)

    def drop_idle_servers(self) -> None:
        self._links.drop_idle()

    def close(self) -> None:
        self._links.clear()

    async def _link_to(self, address: str) -> _Link:
        if link := self._links.get(address):
            return link
        reached = await addresses.reach(address, addresses.specific_ip(self._host))
        if link := self._links.get(address):  # Another pull made it meanwhile.
            return link
        try:
            server = start_server(self._device.jax_device, self._host, RECEIVING_BUFFERS)
            return self._links.add(address, (server.connect(reached), server))
        except JaxRuntimeError as error:
            raise TransferError(f"cannot connect to {reached}: {error}") from None


async def _arrival(arrays: list[jax.Array]) -> None:
    start = time.monotonic()
    for array in arrays:
        while not is_ready(array):  # noqa: ASYNC110  # An array has no callback.
            await asyncio.sleep(max(_MIN_POLL_SECONDS, (time.monotonic() - start) * _POLL_SHARE))
        array.block_until_ready()  # A failed array is ready too, and would spoil the cache.
