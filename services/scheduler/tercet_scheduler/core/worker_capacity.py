"""What a worker declares in its handshake: its role, its limits, and the kinds of its model's parts."""

import enum
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property

from tercet_common.kv_cache.block_counts import bytes_of, max_transfer_blocks, staged_blocks
from tercet_scheduler.core.heads import Head
from tercet_scheduler.core.lookahead import Lookahead
from tercet_scheduler.core.state import StateManager
from tercet_scheduler.core.tiers import Tier


class Role(enum.Enum):
    """A role is only a preference: when one kind of worker is missing, the other does its work."""

    BOTH = "both"
    PREFILL = "prefill"
    DECODE = "decode"


@dataclass(frozen=True, kw_only=True)
class KVCacheGroup:
    """The layers that keep the same kind of state, and so share a block table."""

    kind: str
    manager: type[StateManager]
    window: int  # In tokens, or 0 if the kind has none.
    num_blocks: int
    save_interval: int = 0  # The tokens between saved states, or 0 if the kind has none.
    staging_weight: int = 1  # How much of `staging_blocks` one of its blocks takes.
    block_bytes: int = 1


@dataclass(frozen=True, kw_only=True)
class WorkerCapacity:
    """Blocks, sequences, tokens and drafts are counted for one data-parallel rank."""

    role: Role
    num_dp_ranks: int
    num_stages: int
    groups: tuple[KVCacheGroup, ...]
    head: Head
    block_size: int
    max_model_len: int
    max_num_seqs: int
    max_num_batched_tokens: int
    max_steps_in_flight: int
    staging_blocks: int  # For all ranks together.
    staging_unit_blocks: int
    placements: tuple[bytes, ...]  # Each rank's KVPlacement, which the core only passes on to its peers.
    lookaheads: tuple[Lookahead, ...]  # In order of preference. A step uses one at most.
    num_lora_slots: int  # This and the next are for all ranks together.
    max_held_adapters: int
    num_feature_blocks: int  # Of the encoder cache.
    block_fingerprint: str  # Workers for which it is equal compute the same bits.
    tier_bytes: Mapping[Tier, int]  # The size of each tier beyond the device, for all ranks together.
    tier_ranks: tuple[int, ...]  # For each rank, the first of those with which it shares its tiers.

    @cached_property
    def kv_cache_tokens(self) -> int:
        """The longest sequence that the KV cache can serve."""
        return min(group.manager.max_sequence_tokens(group, self) for group in self.groups)

    @property
    def max_transfer_blocks(self) -> int:
        """The most blocks in one KV transfer, or 0 if the worker takes part in none."""
        return max_transfer_blocks(self.staging_blocks, self.staging_unit_blocks)

    def staging_for(self, counts: Iterable[int]) -> int:
        """What so many blocks of each group take on their way to or from its own tiers."""
        return staged_blocks(counts, [each.staging_weight for each in self.groups], self.staging_unit_blocks)

    def bytes_of(self, counts: Iterable[int]) -> int:
        return bytes_of(counts, [each.block_bytes for each in self.groups])


def staging_weights(source: WorkerCapacity, target: WorkerCapacity) -> list[int]:
    """What a block of each group counts as in a transfer. Padding can make it differ between two meshes."""
    pairs = zip(source.groups, target.groups, strict=True)
    return [max(own.staging_weight, other.staging_weight) for own, other in pairs]
