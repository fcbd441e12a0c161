"""The published figures of the GPUs that `tercet plan` knows. Importing this does not import JAX."""

import re
from typing import NamedTuple


class Rating(NamedTuple):
    memory_bytes: int  # As CUDA reports it, which leaves out what ECC and the driver take.
    bytes_per_second: float
    bf16_ops_per_second: float  # Dense.


def _gibibytes(count: float) -> int:
    return int(count * 2**30)


# By their names in `tercet_kernels.gpu.cards`. The first three are the SXM cards.
RATINGS = {
    "h100": Rating(_gibibytes(79.1), 3.35e12, 989e12),  # Sold as 80 GB.
    "h200": Rating(_gibibytes(139.7), 4.8e12, 989e12),  # 141 GB.
    "a100": Rating(_gibibytes(79.1), 2.039e12, 312e12),  # 80 GB.
    "l4": Rating(_gibibytes(21.9), 0.3e12, 121e12),  # 24 GB.
}


def rating_of(device_kind: str) -> Rating | None:
    """Return the rating of a card's family, by the card's name."""
    return next((RATINGS[word] for word in re.split(r"\W", device_kind.lower()) if word in RATINGS), None)
