"""A make-believe card with 4 GiB of memory, and its own layouts of weights and cache.

It runs on JAX's CPU back end. A real one would name its own, and call its kernels by Pallas or `jax.ffi`.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from tercet_platform import Memory, Platform, TokenLayout

_MEMORY_BYTES = 4 << 30


class Columns(NamedTuple):
    values: Any  # [K, N]
    scales: Any  # [N]


class ExamplePlatform(Platform):
    jax_backend = "cpu"
    dtypes = ("float32", "bfloat16")
    quantizations = ("int8",)
    tensor_parallel_sizes = (1, 2)
    block_size = 8
    default_max_num_seqs = 8
    default_max_num_batched_tokens = 32

    def memory(self, device: jax.Device) -> Memory:
        shards = (shard for array in jax.live_arrays() for shard in array.addressable_shards)
        buffers = {each.data.unsafe_buffer_pointer(): each.data for each in shards if each.device == device}
        return Memory(_MEMORY_BYTES, _MEMORY_BYTES - sum(buffer.nbytes for buffer in buffers.values()))

    def pack_weight(self, weight: np.ndarray[Any, Any]) -> Columns:
        columns = np.ascontiguousarray(weight.T)
        if self.setup.quantization is None:
            return Columns(columns, np.ones(len(weight), np.float32))
        scales = np.maximum(np.abs(columns).max(0).astype(np.float32) / 127, 1e-30)
        return Columns(np.rint(columns / scales).astype(np.int8), scales)

    def matmul(self, x: jax.Array, packed: Columns, num_rows: jax.Array) -> jax.Array:
        product = jnp.matmul(x, packed.values.astype(x.dtype), preferred_element_type=jnp.float32)
        return (product * packed.scales).astype(x.dtype)

    def embed(self, packed: Columns, token_ids: jax.Array) -> jax.Array:
        return (packed.values[:, token_ids] * packed.scales[token_ids]).T

    def cache_shape(
        self, num_blocks: int, block_size: int, num_kv_heads: int, head_dim: int
    ) -> tuple[int, ...]:
        return (num_blocks, block_size, 2, num_kv_heads, head_dim)

    def paged_attention(
        self, q: jax.Array, k: jax.Array, v: jax.Array, cache: jax.Array, layout: TokenLayout, *, scale: float
    ) -> tuple[jax.Array, jax.Array]:
        rows = jnp.arange(len(q))
        tables = layout.block_tables[(rows[:, None] >= layout.query_starts[1:-1]).sum(1)]
        pages, slots = jnp.divmod(layout.positions, self.block_size)
        # Padding is sent past the last block, where the write is dropped.
        blocks = jnp.where(rows < layout.num_tokens, tables[rows, pages], len(cache))
        cache = cache.at[blocks, slots].set(jnp.stack([k, v], axis=1).astype(cache.dtype), mode="drop")

        def attend(token: tuple[jax.Array, jax.Array, jax.Array]) -> jax.Array:
            query, table, position = token
            entries = cache[table].reshape(-1, *cache.shape[2:]).astype(jnp.float32)
            visible = jnp.arange(len(entries)) <= position
            # A slot that is not visible may hold NaN, which a weight of zero would not silence.
            keys, values = jnp.where(visible[:, None, None, None], entries, 0).swapaxes(0, 1)
            grouped = query.reshape(keys.shape[1], -1, keys.shape[2])
            weights = jax.nn.softmax(jnp.einsum("hgd,khd->hgk", grouped, keys) * scale, where=visible)
            return jnp.einsum("hgk,khd->hgd", weights, values).reshape(query.shape).astype(q.dtype)

        return jax.lax.map(attend, (q, tables, layout.positions)), cache
