"""The drafters of one step stream, and what they must be told about its sequences."""

import asyncio
import time
from collections import defaultdict

from tercet.v1 import drafter_pb2, worker_pb2
from tercet_worker.sequences import Drafts, Sequence, Step
from tercet_worker.spec_decode.hidden_states import HiddenStates
from tercet_worker.spec_decode.link import DrafterLink
from tercet_worker.spec_decode.session import DraftQuery, Session
from tercet_worker.spec_decode.wait import DraftWait
from tercet_worker.step_output import StepOutput


class Drafters:
    """A drafter hears of a sequence only when drafts are wanted for it, or it is handed over."""

    def __init__(
        self, links: list[DrafterLink], target: drafter_pb2.Target, timeout_seconds: float | None
    ) -> None:
        self._links = links
        self._wait = DraftWait(timeout_seconds)
        self._step_started = 0.0  # When the device began on the step that will be recorded next.
        self._num_unrecorded = 0
        self._has_hidden_states = bool(target.hidden_layer_ids)
        self._hidden_states = HiddenStates(target.hidden_size)
        # The output of each sequence that has a drafter. One that is added again is a new Sequence with the
        # same id.
        self._output_ids: dict[Sequence, list[int]] = {}
        # Sequences being handed over, each until that last step is recorded.
        self._leaving: dict[Sequence, Step] = {}
        self._removed: dict[int, Sequence] = {}  # Those of them that a plan has removed, by id.
        self._reported: dict[int, worker_pb2.DrafterState] = {}

    async def keep_linked(self) -> None:
        await asyncio.gather(*(link.keep_open() for link in self._links))

    @property
    def is_any_idle(self) -> bool:
        return any(link.session and link.session.is_idle for link in self._links)

    def track(self, step: Step) -> None:
        """Note the sequences that a step removes and adds."""
        if not self._num_unrecorded:
            self._step_started = time.monotonic()
        self._num_unrecorded += 1
        for sequence in step.removed:
            if sequence in self._leaving:
                self._removed[sequence.id] = sequence
            else:
                self._forget(sequence)
        for sequence in step.added:
            if earlier := self._removed.get(sequence.id):
                self._forget(earlier)
            if sequence.drafter is not None:
                self._output_ids[sequence] = []

    def hand_over(self, sequence: Sequence, unrecorded: Step | None) -> None:
        """Send a leaving sequence's hidden states to its drafter, since the next worker will lack them."""
        if sequence.drafter is None or not (
            self._has_hidden_states and self._links[sequence.drafter].is_shared
        ):
            return
        if unrecorded is None:
            self._send_last_update(sequence)
        else:
            self._leaving[sequence] = unrecorded

    def record(self, output: StepOutput) -> None:
        """Note the tokens that a step kept, and the hidden states that led to them."""
        now = time.monotonic()
        had_drafts = any(row.drafts for row in output.step.rows)
        self._wait.record(now - self._step_started, [len(kept[1:]) for kept in output.kept if had_drafts])
        self._step_started = now
        self._num_unrecorded -= 1
        if not self._output_ids:
            return
        tracked = [
            pair
            for pair in zip(output.step.rows, output.kept, strict=True)
            if pair[0].sequence in self._output_ids
        ]
        for row, kept in tracked:
            self._output_ids[row.sequence] += kept
        if self._has_hidden_states and output.hidden:
            (hidden, batch), spans = output.hidden, {}
            for row, kept in tracked:
                first = batch.first_token(row)
                spans[row.sequence.id] = slice(first, first + row.end - row.start + len(kept[1:]))
            self._hidden_states.add(output.step.plan.step_id, hidden, spans)
        for sequence in [sequence for sequence, step in self._leaving.items() if step is output.step]:
            del self._leaving[sequence]
            self._send_last_update(sequence)
            if self._removed.get(sequence.id) is sequence:
                self._forget(sequence)

    async def propose(self, step: Step) -> Drafts:
        """Return whatever the idle drafters propose in time. Every earlier step must have been recorded."""
        queries = defaultdict(list)
        for row in step.rows:
            sequence = row.sequence
            if row.num_lookahead_tokens and (session := self._session_of(sequence)) and session.is_idle:
                states = self._hidden_states.take(sequence.id) if session.needs_hidden_states else b""
                queries[session].append(
                    DraftQuery(sequence, self._output_ids[sequence], states, row.num_lookahead_tokens)
                )
        if not queries:
            return {}
        answers = [session.ask(own) for session, own in queries.items()]
        in_time, _ = await asyncio.wait(answers, timeout=self._wait.seconds)
        self._step_started = time.monotonic()
        return {key: drafts for answer in in_time for key, drafts in answer.result().items()}

    def states(self) -> list[worker_pb2.DrafterState]:
        return [
            worker_pb2.DrafterState(
                drafter=index,
                live=link.is_live,
                detail=link.detail,
                compilations=link.session.compilations if link.session else 0,
            )
            for index, link in enumerate(self._links)
        ]

    def report_changes(self, result: worker_pb2.Result) -> None:
        for state in self.states():
            if self._reported.get(state.drafter) != state:
                self._reported[state.drafter] = state
                result.drafters.append(state)

    def _send_last_update(self, sequence: Sequence) -> None:
        if (session := self._session_of(sequence)) and session.needs_hidden_states:
            session.leave(sequence, self._output_ids[sequence], self._hidden_states.take_lazily(sequence.id))

    def _forget(self, sequence: Sequence) -> None:
        self._output_ids.pop(sequence, None)
        self._leaving.pop(sequence, None)
        self._removed.pop(sequence.id, None)
        self._hidden_states.drop(sequence.id)
        if session := self._session_of(sequence):
            session.remove(sequence.id)

    def _session_of(self, sequence: Sequence) -> Session | None:
        return None if sequence.drafter is None else self._links[sequence.drafter].session
