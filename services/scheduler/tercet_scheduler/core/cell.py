"""Assigns the sequences of a cell to its workers. Every event enters the core here."""

import itertools
from collections.abc import Mapping

from tercet_scheduler.core import nonfinite_logits, routing
from tercet_scheduler.core.allocation import Allocation
from tercet_scheduler.core.encoder.image_loads import ImageCommand
from tercet_scheduler.core.handovers import Handovers
from tercet_scheduler.core.inputs.images import Image
from tercet_scheduler.core.kv_transfers import TransferCommand
from tercet_scheduler.core.phase import Phase
from tercet_scheduler.core.rank_scheduler import RankScheduler
from tercet_scheduler.core.sequence import Sequence
from tercet_scheduler.core.stats import Totals
from tercet_scheduler.core.step import ProtocolError, StepPlan, StepResult
from tercet_scheduler.core.waiting_queue import by_priority
from tercet_scheduler.core.worker_capacity import Role, WorkerCapacity
from tercet_scheduler.core.worker_scheduler import WorkerScheduler


class Cell:
    def __init__(
        self, *, prefix_caching: bool = True, min_handover_tokens: int = 1, first_transfer_id: int = 1
    ) -> None:
        self.totals = Totals()
        self._prefix_caching = prefix_caching
        self._min_handover_tokens = min_handover_tokens
        self._workers: dict[str, WorkerScheduler] = {}
        # An unfinished sequence is in one of these two, by id. Once it is leased it belongs to the target.
        self._assigned: dict[int, RankScheduler] = {}
        self._unassigned: dict[int, Sequence] = {}
        self._dirty: set[str] = set()  # The workers that may have something new to do.
        self._handovers = Handovers(self.totals, itertools.count(first_transfer_id), self._dirty.add)

    @property
    def workers(self) -> Mapping[str, WorkerScheduler]:
        return self._workers

    @property
    def unassigned(self) -> Mapping[int, Sequence]:
        """The sequences that no worker can take, which wait for one to join."""
        return self._unassigned

    def take_dirty(self) -> list[str]:
        """Return the workers for which `next_command` may have something new since the last call."""
        dirty = list(self._dirty)
        self._dirty.clear()
        return dirty

    def add_worker(self, worker: str, capacity: WorkerCapacity) -> None:
        """Add a worker, and route the sequences that have not started again so that it gets its share."""
        self._workers[worker] = WorkerScheduler(
            worker, capacity, self.totals, self._handovers.give_way, prefix_caching=self._prefix_caching
        )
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
        self._handovers.drop_early(worker)
        self._dirty.add(worker)

    def remove_worker(self, worker: str) -> list[Sequence]:
        """Have others recompute a lost worker's sequences. Return those given up after too many crashes."""
        lost = self._workers.pop(worker)
        moving = self._handovers.forget(worker)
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
        lost.close()
        return ended

    def add(self, sequence: Sequence) -> None:
        owner = routing.choose_rank(sequence, self._workers.values(), self._min_handover_tokens)
        if owner is None:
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
            owner.remove(sequence)
        self._dirty.add(owner.worker)
        return True

    def next_command(self, worker: str) -> StepPlan | TransferCommand | ImageCommand | None:
        """Return the next message for a worker, or None if there is nothing until another event."""
        scheduler = self._workers[worker]
        self._start_handovers(scheduler)
        for dp_rank in scheduler.dp_ranks:
            self._handovers.reserve(dp_rank)
        for sequence, owner in routing.reroutes(scheduler.dp_ranks):
            self.cancel(sequence)
            self._enqueue(sequence, owner)
        for_images = scheduler.image_loads.next_command  # Planning may ask for an image, and find no row.
        return for_images() or self._handovers.next_command(worker) or scheduler.plan() or for_images()

    def apply(self, worker: str, result: StepResult) -> list[Sequence]:
        """Apply a step's result. Return the sequences that it advanced, if only by a prefill chunk.

        Those that it ended with `has_failed` are among them.
        """
        scheduler = self._workers[worker]
        failed = nonfinite_logits.end_failed_rows(self, scheduler, result) if result.failed_rows else []
        advanced = scheduler.apply(result)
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

    def offered(self, worker: str, transfer_id: int, address: str) -> bool:
        """Take the answer to an Offer; an empty address is a failure. Return whether it was still wanted."""
        return self._handovers.offered(worker, transfer_id, address)

    def pulled(self, worker: str, transfer_id: int, *, succeeded: bool) -> bool:
        """Take the answer to a Pull. Return whether the hand-over was still wanted."""
        return self._handovers.pulled(worker, transfer_id, succeeded=succeeded)

    def expire_lease(self, transfer_id: int) -> None:
        """Give up an overdue pull. A transfer that has already ended is not affected."""
        self._handovers.expire(transfer_id)

    def _enqueue(self, sequence: Sequence, owner: RankScheduler) -> None:
        owner.add(sequence)
        self._assigned[sequence.id] = owner
        self._dirty.add(owner.worker)

    def _start_handovers(self, source: WorkerScheduler) -> None:
        """Start handing over the sequences that should not stay on a prefill worker or a draining one."""
        if source.capacity.role is not Role.PREFILL and not source.is_draining:
            return
        workers = self._workers.values()
        for allocation in [each for dp_rank in source.dp_ranks for each in dp_rank.running()]:
            if not allocation.is_worth_moving:
                continue
            if source.is_draining or allocation.is_prefilled:
                self._hand_over(source, allocation)
            else:
                self._move_early(source, allocation)
        if source.is_draining:
            for sequence in source.waiting():
                if routing.choose_rank(sequence, workers, self._min_handover_tokens):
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
        if routing.can_transfer(source, target):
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
