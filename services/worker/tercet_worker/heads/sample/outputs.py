"""Waits for the samplers' outputs, and turns them into a step's Result."""

import itertools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import jax
import numpy as np

from tercet.v1 import worker_pb2
from tercet_kernels.sampling import NO_TOKEN, NOT_FINITE, TokenScores
from tercet_kernels.sampling.rows import LOGIT_LIMIT
from tercet_runtime.execution.packing import Int32Array
from tercet_worker.heads.sample.inputs import Samples
from tercet_worker.heads.sample.params import sampled
from tercet_worker.input_batch import InputBatch
from tercet_worker.logprobs_config import LogprobsConfig
from tercet_worker.sequences import Step
from tercet_worker.step_output import StepOutput, new_response

FILLER_TOKEN = 0  # Takes the place of a token that could not be sampled, in its sequence and in the result.


class PromptScores(NamedTuple):
    """Consecutive prompt tokens of one sequence, scored a sample bucket at a time."""

    sequence_id: int
    first_position: int
    num_alternatives: int
    pieces: list[tuple[TokenScores, range]]  # Each with those of its rows that are not padding.


@dataclass(slots=True)
class SampledOutputs:
    """Arrays that the device may still be computing."""

    step: Step
    hidden: jax.Array
    batch: InputBatch
    samples: Samples  # Their `places` are rows of `tokens` and `scores`.
    config: LogprobsConfig
    prompt_scores: list[PromptScores] = field(default_factory=list)
    tokens: jax.Array | None = None
    scores: TokenScores | None = None
    is_finite: jax.Array | None = None  # For each row of `hidden`, if it was checked.

    def collect(self) -> StepOutput:
        rows = self.step.rows
        bounds = list(itertools.accumulate((row.has_output + len(row.drafts) for row in rows), initial=0))
        tokens = self._wait_for_tokens()
        kept, response = keep_tokens(
            self.step, (tokens[first:end] for first, end in itertools.pairwise(bounds))
        )
        result = response.result
        if self.scores is not None:
            scores = _fetch(self.scores, self.samples.places)
            if self.config.is_processed:  # The device holds a dropped token at the limit, so as to rank it.
                is_dropped = scores.top_logprobs < -LOGIT_LIMIT / 2
                scores = scores._replace(top_logprobs=np.where(is_dropped, -np.inf, scores.top_logprobs))  # type: ignore[arg-type]
            self._add_logprobs(result, scores, bounds)
        for sequence_id in self._add_prompt_logprobs(result):
            _fail(result, list(result.sequence_ids).index(sequence_id), num_good_tokens=0)
        if self.is_finite is not None:
            self._fail_bad_chunks(result, np.asarray(self.is_finite))
        return StepOutput(self.step, kept, response, (self.hidden, self.batch))

    def _wait_for_tokens(self) -> list[int]:
        if self.tokens is None:
            self.hidden.block_until_ready()
            return []
        return np.asarray(self.tokens)[self.samples.places].tolist()

    def _add_logprobs(self, result: worker_pb2.Result, scores: TokenScores, bounds: list[int]) -> None:
        for row, first, count in zip(self.step.rows, bounds, result.num_sampled, strict=False):
            if count and (num_alternatives := sampled(row.sequence).logprobs) is not None:
                entry = result.logprobs.add(sequence_id=row.sequence.id, first_position=row.end)
                _fill(entry, scores, slice(first, first + count), num_alternatives)

    def _add_prompt_logprobs(self, result: worker_pb2.Result) -> list[int]:
        """Returns the ids of the sequences whose logits were not finite for one of these tokens."""
        failed = []
        for prompt in self.prompt_scores:
            entry = result.prompt_logprobs.add(
                sequence_id=prompt.sequence_id, first_position=prompt.first_position
            )
            scores = jax.tree.map(
                lambda *pieces: np.concatenate(pieces), *itertools.starmap(_fetch, prompt.pieces)
            )
            _fill(entry, scores, slice(None), prompt.num_alternatives)
            if np.isnan(scores.logprobs).any():
                failed.append(prompt.sequence_id)
        return failed

    def _fail_bad_chunks(self, result: worker_pb2.Result, is_finite: Int32Array) -> None:
        """A NaN in a chunk's keys or values reaches the hidden state of its last token."""
        for index, row in enumerate(self.step.rows):
            if not row.has_output and not is_finite[self.batch.first_token(row) + row.num_tokens - 1]:
                _fail(result, index, num_good_tokens=0)


def keep_tokens(step: Step, samples: Iterable[list[int]]) -> tuple[list[list[int]], worker_pb2.StepResponse]:
    """Return the samples that each row keeps, of drafts or a burst, and the result without logprobs."""
    kept = [[token for token in own if token != NO_TOKEN] for own in samples]
    failed = {index: own.index(NOT_FINITE) for index, own in enumerate(kept) if NOT_FINITE in own}
    for index in failed:
        kept[index] = [FILLER_TOKEN if token == NOT_FINITE else token for token in kept[index]]
    response = new_response(step, kept)
    for index, num_good_tokens in failed.items():
        _fail(response.result, index, num_good_tokens=num_good_tokens)
    return kept, response


def _fail(result: worker_pb2.Result, row: int, *, num_good_tokens: int) -> None:
    if all(each.row != row for each in result.failed_rows):
        result.failed_rows.add(row=row, num_good_tokens=num_good_tokens)


def _fetch(scores: TokenScores, rows: Sequence[int]) -> TokenScores:
    return jax.tree.map(lambda each: each[rows], jax.device_get(scores))


def _fill(entry: worker_pb2.Logprobs, scores: TokenScores, rows: slice, num_alternatives: int) -> None:
    entry.logprobs.extend(scores.logprobs[rows].tolist())
    entry.ranks.extend(scores.ranks[rows].tolist())
    entry.top_token_ids.extend(scores.top_token_ids[rows, :num_alternatives].ravel().tolist())
    entry.top_logprobs.extend(scores.top_logprobs[rows, :num_alternatives].ravel().tolist())
