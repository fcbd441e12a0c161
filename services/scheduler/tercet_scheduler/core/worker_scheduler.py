"""Schedules one worker: each of its steps is made of the rows that its data-parallel ranks plan."""

from collections import deque
from collections.abc import Callable, Iterator
from itertools import count, islice, repeat
from typing import TYPE_CHECKING

from tercet_common.protocol import LOADED_IMAGES_PER_RANK
from tercet_scheduler.core.encoder.image_loads import ImageLoads
from tercet_scheduler.core.kv_cache_manager import KVCacheManager
from tercet_scheduler.core.lora_slots import LoraSlots
from tercet_scheduler.core.pipeline_parallel import PipelineBatcher
from tercet_scheduler.core.rank_scheduler import RankScheduler
from tercet_scheduler.core.sequence import Sequence
from tercet_scheduler.core.stats import Totals
from tercet_scheduler.core.step import ProtocolError, Row, StepPlan, StepResult
from tercet_scheduler.core.tiers import CacheObserver, Place, Tier
from tercet_scheduler.core.tiers.costs import Costs
from tercet_scheduler.core.tiers.index import TierIndex
from tercet_scheduler.core.worker_capacity import WorkerCapacity

if TYPE_CHECKING:
    from tercet_scheduler.core.tiers.restores import Restores


