"""Plans one worker's steps: under a token budget, computed tokens catch up with known tokens."""

from bisect import bisect_left, insort
from collections import deque
from collections.abc import Iterator

from tercet_scheduler.core.block_tables import BlockTables
from tercet_scheduler.core.capacity import Capacity
from tercet_scheduler.core.drafting import DraftLimits, draft_length
from tercet_scheduler.core.placement import Placement
from tercet_scheduler.core.queue import Queue, by_rank
from tercet_scheduler.core.sequence import Sequence
from tercet_scheduler.core.step import Advance, Plan, ProtocolError, Row, RowResult
from tercet_scheduler.core.totals import Totals


class Replica:
    """The best-ranked running sequence is never preempted and fits the pool alone, so all of them end."""

    def __init__(self, name: str, capacity: Capacity, totals: Totals, *, prefix_caching: bool) -> None:
        self.name = name
        self.capacity = capacity
        self.caches_prefixes = prefix_caching
        self.is_draining = False
        self.num_tokens_computed = 0  # Drafts aside.
        self._totals = totals
        self._tables = BlockTables(capacity.num_blocks, capacity.block_size, prefix_caching=prefix_caching)
        # A sequence here is either waiting or placed. One that is placed runs, unless a hand-over holds it.
        self._waiting = Queue()
        self._placements: dict[int, Placement] = {}  # By sequence id.
        self._running: list[Sequence] = []  # In order of rank.
        self._held_ids: set[int] = set()
        self._removed_ids: list[int] = []  # Retired since the last plan.
        self._in_flight: deque[Plan] = deque()
        self._last_step_id = 0

    @property
    def num_waiting(self) -> int:
        return len(self._waiting)

    @property
    def num_running(self) -> int:
        """A sequence that is being handed over counts once, at its target."""
        arriving = sum(not self._placements[held].is_known_to_worker for held in self._held_ids)
        return len(self._running) + arriving

    @property
    def num_blocks_used(self) -> int:
        return self._tables.num_used

    @property
    def num_backlog_tokens(self) -> int:
        return self._waiting.num_tokens + sum(each.num_uncomputed_tokens for each in self.running())

    @property
    def is_empty(self) -> bool:
        return not self._waiting and not self.num_blocks_used

    @property
    def oldest_plan(self) -> Plan | None:
        """The step in flight whose rows read only confirmed tokens."""
        return self._in_flight[0] if self._in_flight else None

    def num_uncached_tokens(self, sequence: Sequence) -> int:
        return len(sequence.token_ids) - self._tables.num_cached_tokens(sequence)

    def has_room_for(self, source: Placement) -> bool:
        """Whether a sequence from another worker would reserve its blocks here at once."""
        is_next = not self._waiting or source.sequence.rank < self._waiting.first.rank
        has_slot = len(self._placements) < self.capacity.max_num_seqs
        return is_next and has_slot and self._tables.has_room_like(source)

    def running(self) -> list[Placement]:
        return [self._placements[sequence.id] for sequence in self._running]

    def placed(self) -> list[Sequence]:
        return [placement.sequence for placement in self._placements.values()]

    def stepping(self) -> list[Sequence]:
        """Those with a row in the step that the worker is on."""
        rows = self.oldest_plan.rows if self.oldest_plan else []
        return [row.placement.sequence for row in rows if not row.placement.retired]

    def waiting(self) -> list[Sequence]:
        return list(self._waiting)

    def add(self, sequence: Sequence, source: Placement | None = None) -> None:
        """With a `source`, it waits for `reserve` and not for a plan."""
        self._waiting.add(sequence, source)

    def remove(self, sequence: Sequence) -> None:
        placement = self._placements.get(sequence.id)
        if placement is None:
            self._waiting.remove(sequence)
            return
        if sequence.id not in self._held_ids:
            self.hold(placement)
        self._held_ids.remove(sequence.id)
        del self._placements[sequence.id]
        if placement.is_known_to_worker:
            self._removed_ids.append(sequence.id)
        self._tables.retire(placement)

    def hold(self, placement: Placement) -> None:
        """Stops planning a running sequence, and cannot preempt it. Its rows in flight still count."""
        del self._running[bisect_left(self._running, placement.sequence.rank, key=by_rank)]
        self._held_ids.add(placement.sequence.id)

    def reserve(self) -> Placement | None:
        """Places and holds the head of the queue, if it is being handed over and there is room."""
        source = self._waiting.source_of(self._waiting.first) if self._can_admit() else None
        placement = self._tables.place_like(source) if source else None
        if placement is not None:
            self._enter(placement)
            self.hold(placement)
        return placement

    def begin_pull(self, reserved: Placement) -> None:
        reserved.num_rows_in_flight += 1

    def end_pull(self, reserved: Placement) -> None:
        self._tables.end_row(reserved)

    def resume(self, reserved: Placement) -> None:
        reserved.num_placed_tokens = len(reserved.sequence.token_ids)
        self._tables.publish(reserved)
        self._held_ids.remove(reserved.sequence.id)
        insort(self._running, reserved.sequence, key=by_rank)

    def plan(self) -> Plan | None:
        """Gives the next step, or None if there is none to send until another event."""
        if len(self._in_flight) == self.capacity.max_steps_in_flight:
            return None
        rows = list(self._plan_rows())
        if not rows:
            return None
        if limits := self.capacity.draft_limits:
            self._add_drafts(rows, limits)
        self._tables.end_plan()
        self._last_step_id += 1
        plan = Plan(self._last_step_id, self._removed_ids, rows)
        self._removed_ids = []
        self._in_flight.append(plan)
        return plan

    def apply(self, step_id: int, results: list[RowResult]) -> list[Advance]:
        """Takes the result of the oldest step in flight. On a ProtocolError nothing has changed.

        The caller removes the sequences that have finished.
        """
        plan = self.oldest_plan
        if plan is None or plan.step_id != step_id:
            raise ProtocolError(f"the result of step {step_id} was not the one due")
        if len(results) != len(plan.rows) or not all(map(RowResult.answers, results, plan.rows)):
            raise ProtocolError(f"the result of step {step_id} does not match its plan")
        self._in_flight.popleft()
        self._totals.steps += 1
        advances = []
        for row, result in zip(plan.rows, results, strict=True):
            self.num_tokens_computed += row.num_tokens
            self._tables.end_row(row.placement)
            if not row.placement.retired:
                advances.append(self._advance(row, result))
        return advances

    def _advance(self, row: Row, result: RowResult) -> Advance:
        placement, sequence = row.placement, row.placement.sequence
        if row.max_drafts:
            num_accepted = len(result.token_ids) - 1
            placement.num_computed_tokens -= row.max_drafts - num_accepted
            sequence.acceptance.record(result.num_drafted, num_accepted)
            self._totals.draft_tokens += result.num_drafted
            self._totals.accepted_draft_tokens += num_accepted
        placement.num_pending_tokens -= row.samples + row.max_drafts
        for count, token_id in enumerate(result.token_ids, 1):
            self._totals.generated_tokens += 1
            if sequence.append(token_id):
                return Advance(sequence, result.token_ids[:count], finished=True)
        return Advance(sequence, result.token_ids, finished=False)

    def _plan_rows(self) -> Iterator[Row]:
        budget = self.capacity.max_num_batched_tokens
        short_of_blocks = False
        # Preemption shortens the list from its end, which this loop has not reached.
        for sequence in self._running:
            placement = self._placements[sequence.id]
            lag = placement.num_uncomputed_tokens
            num_tokens = min(lag, budget)
            if num_tokens == 0:
                continue
            if not self._tables.grow(placement, num_tokens):
                short_of_blocks = True
                if not self._preempt_for(placement, num_tokens):
                    continue
            budget -= num_tokens
            yield self._row(placement, num_tokens, num_tokens == lag)
        while budget and not short_of_blocks and (admitted := self._admit()):
            num_tokens = min(admitted.num_uncomputed_tokens, budget)
            budget -= num_tokens
            yield self._row(admitted, num_tokens, num_tokens == admitted.num_uncomputed_tokens)

    def _preempt_for(self, placement: Placement, num_tokens: int) -> bool:
        """Sends worse-ranked sequences back to the queue, and tells whether the placement now has room.

        Blocks that a step in flight still names come back with its result. Preempting more
        sequences in the meantime would throw away their work for nothing.
        """
        while not self._tables.blocks_are_returning and self._running[-1] is not placement.sequence:
            victim = self._running[-1]
            self.remove(victim)
            self.add(victim)
            self._totals.preemptions += 1
            if self._tables.grow(placement, num_tokens):
                return True
        return False

    def _can_admit(self) -> bool:
        if not self._waiting or len(self._placements) == self.capacity.max_num_seqs:
            return False
        is_suspect = self._waiting.first.losses.is_suspect
        return not (is_suspect and any(sequence.losses.is_suspect for sequence in self._running))

    def _admit(self) -> Placement | None:
        if not self._can_admit() or self._waiting.source_of(sequence := self._waiting.first):
            return None
        placement = self._tables.place(sequence)
        if placement is None:
            return None
        self._enter(placement)
        if placement.epoch == 1:
            sequence.num_cached_tokens = min(placement.num_computed_tokens, sequence.num_prompt_tokens)
            self._totals.prompt_tokens += sequence.num_prompt_tokens
            self._totals.cached_tokens += sequence.num_cached_tokens
        return placement

    def _enter(self, placement: Placement) -> None:
        self._waiting.remove(placement.sequence)
        self._placements[placement.sequence.id] = placement
        insort(self._running, placement.sequence, key=by_rank)

    def _row(self, placement: Placement, num_tokens: int, samples: bool) -> Row:
        start, admits = placement.num_computed_tokens, not placement.is_known_to_worker
        placement.num_computed_tokens += num_tokens
        placement.num_pending_tokens += samples
        return Row(placement, start, num_tokens, 0, self._tables.begin_row(placement), admits, samples)

    def _add_drafts(self, rows: list[Row], limits: DraftLimits) -> None:
        """Drafts get what is left of the budget and of the free blocks, so they never delay or preempt."""
        spare = self.capacity.max_num_batched_tokens - sum(row.num_tokens for row in rows)
        budget = min(spare, limits.max_drafts_per_step)
        for row in rows:
            placement = row.placement
            if row.start < placement.num_placed_tokens:  # Only a row that reads a sampled token has drafts.
                continue
            wanted = draft_length(placement.sequence.acceptance, limits, len(rows), self._last_step_id + 1)
            count = min(wanted, budget, placement.num_tokens_left)
            if count and self._tables.grow(placement, count):
                budget -= count
                placement.num_computed_tokens += count
                placement.num_pending_tokens += count
                row.max_drafts = count
                row.new_blocks += self._tables.take_unsent(placement)
