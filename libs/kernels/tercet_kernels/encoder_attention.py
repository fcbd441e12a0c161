"""Attention in both directions and without a cache, for encoders and vision towers, in plain JAX."""

import functools

import jax
import jax.numpy as jnp

from tercet_kernels.nan_isolation import zero_bad_values
from tercet_kernels.reference import wide_einsum

# Scores are held for so many queries and keys at a time, which bounds the memory.
_TILE = 256

type _Softmax = tuple[jax.Array, jax.Array, jax.Array]  # The peak, the total weight and the weighted values.


def encoder_attention(
    q: jax.Array, k: jax.Array, v: jax.Array, starts: jax.Array, *, scale: float, window: int | None = None
) -> jax.Array:
    """Attend from q [T, H, D] to k and v [T, Hkv, D] within each segment: [T, H, D].

    Segment s is the tokens `starts[s]:starts[s + 1]`, and may be empty. `starts` [S + 1] begins with 0, and
    tokens from its last entry on are padding. With a `window`, a token sees only those that are fewer than
    `window` places from it, on either side. A NaN makes outputs of its own segment NaN, and no others.
    """
    num_tokens, tile = len(q), min(_TILE, len(q))
    starts = jnp.asarray(starts)
    (q, k, v), is_bad = zero_bad_values(q, k, v)
    first_keys, end_keys = _visible_keys(starts, num_tokens, window)

    def in_tiles(x: jax.Array) -> jax.Array:
        padded = jnp.pad(x, [(0, -num_tokens % tile), *[(0, 0)] * (x.ndim - 1)])
        return padded.reshape(-1, tile, *x.shape[1:])

    keys, values = in_tiles(k), in_tiles(v)
    grouped = q.reshape(*k.shape[:2], -1, q.shape[2])
    tiles = in_tiles(grouped), in_tiles(first_keys), in_tiles(end_keys)
    output = jax.lax.map(functools.partial(_attend_tile, keys, values, scale), tiles)
    return mark_segments(output.reshape(-1, *q.shape[1:])[:num_tokens], is_bad, starts)


def segment_ids(starts: jax.Array, num_tokens: int) -> jax.Array:
    """Return the segment of each token: [T]. Padding is in one more, after the last."""
    return jnp.searchsorted(starts[1:], jnp.arange(num_tokens), side="right", method="compare_all")


def mark_segments(output: jax.Array, is_bad: jax.Array, starts: jax.Array) -> jax.Array:
    """Set the output [T, H, D] to NaN throughout each segment that has a bad token."""
    segments = segment_ids(starts, len(output))
    has_bad = jnp.zeros(len(starts), bool).at[segments].max(is_bad)
    return jnp.where(has_bad[segments, None, None], jnp.nan, output)


def _visible_keys(starts: jax.Array, num_tokens: int, window: int | None) -> tuple[jax.Array, jax.Array]:
    """Return the range of keys that each token sees. It is empty for padding."""
    tokens, segments = jnp.arange(num_tokens), segment_ids(starts, num_tokens)
    first, end = starts[segments], jnp.append(starts[1:], 0)[segments]
    if window is None:
        return first, end
    return jnp.maximum(first, tokens - window + 1), jnp.minimum(end, tokens + window)


def _attend_tile(
    keys: jax.Array, values: jax.Array, scale: float, queries: tuple[jax.Array, ...]
) -> jax.Array:
    """Attend from q [tile, Hkv, H / Hkv, D] by online softmax, over the tiles of keys that it sees."""
    q, first_keys, end_keys = queries
    tile = len(q)

    def add_tile(index: jax.Array, softmax: _Softmax) -> _Softmax:
        peak, total, weighted = softmax
        places = index * tile + jnp.arange(tile)
        visible = (first_keys[:, None] <= places) & (places < end_keys[:, None])
        scores = wide_einsum("thgd,khd->hgtk", q, keys[index]) * scale
        scores = jnp.where(visible, scores, -jnp.inf)
        new_peak = jnp.maximum(peak, scores.max(-1, keepdims=True))
        weights, decay = jnp.exp(scores - new_peak), jnp.exp(peak - new_peak)
        added = wide_einsum("hgtk,khd->hgtd", weights.astype(q.dtype), values[index])
        return new_peak, total * decay + weights.sum(-1, keepdims=True), weighted * decay + added

    weighted = jnp.zeros_like(q, jnp.promote_types(q.dtype, jnp.float32)).transpose(1, 2, 0, 3)
    total = weighted[..., :1]
    empty = total + jnp.finfo(total.dtype).min, total, weighted
    first_tile, end_tile = first_keys[0] // tile, -(-end_keys.max() // tile)
    _, total, weighted = jax.lax.fori_loop(first_tile, end_tile, add_tile, empty)
    # The largest weight is one, so only padding has a smaller total.
    return (weighted / jnp.maximum(total, 1)).transpose(2, 0, 1, 3).astype(q.dtype)
