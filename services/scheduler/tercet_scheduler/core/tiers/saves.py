"""Copies a worker's full blocks into its tiers, as far as its staging area has room."""

from collections.abc import Iterator
from typing import NamedTuple

from tercet_common.kv_cache.block_counts import cdiv
from tercet_scheduler.core.kv_transfers import BlocksByGroup, HashesByGroup, Transfers
from tercet_scheduler.core.rank_scheduler import RankScheduler
from tercet_scheduler.core.stats import TierTotals
from tercet_scheduler.core.step import ProtocolError
from tercet_scheduler.core.tiers.device import SaveQueue

_MAX_UNANSWERED = 8  # For each rank.


class Save(NamedTuple):
    transfer_id: int
    dp_rank: int
    blocks: BlocksByGroup
    hashes: HashesByGroup


class Touch(NamedTuple):
    dp_rank: int
    hashes: list[bytes]


type SaveCommand = Save | Touch


class _Unanswered(NamedTuple):
    save: Save
    num_taken_before: int  # From its rank's queue.


class Saves:
    """A save is made only when it can be sent, so that no plan comes between choosing its blocks and it."""

    def __init__(self, totals: TierTotals, transfers: Transfers, transfer_ids: Iterator[int]) -> None:
        self._totals = totals
        self._transfers = transfers
        self._transfer_ids = transfer_ids
        self._unanswered: dict[RankScheduler, dict[int, _Unanswered]] = {}  # By transfer id, oldest first.

    def next_command(self, dp_ranks: list[RankScheduler]) -> SaveCommand | None:
        for rank in dp_ranks:
            if (queue := rank.kv_cache.device.unsaved) and (
                command := (queue.is_due and self._next_save(rank, queue)) or self._next_touch(rank, queue)
            ):
                return command
        return None

    def saved(self, dp_ranks: list[RankScheduler], transfer_id: int, *, succeeded: bool) -> None:
        rank = next((each for each in dp_ranks if transfer_id in self._unanswered.get(each, ())), None)
        if rank is None:
            raise ProtocolError(f"it answered save {transfer_id}, which was not due")
        save = self._unanswered[rank].pop(transfer_id).save
        self._end(rank, save)
        if succeeded:
            self._totals.saved_bytes += rank.capacity.bytes_of(map(len, save.blocks))
        else:
            self._totals.failed_saves += 1

    def forget(self, lost: list[RankScheduler]) -> None:
        for rank in lost:
            for each in self._unanswered.pop(rank, {}).values():
                self._end(rank, each.save)

    def _next_save(self, rank: RankScheduler, queue: SaveQueue) -> Save | None:
        unanswered, num_taken = self._unanswered.setdefault(rank, {}), queue.num_taken
        if len(unanswered) == _MAX_UNANSWERED:
            return None
        blocks, hashes = self._take_blocks(rank, queue)
        if not any(blocks):
            return None
        save = Save(next(self._transfer_ids), rank.dp_rank, blocks, hashes)
        unanswered[save.transfer_id] = _Unanswered(save, num_taken)
        self._transfers.stage_save(rank.worker, rank.capacity.staging_for(map(len, blocks)))
        return save

    def _take_blocks(self, rank: RankScheduler, queue: SaveQueue) -> tuple[BlocksByGroup, HashesByGroup]:
        """Take a transfer's worth from the queue. A block that weighs more has the transfer to itself."""
        device, capacity = rank.kv_cache.device, rank.capacity
        most, unit = capacity.max_transfer_blocks, capacity.staging_unit_blocks
        blocks: BlocksByGroup = [[] for _ in capacity.groups]
        hashes: HashesByGroup = [[] for _ in capacity.groups]
        room, size = self._transfers.room_to_save(rank), 0
        while room >= most and (key := queue.first) and not device.awaits_step(*key):
            group, block_hash = key
            block, is_held = device.find(*key), device.tiers.holds(*key)
            if block is None or is_held:
                self._totals.unsaved_blocks += not is_held
                queue.take()
                continue
            count, weight = len(blocks[group]), capacity.groups[group].staging_weight
            grown = size + (cdiv((count + 1) * weight, unit) - cdiv(count * weight, unit)) * unit
            if grown > (most if size else room):
                break
            size, device.tiers.saving[key] = grown, queue.take()
            blocks[group].append(block)
            hashes[group].append(block_hash)
        return blocks, hashes

    def _next_touch(self, rank: RankScheduler, queue: SaveQueue) -> Touch | None:
        """Once a sequence is saved, have its end evicted before its start, without which it is no use."""
        while queue.departures:
            oldest = next(iter(self._unanswered.get(rank, {}).values()), None)
            if queue.departures[0][0] > (oldest.num_taken_before if oldest else queue.num_taken):
                break
            if hashes := queue.departures.popleft()[1]:
                return Touch(rank.dp_rank, hashes[::-1])
        return None

    def _end(self, rank: RankScheduler, save: Save) -> None:
        for group, hashes in enumerate(save.hashes):
            for block_hash in hashes:
                del rank.kv_cache.device.tiers.saving[group, block_hash]
        self._transfers.stage_save(rank.worker, -rank.capacity.staging_for(map(len, save.blocks)))
