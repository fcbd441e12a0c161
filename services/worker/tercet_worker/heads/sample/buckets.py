"""How many rows of logits a step pays for.

A token bucket's `logits` program has a row for all that such a step could sample. A large step that samples
few rows first moves their hidden states into a smaller bucket, and runs that one's logits and samplers. So
the number of programs is that of the buckets, and not that of their pairs.
"""

import numpy as np

from tercet_runtime.execution.packing import Int32Array
from tercet_worker.capacity import Capacity
from tercet_worker.heads.sample.inputs import NO_ROW


def logits_bucket(capacity: Capacity, token_bucket: int, num_samples: int) -> int:
    """The token bucket whose `logits` program a step runs, given the samples of its busiest rank."""
    return capacity.token_bucket(num_samples) if capacity.buckets_samples else token_bucket


def logits_buckets(capacity: Capacity, token_bucket: int) -> list[int]:
    """All that `logits_bucket` may give for a step of that size, ascending."""
    largest = logits_bucket(capacity, token_bucket, capacity.sample_bucket(token_bucket))
    smallest = logits_bucket(capacity, token_bucket, 0)
    return [each for each in capacity.token_buckets if smallest <= each <= largest]


def smaller_buckets(capacity: Capacity, token_bucket: int) -> list[int]:
    """The buckets into which a step of that size may move its rows. `select` has a result for each."""
    return [each for each in logits_buckets(capacity, token_bucket) if each < token_bucket]


def select_inputs(token_indices: Int32Array, num_ranks: int, width: int) -> tuple[Int32Array, Int32Array]:
    """Return `select`'s input, of `width` indices for each rank, and those tokens' indices in its result."""
    by_rank = token_indices.reshape(num_ranks, -1)
    selected = np.zeros((num_ranks, width), np.int32)
    selected[:, : by_rank.shape[1]] = np.maximum(by_rank, 0)
    moved = np.where(by_rank == NO_ROW, NO_ROW, np.arange(by_rank.shape[1], dtype=np.int32))
    return selected.reshape(-1), moved.reshape(-1)
