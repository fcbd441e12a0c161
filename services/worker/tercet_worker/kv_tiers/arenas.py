"""The memory of the host tier: one budget in bytes, for blocks of several sizes."""

import mmap
from collections import deque
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import numpy as np

from tercet_kernels.cores import usable_cores
from tercet_worker.kv_tiers.block_format import PAGE_BYTES, Bytes
from tercet_worker.kv_tiers.journal import BlockKind

# Blocks of several kinds come and go in turns. Up to this share stays free for its own kind's next turn.
_SPARE_SHARE = 1 / 16


class HostBlock:
    """Its memory is reused only after the last reference to this is gone.

    So a thread that reads or fills `data` keeps the block itself, and an eviction need not wait for it.
    """

    __slots__ = ("_free", "_slot", "data")

    def __init__(self, data: Bytes, slot: int = 0, free: deque[int] | None = None) -> None:
        """With no `free` list for its slot to return to, the memory is its own."""
        self.data = data
        self._slot = slot
        self._free = free

    def __del__(self) -> None:
        if self._free is not None:
            self._free.append(self._slot)


class _Arena:
    """Address space for a whole budget of one kind's blocks. Only some of its slots have memory."""

    def __init__(self, block_bytes: int, budget_bytes: int, has_huge_pages: bool) -> None:
        self.block_bytes = block_bytes
        self.free: deque[int] = deque()  # Slots that still have their memory. Any thread may append.
        self._released: list[int] = []
        self._num_ever_used = 0
        self._memory = mmap.mmap(-1, budget_bytes // block_bytes * block_bytes, flags=mmap.MAP_PRIVATE)
        with suppress(OSError):  # The kernel may have no huge pages.
            self._memory.madvise(mmap.MADV_HUGEPAGE if has_huge_pages else mmap.MADV_NOHUGEPAGE)
        self._slots = np.frombuffer(self._memory, np.uint8).reshape(-1, block_bytes)

    @property
    def used_bytes(self) -> int:
        return (self._num_ever_used - len(self._released)) * self.block_bytes

    def populate(self, num_bytes: int) -> None:
        """Give the first slots their memory. A page fault can cost a save many times what its copy does."""
        self._num_ever_used = count = num_bytes // self.block_bytes
        self.free.extend(range(count))
        shares = np.array_split(self._slots[:count, ::PAGE_BYTES], usable_cores())
        with ThreadPoolExecutor(len(shares), "kv-populate") as threads:
            list(threads.map(lambda share: np.copyto(share, 0), shares))

    def grow(self) -> None:
        if self._released:
            self.free.append(self._released.pop())
        else:
            self.free.append(self._num_ever_used)
            self._num_ever_used += 1

    def shrink(self) -> None:
        self._released.append(slot := self.free.popleft())
        self._memory.madvise(mmap.MADV_DONTNEED, slot * self.block_bytes, self.block_bytes)

    def take(self) -> HostBlock:
        slot = self.free.pop()
        return HostBlock(self._slots[slot], slot, self.free)


class Arenas:
    """It takes its memory at once, and moves it between kinds as they need. For one thread at a time."""

    def __init__(self, block_bytes: Mapping[BlockKind, int], budget_bytes: int) -> None:
        self._budget_bytes = budget_bytes
        # The kernel would fill the holes in a huge page, and with several kinds there are holes.
        self._arenas = {
            kind: _Arena(size, budget_bytes, has_huge_pages=len(block_bytes) == 1)
            for kind, size in block_bytes.items()
        }
        for arena in self._arenas.values():
            arena.populate(budget_bytes // len(self._arenas))

    @property
    def used_bytes(self) -> int:
        return sum(arena.used_bytes for arena in self._arenas.values())

    def take(self, kind: BlockKind, *, can_evict: bool) -> HostBlock | None:
        """Return a block, or None if the caller should evict one first."""
        arena = self._arenas[kind]
        while not arena.free:
            if self.used_bytes + arena.block_bytes <= self._budget_bytes:
                arena.grow()
                break
            other = max(self._arenas.values(), key=_free_bytes)
            if _free_bytes(other) <= (self._budget_bytes * _SPARE_SHARE if can_evict else 0):
                return None
            other.shrink()
        return arena.take()


def _free_bytes(arena: _Arena) -> int:
    return len(arena.free) * arena.block_bytes
