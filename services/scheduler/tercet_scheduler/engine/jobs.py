"""The jobs that have not ended: hands each its results, and fails it when it must end early."""

import itertools
import logging

from tercet.v1 import worker_pb2
from tercet_scheduler.core.cell import Cell
from tercet_scheduler.core.step import Advance, Plan
from tercet_scheduler.engine.delivery import Delivery
from tercet_scheduler.engine.interface import Job, Score
from tercet_scheduler.engine.timers import Timers
from tercet_scheduler.refusal import Reason, Refusal, internal

logger = logging.getLogger(__name__)


class Jobs:
    def __init__(self, cell: Cell, worker_wait_seconds: float) -> None:
        self._cell = cell
        self._sequence_ids = itertools.count(1)
        self._deliveries: dict[int, Delivery] = {}
        self._waits = Timers(worker_wait_seconds, self._stop_waiting)  # Of the cell's homeless sequences.

    def submit(self, job: Job) -> int:
        delivery = Delivery(next(self._sequence_ids), job)
        sequence = delivery.sequence
        self._deliveries[sequence.id] = delivery
        self._cell.add(sequence)
        if sequence.id in self._cell.homeless:
            self._waits.start(sequence.id)
        return sequence.id

    def cancel(self, sequence_id: int) -> None:
        if delivery := self._deliveries.pop(sequence_id, None):
            self._cell.cancel(delivery.sequence)
            self._waits.stop(sequence_id)

    def fail(self, sequence_id: int, error: Exception) -> None:
        if not isinstance(error, Refusal):
            logger.error("sequence %d failed", sequence_id, exc_info=error)
            error = internal()
        if delivery := self._deliveries.get(sequence_id):
            self.cancel(sequence_id)
            delivery.job.listener.on_failure(error)

    def fail_all(self, refusal: Refusal) -> None:
        for sequence_id in list(self._deliveries):
            self.fail(sequence_id, refusal)

    def review_waits(self) -> None:
        """Call it when a worker has joined or left."""
        self._waits.run_only(self._cell.homeless.keys())

    def sampling_of(self, sequence_id: int) -> worker_pb2.SamplingParams:
        return self._deliveries[sequence_id].sampling()

    def constrained(self, plan: Plan) -> list[Delivery]:
        """Those whose rows need masks."""
        live = [row.placement for row in plan.rows if row.samples and not row.placement.retired]
        deliveries = [self._deliveries[placement.sequence.id] for placement in live]
        return [delivery for delivery in deliveries if delivery.job.constraint is not None]

    def deliver(
        self, advance: Advance, scores: list[Score], prompt_scores: tuple[int, list[Score]] | None
    ) -> None:
        """`prompt_scores` come with the position of their first."""
        sequence_id = advance.sequence.id
        delivery = self._deliveries.get(sequence_id)
        if delivery is None:  # An earlier listener of this step cancelled it.
            return
        if prompt_scores:
            delivery.add_prompt_scores(*prompt_scores)
        if not advance.token_ids:
            return
        try:
            delivery.deliver(advance, scores)
        except Exception as error:  # One reply's fault must not end the worker's stream.
            self.fail(sequence_id, error)
        if advance.finished:
            self._deliveries.pop(sequence_id, None)

    def _stop_waiting(self, sequence_id: int) -> None:
        serving = any(not replica.is_draining for replica in self._cell.replicas.values())
        wanted = "with a KV pool large enough for this request " if serving else ""
        message = f"no worker {wanted}was live within {self._waits.seconds:g} s"
        self.fail(sequence_id, Refusal(Reason.UNAVAILABLE, message))
