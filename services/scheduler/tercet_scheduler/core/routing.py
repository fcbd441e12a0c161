"""Chooses a sequence's worker, weighing the prefix that each has cached against the work that it has."""

from collections.abc import Iterable

from tercet_scheduler.core.capacity import Role
from tercet_scheduler.core.placement import Placement
from tercet_scheduler.core.replica import Replica
from tercet_scheduler.core.sequence import Sequence

# Costs are counted in tokens to prefill. So a worker that has a prefix of 1,024 tokens keeps
# attracting its requests until it has 16 streams more than another.
_STREAM_COST = 64
_MOVED_TOKEN_COST = 1 / 8


def choose_worker(
    sequence: Sequence, replicas: Iterable[Replica], min_handover_tokens: int
) -> Replica | None:
    """For a sequence whose blocks are held nowhere."""
    prefillers, decoders = _by_role(sequence, replicas)
    decoder = _cheapest(sequence, decoders, 1)
    if decoder and (not prefillers or decoder.num_uncached_tokens(sequence) < min_handover_tokens):
        return decoder
    return _cheapest(sequence, prefillers, 1)


def choose_target(placement: Placement, source: Replica, replicas: Iterable[Replica]) -> Replica | None:
    """Hand-overs run from draining to prefill to decode workers, so they cannot wait in a ring.

    A draining worker has nothing better to do than to run a sequence, until a target has room for it.
    """
    prefillers, targets = _by_role(placement.sequence, replicas)
    if source.is_draining:
        targets = [target for target in targets or prefillers if target.has_room_for(placement)]
    return _cheapest(placement.sequence, targets, _MOVED_TOKEN_COST)


def _by_role(sequence: Sequence, replicas: Iterable[Replica]) -> tuple[list[Replica], list[Replica]]:
    prefillers: list[Replica] = []
    decoders: list[Replica] = []
    for replica in replicas:
        if not replica.is_draining and sequence.max_len <= replica.capacity.kv_cache_tokens:
            (prefillers if replica.capacity.role is Role.PREFILL else decoders).append(replica)
    return prefillers, decoders


def _cheapest(sequence: Sequence, replicas: list[Replica], token_cost: float) -> Replica | None:
    def cost(replica: Replica) -> float:
        load = replica.num_backlog_tokens + _STREAM_COST * (replica.num_running + replica.num_waiting)
        return load + token_cost * replica.num_uncached_tokens(sequence)

    if len(replicas) == 1:
        return replicas[0]
    return min(replicas, key=cost, default=None)
