"""A block in a tier is the parts that this host holds, one after another, padded to whole pages."""

import math
import mmap
from collections.abc import Sequence
from itertools import accumulate

import jax
import numpy as np
from numpy.typing import NDArray

from tercet_common.kv_cache.block_counts import cdiv
from tercet_worker.kv_transfer.block_copier import PieceShapes
from tercet_worker.kv_transfer.pieces import Piece

type Bytes = NDArray[np.uint8]

# Direct I/O and freeing memory both work in whole pages.
PAGE_BYTES = max(4096, mmap.PAGESIZE)


def in_whole_pages(num_bytes: int) -> int:
    return cdiv(num_bytes, PAGE_BYTES) * PAGE_BYTES


def aligned_bytes(count: int) -> Bytes:
    """Uninitialized memory that starts a page, as direct I/O needs. A CPU device takes it with no copy."""
    memory = np.empty(count + PAGE_BYTES, np.uint8)
    return memory[-memory.ctypes.data % PAGE_BYTES :][:count]


class BlockFormat:
    """Converts between pieces on devices and blocks in host memory. Its methods block, without the GIL."""

    def __init__(self, shapes: PieceShapes) -> None:
        """`shapes` are those of any piece of the kind."""
        sizes = [math.prod(each.shape[1:]) * each.dtype.itemsize for each in shapes.values()]
        ends = list(accumulate(sizes))
        self._spans = dict(zip(shapes, map(slice, [0, *ends], ends), strict=False))
        self._whole = slice(ends[-1])
        self.num_bytes = in_whole_pages(ends[-1])
        self.description = repr([(part, each.shape[1:], each.dtype.name) for part, each in shapes.items()])

    def to_host(self, piece: Piece, blocks: dict[int, Bytes]) -> None:
        """Copy the blocks at some places of a piece, once it has been computed."""
        parts = [np.ascontiguousarray(piece[part]) for part in self._spans]
        rows = [each.reshape(len(each), -1).view(np.uint8) for each in parts]
        for place, block in blocks.items():
            np.concatenate([each[place] for each in rows], out=block[self._whole])

    def to_devices(self, blocks: Sequence[Bytes], shapes: PieceShapes) -> Piece:
        """Make a piece of the blocks. Its padding is zeros, since it may be sent to another worker."""
        piece: Piece = {}
        for part, span in self._spans.items():
            shape, size = shapes[part], span.stop - span.start
            content = aligned_bytes(shape.shape[0] * size)
            np.concatenate([block[span] for block in blocks], out=content[: len(blocks) * size])
            content[len(blocks) * size :] = 0
            piece[part] = jax.device_put(content.view(shape.dtype).reshape(shape.shape), shape.sharding)
        return piece
