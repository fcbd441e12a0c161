"""Gives placements their blocks, and takes them back once no step can touch them."""

from tercet_paging.pool import BlockPool
from tercet_scheduler.core.placement import Placement
from tercet_scheduler.core.sequence import Sequence


class BlockTables:
    def __init__(self, data_rank: int, num_blocks: int, block_size: int, *, prefix_caching: bool) -> None:
        self._data_rank = data_rank
        self._pool = BlockPool(num_blocks)
        self._block_size = block_size
        self._prefix_caching = prefix_caching
        # Blocks that the plan being made will fill. Rows of one step cannot read each other's writes,
        # so these enter the index when the plan is complete.
        self._filling: dict[bytes, int] = {}
        self._num_returning = 0  # Retired placements that a step or a pull in flight still names.

    @property
    def num_used(self) -> int:
        return self._pool.num_used

    @property
    def blocks_are_returning(self) -> bool:
        return self._num_returning > 0

    def num_cached_tokens(self, sequence: Sequence) -> int:
        return len(self._find_prefix(sequence, sequence.max_prefix_hit)) * self._block_size

    def place(self, sequence: Sequence) -> Placement | None:
        """Holds blocks for all of a sequence's tokens, so that a prefill never has to preempt.

        Gives None if too few are free, or if waiting one step would give a longer prefix hit.
        """
        size = self._block_size
        prefix = self._find_prefix(sequence, sequence.max_prefix_hit)
        could_be_longer = len(prefix) < sequence.max_prefix_hit // size
        if self._filling and could_be_longer and sequence.block_hash(len(prefix), size) in self._filling:
            return None
        return self._hold(sequence, prefix, len(sequence.token_ids))

    def place_like(self, source: Placement) -> Placement | None:
        """Holds blocks for all that a sequence will have once its rows on another worker are answered."""
        sequence = source.sequence
        prefix = self._find_prefix(sequence, source.num_confirmed_tokens)
        return self._hold(sequence, prefix, source.num_known_tokens)

    def has_room_for(self, num_tokens: int) -> bool:
        return self._blocks_for(num_tokens) <= self._pool.num_free

    def grow(self, placement: Placement, num_tokens: int) -> bool:
        """Makes room for that many more computed tokens, if there are free blocks."""
        missing = placement.num_computed_tokens + num_tokens - len(placement.blocks) * self._block_size
        if missing <= 0:
            return True
        blocks = self._pool.acquire(self._blocks_for(missing))
        if blocks is None:
            return False
        placement.blocks += blocks
        return True

    def begin_row(self, placement: Placement) -> list[int]:
        """Pins the blocks of a row that was just planned, and gives those that the worker lacks."""
        placement.num_rows_in_flight += 1
        self._filling.update(self._newly_full(placement))
        size = self._block_size
        end = min(len(placement.blocks) * size, placement.sequence.max_len - 1)
        fills_at = (placement.num_published_blocks + 1) * size - 1
        placement.steady_until = min(end, fills_at) if self._prefix_caching else end
        return self.take_unsent(placement)

    def take_unsent(self, placement: Placement) -> list[int]:
        new_blocks = placement.blocks[placement.num_sent_blocks :]
        placement.num_sent_blocks = len(placement.blocks)
        return new_blocks

    def end_plan(self) -> None:
        """Steps run in order, so any later plan may read what this one writes."""
        for block_hash, block in self._filling.items():
            self._pool.publish(block, block_hash)
        self._filling.clear()

    def end_row(self, placement: Placement) -> None:
        placement.num_rows_in_flight -= 1
        if placement.retired and placement.num_rows_in_flight == 0:
            self._num_returning -= 1
            self._pool.release(placement.blocks)

    def publish(self, placement: Placement) -> None:
        for block_hash, block in self._newly_full(placement):
            self._pool.publish(block, block_hash)

    def retire(self, placement: Placement) -> None:
        placement.retired = True
        self.publish(placement)
        if placement.num_rows_in_flight:
            self._num_returning += 1
        else:
            self._pool.release(placement.blocks)

    def _find_prefix(self, sequence: Sequence, max_tokens: int) -> list[int]:
        indices = range(max_tokens // self._block_size if self._prefix_caching else 0)
        return self._pool.find_prefix(sequence.block_hash(index, self._block_size) for index in indices)

    def _hold(self, sequence: Sequence, prefix: list[int], num_tokens: int) -> Placement | None:
        blocks = self._pool.acquire(self._blocks_for(num_tokens) - len(prefix), prefix)
        if blocks is None:
            return None
        sequence.epoch += 1
        return Placement(
            sequence,
            sequence.epoch,
            self._data_rank,
            blocks,
            num_placed_tokens=len(sequence.token_ids),
            num_known_tokens=len(sequence.token_ids),
            num_computed_tokens=len(prefix) * self._block_size,
            num_published_blocks=len(prefix),
        )

    def _newly_full(self, placement: Placement) -> list[tuple[bytes, int]]:
        start, end = placement.num_published_blocks, placement.num_confirmed_tokens // self._block_size
        if start >= end or not self._prefix_caching:
            return []
        placement.num_published_blocks = end
        sequence = placement.sequence
        return [(sequence.block_hash(i, self._block_size), placement.blocks[i]) for i in range(start, end)]

    def _blocks_for(self, num_tokens: int) -> int:
        return -(-num_tokens // self._block_size)
