"""Counts the copies of every cached block, and works out the events that bring subscribers up to date.

A router sees a cell as one engine. So a block is stored in a medium when any worker or rank has it there, and
is removed when the last copy goes. No event is queued: the ledger notes which blocks have changed, and later
compares what is held with what it has announced. Its size therefore depends only on the cache's.
"""

from array import array
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import takewhile

from tercet_scheduler.core.sequence import Sequence
from tercet_scheduler.core.tiers import Place, Tier
from tercet_scheduler.core.worker_capacity import KVCacheGroup, WorkerCapacity
from tercet_scheduler.kv_events.blocks import Block, BlockTree
from tercet_scheduler.kv_events.messages import AllBlocksCleared, BlockRemoved, BlockStored, Event

_MEDIUMS = {Tier.DEVICE: "GPU", Tier.HOST: "CPU", Tier.DISK: "STORAGE"}  # vLLM's, on any platform.
_SPEC_KINDS = {
    "chunked_attention": "chunked_local_attention",
    "full_attention": "full_attention",
    "latent": "mla_attention",
    "recurrent": "mamba",
    "sliding_window": "sliding_window",
    "sparse_index": "full_attention",
}
_BATCH_TOKENS = 16 * 1024  # About 90 KB of events, and 5 ms of the engine's time.


@dataclass(eq=False)
class _Shelf:
    """One KV cache group in one medium, over the whole cell."""

    group_index: int
    group: KVCacheGroup
    medium: str
    num_copies: dict[bytes, int] = field(default_factory=dict)  # By the scheduler's hash.
    announced: set[bytes] = field(default_factory=set)  # Those that subscribers believe to be here.
    event_hashes: dict[int, int] = field(default_factory=dict)  # How many announced blocks have each.
    # The shelves on which a subscriber that follows this one looks for a block's parent.
    parent_shelves: list["_Shelf"] = field(default_factory=list)

    def knows(self, parent: Block) -> bool:
        return any(parent.event_hash in each.event_hashes for each in self.parent_shelves)


class _Batch:
    """Builds events. Blocks that follow each other on one shelf share one."""

    def __init__(self, tree: BlockTree, block_size: int) -> None:
        self.num_stored_blocks = 0
        self._tree = tree
        self._block_size = block_size
        self._stored: list[BlockStored] = []
        self._last_stored: dict[_Shelf, BlockStored] = {}
        self._to_remove: list[tuple[_Shelf, Block]] = []

    def store(self, shelf: _Shelf, block: Block) -> None:
        """Announce a block, after any ancestors that are not cached. Those are removed again.

        A subscriber finds a block's place through its parent, and drops the block if it lacks that.
        """
        if block.event_hash not in shelf.event_hashes:
            missing = list(takewhile(lambda each: not shelf.knows(each), self._tree.ancestors(block)))
            for ancestor in reversed(missing):
                self._add(shelf, ancestor)
                self.remove(shelf, ancestor)
        self._add(shelf, block)

    def remove(self, shelf: _Shelf, block: Block) -> None:
        self._to_remove.append((shelf, block))

    def finish(self) -> list[Event]:
        """Return the events. Removals come last, so that a block that moves is never absent."""
        removed: defaultdict[_Shelf, list[int]] = defaultdict(list)
        for shelf, block in self._to_remove:
            if count := shelf.event_hashes.pop(block.event_hash) - 1:
                shelf.event_hashes[block.event_hash] = count
            else:
                removed[shelf].append(block.event_hash)
        removals = [BlockRemoved(hashes, each.medium, each.group_index) for each, hashes in removed.items()]
        return [*self._stored, *removals]

    def _add(self, shelf: _Shelf, block: Block) -> None:
        shelf.event_hashes[block.event_hash] = count = shelf.event_hashes.get(block.event_hash, 0) + 1
        if count > 1:
            return
        parent, event = self._tree.parent_of(block), self._last_stored.get(shelf)
        if not (parent and event and event.block_hashes[-1] == parent.event_hash):
            event = self._last_stored[shelf] = self._start_event(shelf, parent, block.lora_name)
            self._stored.append(event)
        event.block_hashes.append(block.event_hash)
        event.token_ids += array("I", block.token_ids)
        event.extra_keys.append(block.extra_keys)
        self.num_stored_blocks += 1

    def _start_event(self, shelf: _Shelf, parent: Block | None, lora_name: str | None) -> BlockStored:
        kind = _SPEC_KINDS.get(shelf.group.kind, "unknown")
        return BlockStored(
            block_hashes=[],
            parent_block_hash=parent.event_hash if parent else None,
            token_ids=[],
            block_size=self._block_size,
            lora_id=None,
            medium=shelf.medium,
            lora_name=lora_name,
            extra_keys=[],
            group_idx=shelf.group_index,
            kv_cache_spec_kind=kind,
            kv_cache_spec_sliding_window=shelf.group.window if kind == "sliding_window" else None,
        )


