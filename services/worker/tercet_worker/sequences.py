"""The sequences of one step stream, with their slots, block tables and positions. Turns plans into steps."""

import itertools
from collections import abc
from typing import TYPE_CHECKING, NamedTuple, Self

import numpy as np

from tercet.v1 import worker_pb2
from tercet_runtime.execution.packing import Int32Array
from tercet_worker.capacity import Capacity
from tercet_worker.errors import ProtocolError
from tercet_worker.inputs import InputKind, RotaryPositions
from tercet_worker.recurrent_states import trackers_for
from tercet_worker.validation import check_budget, check_new_sequence, check_plan, lookahead_tokens

if TYPE_CHECKING:
    from tercet_worker.heads import Head

type Drafts = dict[int, list[int]]  # By sequence id.


class Sequence:
    """A sequence on this worker. A head subclasses it for its own parameters."""

    read_until = 0  # The head reads every hidden state before this position, besides those of its outputs.
    has_head_state = False  # Adding it queues a program, which sets up the head's state in its seq slot.
    rotary_positions: RotaryPositions | None = None  # None if they are its positions in the cache.

    def __init__(self, new: worker_pb2.NewSequence, seq_slot: int) -> None:
        self.id = new.sequence_id
        self.epoch = new.epoch
        self.dp_rank = new.data_rank
        self.seq_slot = seq_slot  # Its index in the arrays that its rank has for each sequence.
        # Tokens sampled after these stay on the device, where only the last is needed.
        self.token_ids: Int32Array = np.array(new.token_ids, np.int32)
        self.num_prompt_tokens = new.num_prompt_tokens
        self.params = new.sampling
        self.drafter = new.drafter if new.HasField("drafter") else None
        self.lora_slot = new.adapter_slot if new.HasField("adapter_slot") else None
        self.cache_scope = new.cache_scope
        self.traceparent = new.traceparent
        # The rest is where it will stand once every planned step has run, if no row keeps several tokens.
        # Only `SequenceTable` uses it: a step in flight reads its own `Row`.
        self.num_computed_tokens = new.num_computed_tokens
        self.num_known_tokens = len(new.token_ids)
        # Replaced when one grows, since rows share them. Entries behind a window are stale.
        self.block_tables: tuple[Int32Array, ...] = ()
        self.num_allocated_tokens = 0  # How many tokens every table has room for.
        self.sampled_token: int | None = None  # With pipeline stages, its last token, once that is answered.


class Row(NamedTuple):
    """One sequence's part in a step: the known tokens from `start` up to `end`, then any drafts."""

    sequence: Sequence
    start: int
    end: int
    block_tables: tuple[Int32Array, ...]  # For each KV cache group.
    has_output: bool  # It reaches the last known token.
    num_lookahead_tokens: int  # How many tokens it may keep after its first.
    drafts: abc.Sequence[int] = ()
    sampled_token: int | None = None  # With pipeline stages, the sampled token that it computes.

    @property
    def num_tokens(self) -> int:
        return self.end - self.start + len(self.drafts)

    @property
    def is_wholly_read(self) -> bool:
        """Whether the head reads the hidden states of its prompt tokens, as for their logprobs."""
        return self.start < self.sequence.read_until


class Step(NamedTuple):
    """A plan that has been checked and resolved into rows. Later plans do not change it."""

    plan: worker_pb2.Plan
    removed: list[Sequence]
    added: list[Sequence]
    rows: list[Row]
    may_have_drafts: bool
    is_open_ended: bool  # Rows may keep several tokens, so only its output tells how far they advance.

    def with_drafts(self, drafts: Drafts) -> Self:
        rows = [row._replace(drafts=drafts.get(row.sequence.id, ())) for row in self.rows]
        return self._replace(rows=rows, is_open_ended=bool(drafts))


