"""Multi-head latent attention (MLA): one compressed vector for every token, whole on each tensor shard."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

import jax

from tercet_platform import Platform
from tercet_runtime.state import TransferFormat
from tercet_runtime.state.full_attention import FullAttention

if TYPE_CHECKING:
    from tercet_runtime.model import AttentionSpec


@dataclass(frozen=True)
class Latent(FullAttention):
    kind = "latent"

    latent_dim: int

    def array_shape(
        self, layer: "AttentionSpec", platform: Platform, num_blocks: int, block_size: int
    ) -> jax.ShapeDtypeStruct:
        rope_dim = layer.head_dim - self.latent_dim
        shape = platform.latent_cache_shape(num_blocks, block_size, self.latent_dim, rope_dim)
        return jax.ShapeDtypeStruct(shape, platform.kv_cache_dtype)

    def num_transfer_heads(self, layer: "AttentionSpec", platform: Platform) -> int:
        return 1

    def transfer_format(self, layer: "AttentionSpec", platform: Platform, block_size: int) -> TransferFormat:
        return TransferFormat()
