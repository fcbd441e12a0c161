"""No state: an encoder takes a whole input in one step, so a sequence has no blocks."""

from tercet_scheduler.core.allocation import BlockTable
from tercet_scheduler.core.state import StateManager
from tercet_scheduler.core.worker_capacity import KVCacheGroup, WorkerCapacity


class NoStateManager(StateManager):
    keeps_all_tokens = True  # It has nothing to free.

    def __init__(self, group: KVCacheGroup, capacity: WorkerCapacity) -> None:
        super().__init__(group, capacity)
        self._max_model_len = capacity.max_model_len

    @classmethod
    def max_sequence_tokens(cls, group: KVCacheGroup, capacity: WorkerCapacity) -> int:
        return capacity.max_model_len

    def num_allocated_tokens(self, table: BlockTable) -> int:
        return self._max_model_len

    def num_missing_blocks(self, table: BlockTable, num_tokens: int) -> int:
        return 0

    def blocks_to_move(self, table: BlockTable, num_cached_tokens: int, num_tokens: int) -> list[int]:
        return []
