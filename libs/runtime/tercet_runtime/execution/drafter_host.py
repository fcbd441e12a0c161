"""What a worker lends to a drafter that runs inside it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import jax


@dataclass(frozen=True, kw_only=True)
class DrafterHost:
    devices: Sequence[jax.Device]  # The drafter may shard itself over these, or over the first few.
    max_model_len: int
    # (bytes of the drafter's weights, bytes of one token in its KV pool) -> the tokens that its pool may hold
    pool_tokens: Callable[[int, float], int]
