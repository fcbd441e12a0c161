"""Chooses a sequence's worker and data-parallel rank, weighing cached prefixes against load."""

from collections.abc import Callable, Iterable, Iterator
from operator import methodcaller

from tercet_scheduler.core.allocation import Allocation
from tercet_scheduler.core.kv_transfers import can_transfer
from tercet_scheduler.core.rank_scheduler import RankScheduler
from tercet_scheduler.core.sequence import Sequence
from tercet_scheduler.core.tiers.prefill_costs import MOVED_TOKEN_COST, PrefillCosts
from tercet_scheduler.core.worker_capacity import Role
from tercet_scheduler.core.worker_scheduler import WorkerScheduler

# Costs are counted in tokens to prefill. So a worker that has a prefix of 1,024 tokens keeps
# attracting its requests until it has 16 streams more than another.
_STREAM_COST = 64
# The costs of loading a sequence's adapter into a slot, and of waiting for a slot to become free.
_FILL_COST = 128
_SLOT_WAIT_COST = 2048


def choose_rank(
    sequence: Sequence, workers: Iterable[WorkerScheduler], min_handover_tokens: int, costs: PrefillCosts
) -> RankScheduler | None:
    """Choose a rank for a sequence that has no blocks on any worker."""
    prefillers, decoders = _by_role(sequence, workers)
    decoder = _cheapest(sequence, decoders, costs.on)
    if decoder and (not prefillers or costs.num_tokens_to_compute(decoder) < min_handover_tokens):
        return decoder
    return _cheapest(sequence, prefillers, costs.on)


def choose_target(
    allocation: Allocation, source: WorkerScheduler, workers: Iterable[WorkerScheduler]
) -> RankScheduler | None:
    """Choose a rank to hand a sequence over to.

    Hand-overs only go from draining to prefill to decode workers, so they cannot deadlock. A draining worker
    keeps running a sequence until a target has room for it. Any other keeps it if its blocks cannot move.
    """
    sequence = allocation.sequence
    prefillers, targets = _by_role(sequence, workers)
    if source.is_draining:
        num_tokens = allocation.num_known_tokens  # Errs towards waiting, as it counts on no prefix hit.
        targets = [target for target in targets or prefillers if target.has_room_for(sequence, num_tokens)]
    else:
        targets = [target for target in targets if can_transfer(source.capacity, target.capacity)]
    return _cheapest(sequence, targets, lambda each: MOVED_TOKEN_COST * each.num_uncached_tokens(sequence))


def reroutes(dp_ranks: list[RankScheduler]) -> Iterator[tuple[Sequence, RankScheduler]]:
    """Yield queued sequences that cannot start where they are, each with a rank of the worker where it can.

    A rank with no rows takes as long over a step as the others, so its time would be lost.
    """
    idle = [each for each in dp_ranks if not each.num_waiting]
    for dp_rank in dp_ranks:
        while idle and (sequence := dp_rank.blocked):
            roomy = [each for each in idle if each.has_room_for(sequence, len(sequence.token_ids))]
            if (target := _cheapest(sequence, roomy, methodcaller("num_uncached_tokens", sequence))) is None:
                break
            idle.remove(target)
            yield sequence, target


def _by_role(
    sequence: Sequence, workers: Iterable[WorkerScheduler]
) -> tuple[list[RankScheduler], list[RankScheduler]]:
    prefillers: list[RankScheduler] = []
    decoders: list[RankScheduler] = []
    for scheduler in workers:
        capacity = scheduler.capacity
        if scheduler.is_draining or sequence.max_len > capacity.kv_cache_tokens:
            continue
        if sequence.min_chunk_tokens <= capacity.max_num_batched_tokens:
            (prefillers if capacity.role is Role.PREFILL else decoders).extend(scheduler.dp_ranks)
    return prefillers, decoders


def _adapter_cost(sequence: Sequence, dp_rank: RankScheduler) -> int:
    if not dp_rank.lora_slots.admits(sequence):
        return _SLOT_WAIT_COST
    return 0 if dp_rank.lora_slots.has_adapter_of(sequence) else _FILL_COST


def _cheapest(
    sequence: Sequence, dp_ranks: list[RankScheduler], prompt_cost: Callable[[RankScheduler], float]
) -> RankScheduler | None:
    def cost(each: RankScheduler) -> tuple[float, int]:
        """A tie goes to another worker before another rank, which would share its steps."""
        load = each.num_backlog_tokens + _STREAM_COST * each.num_streams
        load += _adapter_cost(sequence, each)
        return load + prompt_cost(each), each.dp_rank

    if len(dp_ranks) == 1:
        return dp_ranks[0]
    return min(dp_ranks, key=cost, default=None)
