"""Packs a step's inputs into one int32 array, since each transfer to the device has a fixed cost."""

import itertools
import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from numpy.typing import NDArray

from tercet_kernels.layout import StateBlocks, TokenLayout
from tercet_runtime.execution.capacity import StepCapacity

type Int32Array = NDArray[np.int32]
type Shape = tuple[int, ...]


class StepInputs(NamedTuple):
    """The parts of the packed array: views of it on the host, and slices of it inside a program."""

    extras: list[Any]  # The caller's own parts.
    max_window: int  # See `StateBlocks`. With 0, its three parts are empty.
    token_ids: Any  # [T]
    positions: Any  # [T]. `TokenLayout` explains this and the rest.
    rotary_positions: Any  # [*rotary axes, T]
    query_starts: Any  # [S + 1]
    kv_lens: Any  # [S]
    counts: Any  # [3]: num_seqs, num_decodes and num_tokens
    block_tables: Any  # [KV cache groups, S, blocks per sequence]
    state_reads: Any  # [S]
    state_writes: Any  # [T]
    num_windows: Any  # [1]

    def set_row(
        self, row: int, offset: int, start: int, count: int, tables: Iterable[Int32Array | Sequence[int]]
    ) -> None:
        """Lay out a row that computes `count` tokens from position `start`, at `offset` among the step's."""
        if count == 1:
            self.positions[offset] = start
        else:
            self.positions[offset : offset + count] = np.arange(start, start + count)
        self.query_starts[row] = offset
        self.kv_lens[row] = start + count
        for group, table in enumerate(tables):
            self.block_tables[group, row, : len(table)] = table

    def end_rows(self, num_rows: int, num_decodes: int, num_tokens: int) -> None:
        """Complete the layout. Each token's rotary position starts out as its position in the cache."""
        self.query_starts[num_rows:] = num_tokens
        self.counts[:] = num_rows, num_decodes, num_tokens
        self.rotary_positions[...] = self.positions

    def layout(self) -> TokenLayout:
        """The token layout, inside a program."""
        layout = TokenLayout(self.positions, self.query_starts, self.kv_lens, self.block_tables, *self.counts)
        layout = layout._replace(rotary_positions=self.rotary_positions)
        if self.max_window:
            blocks = StateBlocks(self.state_reads, self.state_writes, self.num_windows[0], self.max_window)
            layout = layout._replace(state_blocks=blocks)
        return layout if len(self.block_tables) > 1 else layout.of_group(0)


class Packing:
    """Where each part lies in the packed array, for one token bucket."""

    def __init__(
        self,
        capacity: StepCapacity,
        tokens: int,
        *extras: Shape,
        num_groups: int = 1,
        rotary_axes: Shape = (),
        max_window: int = 0,
    ) -> None:
        rows = capacity.row_bucket(tokens)
        tables = num_groups, rows, capacity.blocks_per_sequence
        shapes = *extras, (tokens,), (tokens,), (*rotary_axes, tokens), (rows + 1,), (rows,), (3,), tables
        shapes += ((rows,), (tokens,), (1,)) if max_window else ((0,),) * 3
        ends = list(itertools.accumulate(map(math.prod, shapes), initial=0))
        self.token_bucket = tokens
        self.size = ends[-1]
        self._num_extras = len(extras)
        self._max_window = max_window
        self._parts = list(zip(map(slice, ends, ends[1:]), shapes, strict=True))

    def split(self, packed: Int32Array | jax.Array) -> StepInputs:
        parts = [packed[span].reshape(shape) if shape[1:] else packed[span] for span, shape in self._parts]
        return StepInputs(parts[: self._num_extras], self._max_window, *parts[self._num_extras :])
