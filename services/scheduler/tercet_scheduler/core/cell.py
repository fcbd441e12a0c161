"""Assigns the sequences of a cell to its workers. Every event enters the core here."""

import itertools
from collections.abc import Iterable, Mapping

from tercet_scheduler.core import nonfinite_logits, routing
from tercet_scheduler.core.allocation import Allocation
from tercet_scheduler.core.encoder.image_loads import ImageCommand
from tercet_scheduler.core.handovers import Handovers
from tercet_scheduler.core.inputs.images import Image
from tercet_scheduler.core.kv_transfers import Transfer, TransferCommand, Transfers, can_transfer
from tercet_scheduler.core.phase import Phase
from tercet_scheduler.core.rank_scheduler import RankScheduler
from tercet_scheduler.core.sequence import Sequence
from tercet_scheduler.core.stats import TierTotals, Totals
from tercet_scheduler.core.step import ProtocolError, StepPlan, StepResult
from tercet_scheduler.core.tiers import CacheObserver
from tercet_scheduler.core.tiers.index import TierChange
from tercet_scheduler.core.tiers.prefill_costs import PrefillCosts
from tercet_scheduler.core.tiers.restores import Restores
from tercet_scheduler.core.tiers.saves import SaveCommand, Saves
from tercet_scheduler.core.waiting_queue import by_priority
from tercet_scheduler.core.worker_capacity import Role, WorkerCapacity
from tercet_scheduler.core.worker_scheduler import WorkerScheduler


