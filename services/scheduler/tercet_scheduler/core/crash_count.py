"""Distinguishes a sequence that crashes workers from one that was only there when they crashed.

A sequence is computed alike on every worker, so one that crashes a worker crashes the next at the same token.
"""

from dataclasses import dataclass

MAX_CRASHES_WITHOUT_PROGRESS = 3
MAX_CRASHES = 10  # The limit in all, even with progress in between.


@dataclass(slots=True)
class CrashCount:
    total: int = 0
    without_progress: int = 0  # Workers that crashed on one of its rows or images, since its last token.

    @property
    def is_suspect(self) -> bool:
        """Whether one more crash ends it. A worker runs one suspect at a time, so none is blamed unjustly."""
        return self.without_progress >= MAX_CRASHES_WITHOUT_PROGRESS - 1

    @property
    def are_too_many(self) -> bool:
        return self.without_progress >= MAX_CRASHES_WITHOUT_PROGRESS or self.total >= MAX_CRASHES
