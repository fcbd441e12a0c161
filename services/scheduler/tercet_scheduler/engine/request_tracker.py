"""Tracks the engine's unfinished requests: adds them to the core, sends their outputs and ends them."""

import itertools
from collections import abc
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from tercet_scheduler.core.cell import Cell
from tercet_scheduler.core.heads import Head
from tercet_scheduler.core.heads.sample import SAMPLE
from tercet_scheduler.core.lora_adapter import Adapter
from tercet_scheduler.core.phase import Phase
from tercet_scheduler.core.sequence import Sequence
from tercet_scheduler.core.step import StepPlan
from tercet_scheduler.engine.fair_queueing import FairOrder
from tercet_scheduler.engine.interface import EngineRequest, Failure, OnOutput, PhaseChange, Score
from tercet_scheduler.engine.outlet import Outlet
from tercet_scheduler.engine.output_pacer import OutputPacer
from tercet_scheduler.engine.prompt_inputs import PromptInputs
from tercet_scheduler.engine.request_state import RequestState
from tercet_scheduler.engine.timers import Timers
from tercet_scheduler.errors import Reason, RequestError
from tercet_scheduler.sequence_quota import SequenceQuota
from tercet_scheduler.structured_output.token_rules import Matcher


class RequestTracker:
    """Frontends name a request by their own id. The core and workers use a sequence id, given on arrival."""

    send: OnOutput  # Set when a front in this process connects.
    quota: SequenceQuota | None = None  # Set if the cell may have several fronts.
    head: Head = SAMPLE  # The first worker to join gives the model's.

    def __init__(self, cell: Cell, worker_wait_seconds: float, on_empty: Callable[[], None]) -> None:
        self._cell = cell
        self._on_empty = on_empty
        self._next_sequence_id = itertools.count(1)
        self._sequence_ids: dict[int, int] = {}  # By request id.
        self._states: dict[int, RequestState] = {}  # By sequence id.
        self._constrained: dict[int, RequestState] = {}  # Those that have a matcher.
        self._order = FairOrder()
        self._pacer = OutputPacer(self._send_tokens)
        self._wait_timers = Timers(worker_wait_seconds, self._fail_unassigned)

    @property
    def is_empty(self) -> bool:
        return not self._states

    @contextmanager
    def places_for(self, requests: abc.Sequence[EngineRequest]) -> Iterator[None]:
        """Hold places in the cell's queue until the requests have been added, or raise a RequestError."""
        # A list to pool is never refused, since it has only as many inputs here as the queue had room for.
        count = (
            sum(each.head_kind != "pool" and not each.check_only for each in requests) if self.quota else 0
        )
        if not (self.quota and count):
            yield
            return
        slots = self.quota.take_in_engine(requests[0].tenant, count)
        try:
            yield
        finally:
            slots.release(count)

    def add(
        self,
        request: EngineRequest,
        inputs: PromptInputs,
        adapter: Adapter | None,
        matcher: Matcher | None,
        outlet: Outlet | None = None,
    ) -> None:
        sequence_id = self._sequence_ids[request.request_id] = next(self._next_sequence_id)
        start_tag = self._order.add(
            sequence_id,
            request.tenant,
            len(request.prompt_token_ids),
            request.priority,
            is_urgent=request.is_urgent,
        )
        send = outlet.send if outlet else self.send
        state = RequestState(
            request, inputs, sequence_id, start_tag, self.head, adapter, matcher, send, outlet
        )
        if self.quota:
            self.quota.in_engine.add(request.tenant, 1)
        self._states[sequence_id] = state
        if matcher:
            self._constrained[sequence_id] = state
        send(PhaseChange(request.request_id, Phase.QUEUE, ""))
        self._cell.add(state.sequence)
        if sequence_id in self._cell.unassigned:
            self._wait_timers.start(sequence_id)

    def abort(self, request_id: int) -> None:
        if (sequence_id := self._sequence_ids.pop(request_id, None)) is not None:
            state = self._states.pop(sequence_id)
            self._cell.cancel(state.sequence)
            if state.outlet:
                state.outlet.has_new_tokens.discard(state)
            if self.quota:
                self.quota.in_engine.add(state.tenant, -1)
            self._constrained.pop(sequence_id, None)
            self._order.cancel(sequence_id)
            self._wait_timers.stop(sequence_id)
            if not self._states:
                self._on_empty()

    def abort_all_of(self, outlet: Outlet) -> None:
        for state in [each for each in self._states.values() if each.outlet is outlet]:
            self.abort(state.request_id)

    def fail(self, sequence_id: int, error: RequestError) -> None:
        """End a request with an error. Its unsent tokens go first, and may finish it instead."""
        self._send_tokens(sequence_id)
        if state := self._states.get(sequence_id):
            self.abort(state.request_id)
            state.send(Failure(state.request_id, error))

    def fail_all(self, error: RequestError) -> None:
        for sequence_id in list(self._states):
            self.fail(sequence_id, error)

    def update_wait_timers(self) -> None:
        """Time the sequences that no worker can take. Call it when a worker has joined or left."""
        self._wait_timers.run_only(self._cell.unassigned.keys())

    def head_fields_of(self, sequence_id: int) -> dict[str, Any]:
        return self._states[sequence_id].head_fields()

    def constrained(self, plan: StepPlan) -> list[RequestState]:
        """Return the requests whose rows in `plan` need masks."""
        if not self._constrained:
            return []
        live = [
            row.allocation.sequence.id for row in plan.rows if row.has_output and not row.allocation.retired
        ]
        return [self._constrained[sequence_id] for sequence_id in live if sequence_id in self._constrained]

    def advance(
        self,
        sequences: list[Sequence],
        scores: Mapping[int, list[Score]],
        prompt_scores: Mapping[int, tuple[int, list[Score]]],
    ) -> None:
        """Send a step's tokens: first and last ones at once, and the others when their front is ready.

        Scores are keyed by sequence id. Those of a prompt come with the position of the first.
        """
        paced: list[int] = []
        outlets: set[Outlet] = set()
        for sequence in sequences:
            state = self._states.get(sequence.id)
            if state is None:  # The frontend aborted it on an earlier output of this step.
                continue
            if sequence.id in scores:
                state.scores += scores[sequence.id]
            if sequence.id in prompt_scores:
                state.add_prompt_scores(*prompt_scores[sequence.id])
            if sequence.finished or not state.has_output:
                self._order.start(sequence.id)
                self._send_tokens(sequence.id)
            elif outlet := state.outlet:
                outlet.has_new_tokens.add(state)
                outlets.add(outlet)
            else:
                paced.append(sequence.id)
        self._pacer.add(paced)
        for outlet in outlets:
            outlet.note_new_tokens()

    def _send_tokens(self, sequence_id: int) -> None:
        if (state := self._states.get(sequence_id)) is None:
            return
        if output := state.take_output():
            state.send(output)
        if state.sequence.finished:
            self.abort(state.request_id)

    def _fail_unassigned(self, sequence_id: int) -> None:
        serving = any(not scheduler.is_draining for scheduler in self._cell.workers.values())
        wanted = "with a KV pool large enough for this request " if serving else ""
        message = f"no worker {wanted}was live within {self._wait_timers.seconds:g} s"
        self.fail(sequence_id, RequestError(Reason.UNAVAILABLE, message))
