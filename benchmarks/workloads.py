"""The workloads, and the random prompts that they are made of."""

import random
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

from tokenizers import Tokenizer

_WARM_UP_OUTPUT_TOKENS = 8


@dataclass(frozen=True)
class Workload:
    name: str
    streams: int
    prompt_tokens: int
    output_tokens: int
    # Come before each stream's own prompt tokens, and have been seen by the server.
    shared_tokens: int = 0
    counts: Literal["output", "prompt"] = "output"

    @property
    def counted_tokens(self) -> int:
        return self.streams * (self.output_tokens if self.counts == "output" else self.prompt_tokens)

    def warm_up(self) -> "Workload":
        return replace(self, shared_tokens=0, output_tokens=min(self.output_tokens, _WARM_UP_OUTPUT_TOKENS))


SOLO = Workload("solo", streams=1, prompt_tokens=128, output_tokens=128)
BATCH = Workload("batch", streams=16, prompt_tokens=128, output_tokens=64)
PREFILL = Workload("prefill", streams=1, prompt_tokens=1024, output_tokens=1, counts="prompt")
PREFIX = Workload("prefix", streams=16, prompt_tokens=32, output_tokens=32, shared_tokens=1024)
WORKLOADS = {workload.name: workload for workload in (SOLO, BATCH, PREFILL, PREFIX)}


@dataclass(frozen=True)
class Round:
    """One draw of a workload. Each prompt begins with `shared`."""

    workload: Workload
    shared: list[int]
    prompts: list[list[int]]


def draw_round(workload: Workload, vocabulary: Sequence[int]) -> Round:
    """Unseeded, since a second run against the same servers must not find its prompts cached."""
    shared = random.choices(vocabulary, k=workload.shared_tokens)
    prompts = [shared + random.choices(vocabulary, k=workload.prompt_tokens) for _ in range(workload.streams)]
    return Round(workload, shared, prompts)


def read_vocabulary(model_folder: Path) -> list[int]:
    """The ids of the model's ordinary tokens, with no special ones."""
    tokenizer = Tokenizer.from_file(str(model_folder / "tokenizer.json"))
    return sorted(set(tokenizer.get_vocab().values()) - tokenizer.get_added_tokens_decoder().keys())
