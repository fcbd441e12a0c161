"""One rank's prefix cache as the first tier: which of its blocks may be copied, and which are still to be."""

import math
from collections import OrderedDict, deque
from collections.abc import Iterator
from functools import partial

from tercet_scheduler.core.allocation import Allocation, BlockTable
from tercet_scheduler.core.state import StateManager
from tercet_scheduler.core.tiers import CacheObserver, Place
from tercet_scheduler.core.tiers.index import BlockKey, Origin, TierIndex
from tercet_scheduler.core.worker_capacity import WorkerCapacity

_BATCH_TOKENS = 512  # A save has a fixed cost, so a decoding sequence's blocks wait for others.
_NEVER = math.inf


class SaveQueue:
    """The blocks to save, oldest first. None is pinned: one that is evicted meanwhile is skipped."""

    def __init__(self, capacity: WorkerCapacity) -> None:
        self._weights = [group.staging_weight for group in capacity.groups]
        self._batch_weight = min(_BATCH_TOKENS // capacity.block_size, capacity.max_transfer_blocks)
        self._blocks: OrderedDict[BlockKey, Origin] = OrderedDict()
        self._weight = 0
        self.num_taken = 0
        # The hashes of each sequence that has left, and what `num_taken` must reach for all to be saved.
        self.departures: deque[tuple[int, list[bytes]]] = deque()

    @property
    def first(self) -> BlockKey | None:
        return next(iter(self._blocks), None)

    @property
    def is_due(self) -> bool:
        if self.departures and self.departures[-1][0] > self.num_taken:
            return True
        return self._weight >= max(self._batch_weight, 1)

    def add(self, key: BlockKey, origin: Origin) -> None:
        if key not in self._blocks:
            self._blocks[key] = origin
            self._weight += self._weights[key[0]]

    def take(self) -> Origin:
        (group, _), origin = self._blocks.popitem(last=False)
        self._weight -= self._weights[group]
        self.num_taken += 1
        return origin

    def note_departure(self, hashes: list[bytes]) -> None:
        self.departures.append((self.num_taken + len(self._blocks), hashes))


class DeviceTier:
    """A block enters the prefix cache when its step is planned, and may be copied once that is answered.

    By then, a row that was not finite has taken its blocks out again. A foreign block is never copied: its
    copy would pass for one that this worker had computed.
    """

    def __init__(
        self,
        place: Place,
        capacity: WorkerCapacity,
        managers: list[StateManager],
        tiers: TierIndex,
        observer: CacheObserver | None,
    ) -> None:
        self.tiers = tiers
        self.unsaved = SaveQueue(capacity) if capacity.tier_bytes else None
        self.last_planned = self.last_answered = 0  # Step ids.
        self._place = place
        self._managers = managers
        self._cached = [manager.pool.cached for manager in managers]
        self._block_size = capacity.block_size
        self._observer = observer
        # For each group and cached block, the step that must be answered before it is copied.
        self._awaited: list[list[float]] = [[0] * group.num_blocks for group in capacity.groups]
        self._has_had_foreign = False
        if observer:
            for group, manager in enumerate(managers):
                manager.pool.on_removal = partial(observer.removed, place, group)

    def find(self, group: int, block_hash: bytes) -> int | None:
        """The block with a hash, if it may be copied now."""
        block = self._cached[group].get(block_hash)
        return None if block is None or self._awaited[group][block] > self.last_answered else block

    def awaits_step(self, group: int, block_hash: bytes) -> bool:
        block = self._cached[group].get(block_hash)
        return block is not None and self.last_answered < self._awaited[group][block] < _NEVER

    def has_foreign(self, hits: list[BlockTable]) -> bool:
        return self._has_had_foreign and any(
            awaited[block] == _NEVER
            for awaited, hit in zip(self._awaited, hits, strict=True)
            for block in hit.blocks
        )

    def contents(self) -> Iterator[tuple[Place, int, bytes]]:
        for group, cached in enumerate(self._cached):
            yield from ((self._place, group, block_hash) for block_hash in cached)

    def note_published(self, owner: Allocation, group: int, index: int, block_hash: bytes) -> None:
        block = self._cached[group][block_hash]
        if self._observer:
            self._observer.stored(self._place, group, block_hash, owner.sequence, index)
        if owner.is_foreign:
            self._awaited[group][block], self._has_had_foreign = _NEVER, True
            return
        self._awaited[group][block] = self.last_planned
        if self.unsaved:
            is_of_reply = (index + 1) * self._block_size > owner.num_prefill_tokens
            if not (is_of_reply and self._managers[group].replaces_reply_blocks):
                self.unsaved.add((group, block_hash), (owner.sequence, index))

    def note_retired(self, owner: Allocation) -> None:
        """Queue what the tiers lack of a sequence: its last state, or a prefix that they have evicted."""
        if not self.unsaved:
            return
        num_blocks = 0 if owner.is_foreign else owner.num_published_blocks
        hashes = owner.sequence.block_hashes(num_blocks, self._block_size)
        for group, cached in enumerate(self._cached):
            for index, block_hash in enumerate(hashes):
                if block_hash in cached and not self.tiers.holds(group, block_hash):
                    self.unsaved.add((group, block_hash), (owner.sequence, index))
        self.unsaved.note_departure(hashes)
