"""What a sequence is spending its time on. The core only tells of changes: the clock is its witness's."""

import enum
from typing import Protocol


class Phase(enum.Enum):
    QUEUE = "queue"  # It waits for a place, at first or after a preemption or a lost worker.
    PREFILL = "prefill"  # From getting a place until its next token.
    TRANSFER = "transfer"  # From its last step on one worker until it runs on at another.
    DECODE = "decode"


class Witness(Protocol):
    def enter(self, phase: Phase, worker: str) -> None:
        """`worker` is empty for a phase that is on no worker."""

    def count_preemption(self) -> None: ...