class SequenceTable:
    def __init__(
        self,
        capacity: Capacity,
        inputs: abc.Mapping[str, InputKind],
        head: "Head",
        num_drafters: int,
        filled_lora_slots: abc.Container[int],
    ) -> None:
        self._capacity = capacity
        self._inputs = inputs
        self._head = head
        self._num_drafters = num_drafters
        self._filled_lora_slots = filled_lora_slots
        self._sequences: dict[int, Sequence] = {}
        # A slot is free at once: steps run in order, so its old owner's steps end before the new one's begin.
        self._free_seq_slots = [list(range(capacity.max_num_seqs)) for _ in range(capacity.num_dp_ranks)]
        self._last_step_id = 0
        self.trackers = trackers_for(capacity)

    def apply(self, plan: worker_pb2.Plan) -> Step:
        """Advance the table past a plan. After a ProtocolError the table is unusable, as its stream is."""
        check_plan(plan, self._last_step_id + 1, self._capacity)
        lookahead = lookahead_tokens(plan, self._capacity)
        self._last_step_id = plan.step_id
        removed = [self._remove(sequence_id) for sequence_id in plan.removed_sequence_ids]
        added = [self._add(new) for new in plan.added]
        self._check_budgets(plan)
        for tracker in self.trackers if plan.max_drafts else ():
            lookahead = tracker.limit_drafts(map(self.sequence, plan.sequence_ids), lookahead)

        for group, new_blocks in enumerate(plan.new_blocks):
            block_ids, taken = new_blocks.block_ids, 0
            for sequence_id, count in zip(plan.sequence_ids, new_blocks.counts, strict=True):
                if count:
                    self._append_blocks(self.sequence(sequence_id), group, block_ids[taken : taken + count])
                    taken += count
        rows = [
            self._advance(self.sequence(sequence_id), num_tokens, num_lookahead)
            for sequence_id, num_tokens, num_lookahead in itertools.zip_longest(
                plan.sequence_ids, plan.num_tokens, lookahead, fillvalue=0
            )
        ]
        may_have_drafts = bool(plan.max_drafts)  # If so, the step is open-ended only once it gets some.
        return Step(plan, removed, added, rows, may_have_drafts, bool(lookahead) and not may_have_drafts)

    def record(self, step: Step, kept: list[list[int]]) -> None:
        """Take the tokens that each row kept. No plan may be applied between an open-ended step and this."""
        # A pipeline's sampler is on other devices than its first layer, so tokens go back through the host.
        has_stages = self._capacity.num_stages > 1
        if step.is_open_ended or has_stages:
            for row, token_ids in zip(step.rows, kept, strict=True):
                # A rejected draft's keys and values need no undoing: they are rewritten before they are read.
                if len(token_ids) > 1:
                    row.sequence.num_computed_tokens += len(token_ids) - 1
                    row.sequence.num_known_tokens += len(token_ids) - 1
                if token_ids and has_stages:
                    row.sequence.sampled_token = token_ids[-1]
            for tracker in self.trackers:
                tracker.record(step.rows, kept)

    def sequence(self, sequence_id: int) -> Sequence:
        if (sequence := self._sequences.get(sequence_id)) is None:
            raise ProtocolError(f"sequence {sequence_id} is unknown")
        return sequence

    def _check_budgets(self, plan: worker_pb2.Plan) -> None:
        totals = [[0, 0] for _ in self._free_seq_slots]
        for sequence_id, num_tokens, max_drafts in itertools.zip_longest(
            plan.sequence_ids, plan.num_tokens, plan.max_drafts, fillvalue=0
        ):
            total = totals[self.sequence(sequence_id).dp_rank]
            total[0] += num_tokens
            total[1] += max_drafts
        for num_tokens, max_drafts in totals:
            check_budget(num_tokens, max_drafts, self._capacity)

    def _remove(self, sequence_id: int) -> Sequence:
        sequence = self.sequence(sequence_id)
        del self._sequences[sequence_id]
        self._free_seq_slots[sequence.dp_rank].append(sequence.seq_slot)
        for tracker in self.trackers:
            tracker.remove(sequence)
        return sequence

    def _add(self, new: worker_pb2.NewSequence) -> Sequence:
        capacity = self._capacity
        try:
            if new.sequence_id in self._sequences:
                raise ProtocolError("it was already added")
            check_new_sequence(new, capacity, self._num_drafters, self._filled_lora_slots)
            if not (free_slots := self._free_seq_slots[new.data_rank]):
                raise ProtocolError(f"it is past max_num_seqs, {capacity.max_num_seqs}")
            sequence = self._head.new_sequence(new, free_slots.pop())
            if new.spans:
                sequence.rotary_positions = RotaryPositions(new, self._inputs, capacity.rotary_axes)
        except ProtocolError as error:
            raise ProtocolError(f"sequence {new.sequence_id}: {error}") from None
        self._sequences[sequence.id] = sequence
        skipped = new.skipped_blocks or [0] * len(capacity.groups)
        self._set_tables(sequence, [np.zeros(count, np.int32) for count in skipped])
        return sequence

    def _append_blocks(self, sequence: Sequence, group: int, block_ids: list[int]) -> None:
        tables = list(sequence.block_tables)
        if len(tables[group]) + len(block_ids) > self._capacity.blocks_per_sequence:
            raise ProtocolError(f"sequence {sequence.id} has more blocks than max_model_len needs")
        tables[group] = np.concatenate([tables[group], block_ids], dtype=np.int32)
        self._set_tables(sequence, tables)

    def _set_tables(self, sequence: Sequence, tables: list[Int32Array]) -> None:
        sequence.block_tables = tuple(tables)
        sequence.num_allocated_tokens = min(
            group.state.num_allocated_tokens(len(table), self._capacity.block_size)
            for group, table in zip(self._capacity.groups, tables, strict=True)
        )

    def _advance(self, sequence: Sequence, num_tokens: int, num_lookahead: int) -> Row:
        start = sequence.num_computed_tokens
        end = start + num_tokens
        if not start < end <= sequence.num_known_tokens:
            left = sequence.num_known_tokens - start
            raise ProtocolError(
                f"sequence {sequence.id}: num_tokens must be from 1 to {left}, not {num_tokens}"
            )
        if num_lookahead and start < len(sequence.token_ids):
            raise ProtocolError(
                f"sequence {sequence.id}: max_drafts and burst_tokens are only for a row of one sampled token"
            )
        if (reach := end + num_lookahead) > self._capacity.max_model_len:
            raise ProtocolError(
                f"sequence {sequence.id} is past max_model_len, {self._capacity.max_model_len}"
            )
        if reach > sequence.num_allocated_tokens:
            raise ProtocolError(f"sequence {sequence.id} has too few blocks for {reach} tokens")
        sampled_token, sequence.sampled_token = sequence.sampled_token, None
        if self._capacity.num_stages > 1 and start >= len(sequence.token_ids) and sampled_token is None:
            raise ProtocolError(f"sequence {sequence.id}: the step that sampled its token is unanswered")
        has_output = end == sequence.num_known_tokens
        sequence.num_computed_tokens = end
        sequence.num_known_tokens += has_output and self._head.yields_tokens
        return Row(sequence, start, end, sequence.block_tables, has_output, num_lookahead, (), sampled_token)
