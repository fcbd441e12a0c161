"""One host's end of a step stream's transfers: it moves the parts that its own devices hold.

They go to and come from another worker, or this host's tiers.
"""

import asyncio
import time
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple, NoReturn

import jax

from tercet_common.cell_credentials import CellCredentials
from tercet_common.settings import WorkerSettings
from tercet_worker.device import until_ready
from tercet_worker.kv_tiers.journal import Update
from tercet_worker.kv_tiers.tiers import Tiers
from tercet_worker.kv_transfer.block_copier import BlockCopier, Selection, device_errors_fail_transfer
from tercet_worker.kv_transfer.direct_transport import DirectTransport
from tercet_worker.kv_transfer.parts import Part, Placement, Route, routes
from tercet_worker.kv_transfer.pieces import HashesByGroup, Piece
from tercet_worker.kv_transfer.staging import Awaited, Reservation, Staging
from tercet_worker.kv_transfer.tls_transport import EncryptedTransport
from tercet_worker.kv_transfer.transport import Parcel, Transport

_SWEEP_SECONDS = 0.5
_KEY_STEP = 1 << 40  # Transfer ids count up, so no two that are open at once are this far apart.

type Addresses = dict[int, str]  # By the number of a host that has something to send.
type MakeEndpoint = Callable[[BlockCopier, Transport, Staging, Tiers | None], Endpoint]
type TierListener = Callable[[int, Update], None]  # It takes the number of the host.


class Transfer(NamedTuple):
    """An Offer, a Pull or a Save that has been checked."""

    id: int
    blocks: Selection
    peer: str  # The target's name in an offer, and the source's address in a pull.
    peer_placement: Placement
    hashes: HashesByGroup = ()  # The blocks' names in the tiers, if they go to or come from there.


@dataclass
class _Offered:
    reservation: Reservation
    copied: list[jax.Array] = field(default_factory=list)  # Ready once the copy is complete.
    keys: list[int] = field(default_factory=list)  # What the transport holds.


def encrypts_blocks(settings: WorkerSettings) -> bool:
    return settings.cell_tls_dir is not None and settings.kv_transfer != "direct"


def open_transport(copier: BlockCopier, host: str, credentials: CellCredentials | None) -> Transport:
    """With no credentials, it is the direct path."""
    if credentials:
        return EncryptedTransport(credentials, host)
    return DirectTransport(copier.device.meshes.local_devices[0], host, copier.max_part_bytes)


