"""The block ids of one KV cache pool, with their reference counts and the prefix cache's index."""

from collections import OrderedDict
from collections.abc import Callable, Iterable, Mapping, Sequence


class BlockPool:
    """A block is either referenced or free. A free block stays in the prefix cache until it is reused."""

    def __init__(self, num_blocks: int) -> None:
        self.num_blocks = num_blocks
        self._ref_counts = [0] * num_blocks
        # Exactly the unreferenced blocks, with the next to be reused first.
        self._free = OrderedDict.fromkeys(range(num_blocks))
        # Each the inverse of the other.
        self._block_by_hash: dict[bytes, int] = {}
        self._hash_by_block: dict[int, bytes] = {}
        self.on_removal: Callable[[bytes], None] | None = None  # Given each hash that leaves the cache.

    @property
    def cached(self) -> Mapping[bytes, int]:
        """The prefix cache's blocks, by hash."""
        return self._block_by_hash

    @property
    def num_free(self) -> int:
        return len(self._free)

    @property
    def num_used(self) -> int:
        return self.num_blocks - len(self._free)

    def find_prefix(self, hashes: Iterable[bytes]) -> list[int]:
        """Return the blocks of the leading hashes that are cached, without referencing them."""
        blocks = []
        for block_hash in hashes:
            block = self._block_by_hash.get(block_hash)
            if block is None:
                break
            blocks.append(block)
        return blocks

    def has_room(self, num_new: int, prefix: Sequence[int] = ()) -> bool:
        return num_new + sum(block in self._free for block in prefix) <= len(self._free)

    def acquire(self, num_new: int, prefix: Sequence[int] = ()) -> list[int] | None:
        """Reference a cached prefix and `num_new` blocks after it. Return None if too few are free."""
        return self.take(num_new, prefix) if self.has_room(num_new, prefix) else None

    def take(self, num_new: int, prefix: Sequence[int] = ()) -> list[int]:
        """Like `acquire`, for a caller that has already checked `has_room`."""
        for block in prefix:
            self._free.pop(block, None)
        blocks = [*prefix, *(self._evict() for _ in range(num_new))]
        for block in blocks:
            self._ref_counts[block] += 1
        return blocks

    def release(self, blocks: Sequence[int]) -> None:
        # The end of a sequence is evicted before its start, without which it could not be found.
        for block in reversed(blocks):
            self._ref_counts[block] -= 1
            if self._ref_counts[block] == 0:
                self._free[block] = None
                if block not in self._hash_by_block:
                    self._free.move_to_end(block, last=False)

    def publish(self, block: int, block_hash: bytes) -> bool:
        """Add a referenced block to the prefix cache. Return False if a block already has its content."""
        if block_hash in self._block_by_hash:
            return False
        self._block_by_hash[block_hash], self._hash_by_block[block] = block, block_hash
        return True

    def unpublish(self, block_hash: bytes) -> None:
        """Remove a block from the prefix cache, if it is there. Sequences that reference it keep it."""
        if (block := self._block_by_hash.pop(block_hash, None)) is not None:
            del self._hash_by_block[block]
            if block in self._free:
                self._free.move_to_end(block, last=False)
            if self.on_removal:
                self.on_removal(block_hash)

    def _evict(self) -> int:
        block, _ = self._free.popitem(last=False)
        if (block_hash := self._hash_by_block.pop(block, None)) is not None:
            del self._block_by_hash[block_hash]
            if self.on_removal:
                self.on_removal(block_hash)
        return block
