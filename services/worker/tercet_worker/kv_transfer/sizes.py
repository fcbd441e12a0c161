"""The size of the staging area. `block_bytes` is what a block of each KV cache group takes on one device."""

import dataclasses
from collections.abc import Sequence

from tercet_common.errors import StartupError
from tercet_common.kv_cache.block_counts import TRANSFERS_IN_STAGING, cdiv
from tercet_worker.capacity import Capacity


def wanted_staging_blocks(capacity: Capacity, num_tokens: int | None) -> int:
    """The blocks for --kv-staging-tokens. By default, each transfer can carry a prompt's chunk.

    There is then also room for two recurrent states, since a pair of workers may fill only half.
    """
    block_size, unit, weights = capacity.block_size, capacity.piece_sizes[0], capacity.staging_weights
    if num_tokens is None:
        chunk = cdiv(min(capacity.max_num_batched_tokens, capacity.max_model_len), block_size)
        transfer = unit * cdiv(max(chunk, capacity.piece_sizes[-1]), unit)
        if capacity.groups[0].state.is_whole_state:
            return TRANSFERS_IN_STAGING * weights[0]
        return TRANSFERS_IN_STAGING * transfer + 2 * sum(
            weights[each] for each in capacity.whole_state_groups
        )
    if 0 < num_tokens < (least := max(unit, *weights) * block_size):
        raise StartupError(f"--kv-staging-tokens is {num_tokens}, but must be 0 or at least {least}.")
    return num_tokens // (unit * block_size) * unit


def staging_bytes(capacity: Capacity, block_bytes: Sequence[int]) -> int:
    """The most that transfers take on one device."""
    if not capacity.staging_blocks:
        return 0
    return capacity.staging_blocks * _staged_bytes(capacity, block_bytes) + _blank_bytes(
        capacity, block_bytes
    )


def with_staging_within(capacity: Capacity, block_bytes: Sequence[int], most_bytes: float) -> Capacity:
    """Shrink the staging area until it takes at most `most_bytes` on each device."""
    unit, room = capacity.piece_sizes[0], int(most_bytes - _blank_bytes(capacity, block_bytes))
    num_blocks = min(capacity.staging_blocks, room // (unit * _staged_bytes(capacity, block_bytes)) * unit)
    is_of_use = num_blocks >= max(capacity.staging_weights)
    return dataclasses.replace(capacity, staging_blocks=num_blocks if is_of_use else 0)


def _staged_bytes(capacity: Capacity, block_bytes: Sequence[int]) -> int:
    """The most that one of `staging_blocks` holds."""
    return max(map(cdiv, block_bytes, capacity.staging_weights))


def _blank_bytes(capacity: Capacity, block_bytes: Sequence[int]) -> int:
    """A bound on `BlockCopier`'s blanks: a piece of each size, in each of the two forms."""
    pieces = (sum(capacity.piece_sizes_of(group)) * size for group, size in enumerate(block_bytes))
    return 2 * sum(pieces) if capacity.num_dp_ranks > 1 else 0
