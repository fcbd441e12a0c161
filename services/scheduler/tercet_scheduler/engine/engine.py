"""Feeds requests and workers' messages to the core, and yields the messages to send to each worker."""

import asyncio
import contextlib
import logging
import time
from collections import deque
from collections.abc import AsyncIterator, Callable, Sequence
from dataclasses import dataclass, field, replace

from tercet.v1 import worker_pb2
from tercet_common.settings import SchedulerSettings
from tercet_scheduler.core.cell import Cell
from tercet_scheduler.core.encoder.image_loads import DropImage, LoadImage
from tercet_scheduler.core.heads import Head
from tercet_scheduler.core.kv_transfers import Offer, Pull, TransferCommand
from tercet_scheduler.core.lora_adapter import Adapter
from tercet_scheduler.core.step import ProtocolError, StepPlan
from tercet_scheduler.core.tiers.saves import SaveCommand
from tercet_scheduler.core.worker_capacity import WorkerCapacity
from tercet_scheduler.engine import step_messages
from tercet_scheduler.engine.grammar_masks import GrammarMasks
from tercet_scheduler.engine.interface import EngineRequest, OnOutput, ServedModel, UpdateResult
from tercet_scheduler.engine.outlet import Outlet
from tercet_scheduler.engine.prompt_inputs import check_processor, read_inputs, warn_of_slow_views
from tercet_scheduler.engine.request_gate import Changes, RequestGate
from tercet_scheduler.engine.request_tracker import RequestTracker
from tercet_scheduler.engine.timers import Timers
from tercet_scheduler.engine.weights.link import WeightLink
from tercet_scheduler.engine.weights.updates import WeightUpdates
from tercet_scheduler.engine.worker_registry import WorkerRegistry
from tercet_scheduler.errors import Reason, RequestError, interrupted
from tercet_scheduler.sequence_quota import SequenceQuota

logger = logging.getLogger(__name__)

# A worker times out its own KV pull and reports it. The longer lease covers a worker that does not.
_LEASE_TIMEOUTS = 2

_WHY_NOT_FINITE = "its weights or adapter may be damaged, or its activations may overflow their dtype"


@dataclass
class _Stream:
    """The state of one worker's step stream."""

    num_drafters: int  # Those that its sequences may be assigned.
    wakeup: asyncio.Event
    weights: WeightLink
    unmasked_step_ids: set[int] = field(default_factory=set)
    # The drafts of the oldest step in flight, from their report until the step's result.
    drafts: dict[int, list[int]] | None = None
    own_pull_ids: set[int] = field(default_factory=set)  # The unanswered pulls from its own tiers.
    sent_at: deque[float] = field(default_factory=deque)  # For each step in flight.
    answered_at: float = 0

    def time_step(self) -> float:
        """Return how long the step that was just answered took, from when the worker could begin it."""
        began = max(self.sent_at.popleft() if self.sent_at else 0, self.answered_at)
        self.answered_at = time.monotonic()
        return self.answered_at - began

    def needs_masks_for(self, oldest: StepPlan) -> bool:
        """Whether a step's masks are due. They depend on the previous step's tokens and on any drafts."""
        if oldest.step_id not in self.unmasked_step_ids:
            return False
        return self.drafts is not None or oldest.lookahead is None


def _check_head(request: EngineRequest, model: ServedModel) -> None:
    if request.head_kind != model.head_kind:
        message = f"this request needs a model with a {request.head_kind!r} head, not {model.head_kind!r}"
        raise RequestError(Reason.INVALID, message)


def _check_head_params(request: EngineRequest, head: Head) -> None:
    try:
        head.check_params(request.head_params, len(request.prompt_token_ids))
    except ValueError as error:
        raise RequestError(Reason.INVALID, str(error)) from None


