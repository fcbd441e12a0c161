"""No state: an encoder's layers see a whole input in one step, and keep nothing of it."""

from dataclasses import dataclass
from typing import Any

import jax

from tercet_platform import Platform
from tercet_runtime.state import StateSpec


@dataclass(frozen=True)
class NoState(StateSpec):
    """Its pool has no blocks. A layer's array is one number, as JAX would not shard an empty one."""

    kind = "none"

    def array_shape(
        self, layer: Any, platform: Platform, num_blocks: int, block_size: int
    ) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct((1,), platform.kv_cache_dtype)

    def num_allocated_tokens(self, table_length: int, block_size: int) -> int:
        return block_size  # It is the whole context.

    def max_table_length(self, num_tokens: int, block_size: int) -> int:
        return 0
