"""How the KV cache is divided among cache groups. Pools are in blocks, for one data-parallel rank."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING

from tercet_common.kv_cache.block_counts import bytes_of, cdiv
from tercet_runtime.execution.capacity import mebibytes
from tercet_runtime.state import StateSpec

if TYPE_CHECKING:
    from tercet_worker.capacity import Capacity

_PREFILLS_AT_ONCE = 2  # One step may end a prompt and begin the next.
_SAVED_STATES_PER_STREAM = 3  # Those at the ends of its prompt and its reply, and that of a shared prefix.


@dataclass(frozen=True, kw_only=True)
class KVCacheGroup:
    """The layers that keep the same kind of state, and so share a block table."""

    state: StateSpec
    block_bytes: int  # With all of its layers and heads.

    def describe(self, num_blocks: int, block_size: int) -> str:
        """A pool's size, for the log."""
        if self.state.is_whole_state:
            return f"{num_blocks:,} recurrent states of {mebibytes(self.block_bytes)}"
        window = self.state.window_tokens
        return f"{num_blocks * block_size:,} tokens" + f" for layers with a window of {window:,}" * bool(
            window
        )


def pools_for_streams(capacity: "Capacity", num_streams: int) -> tuple[int, ...]:
    """The pools for `num_streams` sequences that each use the whole context."""
    spare = _PREFILLS_AT_ONCE * cdiv(capacity.max_num_batched_tokens, capacity.block_size)
    return tuple(
        num_streams + _PREFILLS_AT_ONCE  # Each of those holds its prefix hit too.
        if group.state.is_whole_state
        else min(
            num_streams * _blocks_per_stream(capacity, group) + spare,
            num_streams * group.state.max_table_length(capacity.max_model_len, capacity.block_size),
        )
        for group in capacity.groups
    )


def largest_pools(capacity: "Capacity") -> tuple[int, ...]:
    """The pools that `max_num_seqs` sequences can make use of."""
    pools = pools_for_streams(capacity, capacity.max_num_seqs)
    return tuple(
        capacity.num_states or size + _SAVED_STATES_PER_STREAM * capacity.max_num_seqs
        if group.state.is_whole_state
        else size
        for group, size in zip(capacity.groups, pools, strict=True)
    )


def pools_with_first(capacity: "Capacity", num_blocks: int) -> tuple[int, ...]:
    """The pools that go with `num_blocks` in the first group.

    Long streams want the memory in the first group, and short ones as many blocks in each. So the others
    together get as many bytes as the first, or what its streams of the whole context need if that is
    more, but never more than `max_num_seqs` streams can use. Recurrent states get as much again.
    A group without a window holds the same tokens as the first, so it gets as many blocks.
    """
    first, *others = capacity.groups
    if not others:
        return (num_blocks,)
    by_window = sum(group.block_bytes for group in others if group.state.window_tokens)
    _, *least = pools_for_streams(capacity, cdiv(num_blocks, _blocks_per_stream(capacity, first)))
    _, *most = largest_pools(capacity)

    def pool(group: KVCacheGroup, low: int, high: int) -> int:
        first_bytes = num_blocks * first.block_bytes
        if group.state.is_whole_state:
            return capacity.num_states or min(max(first_bytes // group.block_bytes, low), high)
        if group.state.window_tokens:
            return min(max(first_bytes // by_window, low), high, num_blocks)
        return num_blocks

    return num_blocks, *map(pool, others, least, most)


def with_draft_blocks(capacity: "Capacity", pools: Iterable[int]) -> tuple[int, ...]:
    """Add the blocks that recurrent states need for drafts: one for each in a step, and one for a sequence.

    They are at most half as many as the pool has, or one row's. Steps then verify fewer drafts.
    """
    per_row, rows = capacity.max_drafts_per_row, capacity.max_num_seqs
    wanted = min(per_row * rows, capacity.max_drafts_per_step + rows)
    return tuple(
        size + min(wanted, max(per_row, size // 2)) if group.state.is_whole_state else size
        for group, size in zip(capacity.groups, pools, strict=True)
    )


def cache_bytes_with_first(capacity: "Capacity", num_blocks: int, block_bytes: Iterable[int]) -> int:
    """The size of all groups' arrays, with `num_blocks` in the first pool."""
    return bytes_of(with_draft_blocks(capacity, pools_with_first(capacity, num_blocks)), block_bytes)


def _blocks_per_stream(capacity: "Capacity", group: KVCacheGroup) -> int:
    lookahead = max(capacity.max_drafts_per_row, capacity.max_burst_tokens - 1)
    # How far a decoding row may reach past the tokens that the scheduler has seen.
    reach = capacity.max_steps_in_flight * (1 + lookahead) if lookahead else 1
    return group.state.max_held_blocks(capacity.max_model_len, capacity.block_size, reach)
