"""The size of the staging area. `block_bytes` is what a block of each KV cache group takes on one device."""

import dataclasses
from collections.abc import Sequence

from tercet_common.errors import StartupError
from tercet_common.kv_cache.block_counts import TRANSFERS_IN_STAGING, cdiv
from tercet_worker.capacity import Capacity


def wanted_staging_blocks(capacity: Capacity, num_tokens: int | None) -> int:
    """The blocks for --kv-staging-tokens. By default, each transfer can carry a prompt's chunk."""
    block_size, unit = capacity.block_size, capacity.piece_sizes[0]
    if num_tokens is None:
        chunk = cdiv(min(capacity.max_num_batched_tokens, capacity.max_model_len), block_size)
        return TRANSFERS_IN_STAGING * capacity.staging_for([max(chunk, capacity.piece_sizes[-1])])
    if 0 < num_tokens < unit * block_size:
        raise StartupError(
            f"--kv-staging-tokens is {num_tokens}, but must be 0 or at least {unit * block_size}."
        )
    return num_tokens // (unit * block_size) * unit


def staging_bytes(capacity: Capacity, block_bytes: Sequence[int]) -> int:
    """The most that transfers take on one device."""
    if not capacity.staging_blocks:
        return 0
    return capacity.staging_blocks * max(block_bytes) + _blank_bytes(capacity, block_bytes)


def with_staging_within(capacity: Capacity, block_bytes: Sequence[int], most_bytes: float) -> Capacity:
    """Shrink the staging area until it takes at most `most_bytes` on each device."""
    unit = capacity.piece_sizes[0]
    num_units = int(most_bytes - _blank_bytes(capacity, block_bytes)) // (unit * max(block_bytes))
    return dataclasses.replace(
        capacity, staging_blocks=min(capacity.staging_blocks, max(0, num_units) * unit)
    )


def _blank_bytes(capacity: Capacity, block_bytes: Sequence[int]) -> int:
    """A bound on `BlockCopier`'s blanks: a piece of each size, in each of the two forms."""
    return 2 * sum(capacity.piece_sizes) * sum(block_bytes) if capacity.num_dp_ranks > 1 else 0
