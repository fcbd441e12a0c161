"""The worker's step loop: decides when a step may start, queues it on the device, and applies its output."""

import asyncio
from collections.abc import AsyncIterator

from tercet.v1 import worker_pb2
from tercet_worker.heads import Head, PendingStep
from tercet_worker.inbox import Inbox
from tercet_worker.input_batch import InputBatchBuilder
from tercet_worker.inputs.feeder import FeatureFeeder
from tercet_worker.kv_transfer.pieces import BlocksByGroup
from tercet_worker.sequences import SequenceTable, Step
from tercet_worker.spec_decode.drafters import Drafters
from tercet_worker.step_output import StepOutput
from tercet_worker.watchdog import Watchdog

# JAX blocks its caller, and so the heartbeats, once 32 programs are queued. Setting up many sequences takes
# many, so with more than this it is not queued behind a forward pass.
_MAX_QUEUED_ADDITIONS = 4


class StepLoop:
    """A step is queued behind the one before it, unless it needs that one's tokens on the host.

    It needs them to ask for drafts, and to learn its own positions if that step's rows could keep several.
    """

    def __init__(
        self,
        sequences: SequenceTable,
        head: Head,
        drafters: Drafters,
        watchdog: Watchdog,
        feeder: FeatureFeeder | None,
    ) -> None:
        self.drafters = drafters
        self._sequences = sequences
        self._head = head
        self._batches = InputBatchBuilder(head.capacity, sequences.trackers)
        self._feeder = feeder
        self._watchdog = watchdog
        self._last_step: Step | None = None
        self._all_applied = asyncio.Event()
        self._all_applied.set()

    async def run(self, inbox: Inbox) -> AsyncIterator[PendingStep | worker_pb2.Drafts]:
        """Yield each step once it is wholly queued, and before it any drafts that its masks depend on."""
        while True:
            plan = await inbox.next_plan()
            self._last_step = step = await self._prepare(plan)
            self._all_applied.clear()
            self._watchdog.begin_step(plan.timeout_factor)
            with self._watchdog.watching():
                batch = self._batches.build(step.rows)
                if self._feeder:
                    batch = await self._feeder.feed(step, batch)
                pending = await self._head.start(step, batch)
            if plan.awaits_masks and step.may_have_drafts:
                yield worker_pb2.Drafts(
                    step_id=plan.step_id,
                    counts=[len(row.drafts) for row in step.rows],
                    token_ids=[draft for row in step.rows for draft in row.drafts],
                )
            masks = await inbox.next_masks() if plan.awaits_masks else None
            with self._watchdog.watching():
                pending.finish(masks)
            yield pending

    def collect(self, pending: PendingStep) -> StepOutput:
        """Block until a step has run. Call it on another thread."""
        with self._watchdog.watching():
            return pending.collect()

    def hand_over(self, sequence_id: int) -> None:
        """Note that a sequence is leaving, and that its last step is queued."""
        unapplied = None if self._all_applied.is_set() else self._last_step
        self.drafters.hand_over(self._sequences.sequence(sequence_id), unapplied)

    async def locate(self, sequence_id: int, block_ids: BlocksByGroup) -> BlocksByGroup:
        """The blocks that an Offer stands for. Where a tracked state is may depend on the last step."""
        located = list(block_ids)
        for tracker in self._sequences.trackers:
            if block_ids[tracker.group]:
                await self._wait_if_open_ended()
                located[tracker.group] = [tracker.latest_block(self._sequences.sequence(sequence_id))]
        return located

    def apply(self, output: StepOutput) -> worker_pb2.StepResponse:
        """Apply each step's output, in order, and return the response to send."""
        self._watchdog.end_step()
        self._sequences.record(output.step, output.kept)
        self.drafters.record(output)
        self.drafters.report_changes(output.response.result)
        if output.step is self._last_step:
            self._all_applied.set()
        return output.response

    async def _wait_if_open_ended(self) -> None:
        if self._last_step is not None and self._last_step.is_open_ended:
            await self._all_applied.wait()

    async def _prepare(self, plan: worker_pb2.Plan) -> Step:
        await self._wait_if_open_ended()
        step = self._sequences.apply(plan)
        self.drafters.track(step)
        if sum(sequence.has_head_state for sequence in step.added) > _MAX_QUEUED_ADDITIONS:
            await self._all_applied.wait()
        if step.may_have_drafts and self.drafters.is_any_idle:
            await self._all_applied.wait()
            return step.with_drafts(await self.drafters.propose(step))
        return step
