"""Where the tokens of one step sit in their sequences and in the paged cache."""

from dataclasses import dataclass, field
from typing import NamedTuple

import jax
import jax.numpy as jnp

NO_BLOCK = -1


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class StateBlocks:
    """Which blocks a recurrent kernel reads and writes. A block is one whole state, and any id is real.

    Every sequence writes the state after its last token. One that verifies drafts writes after each of its
    tokens, to different blocks, and no sequence writes after only some. A sequence may write the block that
    it reads, even after its first token. It never writes a block that another reads or writes in that step.
    """

    read: jax.Array  # [S]; NO_BLOCK, for zeros, exactly if the sequence starts at position 0 or is padding
    write: jax.Array  # [T]; takes the state after this token, or is NO_BLOCK, as it is for padding
    num_windows: jax.Array  # []; this many leading sequences write after each token, and no later one does
    # The most tokens in one of those. It is a plain number, even in a trace.
    max_window: int = field(default=1, metadata={"static": True})


class TokenLayout(NamedTuple):
    """A ragged batch: the new tokens of each sequence, end to end, then padding.

    T is the step's token bucket, S its sequence bucket, and every number is int32. Entries past
    `num_seqs` are zero, except that `query_starts` repeats its last real value.

    A table is indexed by position // block size. Entries before a row's window may be any valid
    block id, and kernels never read them. A model may be given a table for each cache group, as
    [G, S, B]; kernels take the layout of one group.
    """

    positions: jax.Array  # [T]; each token's place in its sequence's cache
    query_starts: jax.Array  # [S + 1]; sequence s owns tokens query_starts[s]:query_starts[s + 1]
    kv_lens: jax.Array  # [S]; tokens in the cache once this step's are written
    block_tables: jax.Array  # [S, blocks of the longest context]; zero past a sequence's blocks
    num_seqs: jax.Array  # []
    num_decodes: jax.Array  # []; this many leading sequences have one new token each
    num_tokens: jax.Array  # []; equals query_starts[num_seqs]
    # bool [T]; the rows whose hidden states are read, or None for all. Kernels are always given None.
    is_wanted: jax.Array | None = None
    # [*axes, T]; for the model's position embedding, or None for `positions`. Kernels are always given None.
    rotary_positions: jax.Array | None = None
    state_blocks: StateBlocks | None = None  # Recurrent kernels read `states` instead.

    @property
    def rotary(self) -> jax.Array:
        return self.positions if self.rotary_positions is None else self.rotary_positions

    @property
    def states(self) -> StateBlocks:
        """The blocks of recurrent state. Unless they are given, a sequence keeps it in its first block."""
        if self.state_blocks is not None:
            return self.state_blocks
        blocks, ends, bucket = self.block_tables[:, 0], self.query_starts[1:], len(self.positions)
        is_real = jnp.arange(len(blocks)) < self.num_seqs
        has_begun = is_real & (self.kv_lens > ends - self.query_starts[:-1])
        last_tokens = jnp.where(is_real, ends - 1, bucket)
        write = jnp.full(bucket, NO_BLOCK, jnp.int32).at[last_tokens].set(blocks, mode="drop")
        return StateBlocks(jnp.where(has_begun, blocks, NO_BLOCK), write, self.num_decodes)

    def of_group(self, group: int) -> "TokenLayout":
        """Return the layout for one KV cache group. Block tables of shape [S, B] serve every group."""
        if self.block_tables.ndim == 2:
            return self
        return self._replace(block_tables=self.block_tables[group])
