"""The blocks in host memory. The least recently used is evicted, whatever its kind."""

from collections import OrderedDict, defaultdict
from collections.abc import Iterable, Mapping

from tercet.v1.worker_pb2 import TIER_HOST
from tercet_worker.kv_tiers.arenas import Arenas, HostBlock
from tercet_worker.kv_tiers.journal import BlockKind, Change, Journal

type Key = tuple[BlockKind, bytes]


class HostTier:
    """Any thread may call it."""

    def __init__(self, block_bytes: Mapping[BlockKind, int], size_bytes: int, journal: Journal) -> None:
        self._arenas = Arenas(block_bytes, size_bytes)
        self._journal = journal
        self._blocks: OrderedDict[Key, HostBlock] = OrderedDict()  # The next to be evicted is first.

    def find(self, kind: BlockKind, hashes: Iterable[bytes]) -> dict[bytes, HostBlock]:
        """Return those of the blocks that it has, which counts as a use."""
        found = {}
        with self._journal.lock:
            for block_hash in hashes:
                if block := self._blocks.get(key := (kind, block_hash)):
                    self._blocks.move_to_end(key)
                    found[block_hash] = block
        return found

    def touch(self, keys: Iterable[Key]) -> None:
        with self._journal.lock:
            for key in keys:
                if key in self._blocks:
                    self._blocks.move_to_end(key)

    def allocate(self, kind: BlockKind, hashes: list[bytes]) -> dict[bytes, HostBlock]:
        """Make room for blocks that the caller will fill and `add`. Only the leading ones may get any."""
        blocks: list[HostBlock] = []
        evicted: list[Key] = []
        with self._journal.lock:
            while len(blocks) < len(hashes):
                if block := self._arenas.take(kind, can_evict=bool(self._blocks)):
                    blocks.append(block)
                elif self._blocks:
                    evicted.append(self._blocks.popitem(last=False)[0])
                else:
                    break
            self._journal.record(_changes(evicted, removed=True))
        return dict(zip(hashes, blocks, strict=False))

    def add(self, kind: BlockKind, blocks: Mapping[bytes, HostBlock]) -> None:
        with self._journal.lock:
            self._blocks.update(((kind, block_hash), block) for block_hash, block in blocks.items())
            self._journal.record([Change(TIER_HOST, kind, list(blocks))])

    def clear(self) -> None:
        with self._journal.lock:
            self._journal.record(_changes(self._blocks, removed=True))
            self._blocks.clear()

    def contents(self) -> list[Change]:
        with self._journal.lock:
            return _changes(self._blocks, removed=False)


def _changes(keys: Iterable[Key], *, removed: bool) -> list[Change]:
    by_kind = defaultdict(list)
    for kind, block_hash in keys:
        by_kind[kind].append(block_hash)
    return [Change(TIER_HOST, kind, hashes, removed) for kind, hashes in by_kind.items()]
