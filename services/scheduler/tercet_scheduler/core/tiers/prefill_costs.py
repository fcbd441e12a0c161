"""What a sequence's prefill would cost on each rank, in tokens, given every tier of the cell."""

from collections.abc import Mapping
from typing import NamedTuple

from tercet_scheduler.core.rank_scheduler import RankScheduler
from tercet_scheduler.core.sequence import Sequence
from tercet_scheduler.core.tiers.search import Source, best_prefix

# However fast it moves, a pulled prefix takes room twice, so it is worth staying where the prefix is.
MOVED_TOKEN_COST = 1 / 8
_MIN_RESTORED_TOKEN_COST = 1 / 64  # So that a device wins over a tier.


class _Reach(NamedTuple):
    """A rank's prefix, with what it would restore from its own tiers."""

    num_tokens: int
    cost: float
    source: Source | None  # The farthest of the tiers that it would use.


class PrefillCosts:
    """Each rank's own tiers are searched once. Pulls are priced from the peer with the longest prefix."""

    def __init__(self, sequence: Sequence, sources: Mapping[RankScheduler, list[Source]]) -> None:
        self._sequence = sequence
        self._sources = sources
        self._reaches: dict[RankScheduler, _Reach] = {}

    def num_tokens_to_compute(self, rank: RankScheduler) -> int:
        return len(self._sequence.token_ids) - self._reach(rank).num_tokens

    def on(self, rank: RankScheduler) -> float:
        """The tokens that a rank would compute, and the cost of those that it would restore or pull."""
        if rank not in self._sources:
            return rank.num_uncached_tokens(self._sequence)
        peers = dict.fromkeys(source.rank for source in self._sources[rank] if source.is_peer)
        holder = max(peers, key=lambda peer: self._reach(peer).num_tokens, default=None)
        saving = self._saving_of_pull(rank, holder) if holder else 0
        return self.num_tokens_to_compute(rank) + self._reach(rank).cost - saving

    def _reach(self, rank: RankScheduler) -> _Reach:
        if rank not in self._reaches:
            self._reaches[rank] = self._search(rank)
        return self._reaches[rank]

    def _search(self, rank: RankScheduler) -> _Reach:
        num_cached = rank.kv_cache.num_cached_tokens(self._sequence)
        own = [source for source in self._sources.get(rank, ()) if not source.is_peer]
        prefix, _ = best_prefix(rank, self._sequence, num_cached, own)
        if prefix is None:
            return _Reach(num_cached, 0, None)
        least = _MIN_RESTORED_TOKEN_COST * (prefix.num_tokens - num_cached)
        token_seconds = rank.costs.token_seconds
        cost = max(least, prefix.seconds / token_seconds if token_seconds else 0)
        return _Reach(prefix.num_tokens, cost, [*prefix.parts][-1])

    def _saving_of_pull(self, rank: RankScheduler, holder: RankScheduler) -> float:
        """Nothing, until the link is measured: an untried one is no reason to leave a prefix behind."""
        theirs = self._reach(holder)
        num_tokens = theirs.num_tokens - self._reach(rank).num_tokens
        byte_seconds, token_seconds = rank.costs.measured(holder.worker), rank.costs.token_seconds
        if num_tokens <= 0 or byte_seconds is None or not token_seconds:
            return 0
        byte_seconds += theirs.source.byte_seconds(holder) if theirs.source else 0
        missing = rank.kv_cache.missing_blocks(self._sequence, theirs.num_tokens)
        cost = byte_seconds * rank.capacity.bytes_of(map(len, missing)) / token_seconds
        return max(0, num_tokens - max(cost, MOVED_TOKEN_COST * num_tokens))
