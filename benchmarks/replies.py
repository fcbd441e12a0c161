"""Requests whose replies should never vary, and the form in which those are compared."""

import random
from collections.abc import Sequence
from typing import NamedTuple

from tercet.v1 import inference_pb2 as pb

_OPTIONS: Sequence[dict[str, object]] = (
    {"temperature": 0},
    {"temperature": 0.9, "top_p": 0.9, "repetition_penalty": 1.1, "frequency_penalty": 0.3},
    {"temperature": 0.7, "structured_outputs": pb.StructuredOutputs(regex="[a-z ]+[0-9]{200}")},
    {"temperature": 0.3, "min_p": 0.05, "logit_bias": {1000: 20, 1001: 20}},
)


class RequestShape(NamedTuple):
    prompt_lengths: range
    output_tokens: int
    logprobs: bool  # Only the CPU kernels keep their bits from batch to batch.


class Reply(NamedTuple):
    text: str = ""
    token_ids: tuple[int, ...] = ()
    logprobs: tuple[float, ...] = ()

    @classmethod
    def of(cls, choice: pb.Choice) -> "Reply":
        return cls(choice.text, tuple(choice.token_ids), tuple(entry.logprob for entry in choice.logprobs))

    def plus(self, piece: "Reply") -> "Reply":
        return Reply(self.text + piece.text, self.token_ids + piece.token_ids, self.logprobs + piece.logprobs)


def draw_request(
    number: int, shape: RequestShape, vocabulary: Sequence[int], rng: random.Random
) -> pb.GenerateRequest:
    """The prompt repeats itself, so that there are drafts."""
    length = rng.choice(shape.prompt_lengths)
    token_ids = (rng.choices(vocabulary, k=length // 3 + 1) * 3)[:length]
    return pb.GenerateRequest(
        prompts=[pb.Prompt(token_ids=pb.TokenIds(ids=token_ids))],
        seed=number,
        max_tokens=shape.output_tokens - number,
        ignore_eos=True,
        logprobs=0 if shape.logprobs else None,
        **_OPTIONS[number % len(_OPTIONS)],  # type: ignore[arg-type]
    )
