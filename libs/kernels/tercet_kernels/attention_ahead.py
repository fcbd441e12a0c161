"""Attention for the tokens that see later ones, as within an image, beside a kernel that is only causal.

That kernel has already written the step's keys and values. This reads them back, in plain JAX, and replaces
those tokens' outputs. A step without such tokens does no work here.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from tercet_kernels.layout import TokenLayout
from tercet_kernels.reference import wide_einsum

_TILE = 256  # The most queries that are attended together.

type ReadBlock = Callable[[jax.Array], tuple[jax.Array, jax.Array]]  # A block's id -> k and v [size, Hkv, D]
type _Softmax = tuple[jax.Array, jax.Array, jax.Array]  # The peak, the total weight and the weighted values.


def attend_ahead(
    q: jax.Array,
    causal: jax.Array,
    key_ends: jax.Array,
    layout: TokenLayout,
    read_block: ReadBlock,
    *,
    window: int | None,
    **options: Any,
) -> jax.Array:
    """Return the `causal` output [T, H, D], with new rows for the tokens whose `key_ends` are not 0."""
    tokens, tile = jnp.arange(len(q)), min(_TILE, len(q))
    first_keys = jnp.maximum(layout.positions + 1 - window, 0) if window else jnp.zeros_like(tokens)

    def add_tile(state: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        is_due, output = state
        first = jnp.argmax(is_due)
        seq = (layout.query_starts[1:] <= first).sum()
        start = jnp.minimum(first, len(q) - tile)
        in_tile = is_due & (tokens < jnp.minimum(start + tile, layout.query_starts[seq + 1]))
        own = functools.partial(jax.lax.dynamic_slice_in_dim, start_index=start, slice_size=tile)
        keys = jnp.where(own(in_tile), own(first_keys), first_keys[first]), own(in_tile * key_ends)
        attended = _attend_tile(own(q), *keys, layout.block_tables[seq], read_block, **options)
        rows = jnp.where(own(in_tile)[:, None, None], attended, own(output))
        return is_due & ~in_tile, jax.lax.dynamic_update_slice_in_dim(output, rows, start, 0)

    is_due = (key_ends > 0) & (tokens < layout.num_tokens)
    return jax.lax.while_loop(lambda state: state[0].any(), add_tile, (is_due, causal))[1]


def _attend_tile(
    q: jax.Array,
    first_keys: jax.Array,
    end_keys: jax.Array,
    block_table: jax.Array,
    read_block: ReadBlock,
    *,
    scale: float,
    soft_cap: float | None,
    sinks: jax.Array | None,
) -> jax.Array:
    """Attend from q [tile, H, D] of one sequence by online softmax, a block of keys at a time."""
    block_size, num_kv_heads, _ = jax.eval_shape(read_block, block_table[0])[0].shape
    grouped = q.reshape(len(q), num_kv_heads, -1, q.shape[2])

    def add_block(index: jax.Array, softmax: _Softmax) -> _Softmax:
        peak, total, weighted = softmax
        positions = index * block_size + jnp.arange(block_size)
        visible = (first_keys[:, None] <= positions) & (positions < end_keys[:, None])
        keys, values = (each.astype(q.dtype) for each in read_block(block_table[index]))
        values = jnp.where(visible.any(0)[:, None, None], values, 0)  # An unused slot may hold NaN.
        scores = wide_einsum("thgd,khd->hgtk", grouped, keys) * scale
        if soft_cap:
            scores = soft_cap * jnp.tanh(scores / soft_cap)
        scores = jnp.where(visible, scores, -jnp.inf)
        new_peak = jnp.maximum(peak, scores.max(-1, keepdims=True))
        weights, decay = jnp.exp(scores - new_peak), jnp.exp(peak - new_peak)
        added = wide_einsum("hgtk,khd->hgtd", weights.astype(q.dtype), values)
        return new_peak, total * decay + weights.sum(-1, keepdims=True), weighted * decay + added

    weighted = jnp.zeros_like(grouped, jnp.float32).transpose(1, 2, 0, 3)
    zeros = weighted[..., :1]
    peak, total = zeros + jnp.finfo(jnp.float32).min, zeros
    if sinks is not None:
        peak, total = zeros + sinks.reshape(num_kv_heads, -1, 1, 1), zeros + 1
    first_block, end_block = first_keys.min() // block_size, -(-end_keys.max() // block_size)
    _, total, weighted = jax.lax.fori_loop(first_block, end_block, add_block, (peak, total, weighted))
    # The largest weight is one, so only a query that sees no key has a smaller total.
    return (weighted / jnp.maximum(total, 1)).transpose(2, 0, 1, 3).reshape(q.shape).astype(q.dtype)
