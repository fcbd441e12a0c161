"""Blocks travel in pieces of a few fixed sizes, so that a few programs serve every transfer."""

from collections import defaultdict
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

from tercet_runtime.model import KVCache
from tercet_worker.packing import Int32Array

# [layers, blocks, ...] for each shape of layer. The transfer library has a cost for each array.
type Piece = list[jax.Array]


def split(block_ids: Sequence[int], sizes: Sequence[int], padding_id: int) -> list[Int32Array]:
    """The block ids of each piece, largest first. `sizes` ascend, and only the last piece is padded."""
    left = np.array([*block_ids, *[padding_id] * (-len(block_ids) % sizes[0])], np.int32)
    pieces = []
    for size in reversed(sizes):
        while len(left) >= size:
            pieces.append(left[:size])
            left = left[size:]
    return pieces


def gather(cache: KVCache, block_ids: jax.Array) -> Piece:
    return [
        jnp.stack([cache[index].at[block_ids].get(mode="promise_in_bounds") for index in group])
        for group in _layers_by_shape(cache)
    ]


def write(cache: KVCache, block_ids: jax.Array, piece: Piece) -> tuple[KVCache, jax.Array]:
    """Drops blocks whose ids are outside the pool. Also gives a scalar that is ready once it has run."""
    cache = list(cache)
    for group, stacked in zip(_layers_by_shape(cache), piece, strict=True):
        for place, index in enumerate(group):
            cache[index] = cache[index].at[block_ids].set(stacked[place], mode="drop")
    return cache, block_ids[0]


def _layers_by_shape(cache: KVCache) -> list[list[int]]:
    groups = defaultdict(list)
    for index, layer in enumerate(cache):
        groups[layer.shape].append(index)
    return list(groups.values())
