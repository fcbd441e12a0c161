"""What a worker says that it can do, and what it is for."""

import enum
from dataclasses import dataclass

from tercet_scheduler.core.drafting import DraftLimits


class Role(enum.Enum):
    """Only a preference: when one kind of worker is missing, the other does its work."""

    BOTH = "both"
    PREFILL = "prefill"
    DECODE = "decode"


@dataclass(frozen=True, kw_only=True)
class Capacity:
    """Blocks, sequences, tokens and drafts are counted for each data rank."""

    role: Role
    num_data_ranks: int
    num_stages: int
    num_blocks: int
    block_size: int
    max_num_seqs: int
    max_num_batched_tokens: int
    max_steps_in_flight: int
    staging_blocks: int
    staging_unit_blocks: int
    draft_limits: DraftLimits | None = None  # None if the worker or the cell does not speculate.

    @property
    def kv_cache_tokens(self) -> int:
        """Of one pool, and so the most that a sequence can have."""
        return self.num_blocks * self.block_size
