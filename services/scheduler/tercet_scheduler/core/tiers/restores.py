"""Restores: bringing a sequence's prefix to its device from a tier, or from another worker.

1. The sequence is admitted in its turn, with all of its blocks, and is paused. Those behind it go on.
2. The blocks that the device lacks are divided among transfers, and enter the prefix cache as they arrive.
3. With the last, the sequence runs. If any fails, the sequence queues again, and hits what has arrived.

A restore waits only for staging, and every transfer has a timeout. So it holds up nothing for long.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

from tercet_scheduler.core.allocation import Allocation
from tercet_scheduler.core.kv_transfers import Transfer, Transfers
from tercet_scheduler.core.rank_scheduler import RankScheduler
from tercet_scheduler.core.sequence import Sequence
from tercet_scheduler.core.stats import TierTotals
from tercet_scheduler.core.tiers import Tier
from tercet_scheduler.core.tiers.search import Prefix, Source, best_prefix, sources_for
from tercet_scheduler.core.worker_scheduler import WorkerScheduler

_MAX_FAILURES = 2  # After a miss, a second try takes what the corrected index still has.


@dataclass(eq=False, slots=True)
class Restore:
    target: RankScheduler
    reserved: Allocation
    prefix: Prefix
    num_cached: int  # The tokens that the device had.
    halfway: tuple[int, bytes]  # The index and hash of the block in the middle of the rest.
    transfers: dict[Transfer, Source] = field(default_factory=dict)  # Those whose blocks have not arrived.


class Restores:
    def __init__(self, totals: TierTotals, transfers: Transfers, mark_dirty: Callable[[str], None]) -> None:
        self._totals = totals
        self._transfers = transfers
        self._mark_dirty = mark_dirty
        self.sources: dict[RankScheduler, list[Source]] = {}  # Of the ranks that have any.
        self._restores: dict[RankScheduler, dict[int, Restore]] = {}  # By sequence id. None is empty.

    def update_sources(self, workers: Iterable[WorkerScheduler]) -> None:
        """Call it when a worker has joined, begun to drain, or left."""
        workers = list(workers)
        ranks = [rank for each in workers for rank in each.dp_ranks if rank.kv_cache.prefix_caching]
        self.sources = {rank: sources for rank in ranks if (sources := sources_for(rank, workers))}

    def start(self, rank: RankScheduler, sequence: Sequence, num_cached: int, *, is_final: bool) -> bool:
        """Admit the next sequence in a queue for a restore, if one pays. `is_final` if it would else run."""
        if sequence.num_failed_restores >= _MAX_FAILURES or sequence.crashes.is_suspect:
            return False
        backlogged = self._transfers.backlogged_sources()
        sources = [each for each in self.sources[rank] if each.route not in backlogged]
        prefix, was_found = best_prefix(rank, sequence, num_cached, sources)
        if prefix is None or (reserved := rank.reserve_for_restore(sequence, prefix.num_tokens)) is None:
            self._totals.declined_restores += was_found and is_final
            return False
        size = rank.capacity.block_size
        middle = (num_cached + prefix.num_tokens - 1) // 2 // size
        restore = Restore(rank, reserved, prefix, num_cached, (middle, sequence.block_hash(middle, size)))
        self._restores.setdefault(rank, {})[sequence.id] = restore
        for source, indices in prefix.parts.items():
            transfers = self._transfers.restore(source.rank, source.tier, rank, reserved, indices)
            restore.transfers |= dict.fromkeys(transfers, source)
        return True

    def is_bringing(self, rank: RankScheduler, sequence: Sequence) -> bool:
        """Whether most of another's restore is this sequence's prefix too, so that it had better wait."""
        if rank not in self._restores:
            return False
        size = rank.capacity.block_size
        num_blocks = sequence.head.max_prefix_hit(sequence) // size
        halfways = (each.halfway for each in self._restores[rank].values())
        return any(index < num_blocks and sequence.block_hash(index, size) == key for index, key in halfways)

    def offered(self, transfer: Transfer, seconds: float) -> bool:
        if transfer.address and transfer.tier not in (None, Tier.DEVICE):
            transfer.source.costs.record_transfer(
                transfer.tier, seconds / transfer.num_sharing, transfer.size
            )
        if (restore := self._owner_of(transfer)) and transfer.address:
            self._transfers.pull(transfer)
        elif restore:
            self._fail(restore, transfer)
        return restore is not None

    def pulled(self, transfer: Transfer, seconds: float, *, succeeded: bool) -> bool:
        if (restore := self._owner_of(transfer)) and succeeded:
            self._arrive(restore, transfer, seconds / transfer.num_sharing)
        elif restore:
            self._transfers.end(transfer, failed=True)
            self._fail(restore, transfer)
        self._transfers.end(transfer, failed=not succeeded)
        return restore is not None

    def fail(self, transfer: Transfer) -> None:
        """Give up a transfer that is overdue, or whose blocks the source has evicted."""
        if restore := self._owner_of(transfer):
            self._fail(restore, transfer)

    def give_up(self, rank: RankScheduler, sequence: Sequence) -> None:
        """End any restore of a sequence, which the caller then removes from its rank."""
        if restore := self._restores.get(rank, {}).get(sequence.id):
            self._end(restore)

    def give_way(self, short: RankScheduler) -> None:
        """On a rank that is short of blocks, send back a restoring sequence that is the last in priority."""
        if short not in self._restores or short.kv_cache.num_pending_frees:
            return
        last = max(self._restores[short].values(), key=lambda each: each.reserved.sequence.priority)
        if last.reserved.sequence.priority > short.running()[-1].sequence.priority:
            self._requeue(last)

    def forget(self, lost: str) -> None:
        """Fail the restores that still need a lost worker's blocks."""
        for own in list(self._restores.values()):
            for restore in list(own.values()):
                if any(source.route == lost for source in restore.transfers.values()):
                    self._count_failure(restore, "p2p")

    def _arrive(self, restore: Restore, transfer: Transfer, seconds: float) -> None:
        source, rank, reserved = restore.transfers.pop(transfer), restore.target, restore.reserved
        rank.costs.record_transfer(source.route, seconds, transfer.size)
        self._totals.restored_bytes[source.label] += transfer.size
        self._totals.restore_seconds[source.label] += seconds
        rank.kv_cache.publish_arrived(reserved, transfer.indices)
        if restore.transfers:
            return
        self._end(restore)
        self._count_success(restore)
        reserved.num_computed_tokens, reserved.sequence.num_failed_restores = restore.prefix.num_tokens, 0
        rank.begin_prefill(reserved)
        rank.resume(reserved)

    def _count_success(self, restore: Restore) -> None:
        """A source is credited with its blocks of the first group, and the farthest with any other tokens."""
        sequence, parts = restore.reserved.sequence, restore.prefix.parts
        self._totals.restores.update({source.label for source in parts})
        if sequence.has_started:
            return
        left = max(0, min(restore.prefix.num_tokens, sequence.num_prompt_tokens) - restore.num_cached)
        *nearer, farthest = parts
        for source in nearer:
            share = min(left, len(parts[source][0]) * restore.target.capacity.block_size)
            self._totals.restored_tokens[source.label] += share
            left -= share
        self._totals.restored_tokens[farthest.label] += left

    def _fail(self, restore: Restore, transfer: Transfer) -> None:
        """A miss fails one restore. Anything else fails all on that route, which is then avoided a while."""
        source, worker = restore.transfers[transfer], restore.target.worker
        failed = [restore]
        if all(source.has(group, each) for group, own in enumerate(transfer.hashes) for each in own):
            restore.target.costs.record_failure(source.route)
            failed = [
                each
                for rank, own in self._restores.items()
                for each in own.values()
                if rank.worker == worker
                and any(other.route == source.route for other in each.transfers.values())
            ]
        for each in failed:
            self._count_failure(each, source.label)

    def _count_failure(self, restore: Restore, label: str) -> None:
        self._totals.failed_restores[label] += 1
        restore.reserved.sequence.num_failed_restores += 1
        self._requeue(restore)

    def _requeue(self, restore: Restore) -> None:
        self._end(restore)
        restore.target.remove(restore.reserved.sequence)
        restore.target.add(restore.reserved.sequence)

    def _end(self, restore: Restore) -> None:
        own = self._restores[restore.target]
        del own[restore.reserved.sequence.id]
        if not own:
            del self._restores[restore.target]
        self._transfers.withdraw(restore.transfers)
        self._mark_dirty(restore.target.worker)

    def _owner_of(self, transfer: Transfer) -> Restore | None:
        restore = self._restores.get(transfer.target, {}).get(transfer.reserved.sequence.id)
        return restore if restore and transfer in restore.transfers else None
