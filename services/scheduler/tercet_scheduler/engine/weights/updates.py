"""Moves a cell to new weights, all or nothing, and brings workers that join later to the same.

Every serving worker first stages the weights beside its own. Once all agree on their fingerprint, new
requests are held until the open ones have ended. The switch is then one event in the scheduler: each worker
gets its message before any further plan, and one that never receives it never receives such a plan either.
"""

import asyncio
import logging
import time
from collections.abc import AsyncIterator, Callable

from tercet.v1 import inference_pb2 as pb
from tercet.v1 import worker_pb2
from tercet_scheduler.engine.interface import UpdateResult
from tercet_scheduler.engine.request_gate import Changes, RequestGate
from tercet_scheduler.engine.request_tracker import RequestTracker
from tercet_scheduler.engine.weights.link import Source, WeightLink, Weights
from tercet_scheduler.engine.worker_registry import WorkerRegistry
from tercet_scheduler.errors import Reason, RequestError, interrupted, quoted

logger = logging.getLogger(__name__)


class WeightUpdates:
    def __init__(
        self,
        workers: WorkerRegistry,
        requests: RequestTracker,
        gate: RequestGate,
        changes: Changes,
        dismiss: Callable[[str], None],
    ) -> None:
        """`changes` also hears when the last request ends. `dismiss` has an idle worker connect anew."""
        self.current = Weights("")
        self._has_weights = False  # Until the first worker joins.
        self.num_updates = self.num_failures = 0
        self._workers = workers
        self._requests = requests
        self._gate = gate
        self._changes = changes
        self._dismiss = dismiss
        self._links: dict[str, WeightLink] = {}
        self._current_source = Source("")
        self._next_source: Source | None = None  # That of the update in progress.
        self._turn = asyncio.Lock()

    @property
    def state(self) -> pb.WeightUpdateState.ValueType:
        if self._gate.is_holding:
            return pb.WEIGHT_UPDATE_STATE_WAITING
        return pb.WEIGHT_UPDATE_STATE_LOADING if self._next_source else pb.WEIGHT_UPDATE_STATE_IDLE

    async def update(self, path: str, label: str, *, aborts_requests: bool) -> UpdateResult:
        """Updates take turns. One that fails or is cancelled leaves every worker on the current weights."""
        async with self._turn:
            self._next_source = Source(path)
            try:
                return await self._load_and_switch(self._next_source, label, aborts_requests)
            except BaseException as error:
                self.num_failures += 1
                logger.warning("the weights were not updated: %s", str(error) or "the call was cancelled")
                raise
            finally:
                self._next_source = None
                self._steer_all()

    async def catch_up(
        self, worker: str, info: worker_pb2.WorkerInfo
    ) -> AsyncIterator[worker_pb2.StepRequest]:
        """Yield the messages for a worker that has connected, until it has the cell's weights.

        Its `info` then names those.
        """
        if not self._has_weights:
            return
        weights = Weights.of(info)
        self._workers.check(info, any_weights=bool(weights.updated_at_ns or self.current.updated_at_ns))
        if weights.updated_at_ns > self.current.updated_at_ns:
            await self._adopt(worker, weights)
        link = self._links[worker] = WeightLink(weights, self._changes.notify)
        self._steer(link)
        if not self._may_serve(link):
            self._workers.mark_disconnected(worker, "it is loading the cell's weights", expected=True)
        while link.outbox or not self._may_serve(link):
            if link.outbox:
                yield link.outbox.popleft()
            else:
                await self._changes.until(lambda: link.outbox or self._may_serve(link))
        info.weights_fingerprint = link.weights.fingerprint

    def join(self, worker: str, info: worker_pb2.WorkerInfo, wake: Callable[[], None]) -> WeightLink:
        """Note that a worker now gets work. The first sets the cell's weights."""
        if not self._has_weights:
            self._has_weights = True
            self._set_current(Weights.of(info))
        link = self._links.setdefault(worker, WeightLink(Weights.of(info), wake))
        link.is_serving, link.wake = True, wake
        self._steer_all()
        return link

    def leave(self, worker: str) -> None:
        if self._links.pop(worker, None):
            self._changes.notify()

    def receive(self, worker: str, answer: worker_pb2.WeightsStaged) -> None:
        if (link := self._links.get(worker)) is None or not link.receive(answer):
            return
        is_behind = link.weights.fingerprint != self.current.fingerprint
        if (
            is_behind
            and link.source is self._current_source
            and not link.has_staged(self.current.fingerprint)
        ):
            cause = answer.error or f"It has been overwritten, and now holds {answer.fingerprint}."
            reason = (
                f"it cannot load the cell's weights, {self.current.version}, "
                f"from {quoted(self.current.path)}. {cause} It joins at the next update"
            )
            self._workers.mark_disconnected(worker, reason, expected=False)
        self._steer_all()

    def retry_if_due(self, worker: str) -> None:
        """Have a worker that could not load the cell's weights try again."""
        link = self._links.get(worker)
        if link and link.source is self._current_source and link.may_retry:
            link.source = None
            self._steer(link)

    async def _load_and_switch(self, source: Source, label: str, aborts_requests: bool) -> UpdateResult:
        began = time.monotonic()
        self._steer_all()
        await self._changes.until(self._agreed_answer)
        loaded = time.monotonic()
        with self._gate.holding():
            if aborts_requests:
                self._requests.fail_all(interrupted())
            await self._changes.until(lambda: self._agreed_answer() and self._requests.is_empty)
            answer = self._agreed_answer()
            assert answer
            # The clock orders the updates of different schedulers. Within one, they are in order anyway.
            now_ns = max(time.time_ns(), self.current.updated_at_ns + 1)
            weights = Weights(answer.fingerprint, answer.path, label, now_ns)
            source.path = weights.path
            self._set_current(weights, source)
            self._next_source = None
            self._steer_all()
            num_held = self._gate.num_held
        self.num_updates += 1
        logger.info("the cell's weights are now %s, from %r", weights.version, weights.path)
        return UpdateResult(weights.version, num_held, loaded - began, time.monotonic() - loaded)

    def _agreed_answer(self) -> worker_pb2.WeightsStaged | None:
        """Return what the workers have all staged, or None while one is loading. Raise if they cannot agree.

        Those that serve decide. If none does, those that are kept out do, and one that succeeds is enough.
        """
        if not self._links:
            raise RequestError(Reason.UNAVAILABLE, "no worker is connected, so the weights were not updated")
        answers = {worker: link.answer for worker, link in self._links.items() if link.is_serving}
        if not answers:
            every = {worker: link.answer for worker, link in self._links.items()}
            answers = {worker: each for worker, each in every.items() if not (each and each.error)} or every
        for worker, answer in answers.items():
            if answer and answer.error:
                reason = Reason.FORBIDDEN if answer.is_outside else Reason.INVALID
                message = f"worker {worker} cannot use the weights at model_path: {answer.error}"
                raise RequestError(reason, message, "model_path")
        staged = {worker: answer for worker, answer in answers.items() if answer}
        if len({each.fingerprint for each in staged.values()}) > 1:
            found = ", ".join(f"{worker} has {each.fingerprint}" for worker, each in staged.items())
            message = f"the workers found different weights at model_path: {found}"
            raise RequestError(Reason.INVALID, message, "model_path")
        return next(iter(staged.values())) if len(staged) == len(answers) else None

    async def _adopt(self, worker: str, weights: Weights) -> None:
        """Take on a worker's weights, which an earlier scheduler's update made newer than the cell's."""
        async with self._turn:
            if weights.updated_at_ns <= self.current.updated_at_ns:
                return
            logger.info(
                "worker %s has the newer weights %s, which the cell takes on", worker, weights.version
            )
            with self._gate.holding():
                is_same = weights.fingerprint == self.current.fingerprint
                await self._changes.until(lambda: is_same or self._requests.is_empty)
                self._set_current(weights)
                for other, link in list(self._links.items()):
                    if link.is_serving and not is_same:
                        del self._links[other]
                        self._dismiss(other)
                self._steer_all()

    def _set_current(self, weights: Weights, source: Source | None = None) -> None:
        self.current, self._current_source = weights, source or Source(weights.path)
        self._workers.use_weights(weights.fingerprint)

    def _may_serve(self, link: WeightLink) -> bool:
        """During an update a worker joins only an empty cell, since the switch would have to wait for it."""
        if link.weights.fingerprint != self.current.fingerprint:
            return False
        return self._next_source is None or not any(each.is_serving for each in self._links.values())

    def _steer_all(self) -> None:
        for link in self._links.values():
            self._steer(link)
        self._changes.notify()

    def _steer(self, link: WeightLink) -> None:
        """Send a worker what takes it to the next weights during an update, and otherwise to the current."""
        current = self.current
        if self._next_source:
            if link.source is not self._next_source:
                link.stage(self._next_source)
        elif link.source is self._current_source and link.has_staged(current.fingerprint):
            link.switch(current)
        elif link.weights.fingerprint == current.fingerprint:
            link.drop()
        elif link.source is not self._current_source:
            link.stage(self._current_source)
        elif link.answer:
            link.drop()
