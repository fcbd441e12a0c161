"""One worker's steps, each made of the rows that its data ranks plan."""

from collections import deque
from itertools import islice

from tercet_scheduler.core.capacity import Capacity
from tercet_scheduler.core.data_rank import DataRank
from tercet_scheduler.core.pipeline import Pipeline
from tercet_scheduler.core.sequence import Sequence
from tercet_scheduler.core.step import Advance, Plan, ProtocolError, Row, RowResult
from tercet_scheduler.core.totals import Totals


class Replica:
    def __init__(self, name: str, capacity: Capacity, totals: Totals, *, prefix_caching: bool) -> None:
        self.name = name
        self.capacity = capacity
        self.is_draining = False
        self.num_tokens_computed = 0  # Drafts aside.
        self.data_ranks = [
            DataRank(name, index, capacity, totals, self._runs_suspect, prefix_caching=prefix_caching)
            for index in range(capacity.num_data_ranks)
        ]
        self._totals = totals
        self._pipeline = Pipeline(capacity.num_stages)
        self._in_flight: deque[Plan] = deque()
        self._last_step_id = 0

    @property
    def num_waiting(self) -> int:
        return sum(each.num_waiting for each in self.data_ranks)

    @property
    def num_running(self) -> int:
        return sum(each.num_running for each in self.data_ranks)

    @property
    def num_blocks_used(self) -> int:
        return sum(each.num_blocks_used for each in self.data_ranks)

    @property
    def is_empty(self) -> bool:
        return not self.num_waiting and not self.num_blocks_used

    @property
    def oldest_plan(self) -> Plan | None:
        """The step in flight whose rows read only confirmed tokens."""
        return self._in_flight[0] if self._in_flight else None

    def placed(self) -> list[Sequence]:
        return [sequence for each in self.data_ranks for sequence in each.placed()]

    def waiting(self) -> list[Sequence]:
        return [sequence for each in self.data_ranks for sequence in each.waiting()]

    def stepping(self) -> set[Sequence]:
        """Those with a row in a step that one of the worker's stages is on."""
        plans = islice(self._in_flight, self.capacity.num_stages)
        return {row.placement.sequence for plan in plans for row in plan.rows if not row.placement.retired}

    def plan(self) -> Plan | None:
        """Gives the next step, or None if there is none to send until another event."""
        if len(self._in_flight) == self.capacity.max_steps_in_flight:
            return None
        step_id = self._last_step_id + 1
        rows: list[Row] = []
        for data_rank in self.data_ranks:
            rows += data_rank.plan_rows(step_id, self._pipeline)
        if not rows:
            return None
        self._last_step_id = step_id
        plan = Plan(
            step_id, [each for data_rank in self.data_ranks for each in data_rank.take_removed()], rows
        )
        self._in_flight.append(plan)
        self._pipeline.begin(plan)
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
        self._pipeline.end(plan)
        self._totals.steps += 1
        advances = []
        for row, result in zip(plan.rows, results, strict=True):
            self.num_tokens_computed += row.num_tokens
            if advance := self.data_ranks[row.placement.data_rank].end_row(row, result):
                advances.append(advance)
        return advances

    def _runs_suspect(self) -> bool:
        return any(each.sequence.losses.is_suspect for rank in self.data_ranks for each in rank.running())
