"""The source's side: copies of blocks, held for a peer to pull."""

from typing import NamedTuple

import jax
from jax.errors import JaxRuntimeError
from jax.experimental.transfer import TransferServer

from tercet.v1 import worker_pb2
from tercet_worker.device import Device
from tercet_worker.errors import TransferError
from tercet_worker.transfer.pieces import BlocksByGroup
from tercet_worker.transfer.servers import SENDING_BUFFERS, PerPeer, start_server
from tercet_worker.transfer.staging import Reservation, Staging


class _Held(NamedTuple):
    server: TransferServer
    reservation: Reservation
    arrays: list[jax.Array]


class Source:
    def __init__(self, device: Device, staging: Staging, host: str) -> None:
        self._device = device
        self._staging = staging
        self._host = host
        self._servers = PerPeer[TransferServer]()
        self._held: dict[int, _Held] = {}  # By transfer id.

    async def room_for(self, block_ids: BlocksByGroup) -> None:
        await self._device.room_to_copy(block_ids)

    def offer(self, offer: worker_pb2.Offer, block_ids: BlocksByGroup) -> str:
        """Orders a copy behind what is on the device, and gives the address to pull it from."""
        reservation = self._staging.reserve(offer.peer, self._device.staged(list(map(len, block_ids))))
        try:
            server = self._servers.get(offer.peer) or self._servers.add(
                offer.peer, start_server(self._device.jax_device, self._host, SENDING_BUFFERS)
            )
            arrays = jax.tree.leaves(self._device.gather_blocks(offer.data_rank, block_ids))
            server.await_pull(offer.transfer_id, arrays)
        except (JaxRuntimeError, TransferError) as error:
            self._staging.release(reservation, [])
            raise TransferError(f"cannot offer blocks on {self._host[:100]!r}: {error}") from None
        self._held[offer.transfer_id] = _Held(server, reservation, arrays)
        return server.address()

    def end(self, transfer_id: int, *, failed: bool) -> None:
        if (held := self._held.pop(transfer_id, None)) is None:
            return
        for array in held.arrays:
            array.delete()  # The server refers to it until it is pulled. A pull now fails.
        self._staging.release(held.reservation, [])
        if failed:
            self._servers.retire(held.reservation.peer, held.server)

    def drop_idle_servers(self) -> None:
        self._servers.drop_idle()

    def close(self) -> None:
        for transfer_id in list(self._held):
            self.end(transfer_id, failed=True)
        self._servers.clear()
