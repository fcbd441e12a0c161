"""What the scheduler needs to know of a kind of state: which blocks a sequence needs, shares and moves."""

from abc import ABC, abstractmethod
from typing import TYPE_CHECKING, ClassVar

from tercet_common.kv_cache.block_pool import BlockPool
from tercet_scheduler.core.allocation import BlockTable
from tercet_scheduler.core.sequence import Sequence

if TYPE_CHECKING:
    from tercet_scheduler.core.worker_capacity import KVCacheGroup, WorkerCapacity


class StateManager(ABC):
    """Manages one KV cache group of one data-parallel rank. By default, sequences share no blocks."""

    # Whether a table keeps the state of every position, so that nothing is freed while the sequence runs.
    keeps_all_tokens: ClassVar[bool] = False
    # Whether a sequence can go on from before a rejected draft, with nothing to undo on the scheduler's side.
    can_reject_drafts: ClassVar[bool] = False
    # Whether a reply's later blocks take its earlier ones out of the prefix cache.
    replaces_reply_blocks: ClassVar[bool] = False

    def __init__(self, group: "KVCacheGroup", capacity: "WorkerCapacity") -> None:
        self.pool = BlockPool(group.num_blocks)
        self.block_size = capacity.block_size
        self.hit_interval = capacity.block_size  # A prefix hit ends at a multiple of this.

    @classmethod
    @abstractmethod
    def max_sequence_tokens(cls, group: "KVCacheGroup", capacity: "WorkerCapacity") -> int:
        """The longest sequence that the group's pool can serve."""

    @abstractmethod
    def num_allocated_tokens(self, table: BlockTable) -> int:
        """How many tokens a sequence can compute with the blocks that it has."""

    @abstractmethod
    def num_missing_blocks(self, table: BlockTable, num_tokens: int) -> int:
        """How many free blocks the table must have for it to serve `num_tokens` tokens."""

    @abstractmethod
    def blocks_to_move(self, table: BlockTable, num_cached_tokens: int, num_tokens: int) -> list[int]:
        """The blocks that bring a copy of the state from `num_cached_tokens` up to `num_tokens`."""

    def extend(self, table: BlockTable, num_tokens: int, num_new_blocks: int) -> None:
        """Make the table serve `num_tokens` tokens. The blocks that it was missing are free."""
        table.blocks += self.pool.take(num_new_blocks)

    def plan_saves(self, table: BlockTable, sequence: Sequence, start: int) -> tuple[int, ...]:
        """Choose what a sequence saves for the prefix cache after `start`. Return where chunks must end."""
        return ()

    def frees_soon(self, table: BlockTable) -> bool:
        """Whether `free_unneeded` should be called for the next row, even if that needs no block."""
        return False

    def num_settled_tokens(self, num_tokens: int) -> int:
        """How many of `num_tokens` computed tokens are in blocks that later tokens will not write to."""
        return 0

    def num_blocks_to_admit(self, hit: BlockTable, num_arriving_tokens: int, num_tokens: int) -> int:
        """How many blocks a sequence needs after its prefix hit. A KV transfer brings the arriving tokens."""
        return self.num_missing_blocks(hit, num_tokens)

    def find_prefix(self, sequence: Sequence, max_tokens: int) -> BlockTable:
        """The cached blocks from which the sequence can go on furthest, up to `max_tokens`. None is held."""
        return BlockTable([])

    def find_for_transfer(self, sequence: Sequence, num_tokens: int) -> BlockTable:
        """The cached blocks that a KV transfer of `num_tokens` tokens need not bring. None is held."""
        return BlockTable([])

    def publish(self, table: BlockTable, index: int, block_hash: bytes) -> bool:
        """Offer the prefix cache the state after `(index + 1) * block_size` tokens. Return if it is new."""
        return False

    def free_unneeded(self, table: BlockTable, num_tokens: int, num_prefill_tokens: int) -> None:  # noqa: B027
        """Free the blocks that no token after the first `num_tokens` reads."""
