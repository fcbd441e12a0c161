"""Tercet's own matmul for GPUs, which decodes a quantized weight in registers as it reads it.

A program multiplies one tile of rows by some columns of one weight, over all of the depth or a part of it.
The weight is the product's left operand. Hopper's tensor cores take that one from registers and in multiples
of 64, while the right one may be as narrow as a decoding step.
"""

import functools
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import triton as plgpu

from tercet_kernels.gpu.cards import Card
from tercet_kernels.gpu.packed_codes import SLAB, STEP, PackedCodes, decode_step
from tercet_kernels.gpu.triton_call import triton_call

_LEAST_ROWS, _MOST_ROWS = 16, 128
_FEW_ROWS = 32  # Up to here a tile waits for memory, so each multiprocessor is given several programs.
_PROGRAMS_EACH = 4
_LEAST_STEPS = 4  # Fewer would not fill a program's pipeline.
_MOST_STAGES = 4
_SPARE_SHARED_BYTES = 8 * 1024  # For what the compiler passes between warps.
HOPPER = 90


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class PaddedStack:
    """Unquantized weights [G, N, K], transposed, and padded with zeros to whole tiles."""

    values: Any  # [G, K, N]
    num_outputs: int = field(metadata={"static": True})
    depth: int = field(metadata={"static": True})


type Packed = PackedCodes | PaddedStack


class Tiles(NamedTuple):
    """How a matmul is cut into programs. `columns` divides a panel."""

    rows: int
    columns: int
    splits: int  # The depth is cut into so many parts, whose sums are added afterwards, in order.
    num_warps: int
    num_stages: int


class _RowTiles(NamedTuple):
    """For each tile of rows, its weight and its range of real rows, which may be empty."""

    weights: jax.Array
    starts: jax.Array
    ends: jax.Array


