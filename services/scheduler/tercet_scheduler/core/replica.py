"""Plans one worker's steps: under a token budget, computed tokens catch up with known tokens."""

from bisect import bisect_left, insort
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass

from tercet_scheduler.core.block_tables import BlockTables
from tercet_scheduler.core.drafting import DraftLimits, draft_length
from tercet_scheduler.core.placement import Placement
from tercet_scheduler.core.sequence import Sequence
from tercet_scheduler.core.step import Advance, Plan, ProtocolError, Row, RowResult
from tercet_scheduler.core.totals import Totals


@dataclass(frozen=True, kw_only=True)
class Capacity:
    num_blocks: int
    block_size: int
    max_num_seqs: int
    max_num_batched_tokens: int
    max_steps_in_flight: int
    draft_limits: DraftLimits | None = None  # None if the worker or the cell does not speculate.

    @property
    def kv_cache_tokens(self) -> int:
        return self.num_blocks * self.block_size


def _rank(sequence: Sequence) -> tuple[int, int]:
    return sequence.rank


class Replica:
    """The best-ranked running sequence is never preempted and fits the pool alone, so all of them end."""

    def __init__(self, capacity: Capacity, totals: Totals, *, prefix_caching: bool) -> None:
        self.capacity = capacity
        self._totals = totals
        self._tables = BlockTables(capacity.num_blocks, capacity.block_size, prefix_caching=prefix_caching)
        # Both in order of rank. A sequence that has not ended is in exactly one.
        self._waiting: list[Sequence] = []
        self._running: list[Sequence] = []
        self._placements: dict[int, Placement] = {}  # Of the running, by sequence id.
        self._removed_ids: list[int] = []  # Retired since the last plan.
        self._in_flight: deque[Plan] = deque()
        self._last_step_id = 0

    @property
    def num_waiting(self) -> int:
        return len(self._waiting)

    @property
    def num_running(self) -> int:
        return len(self._running)

    @property
    def num_blocks_used(self) -> int:
        return self._tables.num_used

    @property
    def oldest_plan(self) -> Plan | None:
        """The step in flight whose rows read only confirmed tokens."""
        return self._in_flight[0] if self._in_flight else None

    def running(self) -> list[Sequence]:
        return list(self._running)

    def waiting(self) -> list[Sequence]:
        return list(self._waiting)

    def add(self, sequence: Sequence) -> None:
        insort(self._waiting, sequence, key=_rank)

    def remove(self, sequence: Sequence) -> None:
        placement = self._placements.pop(sequence.id, None)
        queue = self._waiting if placement is None else self._running
        del queue[bisect_left(queue, sequence.rank, key=_rank)]
        if placement is not None:
            self._removed_ids.append(sequence.id)
            self._tables.retire(placement)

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
        """Takes the result of the oldest step in flight. On a ProtocolError nothing has changed."""
        plan = self.oldest_plan
        if plan is None or plan.step_id != step_id:
            raise ProtocolError(f"the result of step {step_id} was not the one due")
        if len(results) != len(plan.rows) or not all(map(RowResult.answers, results, plan.rows)):
            raise ProtocolError(f"the result of step {step_id} does not match its plan")
        self._in_flight.popleft()
        self._totals.steps += 1
        advances = []
        for row, result in zip(plan.rows, results, strict=True):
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
                self.remove(sequence)
                return Advance(sequence, result.token_ids[:count], finished=True)
        return Advance(sequence, result.token_ids, finished=False)

    def _plan_rows(self) -> Iterator[Row]:
        budget = self.capacity.max_num_batched_tokens
        short_of_blocks = False
        # Preemption shortens the list from its end, which this loop has not reached.
        for sequence in self._running:
            placement = self._placements[sequence.id]
            num_tokens = min(placement.num_uncomputed_tokens, budget)
            if num_tokens == 0:
                continue
            if not self._tables.grow(placement, num_tokens):
                short_of_blocks = True
                if not self._preempt_for(placement, num_tokens):
                    continue
            budget -= num_tokens
            yield self._row(placement, num_tokens, admits=False)
        while budget and not short_of_blocks and (admitted := self._admit()):
            num_tokens = min(admitted.num_uncomputed_tokens, budget)
            budget -= num_tokens
            yield self._row(admitted, num_tokens, admits=True)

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

    def _admit(self) -> Placement | None:
        if not self._waiting or len(self._running) == self.capacity.max_num_seqs:
            return None
        placement = self._tables.place(self._waiting[0])
        if placement is None:
            return None
        sequence = self._waiting.pop(0)
        insort(self._running, sequence, key=_rank)
        self._placements[sequence.id] = placement
        if placement.epoch == 1:
            sequence.num_cached_tokens = placement.num_computed_tokens
            self._totals.prompt_tokens += sequence.num_prompt_tokens
            self._totals.cached_tokens += sequence.num_cached_tokens
        return placement

    def _row(self, placement: Placement, num_tokens: int, *, admits: bool) -> Row:
        start = placement.num_computed_tokens
        samples = num_tokens == placement.num_uncomputed_tokens
        placement.num_computed_tokens += num_tokens
        placement.num_pending_tokens += samples
        return Row(placement, start, num_tokens, 0, self._tables.begin_row(placement), admits, samples)

    def _add_drafts(self, rows: list[Row], limits: DraftLimits) -> None:
        """Drafts get what is left of the budget and of the free blocks, so they never delay or preempt."""
        spare = self.capacity.max_num_batched_tokens - sum(row.num_tokens for row in rows)
        budget = min(spare, limits.max_drafts_per_step)
        for index, row in enumerate(rows):
            placement = row.placement
            if row.start < placement.num_placed_tokens:  # Only a row that reads a sampled token has drafts.
                continue
            wanted = draft_length(placement.sequence.acceptance, limits, len(rows), self._last_step_id + 1)
            count = min(wanted, budget, placement.num_tokens_left)
            if count and self._tables.grow(placement, count):
                budget -= count
                placement.num_computed_tokens += count
                placement.num_pending_tokens += count
                new_blocks = row.new_blocks + self._tables.take_unsent(placement)
                rows[index] = row._replace(max_drafts=count, new_blocks=new_blocks)
