"""Which segment holds each block on the disk."""

from collections.abc import Iterable

from tercet.v1.worker_pb2 import TIER_DISK
from tercet_worker.kv_tiers.journal import BlockKind, Change, Journal
from tercet_worker.kv_tiers.segments import Segment


class DiskIndex:
    """Any thread may call it. If two workers have written the same block, it knows only the first copy."""

    def __init__(self, kinds: Iterable[BlockKind], journal: Journal) -> None:
        self._journal = journal
        self._by_hash: dict[BlockKind, dict[bytes, Segment]] = {kind: {} for kind in kinds}
        self._by_name: dict[str, tuple[BlockKind, Segment]] = {}

    def find(self, kind: BlockKind, block_hash: bytes) -> Segment | None:
        return self._by_hash[kind].get(block_hash)

    def add(self, segments: Iterable[tuple[BlockKind, Segment]]) -> None:
        changes = []
        with self._journal.lock:
            for kind, segment in segments:
                self._by_name[segment.name] = kind, segment
                new = [each for each in segment.hashes if each not in self._by_hash[kind]]
                self._by_hash[kind] |= dict.fromkeys(new, segment)
                changes.append(Change(TIER_DISK, kind, new))
            self._journal.record(changes)

    def remove(self, names: Iterable[str]) -> None:
        changes = []
        with self._journal.lock:
            for kind, segment in (self._by_name.pop(name) for name in names if name in self._by_name):
                gone = [each for each in segment.hashes if self.find(kind, each) == segment]
                for block_hash in gone:
                    del self._by_hash[kind][block_hash]
                changes.append(Change(TIER_DISK, kind, gone, removed=True))
            self._journal.record(changes)

    def clear(self) -> None:
        with self._journal.lock:
            self._journal.record(change._replace(removed=True) for change in self.contents())
            self._by_hash = {kind: {} for kind in self._by_hash}
            self._by_name = {}

    def contents(self) -> list[Change]:
        with self._journal.lock:
            return [Change(TIER_DISK, kind, list(own)) for kind, own in self._by_hash.items() if own]