class Endpoint:
    """`offer`, `save` and `write` queue programs, so every host of a replica calls them at the same point."""

    def __init__(
        self, copier: BlockCopier, transport: Transport, staging: Staging, tiers: Tiers | None
    ) -> None:
        self.has_tiers = tiers is not None
        self._any_tiers = tiers
        self._copier = copier
        self._transport = transport
        self._staging = staging
        self._device = copier.device
        self._host = copier.device.meshes.local_devices[0].process_index
        # All by transfer id.
        self._offered: dict[int, _Offered] = {}
        self._fetches: dict[int, asyncio.Task[float]] = {}
        self._arrived: dict[int, tuple[Reservation, list[Piece]]] = {}

    @property
    def num_staged_blocks(self) -> int:
        return self._staging.num_used

    async def start(self) -> None:
        """Get ready to offer, if it is not ready yet. Raises TransferError."""
        await self._transport.start()

    async def wait_to_copy(self, transfer: Transfer) -> None:
        """Wait until the device's queue has room for a transfer's programs."""
        await self._device.wait_for_copy_queue(len(self._copier.split(transfer.blocks.block_ids)))

    async def wait_to_gather(self, transfer: Transfer) -> None:
        """Wait until `offer` or `save` may copy blocks out of the cache, or raise TransferError."""
        await self.wait_to_copy(transfer)
        await self._staging.wait_to_send(self._num_blocks(transfer))

    def offer(self, transfer: Transfer) -> asyncio.Future[Addresses]:
        """Queue a copy of the blocks, or take those that were fetched from the tiers. Call it after `start`.

        The future is done when the copy is. Either may raise TransferError.
        """
        if transfer.hashes:
            del self._fetches[transfer.id]
            reservation, pieces = self._arrived.pop(transfer.id)
            offered = self._offered[transfer.id] = _Offered(reservation)
        else:
            reservation = self._staging.reserve(transfer.peer, self._num_blocks(transfer))
            offered = self._offered[transfer.id] = _Offered(reservation)
            pieces, offered.copied = self._gather(transfer)
        by_target: defaultdict[int, list[jax.Array]] = defaultdict(list)
        for index, route in self._routes(transfer, self._placement(transfer), transfer.peer_placement):
            if route.source_host == self._host:
                by_target[route.target_host].append(pieces[index][route.part])
        addresses = {}
        for host, arrays in by_target.items():
            addresses[self._host] = self._transport.offer(_key(transfer, host), transfer.peer, arrays)
            offered.keys.append(_key(transfer, host))
        return asyncio.create_task(_once_copied(offered.copied, addresses))

    def save(self, transfer: Transfer) -> asyncio.Future[None]:
        """Queue a copy of the blocks into the tiers. It or its future may raise TransferError."""
        pieces, copied = self._gather(transfer)
        saving = self._tiers.save(transfer.blocks, transfer.hashes, pieces)
        reservation = self._staging.reserve(transfer.peer, self._num_blocks(transfer))
        self._staging.release(reservation, [saving, *copied])
        return asyncio.shield(asyncio.wrap_future(saving))  # It is worth finishing after the stream ends.

    def fetch(self, transfer: Transfer, timeout_ms: int) -> asyncio.Future[float]:
        """Bring blocks into the staging area, from a peer or the tiers.

        The future gives the seconds that they took, or raises TransferError if they did not all arrive.
        """
        self._fetches[transfer.id] = task = asyncio.create_task(self._fetch(transfer, timeout_ms))
        return task

    def write(self, transfer: Transfer) -> None:
        """Queue a copy of fetched blocks into the cache, which ends the transfer here."""
        del self._fetches[transfer.id]
        reservation, pieces = self._arrived.pop(transfer.id)
        self._staging.release(reservation, self._copier.write(transfer.blocks, pieces))

    def end(self, transfer_id: int, failed: bool) -> None:
        """Free whatever is held for a transfer."""
        if offered := self._offered.pop(transfer_id, None):
            for key in offered.keys:
                self._transport.end(key, failed=failed)
            self._staging.release(offered.reservation, offered.copied)
        if task := self._fetches.pop(transfer_id, None):
            task.cancel()
        if arrived := self._arrived.pop(transfer_id, None):
            self._staging.release(arrived[0], [])

    def touch(self, hashes_by_rank: list[tuple[int, list[bytes]]]) -> None:
        for dp_rank, hashes in hashes_by_rank:
            self._tiers.touch(dp_rank, hashes)

    def set_epoch(self, epoch: int) -> None:
        self._tiers.set_epoch(epoch)

    def watch_tiers(self, listener: TierListener) -> None:
        """Until the endpoint closes, have the listener told of all that the tiers hold, on any thread."""
        self._tiers.watch(partial(listener, self._host))

    async def keep_sweeping(self) -> NoReturn:
        while True:
            await asyncio.sleep(_SWEEP_SECONDS)
            self._staging.sweep()
            self._transport.drop_idle()

    def close(self) -> None:
        for transfer_id in [*self._offered, *self._fetches]:
            self.end(transfer_id, True)
        self._transport.close()
        if self.has_tiers:
            self._tiers.watch(None)

    @property
    def _tiers(self) -> Tiers:
        assert self._any_tiers  # A stream that has none refuses every message about them.
        return self._any_tiers

    def _gather(self, transfer: Transfer) -> tuple[list[Piece], list[jax.Array]]:
        with device_errors_fail_transfer():
            return self._copier.gather(transfer.blocks)

    async def _fetch(self, transfer: Transfer, timeout_ms: int) -> float:
        num_blocks = self._num_blocks(transfer)
        await self._staging.wait_to_receive(transfer.peer, num_blocks)
        reservation = self._staging.reserve(transfer.peer, num_blocks)
        filling: list[Awaited] = []
        started = time.monotonic()
        try:
            if transfer.hashes:
                pieces = await self._tiers.restore(transfer.blocks, transfer.hashes, filling)
            else:
                pieces = await self._pull(transfer, timeout_ms, filling)
        except BaseException:
            self._staging.release(reservation, filling, abandoned=True)
            raise
        self._arrived[transfer.id] = reservation, pieces
        return time.monotonic() - started

    async def _pull(self, transfer: Transfer, timeout_ms: int, filling: list[Awaited]) -> list[Piece]:
        """Pull from all of the source's hosts at once."""
        by_source: defaultdict[int, list[tuple[int, Part]]] = defaultdict(list)
        for index, route in self._routes(transfer, transfer.peer_placement, self._placement(transfer)):
            if route.target_host == self._host:
                by_source[route.source_host].append((index, route.part))
        shapes, addresses = self._copier.shapes(transfer.blocks), dict(enumerate(transfer.peer.split(",")))
        parcels = [
            Parcel(
                addresses.get(host, ""), _key(transfer, self._host), [shapes[at][part] for at, part in own]
            )
            for host, own in by_source.items()
        ]
        pulls = [asyncio.create_task(self._transport.pull(each, timeout_ms, filling)) for each in parcels]
        try:
            received = await asyncio.gather(*pulls)
        finally:
            for pull in pulls:
                pull.cancel()
        pieces: list[Piece] = [{} for _ in shapes]
        for own, arrays in zip(by_source.values(), received, strict=True):
            for (index, part), array in zip(own, arrays, strict=True):
                pieces[index][part] = array
        return pieces

    def _routes(self, transfer: Transfer, source: Placement, target: Placement) -> list[tuple[int, Route]]:
        """The route of each of a transfer's arrays, with its piece's index. Both ends get the same list."""
        return [
            (index, route)
            for index, (group, _) in enumerate(self._copier.split(transfer.blocks.block_ids))
            for route in routes(self._device.layout, source, target, group)
        ]

    def _placement(self, transfer: Transfer) -> Placement:
        return self._device.layout.placements[transfer.blocks.dp_rank]

    def _num_blocks(self, transfer: Transfer) -> int:
        return self._device.capacity.staging_for(map(len, transfer.blocks.block_ids))


def join_addresses(addresses: Addresses) -> str:
    """Make the `address` of an Offered: one for each host in turn, joined by commas."""
    return ",".join(addresses.get(host, "") for host in range(max(addresses) + 1))


def _key(transfer: Transfer, target_host: int) -> int:
    return (transfer.id + _KEY_STEP * target_host) % (1 << 64)


async def _once_copied(copied: list[jax.Array], addresses: Addresses) -> Addresses:
    with device_errors_fail_transfer():
        await until_ready(copied)
    return addresses
