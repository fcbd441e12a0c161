"""Queues a step's sampling on the device."""

import asyncio
from dataclasses import dataclass
from typing import TYPE_CHECKING

import jax
import numpy as np

from tercet.v1 import worker_pb2
from tercet_runtime.execution.packing import Int32Array
from tercet_runtime.execution.programs import ProgramKey
from tercet_worker.heads import Head, PendingStep
from tercet_worker.heads.sample import buckets, inputs, programs
from tercet_worker.heads.sample.burst import start_burst
from tercet_worker.heads.sample.inputs import pad_rows
from tercet_worker.heads.sample.outputs import PromptScores, SampledOutputs
from tercet_worker.heads.sample.params import SampledSequence, sampled
from tercet_worker.input_batch import InputBatch
from tercet_worker.sequences import Row, Step

if TYPE_CHECKING:
    from tercet_worker.device import Device


class SampleHead(Head):
    yields_tokens = True
    state_shapes = staticmethod(programs.state_shapes)
    reserved_bytes = staticmethod(programs.sampler_bytes)
    lower = staticmethod(programs.lower_bucket)

    def __init__(self, device: "Device") -> None:
        super().__init__(device)
        # Masks that allow every token, by sample bucket. They stay on the device, to save sending them.
        self.free_bitmasks = {
            rows: device.place(inputs.free_bitmasks(self.capacity, rows))
            for rows in sorted(set(map(self.capacity.sample_bucket, self.capacity.token_buckets)))
        }

    def new_sequence(self, new: worker_pb2.NewSequence, seq_slot: int) -> SampledSequence:
        capacity = self.capacity
        return SampledSequence(new, seq_slot, capacity.vocab_size, capacity.logprobs.max_alternatives)

    async def start(self, step: Step, batch: InputBatch) -> PendingStep:
        for sequence in step.added:
            if sequence.has_head_state:
                place = np.array([sequence.dp_rank, sequence.seq_slot], np.int32)
                state = sampled(sequence).slot_state(self.capacity.vocab_size)
                self.state = self.device.run(ProgramKey("upload"), self.state, place, state)
        if step.plan.burst_tokens > 1:
            return start_burst(self, step, batch)
        hidden = self.forward(batch)
        each, capacity = inputs.samples_of(step.rows, batch), self.capacity
        bucket = buckets.logits_bucket(capacity, batch.token_bucket, inputs.most_on_a_rank(each, capacity))
        samples = inputs.place_samples(each, capacity.sample_bucket(bucket), capacity)
        outputs = _PendingSamples(step, hidden, batch, samples, capacity.logprobs, head=self)
        if scored := [row for row in step.rows if row.is_wholly_read]:
            # Scoring a prompt takes many programs, which must not queue up behind a forward pass.
            await asyncio.to_thread(hidden.block_until_ready)
            outputs.prompt_scores = [self._score_prompt(row, hidden, batch) for row in scored]
        if self.device.checks_chunks and not all(row.has_output for row in step.rows):
            # No logits would show a NaN in a chunk that samples nothing.
            outputs.is_finite = self.device.run(ProgramKey("check", batch.token_bucket), hidden)
        if each:
            indices = pad_rows([sample.token_index for sample in each], samples.places, samples.num_places)
            outputs.logits = self._logits(hidden, batch, bucket, indices)
        return outputs

    def _logits(self, hidden: jax.Array, batch: InputBatch, bucket: int, indices: Int32Array) -> jax.Array:
        """Queue the logits of the tokens at `indices`, with the program of token bucket `bucket`."""
        if bucket < batch.token_bucket:
            smaller = buckets.smaller_buckets(self.capacity, batch.token_bucket)
            selected, indices = buckets.select_inputs(indices, self.capacity.num_dp_ranks, smaller[-1])
            by_bucket = self.device.run(ProgramKey("select", batch.token_bucket), hidden, selected)
            hidden = by_bucket[smaller.index(bucket)]
        return self.device.run_on_weights(ProgramKey("logits", bucket), hidden, indices)

    def _score_prompt(self, row: Row, hidden: jax.Array, batch: InputBatch) -> PromptScores:
        """Score each prompt token that follows one of the row's, a sample bucket at a time."""
        sequence, capacity = sampled(row.sequence), self.capacity
        num_alternatives, offset = sequence.params.prompt_logprobs, batch.offsets[sequence]
        targets = sequence.token_ids[row.start + 1 : min(row.end + 1, sequence.num_prompt_tokens)].tolist()
        pieces, most = [], capacity.sample_bucket(batch.token_bucket)
        for first in range(0, len(targets), most):
            piece = targets[first : first + most]
            bucket = buckets.logits_bucket(capacity, batch.token_bucket, len(piece))
            rows = capacity.sample_bucket(bucket)
            size = capacity.num_dp_ranks * rows
            places = range(sequence.dp_rank * rows, sequence.dp_rank * rows + len(piece))
            token_indices = pad_rows(range(offset + first, offset + first + len(piece)), places, size)
            scores = self.device.run(
                ProgramKey("score", rows),
                self._logits(hidden, batch, bucket, token_indices),
                pad_rows(piece, places, size),
                pad_rows([num_alternatives] * len(piece), places, size),
                inputs.listed_ids_input(size),
            )
            pieces.append((scores, places))
        return PromptScores(sequence.id, row.start + 1, num_alternatives, pieces)


@dataclass(slots=True, kw_only=True)
class _PendingSamples(SampledOutputs):
    """A step whose logits are queued, and whose sampling may have to wait for masks."""

    head: SampleHead
    logits: jax.Array | None = None

    def finish(self, masks: worker_pb2.Masks | None) -> None:
        """Queue the sampler, and any logprobs of what it samples."""
        logits, self.logits = self.logits, None  # They are large, and must not outlast the sampler.
        head, samples = self.head, self.samples
        run, bucket = head.device.run, samples.bucket
        bitmasks = head.free_bitmasks[bucket]
        if masks is not None:
            bitmasks, samples = inputs.bitmasks_input(
                masks, self.step.rows, samples, head.capacity.mask_words
            )
        if logits is None:
            return
        sequences = [sample.sequence for sample in samples.each]
        wants_scores = any(sequence.logprobs is not None for sequence in sequences)
        scored = logits
        if wants_scores and self.config.is_processed:  # Before the sampler, which counts its tokens.
            options = inputs.options_input(samples)
            scored = run(ProgramKey("process", bucket), logits, bitmasks, options, head.state)
        common = logits, bitmasks, head.last_tokens
        if any(sequence.needs_full_sampler for sequence in sequences):
            self.tokens, head.last_tokens, head.state = run(
                ProgramKey("full", bucket), *common, inputs.options_input(samples), head.state
            )
        else:
            self.tokens, head.last_tokens = run(
                ProgramKey("greedy", bucket), *common, inputs.greedy_input(samples)
            )
        if wants_scores:
            self.scores = run(ProgramKey("score", bucket), scored, self.tokens, *inputs.score_inputs(samples))
