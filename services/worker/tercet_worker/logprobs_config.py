"""What a worker's logprobs hold: --logprobs-mode and --max-logprobs."""

from dataclasses import dataclass
from typing import Self

from tercet_common.protocol import DEFAULT_MAX_LOGPROBS
from tercet_common.settings import WorkerSettings


@dataclass(frozen=True)
class LogprobsConfig:
    mode: str = "raw_logprobs"
    max_alternatives: int = DEFAULT_MAX_LOGPROBS

    @classmethod
    def of(cls, settings: WorkerSettings, vocab_size: int) -> Self:
        most = vocab_size if settings.max_logprobs == -1 else min(settings.max_logprobs, vocab_size)
        return cls(settings.logprobs_mode, most)

    @property
    def is_processed(self) -> bool:
        return self.mode.startswith("processed_")

    @property
    def as_logits(self) -> bool:
        return self.mode.endswith("_logits")
