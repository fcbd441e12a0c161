"""Which weights one connected worker uses and has staged, and the messages that change that."""

import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, Self

from tercet.v1 import worker_pb2
from tercet_scheduler.core.step import ProtocolError
from tercet_scheduler.engine.interface import EngineRequest
from tercet_scheduler.errors import Reason, RequestError, bad_field, quoted

_RETRY_SECONDS = 10.0


class Weights(NamedTuple):
    """One version of the weights. Those of --model have only a fingerprint."""

    fingerprint: str
    path: str = ""  # Within --weights-dir.
    label: str = ""
    updated_at_ns: int = 0

    @classmethod
    def of(cls, info: worker_pb2.WorkerInfo) -> Self:
        update = info.last_update
        return cls(info.weights_fingerprint, update.path, update.label, update.unix_time_ns)

    @property
    def version(self) -> str:
        return f"{self.label}@{self.fingerprint}" if self.label else self.fingerprint

    def check(self, request: EngineRequest, *, may_change: bool) -> None:
        """Refuse a request for other weights. A label is no part of the comparison, as one may be reused."""
        if not (asked := request.weight_version):
            if may_change and request.resumed_field:
                raise bad_field(
                    "weight_version", "must be that of the reply being resumed, as this cell's can change"
                )
        elif asked.rpartition("@")[2] != self.fingerprint:
            message = f"weight_version is {quoted(asked)}, but the cell's weights are {self.version}"
            raise RequestError(Reason.INVALID, message, "weight_version", "weights_changed")


@dataclass(eq=False)
class Source:
    """A folder to load. Each update has its own, since a trainer may save to one path again and again."""

    path: str


class WeightLink:
    def __init__(self, weights: Weights, wake: Callable[[], None]) -> None:
        self.weights = weights
        self.is_serving = False  # It has joined the cell, and gets work.
        self.outbox: deque[worker_pb2.StepRequest] = deque()  # To be sent before any further plan.
        self.source: Source | None = None  # What it was last told to stage.
        self.answer: worker_pb2.WeightsStaged | None = None
        self.wake = wake
        self._load_id = 0
        self._holds_staged = False
        self._answered_at = 0.0

    @property
    def may_retry(self) -> bool:
        """Whether a load failed a while ago. Its folder may be there by now, or its memory free."""
        has_failed = self.answer is not None and bool(self.answer.error)
        return has_failed and time.monotonic() - self._answered_at >= _RETRY_SECONDS

    def stage(self, source: Source) -> None:
        self._load_id += 1
        self.source, self.answer, self._holds_staged = source, None, True
        stage = worker_pb2.StageWeights(load_id=self._load_id, path=source.path)
        self._send(worker_pb2.StepRequest(stage_weights=stage))

    def receive(self, answer: worker_pb2.WeightsStaged) -> bool:
        """Take an answer. Return False if a later message has made it moot."""
        if not 0 < answer.load_id <= self._load_id:
            raise ProtocolError(f"it answered for the load {answer.load_id} of weights out of turn")
        if is_due := answer.load_id == self._load_id and self._holds_staged:
            self.answer, self._answered_at = answer, time.monotonic()
        return is_due

    def has_staged(self, fingerprint: str) -> bool:
        answer = self.answer
        return (
            self._holds_staged
            and answer is not None
            and not answer.error
            and answer.fingerprint == fingerprint
        )

    def switch(self, weights: Weights) -> None:
        self.weights, self._holds_staged = weights, False
        update = worker_pb2.WeightUpdate(
            path=weights.path, label=weights.label, unix_time_ns=weights.updated_at_ns
        )
        switch = worker_pb2.SwitchWeights(fingerprint=weights.fingerprint, update=update)
        self._send(worker_pb2.StepRequest(switch_weights=switch))

    def drop(self) -> None:
        if self._holds_staged:
            self._holds_staged = False
            self._send(worker_pb2.StepRequest(drop_weights=worker_pb2.DropWeights()))

    def _send(self, request: worker_pb2.StepRequest) -> None:
        self.outbox.append(request)
        self.wake()
