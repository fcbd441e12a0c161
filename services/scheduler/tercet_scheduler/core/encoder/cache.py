"""The encoder cache of one data-parallel rank: which of its blocks hold each view's features."""

from collections import Counter, OrderedDict
from collections.abc import Iterable

from tercet_common.kv_cache.block_counts import cdiv
from tercet_common.protocol import FEATURE_BLOCK_SIZE
from tercet_scheduler.core.inputs.images import View


class EncoderCache:
    """A view that no row has pinned stays until its blocks are needed. The least recently used goes first."""

    def __init__(self, num_blocks: int) -> None:
        self._free = list(range(num_blocks))
        self._num_unpinned = num_blocks  # The blocks that are free, or could be freed.
        self._blocks: dict[tuple[bytes, int], list[int]] = {}  # By each view's key.
        self._pins: Counter[tuple[bytes, int]] = Counter()
        self._evictable: OrderedDict[tuple[bytes, int], None] = OrderedDict()

    def __contains__(self, view: View) -> bool:
        return view.key in self._blocks

    def has_room_for(self, views: Iterable[View]) -> bool:
        """Whether all of these can be pinned at once."""
        sizes = {view.key: view.num_features for view in views if view.key not in self._pins}
        return sum(cdiv(size, FEATURE_BLOCK_SIZE) for size in sizes.values()) <= self._num_unpinned

    def pin(self, view: View) -> list[int]:
        """Return the view's blocks. If it had none, there must be room, and the caller has them filled."""
        if view not in self:
            self._blocks[view.key] = self._take(cdiv(view.num_features, FEATURE_BLOCK_SIZE))
        blocks = self._blocks[view.key]
        if not self._pins[view.key]:
            self._evictable.pop(view.key, None)
            self._num_unpinned -= len(blocks)
        self._pins[view.key] += 1
        return blocks

    def unpin(self, view: View) -> None:
        self._pins[view.key] -= 1
        if not self._pins[view.key]:
            del self._pins[view.key]
            self._evictable[view.key] = None
            self._num_unpinned += len(self._blocks[view.key])

    def _take(self, count: int) -> list[int]:
        while len(self._free) < count:
            self._free += self._blocks.pop(self._evictable.popitem(last=False)[0])
        return [self._free.pop() for _ in range(count)]
