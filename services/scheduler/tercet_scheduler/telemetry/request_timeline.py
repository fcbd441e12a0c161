"""Records how long one sequence spends queued, in prefill, in KV transfer and in decode."""

import time
from typing import NamedTuple

from tercet_scheduler.core.phase import Phase

_MAX_SPANS = 32  # Later phases, of a sequence that is preempted over and over, count only in the totals.


class PhaseSpan(NamedTuple):
    phase: Phase
    worker: str
    start: float  # By `time.monotonic`.
    end: float


class RequestTimeline:
    def __init__(self) -> None:
        self.seconds = dict.fromkeys(Phase, 0.0)
        self.spans: list[PhaseSpan] = []
        self.workers: dict[str, None] = {}  # In the order in which it reached them.
        self.preemptions = 0
        self.scheduled_at: float | None = None  # When it first left the queue.
        self.first_token_at = 0.0
        self._phase: Phase | None = None
        self._worker = ""
        self._since = 0.0

    def enter(self, phase: Phase, worker: str, at: float | None = None) -> None:
        now = time.monotonic() if at is None else max(at, self._since)
        self.end(now)
        self._phase, self._worker, self._since = phase, worker, now
        if self.scheduled_at is None and phase is not Phase.QUEUE:
            self.scheduled_at = self._since
        if worker:
            self.workers[worker] = None

    def end(self, at: float | None = None) -> None:
        if self._phase is None:
            return
        now = time.monotonic() if at is None else at
        self.seconds[self._phase] += now - self._since
        if len(self.spans) < _MAX_SPANS:
            self.spans.append(PhaseSpan(self._phase, self._worker, self._since, now))
        self._phase = None