class CacheLedger:
    """The core's `CacheObserver`.

    A block whose tokens are not known, as on a disk after a restart, is announced once a request brings them.
    """

    def __init__(self, capacity_of: Callable[[str], WorkerCapacity], *, reveals_salts: bool = False) -> None:
        # Only blocks whose salt starts with this are announced. No request can hit the others.
        self.salt: str | None = None
        self._capacity_of = capacity_of
        self._block_size = 1  # Until the first block is stored.
        self._tree = BlockTree(reveals_salts=reveals_salts)
        self._shelves: dict[tuple[int, Tier], _Shelf] = {}
        self._snapshot: deque[bytes] = deque()  # The blocks that it has yet to cover.
        self._changed: OrderedDict[bytes, None] = OrderedDict()

    @property
    def is_in_snapshot(self) -> bool:
        return bool(self._snapshot)

    @property
    def num_waiting(self) -> int:
        return len(self._snapshot) + len(self._changed)

    @property
    def num_blocks(self) -> int:
        """The blocks whose tokens it keeps."""
        return len(self._tree.blocks)

    def stored(
        self, place: Place, group: int, block_hash: bytes, sequence: Sequence | None, index: int
    ) -> None:
        copies = (self._shelves.get((group, place.tier)) or self._add_shelf(place, group)).num_copies
        copies[block_hash] = copies.get(block_hash, 0) + 1
        if block_hash in self._tree.blocks:
            self._changed[block_hash] = None
        elif sequence:
            for each in self._tree.add(sequence, index, self._block_size):
                self._changed[each] = None

    def removed(self, place: Place, group: int, block_hash: bytes) -> None:
        copies = self._shelves[group, place.tier].num_copies
        if count := copies.pop(block_hash) - 1:
            copies[block_hash] = count
        elif block_hash in self._tree.blocks:
            self._changed[block_hash] = None

    def start_snapshot(self, salt: str) -> list[Event]:
        """Return the event that makes subscribers forget everything. The next ones tell them all again."""
        self.salt = salt
        for shelf in self._shelves.values():
            shelf.announced, shelf.event_hashes = set(), {}
        self._snapshot = deque(self._tree.blocks)
        self._changed.clear()
        return [AllBlocksCleared()]

    def take_events(self) -> list[Event]:
        """Return the events for the blocks that have waited longest. There may be none, though more wait."""
        batch, most = _Batch(self._tree, self._block_size), max(1, _BATCH_TOKENS // self._block_size)
        taken: deque[bytes] = deque()
        # One block can be stored many times over: on each shelf, and with its uncached ancestors.
        while self.num_waiting and len(taken) < most and batch.num_stored_blocks < most:
            # A snapshot goes first, since it has parents before their children.
            taken.append(self._snapshot.popleft() if self._snapshot else self._changed.popitem(last=False)[0])
            if block := self._tree.blocks.get(taken[-1]):
                self._announce(taken[-1], block, batch)
        events = batch.finish()
        self._forget_unused(taken, most)
        return events

    def _add_shelf(self, place: Place, group: int) -> _Shelf:
        capacity = self._capacity_of(place.worker)
        self._block_size = capacity.block_size
        added = self._shelves[group, place.tier] = _Shelf(group, capacity.groups[group], _MEDIUMS[place.tier])
        # Routers may skip the groups that keep only some tokens' state, but none skips those that keep all.
        for shelf in self._shelves.values():
            shelf.parent_shelves = [
                each
                for each in self._shelves.values()
                if each.group_index == shelf.group_index or each.group.manager.keeps_all_tokens
            ]
        return added

    def _announce(self, block_hash: bytes, block: Block, batch: _Batch) -> None:
        """Add to the batch whatever subscribers have wrong about a block."""
        is_reachable = self.salt is not None and block.cache_salt.startswith(self.salt)
        for shelf in self._shelves.values():
            is_held = is_reachable and block_hash in shelf.num_copies
            if is_held and block_hash not in shelf.announced:
                shelf.announced.add(block_hash)
                batch.store(shelf, block)
            elif not is_held and block_hash in shelf.announced:
                shelf.announced.remove(block_hash)
                batch.remove(shelf, block)

    def _forget_unused(self, hashes: deque[bytes], max_ancestors: int) -> None:
        """Drop those that have no copy and no child, and then any ancestors that were kept only for them.

        Each may have thousands of ancestors, so those past `max_ancestors` wait for a later batch.
        """
        for _ in range(len(hashes) + max_ancestors):
            if not hashes:
                return
            if self._is_unused(block_hash := hashes.popleft()) and (parent := self._tree.remove(block_hash)):
                hashes.append(parent)
        self._changed.update(dict.fromkeys(hashes))

    def _is_unused(self, block_hash: bytes) -> bool:
        if not (block := self._tree.blocks.get(block_hash)) or block.num_children:
            return False
        shelves = self._shelves.values()
        return not any(block_hash in each.num_copies or block_hash in each.announced for each in shelves)