class Engine:
    """Implements `EngineClient` for the frontend. Each worker's connection drives the rest."""

    def __init__(
        self,
        cell: Cell,
        workers: WorkerRegistry,
        grammars: GrammarMasks,
        find_adapter: Callable[[str], Adapter],
        settings: SchedulerSettings,
    ) -> None:
        self._cell = cell
        self._workers = workers
        self._grammars = grammars
        self._find_adapter = find_adapter
        self._changes = Changes()
        self._requests = RequestTracker(cell, settings.worker_wait_timeout, self._changes.notify)
        self.gate = RequestGate()
        self.weights = WeightUpdates(workers, self._requests, self.gate, self._changes, self._dismiss)
        self._streams: dict[str, _Stream] = {}
        self._has_adapters = bool(settings.lora_modules or settings.lora_dir)
        self._processor_options = settings.mm_processor_kwargs
        self._has_prefix_cache = settings.enable_prefix_caching
        self._transfer_timeout = settings.transfer_timeout
        self._leases = Timers(_LEASE_TIMEOUTS * settings.transfer_timeout, self._expire_lease)

    def connect(self, on_output: OnOutput) -> None:
        self._requests.send = on_output

    def enforce(self, quota: SequenceQuota) -> None:
        """Refuse requests past the quota, which none of several fronts can do exactly."""
        self._requests.quota = quota

    def served_model(self) -> ServedModel:
        return self._workers.served_model()

    async def add_requests(self, requests: Sequence[EngineRequest], outlet: Outlet | None = None) -> str:
        with self._requests.places_for(requests):
            return await self._add_requests(requests, outlet)

    async def _add_requests(self, requests: Sequence[EngineRequest], outlet: Outlet | None) -> str:
        for request in requests:
            _check_head(request, self.served_model())
            _check_head_params(request, self._requests.head)
        adapters = {each.lora_name: self._find_adapter(each.lora_name) for each in requests if each.lora_name}
        matchers = await self._grammars.matchers(requests, self.served_model().vocab_size)
        await self.gate.admit()
        requests = [self._on_current_weights(each) for each in requests]
        for request, own in zip(requests, read_inputs(requests, self.served_model()), strict=True):
            if not request.check_only:
                adapter, matcher = adapters.get(request.lora_name), matchers.get(request.request_id)
                self._requests.add(request, own, adapter, matcher, outlet)
        self._wake()
        return self.weights.current.version

    def abort(self, request_id: int) -> None:
        self._requests.abort(request_id)
        self._wake()

    def abort_all_of(self, outlet: Outlet) -> None:
        self._requests.abort_all_of(outlet)
        self._wake()

    def fail_all(self, error: RequestError) -> None:
        self._requests.fail_all(error)
        self._wake()

    async def update_weights(self, path: str, label: str, *, aborts_requests: bool) -> UpdateResult:
        return await self.weights.update(path, label, aborts_requests=aborts_requests)

    async def pause(self, *, aborts_requests: bool) -> None:
        self.gate.set_paused(True)
        if aborts_requests:
            self.fail_all(interrupted())
        await self._changes.until(lambda: self._requests.is_empty or not self.gate.is_paused)

    async def resume(self) -> None:
        self.gate.set_paused(False)
        self._changes.notify()

    async def reset_prefix_cache(self) -> None:
        """Return once the workers' tiers would remember it after a kill, or a disk is taking too long."""
        epoch = self.gate.cache_epoch
        epoch.reset()
        for stream in self._streams.values():
            stream.wakeup.set()
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(
                self._changes.until(lambda: not epoch.lagging_workers), self._transfer_timeout
            )
        for worker in epoch.lagging_workers:
            logger.warning("worker %s has not yet written the reset of the prefix cache to its disk", worker)

    def read_handshake(self, info: worker_pb2.WorkerInfo) -> WorkerCapacity:
        """Raise a ProtocolError for a worker that this scheduler cannot use, whatever the others are."""
        capacity = step_messages.decode_capacity(
            info, has_drafters=self._num_drafters(info) > 0, has_adapters=self._has_adapters
        )
        check_processor(info, self._processor_options)
        return capacity

    def _num_drafters(self, info: worker_pb2.WorkerInfo) -> int:
        return 1 if info.draft_limits.has_own_drafter else len(self._workers.shared_drafters)

    def attach(self, worker: str, info: worker_pb2.WorkerInfo, capacity: WorkerCapacity) -> None:
        num_drafters = self._num_drafters(info)
        self._workers.join(worker, info, capacity.kv_cache_tokens)
        warn_of_slow_views(step_messages.decode_tower(info), capacity.max_num_batched_tokens)
        if info.tiers and not self._has_prefix_cache:
            logger.warning("worker %s has KV tiers, which stay empty with --no-enable-prefix-caching", worker)
        self._requests.head = capacity.head
        wakeup = asyncio.Event()
        self._streams[worker] = _Stream(num_drafters, wakeup, self.weights.join(worker, info, wakeup.set))
        self.gate.cache_epoch.join(worker, info)
        self._cell.add_worker(worker, capacity)
        self._requests.update_wait_timers()
        self._wake()

    def detach(self, worker: str, reason: str, *, may_be_starting: bool) -> None:
        """Remove a worker whose stream has ended or could not be opened, and reroute its sequences."""
        self.gate.cache_epoch.leave(worker)
        self.weights.leave(worker)
        scheduler = self._cell.workers.get(worker)
        expected = may_be_starting if scheduler is None else scheduler.is_draining and scheduler.is_empty
        self._workers.mark_disconnected(worker, reason, expected=expected)
        if scheduler is None:
            return
        del self._streams[worker]
        for sequence in self._cell.remove_worker(worker):
            message = (
                f"{sequence.crashes.total} workers were lost while running this request, so it was given up"
            )
            logger.warning("sequence %d: %s", sequence.id, message)
            self._requests.fail(sequence.id, RequestError(Reason.ABORTED, message))
        self._requests.update_wait_timers()
        self._wake()

    async def outgoing(self, worker: str) -> AsyncIterator[worker_pb2.StepRequest]:
        """Yield the messages for an attached worker, until it has drained."""
        scheduler, stream = self._cell.workers[worker], self._streams[worker]
        while True:
            if stream.weights.outbox:
                yield stream.weights.outbox.popleft()
                continue
            if open_tiers := self.gate.cache_epoch.take_message(worker):
                yield open_tiers
                continue
            if (oldest := scheduler.oldest_plan) and stream.needs_masks_for(oldest):
                stream.unmasked_step_ids.remove(oldest.step_id)
                yield await self._make_masks(oldest, stream.drafts or {})
                continue
            command = self._cell.next_command(worker)
            self._wake()
            if isinstance(command, StepPlan):
                plan = self._encode_plan(command, stream)  # Now: state changes while we yield.
                for request in step_messages.encode_fills(command.lora_fills):
                    yield request
                yield plan
            elif isinstance(command, LoadImage | DropImage):
                yield step_messages.encode_image_command(command)
            elif command is not None:
                self._start_timer(command, stream)
                yield step_messages.encode_transfer(command, self._transfer_timeout)
            elif self._cell.has_drained(worker):
                return
            else:
                stream.wakeup.clear()
                await stream.wakeup.wait()

    def receive(self, worker: str, response: worker_pb2.StepResponse) -> None:
        """Apply a worker's message. An unexpected one raises a ProtocolError and changes no sequence."""
        match response.WhichOneof("body"):
            case "weights_staged":
                self.weights.receive(worker, response.weights_staged)
            case body if worker not in self._streams:  # It is still catching up with the cell's weights.
                if body != "heartbeat" or response.heartbeat.draining:
                    raise ProtocolError(
                        "it is stopping" if body == "heartbeat" else f"it sent {body} out of turn"
                    )
                self.weights.retry_if_due(worker)
            case "result":
                self._receive_result(worker, response.result)
            case "drafts":
                plan, stream = self._cell.workers[worker].oldest_plan, self._streams[worker]
                stream.drafts = step_messages.decode_drafts(
                    response.drafts, plan, self.served_model().vocab_size
                )
                stream.wakeup.set()
            case "offered":
                self._receive_offered(worker, response.offered)
            case "pulled":
                self._receive_pulled(worker, response.pulled)
            case "saved":
                self._cell.saved(worker, response.saved.transfer_id, succeeded=not response.saved.error)
                if response.saved.error:
                    logger.warning("worker %s could not save KV blocks: %r", worker, response.saved.error)
            case "tier_report":
                self._receive_tier_report(worker, response.tier_report)
            case "image_loaded":
                self._receive_image_loaded(worker, response.image_loaded)
            case "heartbeat":
                self._workers.record_heartbeat(worker, response.heartbeat)
                if response.heartbeat.draining and not self._cell.workers[worker].is_draining:
                    logger.info("worker %s is draining", worker)
                    self._cell.drain_worker(worker)
            case body:
                raise ProtocolError(f"it sent {body} out of turn")
        self._wake()

    def _on_current_weights(self, request: EngineRequest) -> EngineRequest:
        weights = self.weights.current
        weights.check(request, may_change=self.served_model().takes_new_weights)
        return replace(request, cache_salt=self.gate.cache_salt(weights, request.cache_salt))

    def _dismiss(self, worker: str) -> None:
        self._cell.drain_worker(worker)
        self._wake()

    def _receive_result(self, worker: str, result: worker_pb2.Result) -> None:
        decoded = step_messages.decode_result(result, self._workers.served_model().vocab_size)
        scores = {entry.sequence_id: step_messages.decode_scores(entry) for entry in result.logprobs}
        prompt_scores = {
            entry.sequence_id: (entry.first_position, step_messages.decode_scores(entry))
            for entry in result.prompt_logprobs
        }
        self._workers.record_result(worker, result)
        advanced = self._cell.apply(worker, decoded, self._streams[worker].time_step())
        self._streams[worker].drafts = None
        self._requests.advance(advanced, scores, prompt_scores)
        if decoded.failed_rows:
            for sequence in advanced:
                if sequence.has_failed:
                    message = f"{sequence.head.not_finite}; {_WHY_NOT_FINITE}"
                    logger.warning("sequence %d, on worker %s: %s", sequence.id, worker, message)
                    self._requests.fail(sequence.id, RequestError(Reason.ABORTED, message))

    def _receive_image_loaded(self, worker: str, loaded: worker_pb2.ImageLoaded) -> None:
        ended = self._cell.image_loaded(worker, loaded.image_id, succeeded=not loaded.error)
        for sequence, image in ended.items():
            message = f"image {image.number} of the prompt {loaded.error}"
            self._requests.fail(sequence.id, RequestError(Reason.INVALID, message))

    def _receive_offered(self, worker: str, offered: worker_pb2.Offered) -> None:
        seconds = step_messages.decode_seconds(offered)
        if self._cell.offered(worker, offered.transfer_id, offered.address, seconds) and not offered.address:
            logger.warning("worker %s could not offer KV blocks: %r", worker, offered.error)

    def _receive_pulled(self, worker: str, pulled: worker_pb2.Pulled) -> None:
        seconds, own_pulls = step_messages.decode_seconds(pulled), self._streams[worker].own_pull_ids
        was_wanted = self._cell.pulled(worker, pulled.transfer_id, seconds, succeeded=not pulled.error)
        leased_seconds = self._leases.stop(pulled.transfer_id)
        if is_own := pulled.transfer_id in own_pulls:
            own_pulls.remove(pulled.transfer_id)
        else:
            self._cell.totals.transfer_seconds += leased_seconds
            self._cell.totals.transferred_bytes += pulled.size_bytes
        if was_wanted and pulled.error:
            logger.warning(
                "worker %s could not %s KV blocks: %r", worker, "restore" if is_own else "pull", pulled.error
            )

    def _receive_tier_report(self, worker: str, report: worker_pb2.TierReport) -> None:
        changes = step_messages.decode_tier_changes(report, self._cell.workers[worker].capacity)
        self._cell.update_tiers(worker, changes, is_listing=report.is_listing)
        if self.gate.cache_epoch.lagging_workers:
            self.gate.cache_epoch.confirm(worker, report.cache_epoch)
            self._changes.notify()

    def _start_timer(self, command: TransferCommand | SaveCommand, stream: _Stream) -> None:
        if isinstance(command, Pull):
            self._leases.start(command.transfer_id)
            if command.hashes:
                stream.own_pull_ids.add(command.transfer_id)
        elif isinstance(command, Offer) and not command.sequence_id:
            seconds = min(command.max_seconds, self._transfer_timeout)
            asyncio.get_running_loop().call_later(seconds, self._expire_offer, command.transfer_id)

    def _expire_offer(self, transfer_id: int) -> None:
        self._cell.expire_offer(transfer_id)
        self._wake()

    def _expire_lease(self, transfer_id: int) -> None:
        self._cell.expire_lease(transfer_id)
        self._wake()

    def _encode_plan(self, plan: StepPlan, stream: _Stream) -> worker_pb2.StepRequest:
        stream.sent_at.append(time.monotonic())
        awaits_masks = bool(self._requests.constrained(plan))
        if awaits_masks:
            stream.unmasked_step_ids.add(plan.step_id)
        return step_messages.encode_plan(
            plan,
            self._requests.head_fields_of,
            awaits_masks=awaits_masks,
            num_drafters=stream.num_drafters,
        )

    async def _make_masks(self, plan: StepPlan, drafts: dict[int, list[int]]) -> worker_pb2.StepRequest:
        masks, failures = await self._grammars.compute(plan.step_id, self._requests.constrained(plan), drafts)
        for sequence_id, error in failures.items():
            self._requests.fail(sequence_id, error)
        return worker_pb2.StepRequest(masks=masks)

    def _wake(self) -> None:
        for worker in self._cell.take_dirty():
            if stream := self._streams.get(worker):
                stream.wakeup.set()
