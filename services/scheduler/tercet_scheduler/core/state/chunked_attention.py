"""Chunked attention: a sequence frees all of a chunk's blocks as soon as it has entered the next chunk."""

from tercet_scheduler.core.state.sliding_window import SlidingWindowManager
from tercet_scheduler.core.worker_capacity import KVCacheGroup, WorkerCapacity


class ChunkedAttentionManager(SlidingWindowManager):
    """The group's window is the size of a chunk. A prefix hit that ends where a chunk does needs no block."""

    def __init__(self, group: KVCacheGroup, capacity: WorkerCapacity) -> None:
        super().__init__(group, capacity)
        self._chunk_size = group.window

    def _first_needed(self, position: int) -> int:
        return (position - position % self._chunk_size) // self.block_size
