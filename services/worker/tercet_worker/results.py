"""Waits for a step's outputs and turns them into its Result."""

from dataclasses import dataclass
from typing import NamedTuple

import jax
import numpy as np

from tercet.v1 import worker_pb2
from tercet_kernels.sampling import TokenScores
from tercet_worker import compilations
from tercet_worker.sequences import Step


class PromptScores(NamedTuple):
    """Consecutive prompt tokens of one sequence, scored a row bucket at a time."""

    sequence_id: int
    first_position: int
    num_tokens: int
    num_alternatives: int
    pieces: list[TokenScores]


@dataclass(slots=True)
class StepOutputs:
    """Arrays that the device may still be computing. `tokens` and `scores` have the rows that sample."""

    step: Step
    hidden: jax.Array
    prompt_scores: list[PromptScores]
    tokens: jax.Array | None = None
    scores: TokenScores | None = None

    def collect(self) -> worker_pb2.StepResponse:
        """Blocks until the step has run. It reads nothing that changes, so any thread may call it."""
        rows = self.step.rows
        response = worker_pb2.StepResponse()
        result = response.result
        result.step_id = self.step.id
        result.sequence_ids.extend([row.sequence.id for row in rows])
        result.epochs.extend([row.sequence.epoch for row in rows])
        num_sampled = [int(row.samples) for row in rows]
        result.num_sampled.extend(num_sampled)
        if self.tokens is None:
            self.hidden.block_until_ready()
        else:
            result.token_ids.extend(np.asarray(self.tokens)[: sum(num_sampled)].tolist())
        if self.scores is not None:
            self._add_logprobs(result, jax.device_get(self.scores))
        for prompt in self.prompt_scores:
            entry = result.prompt_logprobs.add(
                sequence_id=prompt.sequence_id, first_position=prompt.first_position
            )
            scores = jax.tree.map(lambda *pieces: np.concatenate(pieces), *prompt.pieces)
            _fill(entry, scores, slice(prompt.num_tokens), prompt.num_alternatives)
        result.compilations = compilations.count()
        return response

    def _add_logprobs(self, result: worker_pb2.Result, scores: TokenScores) -> None:
        for index, row in enumerate(row for row in self.step.rows if row.samples):
            if row.sequence.logprobs is not None:
                entry = result.logprobs.add(sequence_id=row.sequence.id, first_position=row.end)
                _fill(entry, scores, slice(index, index + 1), row.sequence.logprobs)


def _fill(entry: worker_pb2.Logprobs, scores: TokenScores, rows: slice, num_alternatives: int) -> None:
    entry.logprobs.extend(scores.logprobs[rows].tolist())
    entry.ranks.extend(scores.ranks[rows].tolist())
    entry.top_token_ids.extend(scores.top_token_ids[rows, :num_alternatives].ravel().tolist())
    entry.top_logprobs.extend(scores.top_logprobs[rows, :num_alternatives].ravel().tolist())
