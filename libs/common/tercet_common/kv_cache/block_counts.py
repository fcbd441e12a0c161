"""Block arithmetic that both ends share, so that a worker's pools hold what a scheduler admits."""

from collections.abc import Iterable

# A pair of workers may fill half of the staging area. Four transfers at once keep a source's steps, the
# network and a target's steps from waiting for each other.
TRANSFERS_IN_STAGING = 8


def cdiv(dividend: int, divisor: int) -> int:
    """Divide, rounding up."""
    return -(-dividend // divisor)


def blocks_behind(window: int, block_size: int) -> int:
    """The number of blocks that a sliding window needs before the block of the next token.

    The count holds for any token of that block. A prefix hit ends on a block boundary, so it needs only
    these.
    """
    return max(1, cdiv(window - 1, block_size))


def window_blocks(window: int, block_size: int, num_tokens: int) -> int:
    """The most blocks that a sliding window holds to compute `num_tokens`, wherever they start."""
    return blocks_behind(window, block_size) + cdiv(block_size - 1 + num_tokens, block_size)


def staged_blocks(counts: Iterable[int], weights: Iterable[int], unit: int) -> int:
    """The staging that a transfer takes, given each KV cache group's blocks and what one of them takes."""
    return sum(cdiv(count * weight, unit) * unit for count, weight in zip(counts, weights, strict=True))


def max_transfer_blocks(staging_blocks: int, unit: int) -> int:
    """The most blocks in one of a hand-over's transfers. It is 0 if the staging area is too small for any."""
    num_units = staging_blocks // unit
    return unit * max(num_units // TRANSFERS_IN_STAGING, min(num_units, 1))


def bytes_of(blocks: Iterable[int], block_bytes: Iterable[int]) -> int:
    """The total size of some blocks. Both arguments have an entry for each group."""
    return sum(count * size for count, size in zip(blocks, block_bytes, strict=True))
