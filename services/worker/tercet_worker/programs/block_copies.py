"""The programs that copy one KV cache group's blocks out of a stage's layers, and into them.

Each device copies only its own parts (see `kv_transfer/parts.py`), so none passes between devices. Both go
a block at a time: for a gather or a scatter, a TPU may copy a whole layer.
"""

from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp

from tercet_platform import Platform
from tercet_platform.meshes import BY_DEVICE, WHOLE
from tercet_runtime.execution.programs import LoweredProgram, ProgramKey, lower
from tercet_runtime.model import KVCache
from tercet_runtime.state import TransferFormat
from tercet_worker.kv_transfer.parts import CacheLayout
from tercet_worker.shapes import DeviceShapes


class _Run(NamedTuple):
    """Layers that share their parts' arrays."""

    indices: list[int]  # Into the cache that a program takes.
    num_heads: int  # On one device.
    form: TransferFormat


def copy_keys(size: int, stage: int, group: int, *, by_layer: bool) -> tuple[ProgramKey, ProgramKey]:
    """The programs that gather and write a piece of `size` blocks."""
    suffix = "_by_layer" if by_layer else ""
    return ProgramKey(f"gather{suffix}", size, stage, group), ProgramKey(f"write{suffix}", size, stage, group)


def lower_copies(shapes: DeviceShapes, stage: int) -> Iterator[LoweredProgram]:
    """There are programs by layer only where they would differ from the others."""
    layout = CacheLayout.of(shapes)
    for group in shapes.layers_by_group(stage):
        joined, by_layer = (_runs(shapes, layout, stage, group, by_layer) for by_layer in (False, True))
        for size in shapes.capacity.piece_sizes_of(group):
            yield from _lower_pair(shapes, joined, *copy_keys(size, stage, group, by_layer=False))
            if len(by_layer) > len(joined):
                yield from _lower_pair(shapes, by_layer, *copy_keys(size, stage, group, by_layer=True))


def _runs(shapes: DeviceShapes, layout: CacheLayout, stage: int, group: int, by_layer: bool) -> list[_Run]:
    placement, layers = layout.placements[0], shapes.model.attention_layers
    runs = layout.runs(placement, stage, group, by_layer=by_layer)
    in_cache = sorted(index for run in runs for index in run)
    alike = {layout.layers[index]: layers[index] for index in in_cache}
    forms = {
        key: layer.state.transfer_format(layer, shapes.platform, shapes.capacity.block_size)
        for key, layer in alike.items()
    }
    return [
        _Run(
            list(map(in_cache.index, run)),
            len(layout.heads(run, 0, placement.num_shards)),
            forms[layout.layers[run[0]]],
        )
        for run in runs
    ]


def _lower_pair(
    shapes: DeviceShapes, runs: list[_Run], gather_key: ProgramKey, write_key: ProgramKey
) -> Iterator[LoweredProgram]:
    platform, (_, size, stage, group) = shapes.platform, gather_key
    all_layers = shapes.cache(stage)
    cache = [all_layers[index] for index in shapes.layers_by_group(stage)[group]]
    dp_rank, block_ids = (shapes.array(shape, jnp.int32, stage=stage) for shape in ((), (size,)))
    results = BY_DEVICE, WHOLE
    _, gather = lower(
        platform, gather_key, partial(_gather, runs), (cache, block_ids), ((BY_DEVICE, WHOLE), results)
    )
    yield gather_key, gather
    (parts, _), _ = gather.out_info
    piece = [shapes.array((size, *part.shape[1:]), part.dtype, BY_DEVICE, stage) for part in parts]
    yield lower(
        platform,
        write_key,
        partial(_write, platform, runs),
        (cache, dp_rank, block_ids, piece),
        ((BY_DEVICE, WHOLE, WHOLE, BY_DEVICE), results),
        donate=0,
    )


def _gather(runs: list[_Run], cache: KVCache, block_ids: jax.Array) -> tuple[list[jax.Array], jax.Array]:
    """Return each part's array, and a scalar that is ready with them. Every data-parallel rank runs it."""

    def read_one(block_id: jax.Array) -> list[jax.Array]:
        parts = []
        for indices, num_heads, form in runs:
            layers = [
                jax.lax.dynamic_slice_in_dim(cache[index], block_id, 1, allow_negative_indices=False)
                for index in indices
            ]
            whole = form.unpack(jnp.concatenate(layers))
            parts += [whole] if form.axis is None else jnp.split(whole, num_heads, form.axis)
        return parts

    return jax.lax.map(read_one, block_ids), block_ids.sum()


def _write(
    platform: Platform,
    runs: list[_Run],
    cache: KVCache,
    dp_rank: jax.Array,
    block_ids: jax.Array,
    piece: list[jax.Array],
) -> tuple[KVCache, jax.Array]:
    """Write one rank's blocks up to the padding, whose ids are negative. The scalar is ready after."""

    def write_one(place: jax.Array, cache: KVCache) -> KVCache:
        cache, parts = list(cache), iter(piece)
        for indices, num_heads, form in runs:
            heads = [next(parts)[place] for _ in range(num_heads)]
            whole = form.pack(heads[0] if form.axis is None else jnp.concatenate(heads, form.axis))
            for index, block in zip(indices, jnp.split(whole, len(indices)), strict=True):
                cache[index] = jax.lax.dynamic_update_slice_in_dim(
                    cache[index], block, block_ids[place], 0, allow_negative_indices=False
                )
        return cache

    num_blocks = (block_ids >= 0).sum()
    num_own = jnp.where(platform.meshes.is_dp_rank(dp_rank), num_blocks, 0)
    return jax.lax.fori_loop(0, num_own, write_one, cache), num_blocks