class WorkerScheduler:
    def __init__(
        self,
        name: str,
        capacity: WorkerCapacity,
        totals: Totals,
        before_preempting: Callable[[RankScheduler], None],
        restores: "Restores",
        observer: CacheObserver | None,
        *,
        prefix_caching: bool,
    ) -> None:
        """`before_preempting` is called with a rank that is short of blocks, and may free some."""
        self.name = name
        self.capacity = capacity
        self.is_draining = False
        self.num_tokens_computed = 0  # Not counting drafts.
        self._lora_slots = slots = LoraSlots(capacity.num_lora_slots, capacity.max_held_adapters)
        self.image_loads = ImageLoads(capacity.num_dp_ranks * LOADED_IMAGES_PER_RANK)
        self.costs = Costs(capacity.max_num_batched_tokens)
        self.tiers = {  # By the first rank that has them.
            rank: TierIndex(name, rank, capacity.tier_bytes, len(capacity.groups), observer)
            for rank in capacity.tier_ranks
        }
        self.is_listing = bool(capacity.tier_bytes)  # It has yet to report some of what its tiers hold.
        self.dp_ranks = [
            RankScheduler(
                name,
                index,
                capacity,
                totals,
                KVCacheManager(
                    name, index, capacity, self.tiers[tier_rank], observer, prefix_caching=prefix_caching
                ),
                self.costs,
                slots,
                self.image_loads,
                self._runs_suspect,
                before_preempting,
                restores,
            )
            for index, tier_rank in enumerate(capacity.tier_ranks)
        ]
        self._totals = totals
        self._batcher = PipelineBatcher(capacity.num_stages)
        self._in_flight: deque[StepPlan] = deque()
        self._last_step_id = 0

    @property
    def num_waiting(self) -> int:
        return sum(each.num_waiting for each in self.dp_ranks)

    @property
    def num_running(self) -> int:
        return sum(each.num_running for each in self.dp_ranks)

    @property
    def num_blocks_used(self) -> int:
        return sum(each.num_blocks_used for each in self.dp_ranks)

    @property
    def is_empty(self) -> bool:
        return not (self.num_waiting or self.num_running or self.num_blocks_used)

    @property
    def oldest_plan(self) -> StepPlan | None:
        """The oldest step in flight. Only its rows are sure to read tokens that the scheduler knows."""
        return self._in_flight[0] if self._in_flight else None

    def admitted(self) -> list[Sequence]:
        return [allocation.sequence for each in self.dp_ranks for allocation in each.allocations()]

    def waiting(self) -> list[Sequence]:
        return [sequence for each in self.dp_ranks for sequence in each.waiting()]

    def num_blocks_in(self, tier: Tier) -> list[int]:
        """How many blocks of each KV cache group one of its tiers holds."""
        by_rank = [index.hashes[tier] for index in self.tiers.values()]
        return [sum(map(len, of_group)) for of_group in zip(*by_rank, strict=True)]

    def cached_blocks(self) -> Iterator[tuple[Place, int, bytes]]:
        """Yield the place, group and hash of every copy of a block, in every tier."""
        for dp_rank in self.dp_ranks:
            yield from dp_rank.kv_cache.device.contents()
        for index in self.tiers.values():
            yield from index.contents()

    def executing(self) -> set[Sequence]:
        """The sequences with a row in a step that a pipeline stage is running, or an image being decoded."""
        plans = islice(self._in_flight, self.capacity.num_stages)
        allocations = [
            row.allocation for plan in plans for row in plan.rows
        ] + self.image_loads.decoding_for()
        return {each.sequence for each in allocations if not each.retired}

    def plan(self) -> StepPlan | None:
        """Plan the next step. Return None if there is nothing to send until another event."""
        if len(self._in_flight) == self.capacity.max_steps_in_flight:
            return None
        # A request that arrives during a long step should not find a second one ahead of it.
        if self._in_flight and self._in_flight[-1].lookahead and self._in_flight[-1].lookahead.is_serial:
            return None
        step_id = self._last_step_id + 1
        rows: list[Row] = []
        lookahead = None
        for dp_rank in self.dp_ranks:
            own_rows, own_lookahead = dp_rank.plan_rows(step_id, self._batcher)
            rows += own_rows
            lookahead = lookahead or own_lookahead
        views = [use for dp_rank in self.dp_ranks for use in dp_rank.views.end_plan()]
        if not rows:
            return None
        self._last_step_id = step_id
        removed_ids = [each for dp_rank in self.dp_ranks for each in dp_rank.take_removed()]
        sequence_ids = [row.allocation.sequence.id for row in rows]
        fills = self._lora_slots.take_fills()
        cost = max([use.view.cost for use in views if use.image_id is not None], default=0)
        timeout_factor = cost // self.capacity.max_num_batched_tokens
        plan = StepPlan(step_id, removed_ids, rows, sequence_ids, lookahead, fills, views, timeout_factor)
        self._in_flight.append(plan)
        self._batcher.begin(plan)
        return plan

    def rows_in_flight(self) -> list[Row]:
        return [row for plan in self._in_flight for row in plan.rows]

    def prefill_seconds_in_flight(self) -> float:
        """How long the steps in flight that have a prompt's chunk take, as far as that is measured."""
        prefills = [plan for plan in self._in_flight if any(row.num_tokens > 1 for row in plan.rows)]
        return sum(map(self._num_tokens_on_busiest_rank, prefills)) * (self.costs.token_seconds or 0)

    def plan_answered_by(self, result: StepResult) -> StepPlan:
        """Return the oldest step in flight. Raise a ProtocolError unless the result answers it."""
        plan = self.oldest_plan
        if plan is None or plan.step_id != result.step_id:
            raise ProtocolError(f"the result of step {result.step_id} was not the one due")
        if not result.answers(plan, self.capacity.head):
            raise ProtocolError(f"the result of step {result.step_id} does not match its plan")
        return plan

    def apply(self, result: StepResult, seconds: float) -> list[Sequence]:
        """Apply the result of the oldest step in flight. After a ProtocolError, nothing has changed.

        Return the sequences that it advanced. The caller removes those that have finished.
        """
        plan = self.plan_answered_by(result)
        self._in_flight.popleft()
        self._batcher.end(plan)
        self._totals.steps += 1
        if plan.lookahead:
            plan.lookahead.record(plan.rows, result, self._totals)
        if plan.lookahead and plan.lookahead.is_serial:
            self.num_tokens_computed += sum(map(len, result.token_ids))
        else:
            self.num_tokens_computed += (num_tokens := sum([row.num_tokens for row in plan.rows]))
            if num_tokens == len(plan.rows):
                self.costs.decode_seconds = seconds
            elif seconds:
                self.costs.record_prefill(seconds, self._num_tokens_on_busiest_rank(plan))
        for dp_rank in self.dp_ranks:
            dp_rank.kv_cache.device.last_answered = plan.step_id
        dp_ranks, values = self.dp_ranks, map(result.values.get, count()) if result.values else repeat(None)
        return [
            row.allocation.sequence
            for row, token_ids, value in zip(plan.rows, result.token_ids, values, strict=False)
            if dp_ranks[row.allocation.dp_rank].end_row(row, token_ids, value)
        ]

    def close(self) -> None:
        """Break the reference cycle with the ranks, whose pools would otherwise outlast the worker."""
        self.dp_ranks.clear()
        self._in_flight.clear()

    def _num_tokens_on_busiest_rank(self, plan: StepPlan) -> int:
        """The ranks run side by side, so a step takes as long as these do."""
        by_rank = [0] * len(self.dp_ranks)
        for row in plan.rows:
            by_rank[row.allocation.dp_rank] += row.num_tokens
        return max(by_rank)

    def _runs_suspect(self) -> bool:
        return any(each.sequence.crashes.is_suspect for own in self.dp_ranks for each in own.running())
