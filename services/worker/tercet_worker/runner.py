"""Puts a step on the device, and never waits for it."""

from typing import NamedTuple

import jax

from tercet.v1 import worker_pb2
from tercet_worker import inputs, sampling_setup
from tercet_worker.capacity import Capacity
from tercet_worker.device import Device
from tercet_worker.inputs import Sample
from tercet_worker.packing import NO_ROW, ForwardPacking, pad_rows
from tercet_worker.results import PromptScores, StepOutputs
from tercet_worker.sequences import Row, Step


class Unsampled(NamedTuple):
    """A step whose forward pass is on the device."""

    outputs: StepOutputs
    sample_bucket: int
    samples: list[Sample]
    logits: jax.Array | None  # None if no row samples.


class StepRunner:
    """A step reads the tokens of the one before it, so that one must have been sampled."""

    def __init__(self, device: Device, capacity: Capacity) -> None:
        self._device = device
        self._capacity = capacity
        self._packings = {bucket: ForwardPacking(capacity, bucket) for bucket in capacity.token_buckets}

    def forward(self, step: Step) -> StepOutputs:
        self._upload_slots(step)
        token_bucket = self._capacity.token_bucket(sum(row.num_tokens for row in step.rows))
        packed, offsets = inputs.forward_input(step.rows, self._packings[token_bucket])
        return StepOutputs(step, self._device.forward(token_bucket, packed), offsets, prompt_scores=[])

    def select(self, outputs: StepOutputs) -> Unsampled:
        """Orders the logits that a step needs, and its prompts' scores."""
        step, hidden, offsets = outputs.step, outputs.hidden, outputs.offsets
        bucket = self._capacity.sample_bucket(len(hidden))
        for row, offset in zip(step.rows, offsets, strict=True):
            if prompt_scores := self._score_prompt(row, hidden, offset, bucket):
                outputs.prompt_scores.append(prompt_scores)
        samples = inputs.samples_of(step.rows, offsets)
        token_indices = pad_rows([sample.token_index for sample in samples], bucket)
        logits = self._device.logits(hidden, token_indices) if samples else None
        return Unsampled(outputs, bucket, samples, logits)

    def sample(self, unsampled: Unsampled, masks: worker_pb2.Masks | None) -> StepOutputs:
        outputs, bucket, samples, logits = unsampled
        bitmasks = None
        if masks is not None:
            shape = bucket, self._capacity.mask_words
            bitmasks, samples = inputs.bitmasks_input(masks, outputs.step.rows, samples, shape)
        if logits is None:
            return outputs
        sequences = [sample.sequence for sample in samples]
        if any(sequence.needs_full_sampler for sequence in sequences):
            outputs.tokens = self._device.sample_full(logits, bitmasks, inputs.options_input(samples, bucket))
        else:
            outputs.tokens = self._device.sample_greedy(
                logits, bitmasks, inputs.places_input(samples, bucket)
            )
        wanted = [NO_ROW if sequence.logprobs is None else sequence.logprobs for sequence in sequences]
        if max(wanted) != NO_ROW:
            outputs.scores = self._device.score(logits, outputs.tokens, pad_rows(wanted, bucket))
        return outputs

    def _upload_slots(self, step: Step) -> None:
        for sequence in step.added:
            if sampling_setup.needs_slot_state(sequence.params):
                state = sampling_setup.slot_state(
                    sequence.params, sequence.token_ids, sequence.num_prompt_tokens, self._capacity.vocab_size
                )
                self._device.upload(sequence.slot, state)

    def _score_prompt(self, row: Row, hidden: jax.Array, offset: int, bucket: int) -> PromptScores | None:
        """Scores each prompt token that follows one of the row's, if the sequence asked."""
        sequence = row.sequence
        if sequence.prompt_logprobs is None or not row.scores_prompt:
            return None
        targets = sequence.token_ids[row.start + 1 : min(row.end + 1, sequence.num_prompt_tokens)].tolist()
        pieces = []
        for first in range(0, len(targets), bucket):
            piece = targets[first : first + bucket]
            indices = range(offset + first, offset + first + len(piece))
            logits = self._device.logits(hidden, pad_rows(indices, bucket))
            num_alternatives = pad_rows([sequence.prompt_logprobs] * len(piece), bucket)
            pieces.append(self._device.score(logits, pad_rows(piece, bucket), num_alternatives))
        return PromptScores(sequence.id, row.start + 1, len(targets), sequence.prompt_logprobs, pieces)
