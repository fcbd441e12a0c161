"""The streams that a slice is asked to serve, and how many a device's memory holds."""

import bisect
import dataclasses
import math
from collections.abc import Callable
from dataclasses import dataclass

from tercet_common.kv_cache.block_counts import max_transfer_blocks
from tercet_common.parallelism import Parallelism
from tercet_runtime.compilation_cache.programs import round_num_blocks
from tercet_runtime.execution.capacity import most_within
from tercet_worker.capacity import Capacity
from tercet_worker.kv_cache_sizes import cache_bytes_with_first, pools_for_streams, pools_with_first
from tercet_worker.kv_transfer.sizes import staging_bytes, with_staging_within
from tercet_worker.planning import devices
from tercet_worker.planning.parallelism import WholeModel
from tercet_worker.planning.sizes import Sizes
from tercet_worker.planning.slices import Slice

_USABLE_SHARE = 0.97  # The TPU's runtime keeps the rest.
_UNCOMPILED_STEP_SHARE = 0.05  # Of a GPU, allowed for a step that no compiler has measured.


@dataclass(frozen=True)
class KVCacheBudget:
    """A device's memory for the KV cache, as a worker would divide it."""

    memory_bytes: int
    block_bytes: tuple[int, ...]
    capacity: Capacity

    @property
    def blocks(self) -> tuple[int, ...]:
        """The number of blocks in each KV cache group."""
        capacity = self.capacity
        most = most_within(
            self.memory_bytes, lambda count: cache_bytes_with_first(capacity, count, self.block_bytes)
        )
        if capacity.num_states and len(capacity.groups) == 1:
            return (capacity.num_states if capacity.num_states <= most else 0,)
        return pools_with_first(capacity, round_num_blocks(most))

    @property
    def has_room(self) -> bool:
        return self.blocks[0] > 0

    def with_limits(self, max_num_seqs: int, max_model_len: int | None = None) -> "KVCacheBudget":
        context = max_model_len or self.capacity.max_model_len
        capacity = dataclasses.replace(self.capacity, max_num_seqs=max_num_seqs, max_model_len=context)
        return dataclasses.replace(self, capacity=capacity)

    def holds(self, streams: int) -> bool:
        """Whether it holds that many streams of the whole context. The windows' pools follow the first."""
        blocks, needed = self.blocks, pools_for_streams(self.capacity, streams)
        return all(blocks[group] >= needed[group] for group in (0, *self.capacity.whole_state_groups))

    def most_streams(self) -> int:
        most = self.memory_bytes // self.block_bytes[0]
        return _greatest(most, lambda streams: self.with_limits(streams).holds(streams))

    def longest_context(self, streams: int) -> int:
        size = self.capacity.block_size
        most = max(self.memory_bytes // self.block_bytes[0], math.ceil(self.capacity.max_model_len / size))
        return size * _greatest(most, lambda blocks: self.with_limits(streams, blocks * size).holds(streams))

    def longest_handover(self) -> int:
        """The most tokens that one hand-over can move: if a transfer fits, the longest sequence that does."""
        if not max_transfer_blocks(self.capacity.staging_blocks, self.capacity.piece_sizes[0]):
            return 0
        return min(self.capacity.max_model_len, self.longest_context(1))


class NoCacheBudget(KVCacheBudget):
    """An encoder's. If the weights leave any memory, it runs all the sequences that it is allowed."""

    @property
    def blocks(self) -> tuple[int, ...]:
        return (0,)

    @property
    def has_room(self) -> bool:
        return self.memory_bytes > 0

    def holds(self, streams: int) -> bool:
        return self.has_room

    def most_streams(self) -> int:
        return self.capacity.max_num_seqs if self.has_room else 0

    def longest_context(self, streams: int) -> int:
        return self.capacity.max_model_len if self.has_room else 0


@dataclass(frozen=True, kw_only=True)
class Demand:
    streams: int
    capacity: Capacity
    utilization: float
    staging_share: float | None  # The most of the KV memory for transfers. None if a flag gives their room.
    sampler_bytes: int

    def kv_cache_budget(self, target: Slice, own: Sizes) -> KVCacheBudget:
        memory = devices.memory_bytes(target.chip)
        # A worker takes the sampler's bytes out of its share. The compiler's scratch includes them already.
        step = own.step_scratch or (memory * _UNCOMPILED_STEP_SHARE if target.is_gpu else 0)
        reserved = self.sampler_bytes + max(own.exchange, step) + own.tower_scratch
        allowed = memory * self.utilization - reserved
        usable = memory * _USABLE_SHARE - max(own.scratch, reserved)
        spare = min(allowed, usable) - own.weights - own.features
        capacity = self.capacity
        if not capacity.has_cache:
            return NoCacheBudget(max(0, int(spare)), own.block, capacity)
        if self.staging_share is not None:
            capacity = with_staging_within(capacity, own.block, spare * self.staging_share)
        return KVCacheBudget(max(0, int(spare) - staging_bytes(capacity, own.block)), own.block, capacity)

    def streams_on_rank(self, parallelism: Parallelism) -> int:
        return math.ceil(self.streams / parallelism.dp_ranks)

    def best_parallelism(self, target: Slice, whole: WholeModel) -> Parallelism | None:
        def room(candidate: Parallelism) -> float:
            streams = self.streams_on_rank(candidate)
            budget = self.kv_cache_budget(target, whole.estimate(candidate)).with_limits(streams)
            blocks = candidate.dp_ranks * budget.memory_bytes / sum(budget.block_bytes)
            return blocks if budget.holds(streams) else 0

        return whole.choose(target, room)


def _greatest(most: int, fits: Callable[[int], bool]) -> int:
    """The greatest count from 1 to `most` that fits, or 0 if none does."""
    return bisect.bisect_left(range(1, most + 1), True, key=lambda count: not fits(count))
