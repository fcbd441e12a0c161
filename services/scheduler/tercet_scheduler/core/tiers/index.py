"""The scheduler's mirror of a worker's tiers. It may be out of date, which only makes a restore fail."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from tercet_scheduler.core.sequence import Sequence
from tercet_scheduler.core.tiers import CacheObserver, Place, Tier

type BlockKey = tuple[int, bytes]  # A KV cache group, and a hash.
type Origin = tuple[Sequence, int]  # A sequence that has a block, and the block's index there.


class TierChange(NamedTuple):
    """A TierChange of worker.proto."""

    tier: Tier
    tier_rank: int
    group: int
    hashes: list[bytes]
    removed: bool


class TierIndex:
    """What the tiers of one rank hold, or those that several ranks share."""

    def __init__(
        self,
        worker: str,
        tier_rank: int,
        tiers: Iterable[Tier],
        num_groups: int,
        observer: CacheObserver | None,
    ) -> None:
        self._worker = worker
        self._tier_rank = tier_rank
        self._observer = observer
        # For each tier and group. Unlike sets, dicts of bytes cost the garbage collector nothing.
        self.hashes: dict[Tier, list[dict[bytes, None]]] = {
            tier: [{} for _ in range(num_groups)] for tier in tiers
        }
        self.saving: dict[BlockKey, Origin] = {}  # The blocks of the unanswered saves.

    def holds(self, group: int, block_hash: bytes) -> bool:
        """Whether a block is in any tier, or on its way."""
        for by_group in self.hashes.values():
            if block_hash in by_group[group]:
                return True
        return (group, block_hash) in self.saving

    def apply(self, change: TierChange) -> None:
        held = self.hashes[change.tier][change.group]
        if self._observer:
            self._report(self._observer, change)
        if change.removed:
            for block_hash in change.hashes:
                held.pop(block_hash, None)
        else:
            held.update(dict.fromkeys(change.hashes))

    def contents(self) -> Iterator[tuple[Place, int, bytes]]:
        for tier, by_group in self.hashes.items():
            place = Place(self._worker, self._tier_rank, tier)
            for group, held in enumerate(by_group):
                yield from ((place, group, block_hash) for block_hash in held)

    def _report(self, observer: CacheObserver, change: TierChange) -> None:
        place, group = Place(self._worker, self._tier_rank, change.tier), change.group
        held = self.hashes[change.tier][group]
        for block_hash in dict.fromkeys(change.hashes):
            if change.removed and block_hash in held:
                observer.removed(place, group, block_hash)
            elif not change.removed and block_hash not in held:
                observer.stored(place, group, block_hash, *self.saving.get((group, block_hash), (None, 0)))
