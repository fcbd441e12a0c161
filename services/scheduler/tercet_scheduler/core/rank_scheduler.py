"""Schedules one data-parallel rank: within a token budget, computed tokens catch up with known tokens."""

from bisect import bisect_left, insort
from collections import abc
from collections.abc import Callable, Iterator, Set
from itertools import islice
from operator import attrgetter
from typing import TYPE_CHECKING

from tercet_scheduler.core.allocation import Allocation
from tercet_scheduler.core.encoder.image_loads import ImageLoads
from tercet_scheduler.core.encoder.view_scheduler import ViewScheduler
from tercet_scheduler.core.kv_cache_manager import KVCacheManager
from tercet_scheduler.core.lookahead import Leftover, Lookahead
from tercet_scheduler.core.lora_slots import LoraSlots
from tercet_scheduler.core.phase import Phase
from tercet_scheduler.core.pipeline_parallel import PipelineBatcher
from tercet_scheduler.core.sequence import Sequence
from tercet_scheduler.core.stats import Totals
from tercet_scheduler.core.step import Row
from tercet_scheduler.core.tiers.costs import Costs
from tercet_scheduler.core.waiting_queue import WaitingQueue
from tercet_scheduler.core.worker_capacity import WorkerCapacity

if TYPE_CHECKING:
    from tercet_scheduler.core.tiers.restores import Restores

_by_priority = attrgetter("sequence.priority")

_MAX_SKIPPED = 128  # Queued sequences that wait for a LoRA slot or a restore. Each plan looks again.
_SHARE_BESIDE_LONG_PROMPT = 4  # A long prompt leaves others up to a quarter of a step.


