"""How much a worker can hold and run at once. These sizes fix the shape of every program."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property

from tercet_common.kv_cache.block_counts import cdiv, staged_blocks
from tercet_common.pooling.config import PoolingConfig
from tercet_runtime.execution.capacity import StepCapacity
from tercet_runtime.state import LayerSpec
from tercet_runtime.state.full_attention import FullAttention
from tercet_runtime.state.no_state import NoState
from tercet_worker.inputs.feature_sizes import FeatureSizes
from tercet_worker.kv_cache_sizes import KVCacheGroup, pools_with_first, with_draft_blocks
from tercet_worker.logprobs_config import LogprobsConfig
from tercet_worker.lora.sizes import LoraSizes

# Blocks move in pieces of two sizes. A transfer is padded to a whole small piece, which is at most this.
_SMALL_PIECE_TOKENS = 64
_SMALL_PIECE_BLOCKS = 4
_SMALL_PIECES_IN_LARGE = 8
_LARGE_PIECE_TOKENS = 2048


@dataclass(frozen=True, kw_only=True)
class Capacity(StepCapacity):
    """Sequences, tokens, drafts and blocks are counted for one data-parallel rank.

    `num_blocks` is the size of the first KV cache group's pool. The others' follow from it.
    """

    vocab_size: int
    max_num_batched_tokens: int
    groups: tuple[KVCacheGroup, ...] = (KVCacheGroup(state=FullAttention(), block_bytes=1),)
    num_states: int | None = None  # The pool of recurrent states, if it does not follow from `num_blocks`.
    table_width: int | None = None  # Of block tables, if they do not span the context.
    rotary_axes: tuple[int, ...] = ()
    max_drafts_per_row: int = 0
    max_drafts_per_step: int = 0
    max_burst_tokens: int = 1  # The most tokens that a row samples in a burst.
    staging_blocks: int = 0  # Room for blocks in transit, for all ranks. See `staging_for`.
    num_dp_ranks: int = 1
    num_stages: int = 1
    lora: LoraSizes | None = None
    logprobs: LogprobsConfig = field(default_factory=LogprobsConfig)
    pooling: PoolingConfig | None = None
    features: FeatureSizes | None = None
    # The last layer skips the tokens whose hidden states the head does not read.
    skips_unwanted_rows: bool = False
    # Logits and sampling are sized by a step's samples. Where rows of padding are free, they need not be.
    buckets_samples: bool = True

    @property
    def blocks_per_sequence(self) -> int:
        return self.table_width or super().blocks_per_sequence

    @property
    def max_steps_in_flight(self) -> int:
        """One step for each stage and one queued behind them, so that no device waits for the scheduler."""
        return self.num_stages + 1

    @property
    def burst_rows(self) -> int:
        """The most rows in a burst: those of the smallest step. Larger steps dwarf their dispatch."""
        return self.row_bucket(self.token_buckets[0]) if self.max_burst_tokens > 1 else 0

    @cached_property
    def blocks_by_group(self) -> tuple[int, ...]:
        return pools_with_first(self, self.num_blocks)

    @cached_property
    def array_blocks(self) -> tuple[int, ...]:
        """The blocks in each group's arrays: the scheduler's pool, and then any for drafts."""
        return with_draft_blocks(self, self.blocks_by_group)

    @cached_property
    def whole_state_groups(self) -> tuple[int, ...]:
        """The index of the group of recurrent state, if there is one."""
        return tuple(index for index, group in enumerate(self.groups) if group.state.is_whole_state)

    @property
    def block_bytes(self) -> list[int]:
        return [group.block_bytes for group in self.groups]

    @property
    def has_cache(self) -> bool:
        return not isinstance(self.groups[0].state, NoState)

    @property
    def mask_words(self) -> int:
        return cdiv(self.vocab_size, 32)

    @property
    def piece_sizes(self) -> tuple[int, ...]:
        """The numbers of blocks in which transfers move, ascending. Each divides the next."""
        most = cdiv(self.max_model_len, self.block_size)  # Workers agree on it, whatever their pools.
        small = max(1, min(_SMALL_PIECE_BLOCKS, _SMALL_PIECE_TOKENS // self.block_size, most // 8))
        factor = min(
            _SMALL_PIECES_IN_LARGE, most // 2 // small, _LARGE_PIECE_TOKENS // (small * self.block_size)
        )
        return (small, small * factor) if factor > 1 else (small,)

    @cached_property
    def staging_weights(self) -> tuple[int, ...]:
        """What a block of each group takes of `staging_blocks`. A whole state counts by its size."""
        unit = self.piece_sizes[0]
        by_token = [group.block_bytes for group in self.groups if not group.state.is_whole_state]
        return tuple(
            unit * cdiv(group.block_bytes, unit * max(by_token, default=group.block_bytes))
            if group.state.is_whole_state
            else 1
            for group in self.groups
        )

    @property
    def max_open_transfers(self) -> int:
        return max(1024, 4 * self.max_num_seqs * self.num_dp_ranks)

    def group_of(self, layer: LayerSpec) -> int:
        """The index of a layer's KV cache group. A lone group serves every layer."""
        return [group.state for group in self.groups].index(layer.state) if len(self.groups) > 1 else 0

    def piece_sizes_of(self, group: int) -> tuple[int, ...]:
        """A whole state moves alone."""
        return (1,) if group in self.whole_state_groups else self.piece_sizes

    def staging_for(self, counts: Iterable[int]) -> int:
        """How much of `staging_blocks` a transfer takes, given its number of blocks in each group."""
        return staged_blocks(counts, self.staging_weights, self.piece_sizes[0])

    def sample_bucket(self, token_bucket: int) -> int:
        """The most rows of logits in a step of that size: one for each row, and one for each draft."""
        return min(token_bucket, self.max_num_seqs + self.max_drafts_per_step)
