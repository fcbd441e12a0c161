"""Hand-overs: moving a sequence to another worker together with its KV blocks.

1. The source pauses the sequence and leases its blocks. The sequence joins the target's queue.
2. At the front of that queue it reserves blocks. Those that the target lacks are divided among transfers.
3. The source offers each transfer once there is staging for it. The target pulls it once the source's last
   row is answered.
4. The last pull ends the lease, and the sequence runs on. If any block did not come, it computes them all.

A prompt of several chunks starts *early* if the target has room: it reserves there during its prefill, and
each chunk's full blocks follow that chunk. It is leased when its last chunk is planned. Until then the source
owns the sequence, and the hand-over can be dropped at no cost but that of the blocks that have moved.
"""

from collections.abc import Callable, Container
from dataclasses import dataclass, field

from tercet_scheduler.core.allocation import Allocation
from tercet_scheduler.core.kv_transfers import Transfer, Transfers
from tercet_scheduler.core.phase import Phase
from tercet_scheduler.core.rank_scheduler import RankScheduler
from tercet_scheduler.core.sequence import Sequence
from tercet_scheduler.core.stats import Totals

type _Block = tuple[RankScheduler, bytes]  # A target, and the hash of a block that it lacks.


@dataclass(eq=False, slots=True)
class Handover:
    source: RankScheduler
    original: Allocation  # The sequence's blocks on the source.
    target: RankScheduler
    # Hand-overs that lack the same first block move it once: the first brings it, and the others follow that
    # one, outside the queue, until it has ended. None follows an early one, which may take long.
    brings: _Block | None = None
    followers: list["Handover"] = field(default_factory=list)
    is_queued: bool = False
    reserved: Allocation | None = None
    # For each KV cache group, the tokens that the target had or that have been put in a transfer.
    num_sent_tokens: list[int] = field(default_factory=list)
    transfers: list[Transfer] = field(default_factory=list)  # Those whose blocks have not arrived.
    has_failed: bool = False

    @property
    def sequence(self) -> Sequence:
        return self.original.sequence

    def take(self, reserved: Allocation) -> None:
        self.reserved, self.is_queued = reserved, True
        self.num_sent_tokens = [table.num_cached_tokens for table in reserved.tables]
        is_alike = self.source.capacity.block_fingerprint == self.target.capacity.block_fingerprint
        reserved.is_foreign |= self.original.is_foreign or not is_alike


