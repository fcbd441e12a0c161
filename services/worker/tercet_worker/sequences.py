"""The sequences of one step stream: their slots, block tables and positions."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from tercet.v1 import worker_pb2
from tercet_worker import sampling_setup
from tercet_worker.capacity import Capacity
from tercet_worker.errors import ProtocolError
from tercet_worker.packing import Int32Array
from tercet_worker.validation import check_new_sequence


class Sequence:
    """What is fixed when a sequence is added. Steps in flight keep it after its removal."""

    def __init__(self, new: worker_pb2.NewSequence, slot: int) -> None:
        self.id = new.sequence_id
        self.epoch = new.epoch
        self.slot = slot
        # Tokens sampled since then stay on the device, where only the last is needed.
        self.token_ids: Int32Array = np.array(new.token_ids, np.int32)
        self.num_prompt_tokens = new.num_prompt_tokens
        self.params = params = new.sampling
        self.options = sampling_setup.row_options(params, slot, new.num_prompt_tokens)
        self.needs_full_sampler = sampling_setup.needs_full_sampler(params)
        self.logprobs = params.logprobs if params.HasField("logprobs") else None
        self.prompt_logprobs = params.prompt_logprobs if params.HasField("prompt_logprobs") else None


class Row(NamedTuple):
    """One sequence's part in a step: the tokens at positions from `start` up to `end`."""

    sequence: Sequence
    start: int
    end: int
    block_ids: Int32Array
    samples: bool


class Step(NamedTuple):
    """A plan that has been checked and resolved. Later plans do not change it."""

    id: int
    added: list[Sequence]
    rows: list[Row]
    awaits_masks: bool


@dataclass(slots=True)
class _Progress:
    """Where a sequence will stand once every planned step has run."""

    sequence: Sequence
    num_computed_tokens: int
    num_known_tokens: int
    block_ids: Int32Array  # Replaced when it grows, since rows share it.


class SequenceTable:
    def __init__(self, capacity: Capacity) -> None:
        self._capacity = capacity
        self._progress: dict[int, _Progress] = {}
        # A slot is free at once: steps run in order, so its old owner's steps end before the new one's begin.
        self._free_slots = list(range(capacity.max_num_seqs))
        self._last_step_id = 0

    def apply(self, plan: worker_pb2.Plan) -> Step:
        """Moves the table past a plan. After a ProtocolError the table is void, as its stream is."""
        self._check_shape(plan)
        self._last_step_id = plan.step_id
        for sequence_id in plan.removed_sequence_ids:
            self._free_slots.append(self._find(sequence_id).sequence.slot)
            del self._progress[sequence_id]
        added = [self._add(new) for new in plan.added]

        rows = []
        new_blocks = plan.new_blocks[0]
        block_ids, taken = new_blocks.block_ids, 0
        for sequence_id, num_tokens, count in zip(
            plan.sequence_ids, plan.num_tokens, new_blocks.counts, strict=True
        ):
            progress = self._find(sequence_id)
            if count:
                self._append_blocks(progress, block_ids[taken : taken + count])
                taken += count
            rows.append(self._advance(progress, num_tokens))
        return Step(plan.step_id, added, rows, plan.awaits_masks)

    def _check_shape(self, plan: worker_pb2.Plan) -> None:
        if plan.step_id != self._last_step_id + 1:
            raise ProtocolError(f"step_id must be {self._last_step_id + 1}, not {plan.step_id}")
        if len(plan.new_blocks) != 1:
            raise ProtocolError(
                f"new_blocks must have one entry for the one cache group, not {len(plan.new_blocks)}"
            )
        new_blocks, num_rows = plan.new_blocks[0], len(plan.sequence_ids)
        if not 0 < num_rows == len(plan.num_tokens) == len(new_blocks.counts):
            raise ProtocolError("sequence_ids, num_tokens and counts must have the same length, above 0")
        if len(set(plan.sequence_ids)) != num_rows:
            raise ProtocolError("a sequence has two rows")
        if sum(new_blocks.counts) != len(new_blocks.block_ids):
            raise ProtocolError("counts must add up to the number of block_ids")
        if sum(plan.num_tokens) > self._capacity.max_num_batched_tokens:
            raise ProtocolError(
                f"the plan is past max_num_batched_tokens, {self._capacity.max_num_batched_tokens}"
            )

    def _find(self, sequence_id: int) -> _Progress:
        if (progress := self._progress.get(sequence_id)) is None:
            raise ProtocolError(f"sequence {sequence_id} is unknown")
        return progress

    def _add(self, new: worker_pb2.NewSequence) -> Sequence:
        if new.sequence_id in self._progress:
            raise ProtocolError(f"sequence {new.sequence_id} was already added")
        if not self._free_slots:
            raise ProtocolError(
                f"sequence {new.sequence_id} is past max_num_seqs, {self._capacity.max_num_seqs}"
            )
        check_new_sequence(new, self._capacity)
        sequence = Sequence(new, self._free_slots.pop())
        no_blocks = np.zeros(0, np.int32)
        self._progress[sequence.id] = _Progress(
            sequence, new.num_computed_tokens, len(new.token_ids), no_blocks
        )
        return sequence

    def _append_blocks(self, progress: _Progress, block_ids: list[int]) -> None:
        if max(block_ids) >= self._capacity.num_blocks:
            raise ProtocolError(f"block {max(block_ids)} is outside the pool of {self._capacity.num_blocks}")
        if len(progress.block_ids) + len(block_ids) > self._capacity.blocks_per_sequence:
            raise ProtocolError(f"sequence {progress.sequence.id} has more blocks than max_model_len needs")
        progress.block_ids = np.concatenate([progress.block_ids, block_ids], dtype=np.int32)

    def _advance(self, progress: _Progress, num_tokens: int) -> Row:
        sequence, start = progress.sequence, progress.num_computed_tokens
        end = start + num_tokens
        if not start < end <= progress.num_known_tokens:
            left = progress.num_known_tokens - start
            raise ProtocolError(
                f"sequence {sequence.id}: num_tokens must be from 1 to {left}, not {num_tokens}"
            )
        if end > self._capacity.max_model_len:
            raise ProtocolError(
                f"sequence {sequence.id} is past max_model_len, {self._capacity.max_model_len}"
            )
        if end > len(progress.block_ids) * self._capacity.block_size:
            raise ProtocolError(f"sequence {sequence.id} has too few blocks for {end} tokens")
        samples = end == progress.num_known_tokens
        progress.num_computed_tokens = end
        progress.num_known_tokens += samples
        return Row(sequence, start, end, progress.block_ids, samples)