class Cell:
    def __init__(
        self,
        *,
        prefix_caching: bool = True,
        min_handover_tokens: int = 1,
        first_transfer_id: int = 1,
        observer: CacheObserver | None = None,
    ) -> None:
        self.totals = Totals()
        self.tier_totals = TierTotals()
        self._observer = observer
        self._prefix_caching = prefix_caching
        self._min_handover_tokens = min_handover_tokens
        self._workers: dict[str, WorkerScheduler] = {}
        # An unfinished sequence is in one of these two, by id. Once it is leased it belongs to the target.
        self._assigned: dict[int, RankScheduler] = {}
        self._unassigned: dict[int, Sequence] = {}
        self._dirty: set[str] = set()  # The workers that may have something new to do.
        transfer_ids = itertools.count(first_transfer_id)
        self._transfers = Transfers(transfer_ids, self._dirty.add, self._fail)
        self._handovers = Handovers(self.totals, self._transfers, self._dirty.add)
        self._restores = Restores(self.tier_totals, self._transfers, self._dirty.add)
        self._saves = Saves(self.tier_totals, self._transfers, transfer_ids)

    @property
    def workers(self) -> Mapping[str, WorkerScheduler]:
        return self._workers

    @property
    def unassigned(self) -> Mapping[int, Sequence]:
        """The sequences that no worker can take, which wait for one to join."""
        return self._unassigned

    def num_staged_blocks(self, worker: str) -> int:
        """The part of a worker's staging area that is set aside for open transfers and saves."""
        return self._transfers.num_staged_blocks(worker)

    def take_dirty(self) -> list[str]:
        """Return the workers for which `next_command` may have something new since the last call."""
        dirty = [worker for worker in self._dirty if worker in self._workers]
        self._dirty.clear()
        return dirty

    def add_worker(self, worker: str, capacity: WorkerCapacity) -> None:
        """Add a worker, and route the sequences that have not started again so that it gets its share."""
        self._workers[worker] = WorkerScheduler(
            worker,
            capacity,
            self.totals,
            self._give_way,
            self._restores,
            self._observer,
            prefix_caching=self._prefix_caching,
        )
        self._restores.update_sources(self._workers.values())
        self._dirty.update(self._workers)
        queued = [sequence for scheduler in self._workers.values() for sequence in scheduler.waiting()]
        unstarted = [sequence for sequence in queued if sequence.id not in self._handovers.sequence_ids]
        unstarted = sorted([*unstarted, *self._unassigned.values()], key=by_priority)
        for sequence in unstarted:
            self.cancel(sequence)
        for sequence in unstarted:
            self.add(sequence)

    def drain_worker(self, worker: str) -> None:
        """Give a worker nothing new. Its sequences keep running there until others can take them."""
        self._workers[worker].is_draining = True
        self._restores.update_sources(self._workers.values())
        self._handovers.drop_early(worker)
        self._dirty.add(worker)

    def has_drained(self, worker: str) -> bool:
        """Whether a draining worker has nothing left to run, save or offer. Ask once it has no command."""
        scheduler = self._workers[worker]
        is_idle = scheduler.is_draining and scheduler.is_empty and not scheduler.oldest_plan
        return is_idle and not self._transfers.is_staging(worker)

    def remove_worker(self, worker: str) -> list[Sequence]:
        """Have others recompute a lost worker's sequences. Return those given up after too many crashes."""
        lost = self._workers.pop(worker)
        self._restores.update_sources(self._workers.values())
        moving = self._handovers.forget(worker, self._transfers.forget(worker))
        self._restores.forget(worker)
        self._saves.forget(lost.dp_ranks)
        for scheduler in self._workers.values():
            scheduler.costs.forget(worker)
        for sequence in lost.admitted():
            sequence.crashes.total += 1
        for sequence in lost.executing():
            sequence.crashes.without_progress += 1
        ended = []
        for sequence in dict.fromkeys(moving + lost.admitted() + lost.waiting()):
            self.cancel(sequence)
            if sequence.crashes.are_too_many:
                ended.append(sequence)
            else:
                self.totals.migrations += 1
                self.add(sequence)
        if self._observer:
            for copy in lost.cached_blocks():
                self._observer.removed(*copy)
        lost.close()
        return ended

    def add(self, sequence: Sequence) -> None:
        if (owner := self._choose_rank(sequence)) is None:
            sequence.enter(Phase.QUEUE)
            self._unassigned[sequence.id] = sequence
        else:
            self._enqueue(sequence, owner)

    def cancel(self, sequence: Sequence) -> bool:
        """End a sequence. Return False if it had already ended."""
        owner = self._assigned.pop(sequence.id, None)
        if owner is None:
            return self._unassigned.pop(sequence.id, None) is not None
        if not self._handovers.give_up(sequence):
            self._restores.give_up(owner, sequence)
            owner.remove(sequence)
        self._dirty.add(owner.worker)
        return True

    def next_command(self, worker: str) -> StepPlan | TransferCommand | SaveCommand | ImageCommand | None:
        """Return the next message for a worker, or None if there is nothing until another event."""
        scheduler = self._workers[worker]
        self._start_handovers(scheduler)
        for dp_rank in scheduler.dp_ranks:
            self._handovers.reserve(dp_rank)
        for sequence, owner in routing.reroutes(scheduler.dp_ranks):
            self.cancel(sequence)
            self._enqueue(sequence, owner)
        # Planning may ask for an image or start a restore, and find no row.
        return self._next_for_blocks(scheduler) or scheduler.plan() or self._next_for_blocks(scheduler)

    def apply(self, worker: str, result: StepResult, seconds: float = 0) -> list[Sequence]:
        """Apply a step's result. Return the sequences that it advanced, if only by a prefill chunk.

        Those that it ended with `has_failed` are among them. `seconds` is what the step took, if known.
        """
        scheduler = self._workers[worker]
        failed = nonfinite_logits.end_failed_rows(self, scheduler, result) if result.failed_rows else []
        advanced = scheduler.apply(result, seconds)
        self._dirty.add(worker)
        handed_over, prefill = self._handovers.sequence_ids, Phase.PREFILL
        for sequence in advanced:
            if sequence.finished:
                self.cancel(sequence)
            elif sequence.id in handed_over:
                self._handovers.proceed(sequence)
            elif sequence.phase is prefill and sequence.has_grown_in_phase:
                sequence.enter(Phase.DECODE, worker)
        return advanced + failed

    def image_loaded(self, worker: str, image_id: int, *, succeeded: bool) -> dict[Sequence, Image]:
        """Take the answer to a LoadImage. After a failure, end and return the sequences with that image."""
        users = self._workers[worker].image_loads.answer(image_id, succeeded=succeeded)
        if users is None:
            raise ProtocolError(f"it answered for image {image_id} out of turn")
        self._dirty.add(worker)
        return {
            each.sequence: image
            for each, image in users.items()
            if not succeeded and self.cancel(each.sequence)
        }

    def offered(self, worker: str, transfer_id: int, address: str, seconds: float = 0) -> bool:
        """Take the answer to an Offer; an empty address is a failure. Return whether it was still wanted."""
        transfer = self._transfers.offered(worker, transfer_id, address)
        return (
            self._restores.offered(transfer, seconds) if transfer.tier else self._handovers.offered(transfer)
        )

    def pulled(self, worker: str, transfer_id: int, seconds: float = 0, *, succeeded: bool) -> bool:
        """Take the answer to a Pull. Return whether it was still wanted."""
        transfer = self._transfers.pulled(worker, transfer_id)
        if transfer.tier:
            return self._restores.pulled(transfer, seconds, succeeded=succeeded)
        return self._handovers.pulled(transfer, succeeded=succeeded)

    def saved(self, worker: str, transfer_id: int, *, succeeded: bool) -> None:
        self._saves.saved(self._workers[worker].dp_ranks, transfer_id, succeeded=succeeded)

    def update_tiers(self, worker: str, changes: Iterable[TierChange], *, is_listing: bool) -> None:
        scheduler = self._workers[worker]
        scheduler.is_listing = is_listing
        for change in changes:
            scheduler.tiers[change.tier_rank].apply(change)

    def expire_lease(self, transfer_id: int) -> None:
        """Give up an overdue pull, whose blocks stay pinned until it is answered, unless it has ended."""
        if transfer := self._transfers.being_pulled(transfer_id):
            self._fail(transfer)
            if self._transfers.being_pulled(transfer_id):
                self._transfers.abort(transfer)

    def expire_offer(self, transfer_id: int) -> None:
        """Give up a restore's offer if it is still unanswered, as when the source's step hangs."""
        if transfer := self._transfers.being_offered(transfer_id):
            self._restores.fail(transfer)

    def _fail(self, transfer: Transfer) -> None:
        (self._restores if transfer.tier else self._handovers).fail(transfer)

    def _give_way(self, short: RankScheduler) -> None:
        self._handovers.give_way(short)
        self._restores.give_way(short)

    def _choose_rank(self, sequence: Sequence) -> RankScheduler | None:
        costs = PrefillCosts(sequence, self._restores.sources)
        return routing.choose_rank(sequence, self._workers.values(), self._min_handover_tokens, costs)

    def _next_for_blocks(
        self, scheduler: WorkerScheduler
    ) -> TransferCommand | SaveCommand | ImageCommand | None:
        """The next command that is not a plan. A save follows the EndTransfers that made its room."""
        command = scheduler.image_loads.next_command() or self._transfers.next_command(scheduler.name)
        return command or (
            self._saves.next_command(scheduler.dp_ranks) if scheduler.capacity.tier_bytes else None
        )

    def _enqueue(self, sequence: Sequence, owner: RankScheduler) -> None:
        owner.add(sequence)
        self._assigned[sequence.id] = owner
        self._dirty.add(owner.worker)

    def _start_handovers(self, source: WorkerScheduler) -> None:
        """Start handing over the sequences that should not stay on a prefill worker or a draining one."""
        if source.capacity.role is not Role.PREFILL and not source.is_draining:
            return
        for allocation in [each for dp_rank in source.dp_ranks for each in dp_rank.running()]:
            if not allocation.is_worth_moving:
                continue
            if source.is_draining or allocation.is_prefilled:
                self._hand_over(source, allocation)
            else:
                self._move_early(source, allocation)
        if source.is_draining:
            for sequence in source.waiting():
                if self._choose_rank(sequence):
                    self.cancel(sequence)
                    self.totals.migrations += 1
                    self.add(sequence)

    def _hand_over(self, source: WorkerScheduler, allocation: Allocation) -> None:
        sequence = allocation.sequence
        target = self._handovers.early_target(sequence) or routing.choose_target(
            allocation, source, self._workers.values()
        )
        if target is None:
            return
        self.totals.migrations += source.is_draining
        if can_transfer(source.capacity, target.capacity):
            self._assigned[sequence.id] = target
            self._handovers.start(source.dp_ranks[allocation.dp_rank], allocation, target)
        else:
            self.cancel(sequence)
            self._enqueue(sequence, target)

    def _move_early(self, source: WorkerScheduler, allocation: Allocation) -> None:
        """Move the blocks of a prompt's planned chunks, if it will have tokens left to decode."""
        if self._handovers.early_target(allocation.sequence):
            self._handovers.continue_early(allocation.sequence)
        elif (
            allocation.may_move_early
            and allocation.num_tokens_left > 1
            and (target := routing.choose_target(allocation, source, self._workers.values()))
        ):
            self._handovers.start_early(source.dp_ranks[allocation.dp_rank], allocation, target)
