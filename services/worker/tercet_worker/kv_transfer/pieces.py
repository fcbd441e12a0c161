"""Blocks travel in pieces of a few fixed sizes, so that a few programs serve every transfer."""

from collections.abc import Sequence

import jax
import numpy as np

from tercet_runtime.execution.packing import Int32Array
from tercet_worker.kv_transfer.parts import Part

type BlocksByGroup = Sequence[Sequence[int]]
type HashesByGroup = Sequence[Sequence[bytes]]

# Some blocks of one KV cache group, as a [blocks, layers, ...] array for each part that this host holds.
# Each array is on one device that holds the part.
type Piece = dict[Part, jax.Array]


def split(block_ids: Sequence[int], sizes: Sequence[int], padding_id: int) -> list[Int32Array]:
    """Return the block ids of each piece, largest first. `sizes` ascend, and only the last is padded."""
    left = np.array([*block_ids, *[padding_id] * (-len(block_ids) % sizes[0])], np.int32)
    pieces = []
    for size in reversed(sizes):
        while len(left) >= size:
            pieces.append(left[:size])
            left = left[size:]
    return pieces
