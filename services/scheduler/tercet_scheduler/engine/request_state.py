"""The engine's state for one request: its sequence, its grammar matcher and the output not yet sent."""

from array import array
from typing import Any, NamedTuple

from tercet.v1 import worker_pb2
from tercet_scheduler.core.heads import Head
from tercet_scheduler.core.lora_adapter import Adapter
from tercet_scheduler.core.phase import Phase
from tercet_scheduler.core.sequence import Sequence
from tercet_scheduler.engine.interface import (
    EngineRequest,
    OnOutput,
    PhaseChange,
    Preemption,
    Score,
    TokenOutput,
)
from tercet_scheduler.engine.outlet import Outlet
from tercet_scheduler.engine.prompt_inputs import PromptInputs
from tercet_scheduler.structured_output.token_rules import Matcher


class _PhaseReporter(NamedTuple):
    """Observes a sequence in the core, and tells its frontend."""

    request_id: int
    send: OnOutput

    def enter(self, phase: Phase, worker: str) -> None:
        self.send(PhaseChange(self.request_id, phase, worker))

    def count_preemption(self) -> None:
        self.send(Preemption(self.request_id))


class RequestState:
    def __init__(
        self,
        request: EngineRequest,
        inputs: PromptInputs,
        sequence_id: int,
        start_tag: int,
        head: Head,
        adapter: Adapter | None,
        matcher: Matcher | None,
        send: OnOutput,
        outlet: Outlet | None,
    ) -> None:
        self.request_id = request.request_id
        self.tenant = request.tenant
        self.send = send
        self.outlet = outlet  # None if its front is in this process.
        self.sequence = Sequence(
            sequence_id,
            request.prompt_token_ids,
            spans=inputs.spans,
            views=inputs.views,
            head=head,
            resumed=request.resumed_token_ids,
            max_tokens=request.max_tokens,
            stop_token_ids=request.stop_token_ids,
            priority=request.priority,
            start_tag=start_tag,
            cache_salt=request.cache_salt,
            client_salt=request.client_salt,
            scores_prompt=request.sampling.HasField("prompt_logprobs"),
            needs_host_per_token=matcher is not None or request.sampling.HasField("logprobs"),
            adapter=adapter,
            observer=_PhaseReporter(request.request_id, send),
            traceparent=request.traceparent,
        )
        self.has_output = False  # A token has been sent.
        self.scores: list[Score] = []  # For the tokens not yet sent.
        self._prompt_scores: list[Score] = []  # Held until the first token.
        self._sampling = request.sampling
        self._head_params = request.head_params
        self._matcher = matcher
        self._num_sent_tokens = len(self.sequence.token_ids)
        self._num_matched_tokens = self._num_sent_tokens  # Only the mask thread touches it from here on.

    def head_fields(self) -> dict[str, Any]:
        """The head's parameters for a worker that admits the sequence. Prompt logprobs are computed once."""
        sampling = self._sampling
        if self.sequence.num_output_tokens:
            sampling = worker_pb2.SamplingParams()
            sampling.CopyFrom(self._sampling)
            sampling.ClearField("prompt_logprobs")
        return {"sampling": sampling, "head_params": self._head_params}

    def add_prompt_scores(self, first_position: int, scores: list[Score]) -> None:
        # A prefill that was preempted starts over, and so do its scores. Position 0 has none.
        self._prompt_scores[first_position - 1 :] = scores

    def take_tokens(self) -> array[int]:
        """Like `take_output`, if there are no scores and the tokens are neither the first nor the last."""
        token_ids = self.sequence.token_ids
        start, self._num_sent_tokens = self._num_sent_tokens, len(token_ids)
        return token_ids[start:]

    def take_output(self) -> TokenOutput | None:
        """Return the tokens that the sequence has gained since the last call, if any."""
        sequence = self.sequence
        token_ids = sequence.token_ids[self._num_sent_tokens :].tolist()
        if not token_ids and sequence.value is None:
            return None
        self.has_output = True
        self._num_sent_tokens += len(token_ids)
        output = TokenOutput(
            self.request_id, token_ids, (), (), sequence.num_cached_tokens, sequence.finished, sequence.value
        )
        if self.scores:  # A worker may accept drafts past the sequence's last token. Drop their scores.
            output.scores, self.scores = self.scores[: len(token_ids)], []
        if self._prompt_scores:
            output.prompt_scores, self._prompt_scores = self._prompt_scores, []
        return output

    def next_masks(self, length: int, drafts: list[int]) -> list[bytes]:
        """Return the masks that follow the first `length` tokens and each draft. Runs on the mask thread."""
        assert self._matcher is not None
        new_token_ids = self.sequence.token_ids[self._num_matched_tokens : length].tolist()
        self._num_matched_tokens = length
        return self._matcher.next_masks(new_token_ids, drafts)
