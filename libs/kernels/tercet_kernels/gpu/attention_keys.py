"""Where a kernel finds its keys and values. Each kind holds arrays outside the kernel, and `Ref`s in it."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental.pallas import triton as plgpu

from tercet_kernels.gpu.attention_tiles import Columns, Heads

type Parts = list[jax.Array]  # [rows, width] for each of a head's `Columns`.


class KeyTile(NamedTuple):
    seq: jax.Array
    kv_head: jax.Array
    start: jax.Array  # The first key's position, which is a multiple of the tile's length.
    is_read: jax.Array  # [keys]; the others are zero, whatever their memory holds


class PagedKeys(NamedTuple):
    cache: Any  # [blocks, block size, Hkv, 2, D]
    block_tables: Any

    def read(self, tile: KeyTile, heads: Heads) -> tuple[Parts, Parts]:
        rows = *_find_slots(self.block_tables, self.cache.shape[1], tile), tile.kv_head
        return (
            load_rows(self.cache, (*rows, 0), heads.key_columns, tile.is_read),
            load_rows(self.cache, (*rows, 1), heads.value_columns, tile.is_read),
        )


class LatentKeys(NamedTuple):
    cache: Any  # [blocks, block size, D]
    block_tables: Any

    def read(self, tile: KeyTile, heads: Heads) -> tuple[Parts, Parts]:
        rows = _find_slots(self.block_tables, self.cache.shape[1], tile)
        keys = load_rows(self.cache, rows, heads.key_columns, tile.is_read)
        return keys, keys[: len(heads.value_columns)]


class PackedKeys(NamedTuple):
    """An encoder's segments, end to end. Positions count from a segment's start."""

    k: Any  # [T, Hkv, D]
    v: Any
    starts: Any

    def read(self, tile: KeyTile, heads: Heads) -> tuple[Parts, Parts]:
        rows = self.starts[tile.seq] + tile.start + jnp.arange(len(tile.is_read)), tile.kv_head
        return (
            load_rows(self.k, rows, heads.key_columns, tile.is_read),
            load_rows(self.v, rows, heads.value_columns, tile.is_read),
        )


type Keys = PagedKeys | LatentKeys | PackedKeys


def _find_slots(block_tables: Any, block_size: int, tile: KeyTile) -> tuple[jax.Array, jax.Array]:
    """Return each key's block, and its slot there."""
    offsets = jnp.arange(len(tile.is_read))
    if block_size % len(offsets) == 0:  # One block holds the whole tile.
        block = block_tables[tile.seq, lax.div(tile.start, block_size)]
        return block, lax.rem(tile.start, block_size) + offsets
    positions = tile.start + offsets
    blocks = plgpu.load(block_tables.at[tile.seq, lax.div(positions, block_size)], mask=tile.is_read, other=0)
    return blocks, lax.rem(positions, block_size)


def load_rows(
    ref: Any, rows: Sequence[Any], columns: Sequence[Columns], is_read: jax.Array | None = None
) -> Parts:
    """Load parts of the last axis. `rows` has a scalar or a vector for each of the other axes."""
    views = (_view(ref, rows, part, is_read) for part in columns)
    return [plgpu.load(view, mask=mask, other=None if mask is None else 0.0) for view, mask in views]


def store_rows(
    ref: Any, rows: Sequence[Any], columns: Sequence[Columns], parts: Sequence[jax.Array], is_kept: jax.Array
) -> None:
    for part, values in zip(columns, parts, strict=True):
        view, mask = _view(ref, rows, part, is_kept)
        plgpu.store(view, values.astype(ref.dtype), mask=mask)


def _view(ref: Any, rows: Sequence[Any], part: Columns, is_used: jax.Array | None) -> tuple[Any, Any]:
    columns = part.start + jnp.arange(part.width)[None]
    mask = None if is_used is None else is_used[:, None]
    if part.start + part.width > part.end:
        mask = columns < part.end if mask is None else mask & (columns < part.end)
    return ref.at[*(each[:, None] if jnp.ndim(each) else each for each in rows), columns], mask
