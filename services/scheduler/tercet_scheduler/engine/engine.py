"""Feeds the core with jobs and workers' results, and passes on what comes out."""

import asyncio
import itertools
import logging
from collections import defaultdict
from collections.abc import AsyncIterator

from tercet.v1 import worker_pb2
from tercet_scheduler.core.cell import MAX_WORKERS_LOST, Cell
from tercet_scheduler.core.step import Plan
from tercet_scheduler.engine import wire
from tercet_scheduler.engine.delivery import Delivery
from tercet_scheduler.engine.interface import Job, ServedModel
from tercet_scheduler.engine.masks import MaskMaker
from tercet_scheduler.engine.roster import Roster
from tercet_scheduler.refusal import Reason, Refusal, internal
from tercet_serving.protocol import PROTOCOL_VERSION

logger = logging.getLogger(__name__)


class Engine:
    """Implements `Runner` for the request layer, and is driven by one link for each worker."""

    def __init__(self, cell: Cell, roster: Roster, masks: MaskMaker) -> None:
        self._cell = cell
        self._roster = roster
        self._masks = masks
        self._sequence_ids = itertools.count(1)
        self._deliveries: dict[int, Delivery] = {}  # Of the sequences that have not ended.
        # Set when an event may have given a worker something to do.
        self._wakeups: defaultdict[str, asyncio.Event] = defaultdict(asyncio.Event)
        # For each worker, the drafts of its oldest step in flight, from their report until its result.
        self._drafts: dict[str, dict[int, list[int]]] = {}

    def served_model(self) -> ServedModel:
        if self._roster.model is None:
            raise Refusal(Reason.UNAVAILABLE, "no worker is live yet; the model may still be loading")
        return self._roster.model

    def submit(self, job: Job) -> int:
        delivery = Delivery(next(self._sequence_ids), job)
        worker = self._cell.add(delivery.sequence)
        if worker is None:
            detail = "has a KV pool large enough for this request" if self._cell.replicas else "is serving"
            raise Refusal(Reason.UNAVAILABLE, f"no live worker {detail}")
        self._deliveries[delivery.sequence.id] = delivery
        self._wakeups[worker].set()
        return delivery.sequence.id

    def cancel(self, sequence_id: int) -> None:
        delivery = self._deliveries.pop(sequence_id, None)
        if delivery is not None and (worker := self._cell.cancel(delivery.sequence)) is not None:
            self._wakeups[worker].set()

    def fail_all(self, refusal: Refusal) -> None:
        for sequence_id in list(self._deliveries):
            self._fail(sequence_id, refusal)

    def hello(self) -> worker_pb2.Hello:
        addresses = [drafter.address for drafter in self._roster.drafters]
        return worker_pb2.Hello(protocol_version=PROTOCOL_VERSION, drafter_addresses=addresses)

    def attach(self, worker: str, info: worker_pb2.WorkerInfo) -> None:
        capacity = wire.decode_capacity(info, has_drafters=bool(self._roster.drafters))
        self._roster.join(worker, info, capacity.kv_cache_tokens)
        self._cell.add_worker(worker, capacity)
        self._drafts.pop(worker, None)

    def detach(self, worker: str, reason: str, *, expected: bool) -> None:
        """Takes note that a worker's stream has ended, or could not be opened."""
        self._roster.mark_absent(worker, reason, expected=expected)
        if worker not in self._cell.replicas:
            return
        for sequence in self._cell.remove_worker(worker):
            if sequence.num_workers_lost < MAX_WORKERS_LOST:
                message = "the worker was lost, and no other can take the request"
            else:
                message = f"{MAX_WORKERS_LOST} workers were lost while running this request"
            self._fail(sequence.id, Refusal(Reason.UNAVAILABLE, message))
        for wakeup in self._wakeups.values():
            wakeup.set()

    async def outgoing(self, worker: str) -> AsyncIterator[worker_pb2.StepRequest]:
        """Yields, without end, what an attached worker is to be sent."""
        replica, wakeup = self._cell.replicas[worker], self._wakeups[worker]
        awaiting_masks: set[int] = set()
        while True:
            wakeup.clear()
            oldest = replica.oldest_plan
            # A mask follows from the tokens before it, so it waits for the earlier step and for any drafts.
            if (
                oldest
                and oldest.step_id in awaiting_masks
                and (worker in self._drafts or not oldest.has_drafts)
            ):
                awaiting_masks.remove(oldest.step_id)
                yield await self._make_masks(oldest, self._drafts.get(worker, {}))
            elif (plan := replica.plan()) is not None:
                awaits_masks = bool(self._constrained(plan))
                if awaits_masks:
                    awaiting_masks.add(plan.step_id)
                yield wire.encode_plan(
                    plan,
                    lambda sequence_id: self._deliveries[sequence_id].sampling(),
                    awaits_masks=awaits_masks,
                    num_drafters=len(self._roster.drafters),
                )
            else:
                await wakeup.wait()

    def receive_drafts(self, worker: str, drafts: worker_pb2.Drafts) -> None:
        plan = self._cell.replicas[worker].oldest_plan
        self._drafts[worker] = wire.decode_drafts(drafts, plan, self.served_model().vocab_size)
        self._wakeups[worker].set()

    def receive_result(self, worker: str, result: worker_pb2.Result) -> None:
        """Raises a ProtocolError, before any sequence has changed, if the result is not what was planned."""
        rows = wire.decode_rows(result, self.served_model().vocab_size)
        scores = {entry.sequence_id: wire.decode_scores(entry) for entry in result.logprobs}
        prompt_scores = {
            entry.sequence_id: (entry.first_position, wire.decode_scores(entry))
            for entry in result.prompt_logprobs
        }
        self._roster.record(worker, result)
        advances = self._cell.apply(worker, result.step_id, rows)
        self._drafts.pop(worker, None)
        self._wakeups[worker].set()
        for advance in advances:
            sequence_id = advance.sequence.id
            delivery = self._deliveries.get(sequence_id)
            if delivery is None:  # An earlier listener of this step cancelled it.
                continue
            if sequence_id in prompt_scores:
                delivery.add_prompt_scores(*prompt_scores[sequence_id])
            if not advance.token_ids:
                continue
            try:
                delivery.deliver(advance, scores.get(sequence_id, []))
            except Exception as error:  # One reply's fault must not end the worker's stream.
                self._fail(sequence_id, error)
            if advance.finished:
                self._deliveries.pop(sequence_id, None)

    def _constrained(self, plan: Plan) -> list[Delivery]:
        live = (row.placement for row in plan.rows if row.samples and not row.placement.retired)
        deliveries = (self._deliveries[placement.sequence.id] for placement in live)
        return [delivery for delivery in deliveries if delivery.job.constraint is not None]

    async def _make_masks(self, plan: Plan, drafts: dict[int, list[int]]) -> worker_pb2.StepRequest:
        masks, failures = await self._masks.make(plan.step_id, self._constrained(plan), drafts)
        for sequence_id, error in failures:
            self._fail(sequence_id, error)
        return worker_pb2.StepRequest(masks=masks)

    def _fail(self, sequence_id: int, error: Exception) -> None:
        if not isinstance(error, Refusal):
            logger.error("sequence %d failed", sequence_id, exc_info=error)
            error = internal()
        delivery = self._deliveries.get(sequence_id)
        if delivery is not None:
            self.cancel(sequence_id)
            delivery.job.listener.on_failure(error)
