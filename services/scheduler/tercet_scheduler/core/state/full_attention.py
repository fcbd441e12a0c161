"""Full attention: a block for every `block_size` tokens, all kept until the sequence ends."""

from tercet_common.kv_cache.block_counts import cdiv
from tercet_scheduler.core.allocation import BlockTable
from tercet_scheduler.core.sequence import Sequence
from tercet_scheduler.core.state import StateManager
from tercet_scheduler.core.worker_capacity import KVCacheGroup, WorkerCapacity


class FullAttentionManager(StateManager):
    """A table's index is a position divided by the block size."""

    keeps_all_tokens = True
    can_reject_drafts = True  # A rejected draft's keys and values are overwritten before they are read.

    @classmethod
    def max_sequence_tokens(cls, group: KVCacheGroup, capacity: WorkerCapacity) -> int:
        return group.num_blocks * capacity.block_size

    def num_allocated_tokens(self, table: BlockTable) -> int:
        return table.end * self.block_size

    def num_missing_blocks(self, table: BlockTable, num_tokens: int) -> int:
        return max(0, cdiv(num_tokens, self.block_size) - table.end)

    def blocks_to_move(self, table: BlockTable, num_cached_tokens: int, num_tokens: int) -> list[int]:
        start, end = num_cached_tokens // self.block_size, cdiv(num_tokens, self.block_size)
        return table.blocks[start - table.first : end - table.first]

    def num_settled_tokens(self, num_tokens: int) -> int:
        return num_tokens - num_tokens % self.block_size

    def find_prefix(self, sequence: Sequence, max_tokens: int) -> BlockTable:
        return self.find_for_transfer(sequence, max_tokens)

    def find_for_transfer(self, sequence: Sequence, num_tokens: int) -> BlockTable:
        size, first = self.block_size, self._first_needed(num_tokens)
        hashes = (sequence.block_hash(index, size) for index in range(first, num_tokens // size))
        blocks = self.pool.find_prefix(hashes)
        return BlockTable(blocks, first, (first + len(blocks)) * size)

    def publish(self, table: BlockTable, index: int, block_hash: bytes) -> bool:
        # A KV transfer brings no block from before a window.
        return index >= table.first and self.pool.publish(table.blocks[index - table.first], block_hash)

    def _first_needed(self, position: int) -> int:
        """The index of the oldest block that the tokens in the block of `position` attend to."""
        return 0
