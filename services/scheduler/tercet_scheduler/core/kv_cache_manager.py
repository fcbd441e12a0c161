"""Gives sequences their blocks, in every KV cache group or in none, and takes them back."""

import math
from collections.abc import Callable

from tercet_scheduler.core.allocation import Allocation, BlockTable
from tercet_scheduler.core.sequence import Sequence
from tercet_scheduler.core.state import StateManager
from tercet_scheduler.core.tiers import CacheObserver, Place, Tier
from tercet_scheduler.core.tiers.device import DeviceTier
from tercet_scheduler.core.tiers.index import TierIndex
from tercet_scheduler.core.worker_capacity import WorkerCapacity


class KVCacheManager:
    """Coordinates the `StateManager` of each KV cache group of one data-parallel rank."""

    def __init__(
        self,
        worker: str,
        dp_rank: int,
        capacity: WorkerCapacity,
        tiers: TierIndex,
        observer: CacheObserver | None,
        *,
        prefix_caching: bool,
    ) -> None:
        self._dp_rank = dp_rank
        self._managers = [group.manager(group, capacity) for group in capacity.groups]
        self.device = DeviceTier(
            Place(worker, dp_rank, Tier.DEVICE), capacity, self._managers, tiers, observer
        )
        self._block_size = capacity.block_size
        self._hit_interval = math.lcm(*(manager.hit_interval for manager in self._managers))
        self.prefix_caching = prefix_caching
        self.keeps_all_tokens = all(manager.keeps_all_tokens for manager in self._managers)
        # By hash, the blocks that the plan being made will fill, with their indices. Rows of one step cannot
        # read each other's writes, so these enter the prefix cache only when the plan is complete.
        self._filling: dict[bytes, tuple[Allocation, int]] = {}
        self.num_pending_frees = 0  # Retired allocations whose blocks a step or a pull in flight still uses.

    @property
    def num_used_blocks(self) -> list[int]:
        """The number of blocks in use in each KV cache group."""
        return [manager.pool.num_used for manager in self._managers]

    def num_cached_tokens(self, sequence: Sequence) -> int:
        return self._find_prefix(sequence)[0].num_cached_tokens

    def first_missing_hash(self, sequence: Sequence, num_tokens: int) -> bytes | None:
        """The hash of the first full block that a hand-over of `num_tokens` brings to the first group."""
        size, first = self._block_size, self._managers[0]
        index = first.find_for_transfer(sequence, num_tokens).num_cached_tokens // size
        is_shared = self.prefix_caching and index < first.num_settled_tokens(num_tokens) // size
        return sequence.block_hash(index, size) if is_shared else None

    def missing_blocks(self, sequence: Sequence, num_tokens: int) -> list[range]:
        """For each group, the indices of the blocks that it lacks for a prefix hit of `num_tokens`."""
        return [self._missing(group, sequence, num_tokens) for group in range(len(self._managers))]

    def longest_hit(self, sequence: Sequence, least: int, can_get: Callable[[int, int], object]) -> int:
        """The tokens of the longest prefix hit that a restore could complete, or 0 if not above `least`.

        `can_get` takes the group and the index of a block that the device lacks.
        """
        end, groups = sequence.head.max_prefix_hit(sequence), list(enumerate(self._managers))
        unchecked = groups.copy()
        while (end := self._last_hit_end(sequence, end)) > least:
            if not unchecked:
                return end
            group, _ = unchecked.pop(0)
            gaps = (index for index in self._missing(group, sequence, end) if not can_get(group, index))
            if (gap := next(gaps, None)) is not None:
                end = gap * self._block_size
                # A group that keeps all tokens also has what any shorter hit reads.
                again = [each for each in groups[: group + 1] if not each[1].keeps_all_tokens]
                unchecked = again + groups[group + 1 :]
        return 0

    def find_room(self, sequence: Sequence) -> list[BlockTable] | None:
        """Return the prefix hit with which a sequence can start its prefill.

        Return None if too few are free, or if waiting one step would give a longer prefix hit.
        """
        hits = self._find_prefix(sequence)
        if self._filling and self._is_being_filled(sequence, hits[0].num_cached_tokens):
            return None
        return hits if self._wanted(hits, 0, len(sequence.token_ids)) else None

    def allocate(self, sequence: Sequence, hits: list[BlockTable]) -> Allocation | None:
        return self._allocate(sequence, hits, 0, len(sequence.token_ids))

    def allocate_for_restore(self, sequence: Sequence, num_tokens: int) -> Allocation | None:
        """Allocate what a sequence needs to start its prefill, once its first `num_tokens` have arrived."""
        hits = [each.find_for_transfer(sequence, num_tokens) for each in self._managers]
        return self._allocate(sequence, hits, num_tokens, len(sequence.token_ids))

    def allocate_for_handover(self, source: Allocation) -> Allocation | None:
        """Allocate what a sequence will need once its rows on another worker have been answered."""
        # The groups' hits may differ in length, since the transfer brings each what it lacks.
        hits = [
            each.find_for_transfer(source.sequence, source.num_confirmed_tokens) for each in self._managers
        ]
        return self._allocate(source.sequence, hits, source.num_computed_tokens, source.num_known_tokens)

    def allocate_for_prompt_in_progress(self, sequence: Sequence) -> Allocation | None:
        """Allocate what a sequence will need once another worker has prefilled it."""
        length = len(sequence.token_ids)
        hits = [each.find_for_transfer(sequence, length) for each in self._managers]
        return self._allocate(sequence, hits, length, length + 1)

    def num_settled_tokens(self, num_tokens: int) -> list[int]:
        """For each group, how many of `num_tokens` computed tokens can move while the sequence runs on."""
        return [manager.num_settled_tokens(num_tokens) for manager in self._managers]

    def blocks_to_move(self, owner: Allocation, starts: list[int], ends: list[int]) -> list[list[int]]:
        """For each group, those of `owner`'s blocks that bring a copy from its start up to its end."""
        return [
            manager.blocks_to_move(table, start, end) if start < end else []
            for manager, table, start, end in zip(self._managers, owner.tables, starts, ends, strict=True)
        ]

    def has_room_for(self, num_tokens: int) -> bool:
        empty = BlockTable([])
        return all(
            each.num_blocks_to_admit(empty, 0, num_tokens) <= each.pool.num_free for each in self._managers
        )

    def free_unneeded(self, allocation: Allocation) -> None:
        """Free the blocks that no further row will read, even if every draft in flight is rejected.

        A step in flight may still use them, but it runs before any step or pull that is given them.
        """
        if self.keeps_all_tokens:
            return
        self.publish(allocation)
        for manager, table in zip(self._managers, allocation.tables, strict=True):
            manager.free_unneeded(table, allocation.num_confirmed_tokens, allocation.num_prefill_tokens)
        allocation.num_allocated_tokens = self._num_allocated_tokens(allocation.tables)

    def grow(self, allocation: Allocation, num_tokens: int) -> bool:
        """Make room for `num_tokens` more computed tokens. Return False if too few blocks are free."""
        end = allocation.num_computed_tokens + num_tokens
        if end <= allocation.num_allocated_tokens:
            return True
        wanted = []
        for manager, table in zip(self._managers, allocation.tables, strict=True):
            if (count := manager.num_missing_blocks(table, end)) > manager.pool.num_free:
                return False
            wanted.append((manager, table, count))
        for manager, table, count in wanted:
            manager.extend(table, end, count)
        allocation.num_allocated_tokens = self._num_allocated_tokens(allocation.tables)
        return True

    def begin_row(self, allocation: Allocation) -> list[list[int]]:
        """Pin the blocks of a row that was just planned. Return those that the worker has not been sent."""
        size = self._block_size
        allocation.num_rows_in_flight += 1
        for index in self._newly_full(allocation):
            self._filling[allocation.sequence.block_hash(index, size)] = allocation, index
        end = min(allocation.num_allocated_tokens, allocation.sequence.max_computed_tokens)
        fills_at = (allocation.num_published_blocks + 1) * size - 1
        allocation.fast_path_until = min(end, fills_at) if self.prefix_caching else end
        if not self.keeps_all_tokens and self._frees_soon(allocation):
            allocation.fast_path_until = 0
        return self.take_unsent(allocation)

    def take_unsent(self, allocation: Allocation) -> list[list[int]]:
        allocation.num_sent_tokens = allocation.num_allocated_tokens
        return [table.take_unsent() for table in allocation.tables]

    def end_plan(self, step_id: int) -> None:
        """Publish the blocks that the plan fills. Steps run in order, so any later plan may read them."""
        self.device.last_planned = step_id
        for block_hash, (allocation, index) in self._filling.items():
            self._publish(allocation, index, block_hash)
        self._filling.clear()

    def end_row(self, allocation: Allocation) -> None:
        allocation.num_rows_in_flight -= 1
        if allocation.retired and allocation.num_rows_in_flight == 0:
            self.num_pending_frees -= 1
            self._free(allocation)

    def publish(self, allocation: Allocation) -> None:
        for index in self._newly_full(allocation):
            self._publish(allocation, index, allocation.sequence.block_hash(index, self._block_size))

    def publish_arrived(self, owner: Allocation, indices_by_group: list[list[int]]) -> None:
        for group, (manager, indices) in enumerate(zip(self._managers, indices_by_group, strict=True)):
            for index in indices:
                block_hash = owner.sequence.block_hash(index, self._block_size)
                if manager.publish(owner.tables[group], index, block_hash):
                    self.device.note_published(owner, group, index, block_hash)

    def retire(self, allocation: Allocation) -> None:
        allocation.retired = True
        self.publish(allocation)
        self.device.note_retired(allocation)
        if allocation.num_rows_in_flight:
            self.num_pending_frees += 1
        else:
            self._free(allocation)

    def discard(self, retired: Allocation) -> None:
        """Remove all of a sequence's blocks from the prefix cache, even those that a window has left."""
        retired.is_discarded = True
        for index in range(len(retired.sequence.token_ids) // self._block_size):
            block_hash = retired.sequence.block_hash(index, self._block_size)
            for manager in self._managers:
                manager.pool.unpublish(block_hash)

    def _find_prefix(self, sequence: Sequence) -> list[BlockTable]:
        """The longest prefix for which every group has the blocks that the next token reads."""
        end = sequence.head.max_prefix_hit(sequence) if self.prefix_caching else 0
        while True:
            hits = []
            for manager in self._managers:
                hits.append(hit := manager.find_prefix(sequence, end))
                end = hit.num_cached_tokens
            end = sequence.last_split_point(end)
            if hits[0].num_cached_tokens == end:
                return hits

    def _missing(self, group: int, sequence: Sequence, num_tokens: int) -> range:
        hit = self._managers[group].find_for_transfer(sequence, num_tokens)
        return range(hit.end, num_tokens // self._block_size)

    def _last_hit_end(self, sequence: Sequence, position: int) -> int:
        while (end := sequence.last_split_point(position - position % self._hit_interval)) != position:
            position = end
        return position

    def _is_being_filled(self, sequence: Sequence, num_cached_tokens: int) -> bool:
        """Whether the plan being made computes a longer prefix at whose end a hit could end."""
        size, most = self._block_size, sequence.head.max_prefix_hit(sequence)
        return any(
            num_cached_tokens < (end := (index + 1) * size) <= most
            and end % self._hit_interval == 0
            and sequence.block_hash(index, size) == block_hash
            for block_hash, (_, index) in self._filling.items()
        )

    def _frees_soon(self, allocation: Allocation) -> bool:
        return any(
            each.frees_soon(table) for each, table in zip(self._managers, allocation.tables, strict=True)
        )

    def _allocate(
        self, sequence: Sequence, hits: list[BlockTable], num_arriving_tokens: int, num_tokens: int
    ) -> Allocation | None:
        """Reference the hits' blocks and append new ones, making them an allocation's block tables."""
        if (wanted := self._wanted(hits, num_arriving_tokens, num_tokens)) is None:
            return None
        num_cached_tokens = min(hit.num_cached_tokens for hit in hits)
        is_foreign = self.device.has_foreign(hits)
        chunk_ends: tuple[int, ...] = ()
        for manager, hit, num_new in wanted:
            hit.blocks = manager.pool.take(num_new, hit.blocks)
            manager.extend(hit, num_arriving_tokens, 0)
            if self.prefix_caching:
                chunk_ends += manager.plan_saves(hit, sequence, max(num_cached_tokens, num_arriving_tokens))
        sequence.epoch += 1
        return Allocation(
            sequence,
            sequence.epoch,
            self._dp_rank,
            hits,
            num_allocated_tokens=self._num_allocated_tokens(hits),
            num_prefill_tokens=len(sequence.token_ids),
            num_known_tokens=len(sequence.token_ids),
            num_computed_tokens=num_cached_tokens,
            num_published_blocks=num_cached_tokens // self._block_size,
            chunk_ends=chunk_ends,
            is_foreign=is_foreign,
        )

    def _wanted(
        self, hits: list[BlockTable], num_arriving_tokens: int, num_tokens: int
    ) -> list[tuple[StateManager, BlockTable, int]] | None:
        """Each group's hit, with the number of new blocks that it needs. None if too few are free."""
        wanted = [
            (manager, hit, manager.num_blocks_to_admit(hit, num_arriving_tokens, num_tokens))
            for manager, hit in zip(self._managers, hits, strict=True)
        ]
        return (
            wanted if all(each.pool.has_room(num_new, hit.blocks) for each, hit, num_new in wanted) else None
        )

    def _newly_full(self, allocation: Allocation) -> range:
        start, end = allocation.num_published_blocks, allocation.num_confirmed_tokens // self._block_size
        if start >= end or not self.prefix_caching:
            return range(0)
        allocation.num_published_blocks = end
        return range(start, end)

    def _publish(self, allocation: Allocation, index: int, block_hash: bytes) -> None:
        for group, manager in enumerate(self._managers):
            if manager.publish(allocation.tables[group], index, block_hash):
                self.device.note_published(allocation, group, index, block_hash)

    def _free(self, allocation: Allocation) -> None:
        for manager, table in zip(self._managers, allocation.tables, strict=True):
            manager.pool.release(table.blocks)

    def _num_allocated_tokens(self, tables: list[BlockTable]) -> int:
        return min(
            [each.num_allocated_tokens(table) for each, table in zip(self._managers, tables, strict=True)]
        )
