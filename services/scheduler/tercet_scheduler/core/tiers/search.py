"""Finds the prefix that a rank could restore for a sequence, and whether that beats computing it."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import NamedTuple

from tercet_scheduler.core.kv_transfers import can_transfer
from tercet_scheduler.core.rank_scheduler import RankScheduler
from tercet_scheduler.core.sequence import Sequence
from tercet_scheduler.core.tiers import Tier
from tercet_scheduler.core.worker_scheduler import WorkerScheduler

type IndicesByGroup = list[list[int]]

_NEGLIGIBLE = 0.1  # If a restore costs this share of what it saves, no other is looked for.


@dataclass(frozen=True, eq=False, slots=True)
class Source:
    """A tier from which one worker can restore: its own, or any of another worker's."""

    rank: RankScheduler
    tier: Tier
    is_peer: bool
    has: Callable[[int, bytes], bool]  # Given a group and a hash.

    @property
    def route(self) -> Tier | str:
        return self.rank.worker if self.is_peer else self.tier

    @property
    def label(self) -> str:
        return "p2p" if self.is_peer else self.tier.value

    def byte_seconds(self, target: RankScheduler) -> float:
        """A disk never beats host memory, which a worker reads in its place if it can."""
        costs = self.rank.costs
        reading = 0 if self.tier is Tier.DEVICE else max(map(costs.byte_seconds, (Tier.HOST, self.tier)))
        return reading + (target.costs.byte_seconds(self.route) if self.is_peer else 0)


class Prefix(NamedTuple):
    num_tokens: int
    parts: dict[Source, IndicesByGroup]  # The blocks that the device lacks, from the nearest source on.
    seconds: float


def sources_for(target: RankScheduler, workers: Iterable[WorkerScheduler]) -> list[Source]:
    """Nearest first. Only a worker that computes the same bits is one, and none that is about to leave."""
    own = [_source(target, tier, is_peer=False) for tier in Tier if tier in target.capacity.tier_bytes]
    fingerprint = target.capacity.block_fingerprint
    peers = [
        rank
        for each in workers
        if fingerprint and each.capacity.block_fingerprint == fingerprint
        if each.name != target.worker
        and not each.is_draining
        and can_transfer(each.capacity, target.capacity)
        for rank in each.dp_ranks
    ]
    return own + [
        _source(rank, tier, is_peer=True)
        for tier in Tier
        for rank in peers
        if tier is Tier.DEVICE
        or (tier in rank.capacity.tier_bytes and rank.dp_rank in rank.capacity.tier_ranks)
    ]


def best_prefix(
    rank: RankScheduler, sequence: Sequence, num_cached: int, sources: list[Source]
) -> tuple[Prefix | None, bool]:
    """Return the prefix whose restoring saves most time, if any does, and whether there was one at all.

    It is the longest, from the nearest sources, unless it is better to do without the slowest of them.
    """
    best, best_gain, was_found = None, 0.0, False
    while prefix := _longest_prefix(rank, sequence, num_cached, sources):
        was_found = True
        if (gain := _gain(rank, prefix, num_cached)) > best_gain:
            best, best_gain = prefix, gain
        if prefix.seconds < _NEGLIGIBLE * gain:
            break
        slowest = max(source.byte_seconds(rank) for source in prefix.parts)
        sources = [source for source in sources if source.byte_seconds(rank) < slowest]
    return best, was_found


def _source(rank: RankScheduler, tier: Tier, *, is_peer: bool) -> Source:
    device = rank.kv_cache.device
    if tier is Tier.DEVICE:
        return Source(rank, tier, is_peer, lambda group, key: device.find(group, key) is not None)
    held = device.tiers.hashes[tier]
    return Source(rank, tier, is_peer, lambda group, key: key in held[group])


def _gain(rank: RankScheduler, prefix: Prefix, num_cached: int) -> float:
    """The seconds saved. Until computing is measured, any restore that can end is taken to beat it."""
    num_tokens, costs = prefix.num_tokens - num_cached, rank.costs
    if costs.token_seconds is None:
        return num_tokens / (1 + prefix.seconds)
    # On a busy rank it starts a step later. But that delays only itself, and its prefill would delay all.
    num_others = rank.num_running
    delay = costs.decode_seconds / (1 + num_others) if num_others else 0
    return num_tokens * costs.token_seconds - prefix.seconds - delay


def _longest_prefix(
    rank: RankScheduler, sequence: Sequence, num_cached: int, sources: list[Source]
) -> Prefix | None:
    kv_cache, size = rank.kv_cache, rank.capacity.block_size

    def find(group: int, index: int) -> Source | None:
        block_hash = sequence.block_hash(index, size)
        for source in sources:
            if source.has(group, block_hash):
                return source
        return None

    if not sources or (end := kv_cache.longest_hit(sequence, num_cached, find)) <= num_cached:
        return None
    missing = kv_cache.missing_blocks(sequence, end)
    parts: dict[Source | None, IndicesByGroup] = {source: [[] for _ in missing] for source in sources}
    for group, indices in enumerate(missing):
        for index in indices:
            parts[find(group, index)][group].append(index)
    used = {source: parts[source] for source in sources if any(parts[source])}
    seconds = sum(
        each.byte_seconds(rank) * rank.capacity.bytes_of(map(len, own)) for each, own in used.items()
    )
    return Prefix(end, used, seconds) if used else None
