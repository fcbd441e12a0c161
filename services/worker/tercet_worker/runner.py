"""Puts the steps of one stream on the device, in order, and never waits for it."""

from collections import deque
from typing import NamedTuple

import jax
import numpy as np
from numpy.typing import NDArray

from tercet.v1 import worker_pb2
from tercet_worker import inputs, sampling_setup
from tercet_worker.capacity import Capacity
from tercet_worker.device import Device
from tercet_worker.errors import ProtocolError
from tercet_worker.packing import NO_ROW, ForwardPacking, pad_rows
from tercet_worker.results import PromptScores, StepOutputs
from tercet_worker.sequences import Row, SequenceTable, Step


class _Unsampled(NamedTuple):
    """A step whose forward pass is on the device."""

    outputs: StepOutputs
    row_bucket: int
    sampling_rows: list[Row]
    logits: jax.Array | None  # None if no row samples.


class StepRunner:
    """A step that awaits masks is set aside rather than waited for, so dropping the runner releases it."""

    def __init__(self, device: Device, capacity: Capacity) -> None:
        self._device = device
        self._capacity = capacity
        self._packings = {bucket: ForwardPacking(capacity, bucket) for bucket in capacity.token_buckets}
        self._sequences = SequenceTable(capacity)
        self._awaiting_masks: _Unsampled | None = None
        self._queued: deque[Step] = deque()  # Behind that step, whose tokens they may read.

    def take_plan(self, plan: worker_pb2.Plan) -> list[StepOutputs]:
        """Gives the steps that are now wholly on the device."""
        self._queued.append(self._sequences.apply(plan))
        return self._run_queued()

    def take_masks(self, masks: worker_pb2.Masks) -> list[StepOutputs]:
        """Gives the steps that are now wholly on the device."""
        waiting = self._awaiting_masks
        if waiting is None or waiting.outputs.step.id != masks.step_id:
            raise ProtocolError(f"step {masks.step_id} is not the next to await masks")
        rows = waiting.outputs.step.rows
        bitmasks = inputs.bitmasks_input(masks, rows, waiting.row_bucket, self._capacity.mask_words)
        self._awaiting_masks = None
        return [self._sample(waiting, bitmasks), *self._run_queued()]

    def _run_queued(self) -> list[StepOutputs]:
        dispatched = []
        while self._queued and self._awaiting_masks is None:
            step = self._queued.popleft()
            self._upload_slots(step)
            unsampled = self._forward(step)
            if step.awaits_masks:
                self._awaiting_masks = unsampled
            else:
                dispatched.append(self._sample(unsampled, None))
        return dispatched

    def _upload_slots(self, step: Step) -> None:
        for sequence in step.added:
            if sampling_setup.needs_slot_state(sequence.params):
                state = sampling_setup.slot_state(
                    sequence.params, sequence.token_ids, sequence.num_prompt_tokens, self._capacity.vocab_size
                )
                self._device.upload(sequence.slot, state)

    def _forward(self, step: Step) -> _Unsampled:
        token_bucket = self._capacity.token_bucket(sum(row.end - row.start for row in step.rows))
        row_bucket = self._capacity.row_bucket(token_bucket)
        packed, offsets = inputs.forward_input(step.rows, self._packings[token_bucket])
        hidden = self._device.forward(token_bucket, packed)

        outputs = StepOutputs(step, hidden, prompt_scores=[])
        sampling_rows, last_indices = [], []
        for row, offset in zip(step.rows, offsets, strict=True):
            if row.samples:
                sampling_rows.append(row)
                last_indices.append(offset + row.end - row.start - 1)
            if prompt_scores := self._score_prompt(row, hidden, offset, row_bucket):
                outputs.prompt_scores.append(prompt_scores)
        logits = self._device.logits(hidden, pad_rows(last_indices, row_bucket)) if sampling_rows else None
        return _Unsampled(outputs, row_bucket, sampling_rows, logits)

    def _score_prompt(self, row: Row, hidden: jax.Array, offset: int, row_bucket: int) -> PromptScores | None:
        """Scores each prompt token that follows one of the row's, if the sequence asked."""
        sequence = row.sequence
        if sequence.prompt_logprobs is None or row.start + 1 >= sequence.num_prompt_tokens:
            return None
        targets = sequence.token_ids[row.start + 1 : min(row.end + 1, sequence.num_prompt_tokens)].tolist()
        pieces = []
        for first in range(0, len(targets), row_bucket):
            piece = targets[first : first + row_bucket]
            indices = range(offset + first, offset + first + len(piece))
            logits = self._device.logits(hidden, pad_rows(indices, row_bucket))
            num_alternatives = pad_rows([sequence.prompt_logprobs] * len(piece), row_bucket)
            pieces.append(self._device.score(logits, pad_rows(piece, row_bucket), num_alternatives))
        return PromptScores(sequence.id, row.start + 1, len(targets), sequence.prompt_logprobs, pieces)

    def _sample(self, unsampled: _Unsampled, bitmasks: NDArray[np.uint32] | None) -> StepOutputs:
        outputs, row_bucket, rows, logits = unsampled
        if logits is None:
            return outputs
        if any(row.sequence.needs_full_sampler for row in rows):
            outputs.tokens = self._device.sample_full(
                logits, bitmasks, inputs.options_input(rows, row_bucket)
            )
        else:
            slots = pad_rows([row.sequence.slot for row in rows], row_bucket)
            outputs.tokens = self._device.sample_greedy(logits, bitmasks, slots)
        wanted = [NO_ROW if row.sequence.logprobs is None else row.sequence.logprobs for row in rows]
        if max(wanted) != NO_ROW:
            outputs.scores = self._device.score(logits, outputs.tokens, pad_rows(wanted, row_bucket))
        return outputs
