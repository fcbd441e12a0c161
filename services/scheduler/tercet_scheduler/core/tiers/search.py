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
    wait_seconds: Callable[[], float] = lambda: 0  # How long until it could begin.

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
    peers = [each for each in workers if _may_pull(each, target)]
    own = [_tier_of(target, tier, is_peer=False) for tier in Tier if tier in target.capacity.tier_bytes]
    devices = [_device_of(peer, rank) for peer in peers for rank in peer.dp_ranks]
    tiers = [
        _tier_of(peer.dp_ranks[tier_rank], tier, is_peer=True)
        for tier in Tier
        for peer in peers
        if tier in peer.capacity.tier_bytes
        for tier_rank in peer.tiers
    ]
    return own + devices + tiers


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
        sources = _without_slowest(rank, sources, prefix)
    return best, was_found


def _may_pull(peer: WorkerScheduler, target: RankScheduler) -> bool:
    fingerprint = target.capacity.block_fingerprint
    is_alike = bool(fingerprint) and peer.capacity.block_fingerprint == fingerprint
    is_available = peer.name != target.worker and not peer.is_draining
    return is_alike and is_available and can_transfer(peer.capacity, target.capacity)


def _device_of(peer: WorkerScheduler, rank: RankScheduler) -> Source:
    """Its blocks are copied after the steps in flight, which may take far longer than the transfer."""
    device = rank.kv_cache.device

    def has(group: int, block_hash: bytes) -> bool:
        return device.find(group, block_hash) is not None

    return Source(rank, Tier.DEVICE, is_peer=True, has=has, wait_seconds=peer.prefill_seconds_in_flight)


def _tier_of(rank: RankScheduler, tier: Tier, *, is_peer: bool) -> Source:
    held = rank.kv_cache.device.tiers.hashes[tier]
    return Source(rank, tier, is_peer, lambda group, block_hash: block_hash in held[group])


def _without_slowest(rank: RankScheduler, sources: list[Source], prefix: Prefix) -> list[Source]:
    """Keep the sources that would bring a prefix of this size sooner than the slowest of its own."""
    size = sum(rank.capacity.bytes_of(map(len, indices)) for indices in prefix.parts.values())
    seconds = {each: each.wait_seconds() + each.byte_seconds(rank) * size for each in sources}
    slowest = max(seconds[each] for each in prefix.parts)
    return [each for each in sources if seconds[each] < slowest]


def _gain(rank: RankScheduler, prefix: Prefix, num_cached: int) -> float:
    """The seconds saved. Until computing is measured, any restore that can end is taken to beat it."""
    num_tokens = prefix.num_tokens - num_cached
    alike = rank, *(source.rank for source in prefix.parts)  # A peer has the same devices and mesh.
    token_seconds = next(filter(None, (each.costs.token_seconds for each in alike)), None)
    if token_seconds is None:
        return num_tokens / (1 + prefix.seconds)
    # On a busy rank it starts a step later. But that delays only itself, and its prefill would delay all.
    num_others = rank.num_running
    delay = rank.costs.decode_seconds / (1 + num_others) if num_others else 0
    return num_tokens * token_seconds - prefix.seconds - delay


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
    if not (used := {source: parts[source] for source in sources if any(parts[source])}):
        return None
    seconds = sum(
        each.byte_seconds(rank) * rank.capacity.bytes_of(map(len, own)) for each, own in used.items()
    )
    return Prefix(end, used, seconds + max(each.wait_seconds() for each in used))