class RankScheduler:
    """Every sequence finishes, since the first in priority is never preempted and fits the pools alone."""

    def __init__(
        self,
        worker: str,
        dp_rank: int,
        capacity: WorkerCapacity,
        totals: Totals,
        kv_cache: KVCacheManager,
        costs: Costs,
        lora_slots: LoraSlots,
        image_loads: ImageLoads,
        worker_runs_suspect: Callable[[], bool],
        before_preempting: Callable[["RankScheduler"], None],
        restores: "Restores",
    ) -> None:
        self.worker = worker
        self.dp_rank = dp_rank
        self.capacity = capacity
        self.lora_slots = lora_slots
        self.kv_cache = kv_cache
        self.costs = costs
        self.views = ViewScheduler(capacity.num_feature_blocks, image_loads, totals)
        self._totals = totals
        self._worker_runs_suspect = worker_runs_suspect
        self._before_preempting = before_preempting
        self._restores = restores
        self._last_considered = 0  # The id of the sequence that was last found to have nothing to restore.
        self._no_blocks = ((),) * len(capacity.groups)
        # A sequence is either waiting or admitted. An admitted one runs, unless it waits for blocks.
        self._waiting = WaitingQueue()
        self._allocations: dict[int, Allocation] = {}  # By sequence id.
        self._running: list[Allocation] = []  # In order of priority.
        self._running_backlog: int | None = None  # Their uncomputed tokens, or None if those have changed.
        self._paused_ids: set[int] = set()
        self._removed_ids: list[int] = []  # Retired since the last plan.
        self._num_saved_steps = 0  # By serial lookahead.

    @property
    def num_waiting(self) -> int:
        return len(self._waiting)

    @property
    def num_running(self) -> int:
        """A sequence that is being handed over counts once: at its target, if it has left its source."""
        paused = map(self._allocations.__getitem__, self._paused_ids)
        return len(self._running) + sum(not (each.is_known_to_worker or each.is_early) for each in paused)

    @property
    def num_streams(self) -> int:
        """The sequences that run or wait here, and those that will come once they are prefilled."""
        num_early = sum(self._allocations[paused].is_early for paused in self._paused_ids)
        return self.num_running + self.num_waiting + num_early

    @property
    def num_blocks_used(self) -> int:
        return sum(self.kv_cache.num_used_blocks)

    @property
    def num_backlog_tokens(self) -> int:
        """Routing asks once for each input of a long list, so the running sequences' part is remembered."""
        if self._running_backlog is None:
            self._running_backlog = sum(
                [
                    1  # Most rows, and known without reading their sequences.
                    if each.num_known_tokens - 1 == each.num_computed_tokens < each.fast_path_until
                    else each.num_uncomputed_tokens
                    for each in self._running
                ]
            )
        return self._waiting.num_tokens + self._running_backlog

    @property
    def blocked(self) -> Sequence | None:
        """The first sequence in the queue, if there is no room for it and it is not being handed over."""
        if not self._waiting or self._waiting.source_of(first := self._waiting.first):
            return None
        return None if self.has_room_for(first, self.num_uncached_tokens(first)) else first

    def num_uncached_tokens(self, sequence: Sequence) -> int:
        return len(sequence.token_ids) - self.kv_cache.num_cached_tokens(sequence)

    def has_room_for(self, sequence: Sequence, num_tokens: int) -> bool:
        """Whether the sequence would be admitted at once, with its adapter and blocks for `num_tokens`."""
        return (
            (not self._waiting or sequence.priority <= self._waiting.first.priority)
            and len(self._allocations) < self.capacity.max_num_seqs
            and self.lora_slots.admits(sequence)
            and self.kv_cache.has_room_for(num_tokens)
        )

    def running(self) -> list[Allocation]:
        return self._running.copy()

    def allocations(self) -> list[Allocation]:
        return list(self._allocations.values())

    def waiting(self) -> list[Sequence]:
        return list(self._waiting)

    def add(self, sequence: Sequence, source: Allocation | None = None) -> None:
        """Queue a sequence. One that is handed over from `source` is admitted by `reserve`, not by a plan."""
        if source is None:
            sequence.enter(Phase.QUEUE)
        self._waiting.add(sequence, source)
        self.lora_slots.note_arrival(sequence)

    def remove(self, sequence: Sequence) -> None:
        self.lora_slots.release(sequence)
        allocation = self._allocations.get(sequence.id)
        if allocation is None:
            self._waiting.remove(sequence)
            return
        if sequence.id not in self._paused_ids:
            self._pause(allocation)
        self._paused_ids.remove(sequence.id)
        del self._allocations[sequence.id]
        if allocation.is_known_to_worker:
            self._removed_ids.append(sequence.id)
        self.kv_cache.retire(allocation)

    def lease(self, allocation: Allocation) -> None:
        """Pause a sequence that is being handed over, keeping only the blocks that its next token reads."""
        self._pause(allocation)
        self.kv_cache.free_unneeded(allocation)

    def reserve(self) -> Allocation | None:
        """Admit and pause the next sequence in the queue, if it is being handed over and there is room."""
        sequence = self._next_in_line() if self._waiting.has_handovers else None
        source = self._waiting.source_of(sequence) if sequence else None
        allocation = self.kv_cache.allocate_for_handover(source) if source else None
        if allocation is not None:
            self._start(allocation)
            self._pause(allocation)
        return allocation

    def reserve_early(self, sequence: Sequence) -> Allocation | None:
        """Reserve for a sequence that another worker is prefilling, if there is room and no queue."""
        if self._waiting or len(self._allocations) == self.capacity.max_num_seqs:
            return None
        if sequence.crashes.is_suspect or not self.lora_slots.admits(sequence):
            return None
        if allocation := self.kv_cache.allocate_for_prompt_in_progress(sequence):
            allocation.is_early, allocation.lora_slot = True, self.lora_slots.acquire(sequence)
            self._allocations[sequence.id] = allocation
            self._paused_ids.add(sequence.id)
        return allocation

    def reserve_for_restore(self, sequence: Sequence, num_tokens: int) -> Allocation | None:
        """Admit and pause the next sequence in the queue, until its first `num_tokens` have arrived."""
        if allocation := self.kv_cache.allocate_for_restore(sequence, num_tokens):
            self._start(allocation)
            self._pause(allocation)
        return allocation

    def begin_prefill(self, allocation: Allocation) -> None:
        sequence = allocation.sequence
        sequence.enter(Phase.PREFILL, self.worker)
        if not sequence.has_started:
            sequence.has_started = True
            sequence.num_cached_tokens = min(allocation.num_computed_tokens, sequence.num_prompt_tokens)
            self._totals.prompt_tokens += sequence.num_prompt_tokens
            self._totals.cached_tokens += sequence.num_cached_tokens

    def resume(self, reserved: Allocation) -> None:
        """Run a reserved sequence, from its computed tokens."""
        reserved.num_prefill_tokens = reserved.num_known_tokens = len(reserved.sequence.token_ids)
        has_caught_up = reserved.num_uncomputed_tokens == 1 and reserved.sequence.num_output_tokens
        reserved.sequence.enter(Phase.DECODE if has_caught_up else Phase.PREFILL, self.worker)
        self.kv_cache.publish(reserved)
        self._paused_ids.remove(reserved.sequence.id)
        insort(self._running, reserved, key=_by_priority)
        self._running_backlog = None

    def recompute(self, reserved: Allocation) -> None:
        """Run a reserved sequence whose blocks did not arrive, from its prefix hit."""
        start = reserved.num_computed_tokens
        if self.kv_cache.keeps_all_tokens and reserved.sequence.last_split_point(start) == start:
            self.resume(reserved)
        else:  # Its blocks were chosen to go on from its end, and cannot serve a prefill from that hit.
            self.remove(reserved.sequence)
            self.add(reserved.sequence)

    def plan_rows(self, step_id: int, batcher: PipelineBatcher) -> tuple[list[Row], Lookahead | None]:
        """Plan this rank's part of the next step, which must be sent unless no rank has any rows."""
        rows = list(self._schedule(batcher.held_back(self._running)))
        lookahead = self._add_lookahead(rows, step_id) if rows and self.capacity.lookaheads else None
        if rows:
            self.kv_cache.end_plan(step_id)
        self._running_backlog = None
        return rows, lookahead

    def take_removed(self) -> list[int]:
        """Return the ids of the sequences that the worker has not yet been told to remove."""
        removed, self._removed_ids = self._removed_ids, []
        return removed

    def end_row(self, row: Row, token_ids: abc.Sequence[int], value: bytes | None) -> bool:
        """Apply a row's output. Return False, and drop it, if the sequence has left meanwhile."""
        allocation = row.allocation
        if allocation.retired:
            self.kv_cache.end_row(allocation)
            return False
        allocation.num_rows_in_flight -= 1
        if row.num_lookahead_tokens:
            allocation.shift(len(token_ids) - 1 - row.num_lookahead_tokens)
            self._running_backlog = None
        sequence = allocation.sequence
        self._totals.generated_tokens += sequence.head.apply(sequence, token_ids, value)
        return True

    def _schedule(self, held_back: Set[Allocation]) -> Iterator[Row]:
        """Give rows to the running sequences in order of priority, and then admit from the queue."""
        budget = self.capacity.max_num_batched_tokens
        short_of_blocks, no_blocks = False, self._no_blocks
        # Preemption shortens the list from its end, which this loop has not reached.
        for allocation in self._running:
            start = allocation.num_computed_tokens
            is_fast = start < allocation.fast_path_until and start + 1 == allocation.num_known_tokens
            if is_fast and budget and allocation not in held_back:  # Most rows: no block table changes.
                budget -= 1
                allocation.num_computed_tokens += 1
                allocation.num_known_tokens += 1
                allocation.num_rows_in_flight += 1
                yield Row(allocation, start, 1, no_blocks, False, True)
                continue
            lag = allocation.num_uncomputed_tokens
            if (num_tokens := self._chunk(allocation, budget)) == 0:
                continue
            if lag > self.capacity.max_num_batched_tokens:
                left = self._wanted_behind(allocation, budget // _SHARE_BESIDE_LONG_PROMPT)
                num_tokens = self._chunk(allocation, budget - left) or num_tokens
            if (num_tokens := self._fit_views(allocation, num_tokens, budget)) == 0:
                continue
            self.kv_cache.free_unneeded(allocation)
            # One that is held back gets its block too, or a newcomer would take it and then be preempted.
            if not self.kv_cache.grow(allocation, num_tokens):
                short_of_blocks = True
                if not self._preempt_for(allocation, num_tokens):
                    continue
            if allocation not in held_back:
                budget -= num_tokens + self.views.begin_row(allocation)
                yield self._row(allocation, num_tokens, num_tokens == lag)
        while not short_of_blocks and (admitted := self._admit(budget)):
            if num_tokens := self._fit_views(admitted, self._chunk(admitted, budget), budget):
                self.kv_cache.grow(admitted, num_tokens)  # It was admitted with the blocks that this needs.
                budget -= num_tokens + self.views.begin_row(admitted)
                yield self._row(admitted, num_tokens, num_tokens == admitted.num_uncomputed_tokens)
            elif not admitted.sequence.head.can_split:
                break  # It goes first in the next step. Any more would run before later, more urgent ones.

    def _chunk(self, allocation: Allocation, budget: int) -> int:
        """The most tokens that a sequence can compute within a budget."""
        start = allocation.num_computed_tokens
        end = start + min(allocation.num_uncomputed_tokens, budget)
        for chunk_end in allocation.chunk_ends:
            end = min(end, chunk_end) if chunk_end > start else end
        return allocation.sequence.last_split_point(end) - start

    def _fit_views(self, allocation: Allocation, num_tokens: int, budget: int) -> int:
        """Shorten a chunk for the views of images. Like a long prompt, encoding leaves a share to others."""
        if allocation.num_computed_tokens >= allocation.sequence.views_end:
            return num_tokens
        left = self._wanted_behind(allocation, budget // _SHARE_BESIDE_LONG_PROMPT)
        return self.views.fit(allocation, num_tokens, budget - left)

    def _wanted_behind(self, long_prompt: Allocation, most: int) -> int:
        """The budget, up to `most`, that the decodes and short prompts behind a long prompt could use."""
        index = bisect_left(self._running, long_prompt.sequence.priority, key=_by_priority)
        wanted = [each.num_uncomputed_tokens for each in self._running[index + 1 :]]
        if self._waiting and not self._waiting.source_of(first := self._waiting.first) and not self.blocked:
            wanted.append(self.num_uncached_tokens(first))
        return min(most, sum(count for count in wanted if count <= self.capacity.max_num_batched_tokens))

    def _preempt_for(self, allocation: Allocation, num_tokens: int) -> bool:
        """Send sequences of lower priority back to the queue. Return whether the allocation now has room.

        Blocks that a step in flight still uses are freed with its result. Preempting more
        sequences in the meantime would throw away their work for nothing.
        """
        self._before_preempting(self)
        if self.kv_cache.grow(allocation, num_tokens):
            return True
        while not self.kv_cache.num_pending_frees and self._running[-1] is not allocation:
            victim = self._running[-1].sequence
            self.remove(victim)
            self.add(victim)
            if victim.observer:
                victim.observer.count_preemption()
            self._totals.preemptions += 1
            if self.kv_cache.grow(allocation, num_tokens):
                return True
        return False

    def _next_in_line(self) -> Sequence | None:
        """The first queued sequence that waits for no slot or restore. If it may not start, none may."""
        if not self._waiting or len(self._allocations) == self.capacity.max_num_seqs:
            return None
        queued = islice(self._waiting, _MAX_SKIPPED + 1)
        ready = (each for each in queued if not self._restores.is_bringing(self, each))
        sequence = next(filter(self.lora_slots.request, ready), None)
        return None if sequence and sequence.crashes.is_suspect and self._worker_runs_suspect() else sequence

    def _admit(self, budget: int) -> Allocation | None:
        """Admit the next sequence that can run. Restores start on the way, and need no budget."""
        may_restore = self in self._restores.sources
        while (budget or may_restore) and (sequence := self._next_in_line()):
            if self._waiting.source_of(sequence) or (not budget and sequence.id == self._last_considered):
                break
            size = self.capacity.block_size
            if self.kv_cache.prefix_caching and self.views.is_about_to_compute(sequence, size):
                break
            if (hits := self.kv_cache.find_room(sequence)) is None:
                break
            if may_restore and self._restores.start(
                self, sequence, hits[0].num_cached_tokens, is_final=budget > 0
            ):
                continue
            self._last_considered = sequence.id
            if budget and (allocation := self.kv_cache.allocate(sequence, hits)):
                self._start(allocation)
                self.begin_prefill(allocation)
                return allocation
        return None

    def _start(self, allocation: Allocation) -> None:
        allocation.lora_slot = self.lora_slots.acquire(allocation.sequence)
        if promoted := self._waiting.admit(allocation.sequence):
            self.lora_slots.release(promoted)  # It claims a slot anew, with its new priority.
        self._allocations[allocation.sequence.id] = allocation
        insort(self._running, allocation, key=_by_priority)
        self._running_backlog = None

    def _pause(self, allocation: Allocation) -> None:
        """Stop planning a running sequence, and protect it from preemption. Rows in flight still count."""
        del self._running[bisect_left(self._running, allocation.sequence.priority, key=_by_priority)]
        self._paused_ids.add(allocation.sequence.id)
        self._running_backlog = None
        self.views.release(allocation)

    def _row(self, allocation: Allocation, num_tokens: int, has_output: bool) -> Row:
        start, is_new = allocation.num_computed_tokens, not allocation.is_known_to_worker
        allocation.num_computed_tokens += num_tokens
        allocation.num_known_tokens += has_output
        return Row(allocation, start, num_tokens, self.kv_cache.begin_row(allocation), is_new, has_output)

    def _add_lookahead(self, rows: list[Row], step_id: int) -> Lookahead | None:
        """Give the rows lookahead tokens from the first source that offers any, and return that source."""
        leftover = Leftover(
            num_tokens=self.capacity.max_num_batched_tokens - sum([row.num_tokens for row in rows]),
            step_number=step_id + self._num_saved_steps,
            serves_everyone=not self._waiting and len(rows) == len(self._allocations),
            grow=self.kv_cache.grow,
        )
        for lookahead in self.capacity.lookaheads:
            if any(counts := lookahead.choose(rows, leftover)):
                break
        else:
            return None
        self._num_saved_steps += max(counts) if lookahead.is_serial else 0
        for row, count in zip(rows, counts, strict=True):
            allocation, row.num_lookahead_tokens = row.allocation, count
            allocation.shift(count)
            if allocation.num_sent_tokens < allocation.num_allocated_tokens:
                pairs = zip(row.new_blocks, self.kv_cache.take_unsent(allocation), strict=True)
                row.new_blocks = [[*planned, *more] for planned, more in pairs]
        return lookahead
