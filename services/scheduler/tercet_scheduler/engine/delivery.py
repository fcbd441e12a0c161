"""Carries one sequence's results to its job's listener and grammar."""

from tercet.v1 import worker_pb2
from tercet_scheduler.core.sequence import Sequence
from tercet_scheduler.core.step import Advance
from tercet_scheduler.engine.interface import Job, Progress, Score


class Delivery:
    def __init__(self, sequence_id: int, job: Job) -> None:
        self.job = job
        self.sequence = Sequence(
            sequence_id,
            job.prompt,
            resumed=job.resumed,
            max_tokens=job.max_tokens,
            stop_token_ids=job.stop_token_ids,
            priority=job.priority,
            cache_salt=job.cache_salt,
            scores_prompt=job.sampling.HasField("prompt_logprobs"),
        )
        self._prompt_scores: list[Score] = []  # Held until the first token.
        self._num_masked_tokens = self.sequence.num_prompt_tokens  # Touched only by the mask thread.

    def sampling(self) -> worker_pb2.SamplingParams:
        """What a worker is told each time that the sequence is placed. A prompt is scored only once."""
        if self.sequence.num_output_tokens == 0:
            return self.job.sampling
        sampling = worker_pb2.SamplingParams()
        sampling.CopyFrom(self.job.sampling)
        sampling.ClearField("prompt_logprobs")
        return sampling

    def add_prompt_scores(self, first_position: int, scores: list[Score]) -> None:
        # A prefill that was preempted starts over, and so do its scores. Position 0 has none.
        self._prompt_scores[first_position - 1 :] = scores

    def deliver(self, advance: Advance, scores: list[Score]) -> None:
        prompt_scores, self._prompt_scores = self._prompt_scores, []
        self.job.listener.on_progress(
            Progress(
                advance.token_ids,
                scores[: len(advance.token_ids)],  # Drafts can be kept past the token that ends a sequence.
                prompt_scores,
                self.sequence.num_cached_tokens,
                advance.finished,
            )
        )

    def next_masks(self, length: int, drafts: list[int]) -> list[bytes]:
        """The tokens that may follow the first `length`, and then each draft. Runs on the mask thread."""
        assert self.job.constraint is not None
        new_token_ids = self.sequence.token_ids[self._num_masked_tokens : length].tolist()
        self._num_masked_tokens = length
        return self.job.constraint.next_masks(new_token_ids, drafts)
