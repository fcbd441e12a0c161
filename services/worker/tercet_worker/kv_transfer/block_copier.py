"""Copies blocks between the KV cache and pieces on this host's devices, wherever they are going."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import jax
import numpy as np
from jax.errors import JaxRuntimeError
from jax.sharding import make_single_device_sharding

from tercet_platform.meshes import BY_DEVICE
from tercet_runtime.execution.packing import Int32Array
from tercet_runtime.execution.programs import ProgramKey
from tercet_worker.device import Device
from tercet_worker.errors import TransferError
from tercet_worker.kv_transfer.parts import Part
from tercet_worker.kv_transfer.pieces import BlocksByGroup, Piece, split
from tercet_worker.programs.block_copies import copy_keys

type PieceShapes = dict[Part, jax.ShapeDtypeStruct]


class Selection(NamedTuple):
    """Blocks of one data-parallel rank, and the form of their parts."""

    dp_rank: int
    block_ids: BlocksByGroup
    by_layer: bool


class _Holder(NamedTuple):
    device: jax.Device
    dp_rank: int
    parts: list[Part]  # One for each of the programs' arrays.


class _StageCopy(NamedTuple):
    """One stage's share of copying a piece of some group, size and form."""

    gather: ProgramKey
    write: ProgramKey
    arrays: list[jax.ShapeDtypeStruct]  # As one device has them.
    holders: list[_Holder]  # This host's devices.


class BlockCopier:
    """Every host of a replica must make the same calls, in the same order among its calls of `Device`."""

    def __init__(self, device: Device) -> None:
        self.device = device
        capacity = device.capacity
        self._copies = {
            (group, size, by_layer): list(self._stage_copies(group, size, by_layer))
            for group in range(len(capacity.groups))
            for size in (capacity.piece_sizes_of(group) if capacity.staging_blocks else ())
            for by_layer in (False, True)
        }
        copies = [copy for own in self._copies.values() for copy in own]
        wanted = {(array, each.device) for copy in copies for array in copy.arrays for each in copy.holders}
        self.max_part_bytes = max((array.size * array.dtype.itemsize for array, _ in wanted), default=0)
        # Every rank runs a write, so those that it is not for need arrays to ignore.
        self._blanks = {
            (array, local): jax.device_put(np.zeros(array.shape, array.dtype), local)
            for array, local in (wanted if capacity.num_dp_ranks > 1 else ())
        }

    def split(self, block_ids: BlocksByGroup) -> list[tuple[int, Int32Array]]:
        """Return each piece's group and block ids, with -1 for padding."""
        sizes = self.device.capacity.piece_sizes_of
        return [(group, ids) for group, own in enumerate(block_ids) for ids in split(own, sizes(group), -1)]

    def shapes(self, blocks: Selection) -> list[PieceShapes]:
        """Describe the arrays that `gather` returns and `write` takes, each with its device."""
        pieces = []
        for _, copies in self._pieces(blocks):
            piece: PieceShapes = {}
            for copy in copies:
                for holder in _of_rank(copy, blocks.dp_rank):
                    sharding = make_single_device_sharding(holder.device)
                    for part, array in zip(holder.parts, copy.arrays, strict=True):
                        piece.setdefault(part, array.update(sharding=sharding))
            pieces.append(piece)
        return pieces

    def gather(self, blocks: Selection) -> tuple[list[Piece], list[jax.Array]]:
        """Queue a copy of the blocks. Return its pieces, and arrays that are ready once it is complete."""
        pieces, done = [], {}
        for ids, copies in self._pieces(blocks):
            piece: Piece = {}
            # Padding repeats the first block, so that no other sequence's block is sent.
            padded = np.where(ids < 0, ids[0], ids)
            for copy in copies:
                arrays, done[copy.gather.stage] = self.device.gather_blocks(copy.gather, padded)
                for index, array in enumerate(arrays):
                    local = {shard.device: shard.data for shard in array.addressable_shards}
                    for holder in _of_rank(copy, blocks.dp_rank):
                        piece.setdefault(holder.parts[index], local[holder.device])
            pieces.append(piece)
        return pieces, list(done.values())

    def write(self, blocks: Selection, pieces: list[Piece]) -> list[jax.Array]:
        """Queue a copy into the cache. Return arrays that are ready once the pieces are no longer needed."""
        done = {}
        for (ids, copies), piece in zip(self._pieces(blocks), pieces, strict=True):
            for copy in copies:
                arrays = [self._join(copy, index, blocks.dp_rank, piece) for index in range(len(copy.arrays))]
                done[copy.write.stage] = self.device.write_blocks(copy.write, blocks.dp_rank, ids, arrays)
        return list(done.values())

    def _join(self, copy: _StageCopy, index: int, dp_rank: int, piece: Piece) -> jax.Array:
        """Make one of a write's arguments. A head that several local devices hold is copied to each."""
        local = [
            jax.device_put(piece[holder.parts[index]], holder.device)
            if holder.dp_rank == dp_rank
            else self._blanks[copy.arrays[index], holder.device]
            for holder in copy.holders
        ]
        whole = self.device.meshes.describe(copy.arrays[index], BY_DEVICE, copy.write.stage)
        return jax.make_array_from_single_device_arrays(whole.shape, whole.sharding, local)

    def _pieces(self, blocks: Selection) -> Iterator[tuple[Int32Array, list[_StageCopy]]]:
        for group, ids in self.split(blocks.block_ids):
            yield ids, self._copies[group, len(ids), blocks.by_layer]

    def _stage_copies(self, group: int, size: int, by_layer: bool) -> Iterator[_StageCopy]:
        layout, compiled = self.device.layout, self.device.compiled
        for stage, mesh in enumerate(self.device.meshes.stages):
            gather, write = copy_keys(size, stage, group, by_layer=by_layer)
            if gather not in compiled:  # Its parts have one layer each in either form.
                gather, write = copy_keys(size, stage, group, by_layer=False)
            if gather not in compiled:  # It has no layer of this group.
                continue
            (arrays, _), _ = compiled[gather].out_info
            holders = [
                _Holder(
                    local, rank, layout.parts(layout.placements[rank], stage, shard, group, by_layer=by_layer)
                )
                for (rank, shard), local in np.ndenumerate(mesh.devices)
                if local in mesh.local_devices
            ]
            own = [jax.ShapeDtypeStruct((size, *each.shape[1:]), each.dtype) for each in arrays]
            yield _StageCopy(gather, write, own, holders)


def _of_rank(copy: _StageCopy, dp_rank: int) -> list[_Holder]:
    return [holder for holder in copy.holders if holder.dp_rank == dp_rank]


@contextmanager
def device_errors_fail_transfer() -> Iterator[None]:
    """Wrap a copy that does not write to the cache. If it fails, only its transfer does."""
    try:
        yield
    except JaxRuntimeError as error:
        raise TransferError(f"the copy failed: {error}") from None