class Handovers:
    def __init__(self, totals: Totals, transfers: Transfers, mark_dirty: Callable[[str], None]) -> None:
        """`mark_dirty` is called with each worker that may have been given something to do."""
        self._totals = totals
        self._mark_dirty = mark_dirty
        self._transfers = transfers
        # A hand-over is in one of these two, by sequence id.
        self._early: dict[int, Handover] = {}
        self._leased: dict[int, Handover] = {}
        self._bringers: dict[_Block, Handover] = {}

    @property
    def sequence_ids(self) -> Container[int]:
        """The sequences that have left their source."""
        return self._leased

    def early_target(self, sequence: Sequence) -> RankScheduler | None:
        handover = self._early.get(sequence.id)
        return handover.target if handover else None

    def start_early(self, source: RankScheduler, allocation: Allocation, target: RankScheduler) -> None:
        """Start during a prefill, unless the target has no room or another is bringing it the same prefix."""
        sequence = allocation.sequence
        if self._first_missing(target, sequence, len(sequence.token_ids)) in self._bringers:
            return
        if reserved := target.reserve_early(sequence):
            handover = self._early[sequence.id] = Handover(source, allocation, target)
            handover.take(reserved)
            self.continue_early(sequence)

    def continue_early(self, sequence: Sequence) -> None:
        """Move the blocks that the chunks planned so far have filled."""
        handover = self._early[sequence.id]
        num_tokens = handover.original.num_computed_tokens
        self._move(handover, handover.source.kv_cache.num_settled_tokens(num_tokens))

    def start(self, source: RankScheduler, allocation: Allocation, target: RankScheduler) -> None:
        """Lease a sequence. If it has started early, `target` must be the same."""
        sequence = allocation.sequence
        source.lease(allocation)
        if not allocation.num_rows_in_flight:
            sequence.enter(Phase.TRANSFER)
        handover = self._early.pop(sequence.id, None) or Handover(source, allocation, target)
        self._leased[sequence.id] = handover
        if handover.reserved is None:
            self._enqueue(handover)
            self.reserve(target)
        else:
            handover.reserved.is_early = False
            self._lead_or_follow(handover)
            self._move_the_rest(handover)

    def reserve(self, target: RankScheduler) -> None:
        """Reserve blocks for the hand-overs at the front of a target's queue, as far as it has room."""
        while reserved := target.reserve():
            handover = self._leased[reserved.sequence.id]
            handover.take(reserved)
            self._move_the_rest(handover)

    def proceed(self, sequence: Sequence) -> None:
        """Take a leased sequence's next step, if the source has answered all of its rows."""
        handover = self._leased.get(sequence.id)
        if handover is None or handover.original.num_rows_in_flight:
            return
        sequence.enter(Phase.TRANSFER)
        if handover.reserved is None:
            self._mark_dirty(handover.target.worker)  # With no lookahead in flight, it may need fewer blocks.
        elif handover.has_failed:
            self._recompute(handover, handover.reserved)
        elif handover.transfers:
            for transfer in handover.transfers:
                self._transfers.pull(transfer)
        else:
            handover.reserved.num_computed_tokens = handover.original.num_computed_tokens
            self._totals.handovers += 1
            handover.target.resume(handover.reserved)
            self._end(handover)

    def offered(self, transfer: Transfer) -> bool:
        if (handover := self._owner_of(transfer)) is None:
            return False
        if not transfer.address:
            self._fail(handover)
        elif transfer.is_early or not handover.original.num_rows_in_flight:
            self._transfers.pull(transfer)
        return True

    def pulled(self, transfer: Transfer, *, succeeded: bool) -> bool:
        if handover := self._owner_of(transfer):
            handover.transfers.remove(transfer)
            if succeeded:
                self.proceed(handover.sequence)
            else:
                self._fail(handover)
        self._transfers.end(transfer, failed=not succeeded)
        return handover is not None

    def fail(self, overdue: Transfer) -> None:
        if handover := self._owner_of(overdue):
            self._fail(handover)

    def give_up(self, sequence: Sequence) -> bool:
        """End any hand-over of a sequence. Return whether it was leased, and so is now on neither worker."""
        if early := self._early.get(sequence.id):
            self._drop([early])
        handover = self._leased.get(sequence.id)
        if handover is None:
            return False
        if handover.is_queued:
            handover.target.remove(sequence)
        self._end(handover)
        return True

    def give_way(self, short: RankScheduler) -> None:
        """Drop the early hand-overs that involve a rank that is short of blocks.

        On a target, they would make running sequences wait for a prefill. On a source, the prefill might be
        preempted, or wait for the blocks of a lease that is itself waiting for the early one's room.
        """
        early = self._early.values()
        self._drop([each for each in early if each.target is short or each.source.worker == short.worker])

    def drop_early(self, worker: str) -> None:
        self._drop(_involving(worker, self._early))

    def forget(self, lost: str, ended: list[Transfer]) -> list[Sequence]:
        """Take a lost worker's ended transfers. Return the leased sequences, which must now be given up."""
        begun = set(filter(None, map(self._owner_of, ended)))
        self._totals.failed_transfers += len(begun.union(_involving(lost, self._early)))
        self.drop_early(lost)
        return [each.sequence for each in _involving(lost, self._leased)]

    def _enqueue(self, handover: Handover) -> None:
        if bringer := self._lead_or_follow(handover):
            bringer.followers.append(handover)
        else:
            handover.is_queued = True
            handover.target.add(handover.sequence, source=handover.original)

    def _lead_or_follow(self, handover: Handover) -> Handover | None:
        """Make a hand-over the bringer of its first missing block, or return the one that already is."""
        num_tokens = handover.original.num_confirmed_tokens
        if (block := self._first_missing(handover.target, handover.sequence, num_tokens)) is None:
            return None
        if (bringer := self._bringers.setdefault(block, handover)) is not handover:
            return bringer
        handover.brings = block
        return None

    def _first_missing(self, target: RankScheduler, sequence: Sequence, num_tokens: int) -> _Block | None:
        block_hash = target.kv_cache.first_missing_hash(sequence, num_tokens)
        return (target, block_hash) if block_hash else None

    def _move_the_rest(self, handover: Handover) -> None:
        self._move(handover, [handover.original.num_computed_tokens] * len(handover.num_sent_tokens))
        self.proceed(handover.sequence)

    def _move(self, handover: Handover, ends: list[int]) -> None:
        """Make transfers that bring each of the target's groups up to its end, in tokens."""
        source, target, reserved = handover.source, handover.target, handover.reserved
        assert reserved is not None
        starts = handover.num_sent_tokens
        offered = source.kv_cache.blocks_to_move(handover.original, starts, ends)
        pulled = target.kv_cache.blocks_to_move(reserved, starts, ends)
        handover.transfers += self._transfers.move(source, target, offered, pulled, reserved)
        handover.num_sent_tokens = list(map(max, starts, ends))

    def _fail(self, handover: Handover) -> None:
        self._totals.failed_transfers += 1
        if handover.sequence.id in self._early:
            self._drop([handover])
            return
        handover.has_failed = True
        self._transfers.withdraw(handover.transfers)
        handover.transfers = []
        self.proceed(handover.sequence)

    def _recompute(self, handover: Handover, reserved: Allocation) -> None:
        if reserved.num_rows_in_flight:  # A pull may yet write to its blocks, so it needs others.
            self.give_up(handover.sequence)
            handover.target.add(handover.sequence)
        else:
            handover.target.recompute(reserved)
            self._end(handover)

    def _drop(self, early: list[Handover]) -> None:
        """End early hand-overs. Their prefills go on, and are handed over afresh when they end."""
        self._transfers.withdraw([transfer for each in early for transfer in each.transfers])
        for handover in early:
            del self._early[handover.sequence.id]
            handover.original.may_move_early = False
            handover.target.remove(handover.sequence)
            self._mark_dirty(handover.target.worker)

    def _end(self, handover: Handover) -> None:
        del self._leased[handover.sequence.id]
        self._transfers.withdraw(handover.transfers)
        handover.source.remove(handover.sequence)
        if handover.brings:
            del self._bringers[handover.brings]
        for follower in handover.followers:
            if self._leased.get(follower.sequence.id) is follower:
                self._enqueue(follower)
        self._mark_dirty(handover.source.worker)
        self._mark_dirty(handover.target.worker)

    def _owner_of(self, transfer: Transfer) -> Handover | None:
        """The hand-over that still wants a transfer's blocks, if there is one."""
        sequence_id = transfer.reserved.sequence.id
        handover = self._early.get(sequence_id) or self._leased.get(sequence_id)
        return handover if handover and transfer in handover.transfers else None


def _involving(worker: str, handovers: dict[int, Handover]) -> list[Handover]:
    return [each for each in handovers.values() if worker in (each.source.worker, each.target.worker)]
