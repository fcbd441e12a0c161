"""Sparse attention: an index's keys, and the rows among which it chooses. Both use one block table.

Every array is a cache of rows, as `tercet_kernels.sparse` describes it.
"""

from dataclasses import dataclass
from typing import Any, Literal

import jax

from tercet_platform import Platform
from tercet_runtime.model import AttentionSpec
from tercet_runtime.state import StateSpec, TransferFormat
from tercet_runtime.state.full_attention import FullAttention
from tercet_runtime.state.sliding_window import SlidingWindow


@dataclass(frozen=True, kw_only=True)
class RowSpec(AttentionSpec):
    """One array of a sparse attention layer. Each KV head has rows of `head_dim` numbers."""

    # Activations keep their own dtype, and a platform lays out a lightning indexer's "index" itself.
    holds: Literal["entries", "activations", "index", "block_index"] = "entries"
    tokens_per_row: int = 1  # More than one if the layer compresses them.
    is_sharded: bool = False  # Whether tensor shards divide the KV heads. If not, each has them all.
    head_groups: int = 0  # If set, the query heads are in so many groups, which a tensor shard holds whole.

    @property
    def is_main(self) -> bool:
        """Whether it has its layer's entry for each token, as one array of every layer does."""
        return self.holds == "entries" and self.tokens_per_row == 1

    @property
    def state(self) -> StateSpec:
        return RowWindow(self.window) if self.window else SparseIndex()


@dataclass(frozen=True)
class SparseIndex(FullAttention):
    kind = "sparse_index"

    def array_shape(
        self, layer: Any, platform: Platform, num_blocks: int, block_size: int
    ) -> jax.ShapeDtypeStruct:
        rows = layer.num_kv_heads * block_size // layer.tokens_per_row
        if layer.holds == "index":
            return platform.index_cache(num_blocks, rows, layer.head_dim, layer.tokens_per_row)
        dtype = platform.dtype if layer.holds == "activations" else platform.kv_cache_dtype
        return jax.ShapeDtypeStruct((num_blocks, rows, layer.head_dim), dtype)

    def num_transfer_heads(self, layer: Any, platform: Platform) -> int:
        return super().num_transfer_heads(layer, platform) if layer.is_sharded else 1

    def transfer_format(self, layer: Any, platform: Platform, block_size: int) -> TransferFormat:
        return TransferFormat(1 if self.num_transfer_heads(layer, platform) > 1 else None)


@dataclass(frozen=True)
class RowWindow(SparseIndex, SlidingWindow):
    """The rows of the last `window` tokens, such as those that a compressor has yet to compress."""

    kind = SlidingWindow.kind
