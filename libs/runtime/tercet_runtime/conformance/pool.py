"""Stands in for a scheduler: gives a few sequences their blocks, and splits them into steps."""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from tercet_kernels.layout import TokenLayout
from tercet_runtime.conformance.tolerances import Array

MAX_SEQS = 4


class BlockPool:
    """Shuffled block tables. Sequence 0 begins in block 0, which is where padding points."""

    def __init__(self, block_size: int, context: int, window: int | None = None) -> None:
        self.block_size = block_size
        self._window = window
        self.num_blocks = MAX_SEQS * -(-context // block_size)
        shuffled = 1 + np.random.default_rng(0).permutation(self.num_blocks - 1)
        self.tables: Array = np.array([0, *shuffled], np.int32).reshape(MAX_SEQS, -1)
        self.lengths = [0] * MAX_SEQS

    def append(self, counts: Mapping[int, int], bucket: int) -> TokenLayout:
        """Add tokens to sequences, given as {sequence: count}, and return that step's layout."""
        positions, kv_lens = np.zeros(bucket, np.int32), np.zeros(MAX_SEQS, np.int32)
        query_starts, tables = np.zeros(MAX_SEQS + 1, np.int32), np.zeros_like(self.tables)
        for row, (seq, count) in enumerate(counts.items()):
            start = query_starts[row]
            positions[start : start + count] = self.lengths[seq] + np.arange(count)
            query_starts[row + 1 :] = start + count
            kv_lens[row] = self.lengths[seq] = self.lengths[seq] + count
            used = -(-kv_lens[row] // self.block_size)
            tables[row, :used] = self.tables[seq, :used]
            if self._window:  # The blocks before it have gone to another sequence.
                freed = max(0, positions[start] + 1 - self._window) // self.block_size
                tables[row, :freed] = self.tables[seq - 1, 0]
        num_decodes = [*(count == 1 for count in counts.values()), False].index(False)
        totals = map(np.int32, (len(counts), num_decodes, query_starts[-1]))
        return TokenLayout._make((positions, query_starts, kv_lens, tables, *totals, None, None, None))


def lengths_for(block_size: int) -> list[int]:
    """Return sequence lengths that end inside a block, at its edge, and at the first token."""
    return [max(150, block_size + 22), block_size, 37, 1]


def budget_for(block_size: int) -> int:
    """Return the tokens in a step: few enough to cut those sequences into several chunks."""
    return max(64, block_size // 2)


def mixed_steps(lengths: Sequence[int], bucket: int) -> Iterator[dict[int, slice]]:
    """Yield each step's tokens by sequence: decodes first, then prefill chunks of random size.

    Every sequence ends with a decode.
    """
    rng = np.random.default_rng(0)
    done = [0] * len(lengths)
    while waiting := [seq for seq, length in enumerate(lengths) if done[seq] < length]:
        counts: dict[int, int] = {}
        for seq in rng.permutation(waiting).tolist():
            if room := min(bucket - sum(counts.values()), max(1, lengths[seq] - done[seq] - 1)):
                counts[seq] = 1 if rng.random() < 0.4 else min(room, int(rng.integers(2, bucket + 8)))
        yield {
            seq: slice(done[seq], done[seq] + counts[seq]) for seq in sorted(counts, key=counts.__getitem__)
        }
        for seq, count in counts.items():
            done[seq] += count
