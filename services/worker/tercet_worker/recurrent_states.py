"""Tracks the block that has each sequence's recurrent state, and gives kernels the blocks to use.

Usually that is the block table's entry for the last computed token. But a state cannot be rewound, so a row
with drafts writes one after each token, and goes on from that of the last token that it keeps. What its table
has no room for goes to draft blocks, which follow the scheduler's pool and belong to the worker.
"""

import dataclasses
from collections import abc
from typing import TYPE_CHECKING

import jax
import jax.numpy as jnp

from tercet_kernels.layout import NO_BLOCK, StateBlocks, TokenLayout
from tercet_runtime.execution.packing import StepInputs
from tercet_worker.capacity import Capacity
from tercet_worker.errors import ProtocolError

if TYPE_CHECKING:
    from tercet_worker.sequences import Row, Sequence


class RecurrentStates:
    """A draft block is free at once for later steps, since steps run in order."""

    def __init__(self, capacity: Capacity, group: int) -> None:
        self.group = group
        self._block_size = capacity.block_size
        self._num_table_blocks = first = capacity.blocks_by_group[group]
        draft_blocks = range(first, capacity.array_blocks[group])
        self._free = [list(draft_blocks) for _ in range(capacity.num_dp_ranks)]
        self._held: dict[Sequence, int] = {}  # The draft block that has a sequence's state, if one does.
        self._candidates: dict[Sequence, list[int]] = {}  # What each row with drafts in flight writes.

    def limit_drafts(self, sequences: abc.Iterable["Sequence"], counts: abc.Iterable[int]) -> list[int]:
        """Lower each row's most drafts until the draft blocks suffice. A draft takes one."""
        num_free, limited = list(map(len, self._free)), []
        for sequence, count in zip(sequences, counts, strict=True):
            num_own = sequence in self._held
            limited.append(min(count, num_own + num_free[sequence.dp_rank]))
            num_free[sequence.dp_rank] -= max(0, limited[-1] - num_own)
        return limited

    def fill(self, inputs: StepInputs, rows: list["Row"]) -> None:
        """Choose the blocks of one rank's rows, which are laid out in this order."""
        reads, writes, left = inputs.state_reads, inputs.state_writes, []
        reads[:], writes[:], end = NO_BLOCK, NO_BLOCK, 0
        for index, row in enumerate(rows):
            table, end = row.block_tables[self.group], end + row.num_tokens
            if row.start:
                reads[index] = self._held.get(row.sequence, table[(row.start - 1) // self._block_size])
            own = [self._held.pop(row.sequence)] if row.sequence in self._held else []
            if row.drafts:
                writes[end - row.num_tokens : end] = self._candidates[row.sequence] = self._choose(row, own)
            else:
                writes[end - 1] = table[(row.end - 1) // self._block_size]
            left += own
        if left:  # Only now, since no other row of this step may write them.
            self._release(rows[0].sequence, left)
        inputs.num_windows[:] = sum(row.num_tokens == 1 or bool(row.drafts) for row in rows)

    def record(self, rows: list["Row"], kept: list[list[int]]) -> None:
        """Take the tokens that each row of an open-ended step kept."""
        for row, token_ids in zip(rows, kept, strict=True):
            if candidates := self._candidates.pop(row.sequence, None):
                if (accepted := candidates.pop(len(token_ids) - 1)) >= self._num_table_blocks:
                    self._held[row.sequence] = accepted
                self._release(row.sequence, candidates)

    def remove(self, sequence: "Sequence") -> None:
        if sequence in self._held:
            self._release(sequence, [self._held.pop(sequence)])

    def latest_block(self, sequence: "Sequence") -> int:
        """The block with the state after a sequence's last row. Any open-ended step must be recorded."""
        table, index = (
            sequence.block_tables[self.group],
            (sequence.num_computed_tokens - 1) // self._block_size,
        )
        if not 0 <= index < len(table):
            raise ProtocolError(f"sequence {sequence.id} has no recurrent state to offer")
        return self._held.get(sequence, int(table[index]))

    def _choose(self, row: "Row", own: list[int]) -> list[int]:
        """Of the tokens that share an entry's block, the last gets it. So a state to be saved is in place."""
        table, free = row.block_tables[self.group], self._free[row.sequence.dp_rank]
        entries = [int(table[(row.start + offset) // self._block_size]) for offset in range(row.num_tokens)]
        return [
            (own or free).pop() if block == following else block
            for block, following in zip(entries, [*entries[1:], NO_BLOCK], strict=True)
        ]

    def _release(self, sequence: "Sequence", blocks: list[int]) -> None:
        self._free[sequence.dp_rank] += [block for block in blocks if block >= self._num_table_blocks]


def trackers_for(capacity: Capacity) -> list[RecurrentStates]:
    """What a step stream must track besides block tables, which for most models is nothing."""
    return [RecurrentStates(capacity, group) for group in capacity.whole_state_groups]


def blocks_in_burst(layout: TokenLayout, num_done: jax.Array, capacity: Capacity) -> StateBlocks | None:
    """The blocks of a burst's step, whose `layout` has the first step's. Row s has token s."""
    if (first := layout.state_blocks) is None:
        return None
    tables = layout.of_group(capacity.whole_state_groups[0]).block_tables
    rows = jnp.arange(len(tables))

    def entries(positions: jax.Array) -> jax.Array:
        return jnp.where(rows < layout.num_seqs, tables[rows, positions // capacity.block_size], NO_BLOCK)

    positions = layout.positions[: len(rows)]
    return dataclasses.replace(
        first,
        read=jnp.where(num_done > 0, entries(positions - 1), first.read),
        write=first.write.at[: len(rows)].set(entries(positions)),
    )
