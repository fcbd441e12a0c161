"""What `LLM` returns, with the names and shapes of vLLM's results."""

from dataclasses import dataclass
from typing import Self

from tercet.lora.request import LoRARequest
from tercet.v1 import inference_pb2 as pb


@dataclass(slots=True)
class Logprob:
    logprob: float
    rank: int | None = None  # 1 for the likeliest token.
    decoded_token: str | None = None


@dataclass
class CompletionOutput:
    """One of a prompt's `n` continuations."""

    index: int
    text: str
    token_ids: list[int]
    cumulative_logprob: float | None
    logprobs: list[dict[int, Logprob]] | None  # At each position, the sampled token and then the likeliest.
    finish_reason: str | None = None
    stop_reason: int | str | None = None  # The request's own stop token or stop string, if one ended it.
    lora_request: LoRARequest | None = None

    @classmethod
    def from_choice(cls, choice: pb.Choice, lora_request: LoRARequest | None) -> Self:
        reason = pb.FinishReason.Name(choice.finish_reason).removeprefix("FINISH_REASON_").lower()
        stop_field = choice.WhichOneof("stop_reason")
        return cls(
            index=choice.index,
            text=choice.text,
            token_ids=list(choice.token_ids),
            cumulative_logprob=sum(each.logprob for each in choice.logprobs) if choice.logprobs else None,
            logprobs=[_by_token_id(each) for each in choice.logprobs] or None,
            finish_reason="stop" if reason == "tool_calls" else reason,
            stop_reason=getattr(choice, stop_field) if stop_field else None,
            lora_request=lora_request,
        )

    def finished(self) -> bool:
        return self.finish_reason is not None


@dataclass
class RequestOutput:
    """The result of one prompt."""

    request_id: str
    prompt: str | None
    prompt_token_ids: list[int]
    prompt_logprobs: list[dict[int, Logprob] | None] | None  # The first is None, since nothing predicts it.
    outputs: list[CompletionOutput]
    finished: bool = True
    metrics: None = None
    lora_request: LoRARequest | None = None
    num_cached_tokens: int | None = None
    seed: int | None = None  # With the same prompt and parameters, it gives these tokens again.

    @classmethod
    def from_reply(
        cls, reply: pb.GenerateResponse, prompt: str | None, lora_request: LoRARequest | None
    ) -> Self:
        first = reply.choices[0]
        scores = [_by_token_id(each) if each.HasField("logprob") else None for each in first.prompt_logprobs]
        return cls(
            request_id=reply.request_id,
            prompt=prompt,
            prompt_token_ids=list(first.prompt_token_ids),
            prompt_logprobs=scores or None,
            outputs=[CompletionOutput.from_choice(choice, lora_request) for choice in reply.choices],
            lora_request=lora_request,
            num_cached_tokens=reply.usage.cached_tokens,
            seed=reply.seed,
        )


@dataclass
class EmbeddingOutput:
    embedding: list[float]

    @property
    def hidden_size(self) -> int:
        return len(self.embedding)


@dataclass
class ClassificationOutput:
    probs: list[float]

    @property
    def num_classes(self) -> int:
        return len(self.probs)


@dataclass
class ScoringOutput:
    score: float


@dataclass
class PoolingRequestOutput[O]:
    """The result of one input to a pooling model."""

    request_id: str
    outputs: O
    finished: bool = True


class EmbeddingRequestOutput(PoolingRequestOutput[EmbeddingOutput]):
    pass


class ClassificationRequestOutput(PoolingRequestOutput[ClassificationOutput]):
    pass


class ScoringRequestOutput(PoolingRequestOutput[ScoringOutput]):
    pass


def _by_token_id(position: pb.TokenLogprob) -> dict[int, Logprob]:
    found: dict[int, Logprob] = {}
    for token in (position, *position.top):
        found.setdefault(token.token_id, Logprob(token.logprob, token.rank or None, token.text))
    return found