def choose_tiles(x: Any, packed: Packed, card: Card) -> Tiles:
    """Choose from the shapes alone. With too few tiles to fill the card, split the depth."""
    num_rows, num_weights = x.shape[0], jax.tree.leaves(packed)[0].shape[0]
    # Experts' shares are uneven, so a tile has room for twice the mean.
    share = num_rows if num_weights == 1 else 2 * num_rows // num_weights
    most_rows = _MOST_ROWS if x.dtype.itemsize == 2 else _FEW_ROWS  # Tensor cores do not take float32.
    rows = min(max(pl.next_power_of_2(share), _LEAST_ROWS), most_rows)
    columns, programs_each = (64, _PROGRAMS_EACH) if rows <= _FEW_ROWS else (128, 1)

    num_steps = pl.cdiv(packed.depth, STEP)
    num_programs = pl.cdiv(num_rows, rows) * pl.cdiv(packed.num_outputs, columns)
    most_splits = min(programs_each * card.multiprocessors // num_programs, num_steps // _LEAST_STEPS)
    splits = pl.cdiv(num_steps, pl.cdiv(num_steps, max(most_splits, 1)))  # No part is empty.

    step_bytes = rows * STEP * x.dtype.itemsize + columns * _bytes_in_step(packed)
    buffers = (card.shared_memory_bytes - _SPARE_SHARED_BYTES) // step_bytes
    # Before Hopper, the step that is being multiplied is in registers, and needs no buffer.
    num_stages = min(buffers + (card.compute_capability < HOPPER), _MOST_STAGES)
    return Tiles(rows, columns, splits, 8 if rows == _MOST_ROWS else 4, max(num_stages, 1))


def _bytes_in_step(packed: Packed) -> int:
    """What one step reads of one column."""
    if isinstance(packed, PaddedStack):
        return STEP * packed.values.dtype.itemsize
    group_bytes = packed.scales.dtype.itemsize + (packed.zeros is not None)
    return STEP * jax.dtypes.itemsize_bits(packed.code) // 8 + packed.scales.shape[3] * group_bytes


@functools.partial(jax.jit, static_argnames="tiles")  # Layers share one trace.
def multiply(x: jax.Array, packed: Packed, num_rows: jax.Array, *, tiles: Tiles) -> jax.Array:
    """Multiply x [T, K] by one weight. Rows from `num_rows` on are not read, and give zeros."""
    starts = jnp.arange(0, len(x), tiles.rows, dtype=jnp.int32)
    row_tiles = _RowTiles(jnp.zeros_like(starts), starts, jnp.minimum(starts + tiles.rows, num_rows))
    return _call(x, packed, row_tiles, tiles, name="quantized_matmul", writes_padding=True)


@functools.partial(jax.jit, static_argnames="tiles")
def multiply_groups(x: jax.Array, packed: Packed, group_sizes: jax.Array, *, tiles: Tiles) -> jax.Array:
    """Multiply each group of rows by its own weight. Later rows are left unwritten."""
    row_tiles = _tiles_of_groups(group_sizes, len(x), tiles.rows)
    return _call(x, packed, row_tiles, tiles, name="grouped_matmul", writes_padding=False)


def _tiles_of_groups(group_sizes: jax.Array, num_rows: int, tile_rows: int) -> _RowTiles:
    """Start each group on a tile of its own. An empty group has none, so its weight is never read."""
    most_groups = min(len(group_sizes), num_rows)
    tiles = jnp.arange(most_groups + (num_rows - most_groups) // tile_rows, dtype=jnp.int32)
    counts = pl.cdiv(group_sizes, tile_rows)
    tile_ends, row_ends = jnp.cumsum(counts), jnp.cumsum(group_sizes)
    groups = jnp.searchsorted(tile_ends[:-1], tiles, side="right", method="compare_all")
    starts = (row_ends - group_sizes)[groups] + (tiles - (tile_ends - counts)[groups]) * tile_rows
    return _RowTiles(groups, starts, jnp.minimum(starts + tile_rows, row_ends[groups]))


def _call(
    x: jax.Array, packed: Packed, row_tiles: _RowTiles, tiles: Tiles, *, name: str, writes_padding: bool
) -> jax.Array:
    dtype = x.dtype if tiles.splits == 1 else jnp.float32
    parts = triton_call(
        functools.partial(_kernel, tiles=tiles, writes_padding=writes_padding),
        name=name,
        # Tiles of rows vary fastest, so those that read the same columns of a weight run together.
        grid=(len(row_tiles.starts), pl.cdiv(packed.num_outputs, tiles.columns), tiles.splits),
        out_shape=jax.ShapeDtypeStruct((tiles.splits, len(x), packed.num_outputs), dtype),
        num_warps=tiles.num_warps,
        num_stages=tiles.num_stages,
    )(x, packed, row_tiles)
    return parts[0] if tiles.splits == 1 else parts.sum(0).astype(x.dtype)


def _kernel(x: Any, packed: Packed, row_tiles: Any, out: Any, *, tiles: Tiles, writes_padding: bool) -> None:
    tile, first_column, split = pl.program_id(0), pl.program_id(1) * tiles.columns, pl.program_id(2)
    weight, start, end = (each[tile] for each in row_tiles)
    rows, columns = pl.ds(start, tiles.rows), pl.ds(first_column, tiles.columns)
    row_ids = (start + jnp.arange(tiles.rows))[:, None]
    precision = lax.Precision.HIGHEST if x.dtype == jnp.float32 else lax.Precision.DEFAULT
    # Every part takes as many steps, and the last may overhang. With a loop whose length is not a constant,
    # the assembler would make each of Hopper's products wait for the one before.
    num_steps = pl.cdiv(packed.depth, STEP)
    steps_each = pl.cdiv(num_steps, tiles.splits)
    overhangs = tiles.splits * steps_each * STEP > packed.depth

    def add_step(index: jax.Array, total: jax.Array) -> jax.Array:
        step = split * steps_each + index
        slabs = _read_step(packed, weight, jnp.minimum(step, num_steps - 1), columns, x.dtype)
        for offset, slab in zip(range(0, STEP, SLAB), slabs, strict=True):
            first, is_real = step * STEP + offset, row_ids < end
            if overhangs:
                is_real &= first + jnp.arange(SLAB) < packed.depth
            inputs = plgpu.load(x.at[rows, pl.ds(first, SLAB)], mask=is_real, other=0)
            total += lax.dot_general(slab, inputs, (((1,), (1,)), ((), ())), precision, jnp.float32)
        return total

    def write(values: jax.Array) -> None:
        is_written = row_ids < (len(x) if writes_padding else end)
        if packed.num_outputs % tiles.columns:
            is_written &= first_column + jnp.arange(tiles.columns) < packed.num_outputs
        plgpu.store(out.at[split, rows, columns], values.astype(out.dtype), mask=is_written)

    @pl.when(start < end)
    def _() -> None:
        total = lax.fori_loop(0, steps_each, add_step, jnp.zeros((tiles.columns, tiles.rows), jnp.float32))
        if isinstance(packed, PackedCodes) and packed.has_row_scales:
            total *= packed.scales[weight, 0, columns, :].astype(jnp.float32)
        write(total.T)

    if writes_padding:
        pl.when(start >= end)(lambda: write(jnp.zeros((tiles.rows, tiles.columns))))


def _read_step(
    packed: Packed, weight: jax.Array, step: jax.Array, columns: Any, dtype: Any
) -> list[jax.Array]:
    """Return the slabs [columns, 32] of one step of a weight. A row's only scale is left for the sum."""
    if isinstance(packed, PaddedStack):
        starts = (step * STEP + offset for offset in range(0, STEP, SLAB))
        return [packed.values[weight, pl.ds(start, SLAB), columns].T.astype(dtype) for start in starts]
    count = packed.runs_per_step
    runs = [packed.words[weight, step * count + run, columns, :] for run in range(count)]
    groups = weight, 0 if packed.has_row_scales else step, columns, slice(None)
    scales = None if packed.has_row_scales else packed.scales[groups]
    zeros = None if packed.zeros is None else packed.zeros[groups]
    return decode_step(runs, scales, zeros, packed.code, dtype)
