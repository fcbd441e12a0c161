"""Full attention: the keys and values of every token."""

from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING

import jax
import jax.numpy as jnp

from tercet_common.errors import StartupError
from tercet_common.kv_cache.block_counts import cdiv
from tercet_platform import Platform
from tercet_runtime.state import StateSpec, TransferFormat, TransferHead

if TYPE_CHECKING:
    from tercet_runtime.model import AttentionSpec


@dataclass(frozen=True)
class FullAttention(StateSpec):
    kind = "full_attention"

    def array_shape(
        self, layer: "AttentionSpec", platform: Platform, num_blocks: int, block_size: int
    ) -> jax.ShapeDtypeStruct:
        shape = platform.cache_shape(num_blocks, block_size, layer.num_kv_heads, layer.head_dim)
        return jax.ShapeDtypeStruct(shape, platform.kv_cache_dtype)

    def num_allocated_tokens(self, table_length: int, block_size: int) -> int:
        return table_length * block_size

    def max_table_length(self, num_tokens: int, block_size: int) -> int:
        return cdiv(num_tokens, block_size)

    def num_transfer_heads(self, layer: "AttentionSpec", platform: Platform) -> int:
        """A platform that cannot have tensor shards need not lay its cache out by head."""
        shards = platform.meshes.parallelism.shards
        if shards == 1 and all(size == 1 for size in platform.tensor_parallel_sizes):
            return 1
        return layer.num_kv_heads * shards // layer.kv_copies

    def transfer_head(self, layer: "AttentionSpec", platform: Platform, block_size: int) -> TransferHead:
        one_head = replace(layer, num_kv_heads=1) if self.num_transfer_heads(layer, platform) > 1 else layer
        return TransferHead(layer.head_dim, self.array_shape(one_head, platform, 1, block_size).shape[1:])

    def transfer_format(self, layer: "AttentionSpec", platform: Platform, block_size: int) -> TransferFormat:
        """Each key/value head travels by itself, without the padding that a kernel may add."""
        heads = (layer.num_kv_heads, layer.head_dim)
        return TransferFormat(
            _head_axis(layer, platform, block_size) if self.num_transfer_heads(layer, platform) > 1 else None,
            lambda blocks: platform.unpack_heads(blocks, *heads),
            lambda blocks: platform.pack_heads(blocks, *heads),
        )

    @property
    def order(self) -> tuple[int, int, str]:
        return bool(self.window_tokens), -self.window_tokens, self.kind


def _head_axis(layer: "AttentionSpec", platform: Platform, block_size: int) -> int:
    """Find which axis of an unpacked block counts heads, by seeing which grows with their number."""

    def unpacked(num_kv_heads: int) -> jax.Array:
        shape = platform.cache_shape(1, block_size, num_kv_heads, layer.head_dim)
        block = jnp.empty(shape, platform.kv_cache_dtype)
        return platform.unpack_heads(block, num_kv_heads, layer.head_dim)

    count = layer.num_kv_heads
    one, two, own = (jax.eval_shape(partial(unpacked, heads)).shape for heads in (1, 2, count))
    axis = next((axis for axis, size in enumerate(one) if two[axis] == 2 * size), None)
    if axis is None or own != (*one[:axis], count * one[axis], *one[axis + 1 :]):
        raise StartupError(
            f"The cache of the {platform.name} platform cannot be divided by head, so its blocks cannot move "
            "between tensor shards. With --kv-staging-tokens 0, none will."
        )
    return axis
