"""The module through which a sparse attention layer uses one array of the cache."""

import jax
import jax.numpy as jnp
import torch
from vllm.model_executor.layers.attention_layer_base import AttentionLayerBase

from tercet_kernels import sparse
from tercet_kernels.layout import TokenLayout
from tercet_runtime.state.sparse_index import RowSpec
from tercet_runtime.vllm_bridge.trace_context import current_trace


@AttentionLayerBase.register
class RowCache(torch.nn.Module):  # type: ignore[misc]
    """Rows are numbered from the start of each token's sequence, and -1 is none."""

    cache_index: int  # `bind_cache_layers` sets it.
    takes_cache_scales = False  # Whether it applies those that a checkpoint has for an FP8 cache.

    def __init__(self, spec: RowSpec) -> None:
        super().__init__()
        self.spec = spec

    @property
    def state_specs(self) -> tuple[RowSpec]:
        return (self.spec,)

    @property
    def array(self) -> jax.Array:
        return current_trace.get().cache[self.cache_index]

    @property
    def layout(self) -> TokenLayout:
        return current_trace.get().layouts[self.cache_index]

    @property
    def rows_per_block(self) -> int:
        return self.array.shape[1] // self.spec.num_kv_heads

    def ids_of(self, rows: jax.Array) -> jax.Array:
        """Return the ids of rows [T, KV heads, K]."""
        return sparse.row_ids(rows, self.layout, self.rows_per_block)

    def write(self, rows: jax.Array) -> None:
        """Store each token's rows [T, KV heads, width], if it is the last token that they stand for."""
        spec = self.spec
        ids = sparse.new_row_ids(self.layout, self.rows_per_block, spec.tokens_per_row, spec.num_kv_heads)
        self._keep(current_trace.get().platform.write_rows(self.array, rows.reshape(len(ids), -1), ids))

    def attend(
        self,
        q: jax.Array,
        rows: jax.Array,
        earlier: sparse.Attended | None = None,
        *,
        scale: float,
        values: range,
    ) -> sparse.Attended:
        """Attend from q [T, H, D] to rows [T, KV heads, K]. The result is [T * KV heads, ...]."""
        ids = self.ids_of(rows).reshape(-1, rows.shape[2])
        kernel, grouped = current_trace.get().platform.sparse_attention, q.reshape(len(ids), -1, q.shape[2])
        return kernel(grouped, self.array, ids, earlier, scale=scale, values=values)

    def select(self, q: jax.Array, weights: jax.Array, keys: jax.Array, top_k: int) -> None:
        """Run a lightning indexer on this index, and leave its choice for the attention that follows.

        Models also multiply the scores by a positive constant, which changes no choice.
        """
        trace, ratio = current_trace.get(), self.spec.tokens_per_row
        chosen, array = trace.platform.select_keys(
            q, weights, keys, self.array, self.layout, top_k=top_k, tokens_per_key=ratio
        )
        self._keep(array)
        trace.chosen_rows.append(chosen[:, None])

    def select_all(self) -> None:
        """Choose every row that is complete, for the attention that follows."""
        rows = jnp.arange(self.layout.block_tables.shape[1] * self.rows_per_block)
        counts = (self.layout.positions[:, None, None] + 1) // self.spec.tokens_per_row
        current_trace.get().chosen_rows.append(jnp.where(rows < counts, rows, -1))

    def _keep(self, array: jax.Array) -> None:
        trace = current_trace.get()
        trace.cache[self.cache_index] = array
        trace.attended.add(self.cache_index)
