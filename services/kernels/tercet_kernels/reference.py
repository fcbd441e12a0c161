"""Every kernel in plain JAX: the standard for the fast ones, and the fallback where there is none.

Results have the dtype of the activations; sums are taken in float32 or wider. `num_rows` is
accepted for the sake of a common signature, and padding rows are computed like any other.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from tercet_kernels.layout import TokenLayout

# Attention gathers about this many (token, key) pairs at a time, which bounds its memory.
_PAIRS_PER_PASS = 16384


class PackedWeight(NamedTuple):
    """A weight as the checkpoint has it."""

    matrix: jax.Array | np.ndarray  # [N, K]


def pack_weight(weight: np.ndarray) -> PackedWeight:
    """Wraps a weight [N, K]. The result is on the host, for the caller to place."""
    return PackedWeight(weight)


def matmul(
    x: jax.Array,
    packed: PackedWeight,
    num_rows: jax.Array,
    *,
    norm: tuple[jax.Array, float] | None = None,
    gated: bool = False,
    addend: jax.Array | None = None,
) -> jax.Array:
    """x [T, K] times the transposed weight: [T, N].

    With a `norm`'s weight and eps, `rms_norm` comes first. If `gated`, `silu_and_mul` follows. An `addend`
    is added last.
    """
    if norm:
        x = rms_norm(x, *norm, num_rows)
    result = _einsum("tk,nk->tn", x, jnp.asarray(packed.matrix, x.dtype)).astype(x.dtype)
    if gated:
        result = silu_and_mul(result, num_rows)
    return result if addend is None else result + addend


def embed(packed: PackedWeight, token_ids: jax.Array) -> jax.Array:
    """The weight's rows for token_ids [T]: [T, K], in the weight's dtype."""
    return jnp.asarray(packed.matrix)[token_ids]


def rms_norm(x: jax.Array, weight: jax.Array, eps: float, num_rows: jax.Array) -> jax.Array:
    """Scales each row of x [T, N] to a root mean square of one, then by weight [N]."""
    return (_unit_rms(_widen(x), eps) * weight).astype(x.dtype)


def layer_norm(
    x: jax.Array, weight: jax.Array, bias: jax.Array, eps: float, num_rows: jax.Array
) -> jax.Array:
    """Standardizes each row of x [T, N], then applies weight [N] and bias [N]."""
    wide = _widen(x)
    return (_unit_rms(wide - wide.mean(-1, keepdims=True), eps) * weight + bias).astype(x.dtype)


def silu_and_mul(x: jax.Array, num_rows: jax.Array) -> jax.Array:
    """SiLU of the left half of x [T, 2N], times the right half: [T, N]."""
    gate, up = jnp.split(_widen(x), 2, axis=-1)
    return (jax.nn.silu(gate) * up).astype(x.dtype)


def cache_shape(num_blocks: int, block_size: int, num_kv_heads: int, head_dim: int) -> tuple[int, ...]:
    """The shape of one layer's cache. The axis of two holds keys, then values."""
    return (num_blocks, block_size, num_kv_heads, 2, head_dim)


def paged_attention(
    q: jax.Array, k: jax.Array, v: jax.Array, cache: jax.Array, layout: TokenLayout, *, scale: float
) -> tuple[jax.Array, jax.Array]:
    """Writes k and v [T, Hkv, D] to the cache, then attends causally from q [T, H, D].

    Returns the output [T, H, D] and the new cache.
    """
    num_blocks, block_size = cache.shape[:2]
    tokens = jnp.arange(q.shape[0])
    is_real = tokens < layout.num_tokens
    seqs = jnp.searchsorted(layout.query_starts[1:], tokens, side="right", method="compare_all")
    seqs = jnp.where(is_real, seqs, 0)
    tables = jnp.asarray(layout.block_tables)

    # Padding is sent past the last block, where the scatter drops it.
    blocks = jnp.where(is_real, tables[seqs, layout.positions // block_size], num_blocks)
    entries = _saturate(jnp.stack([k, v], axis=2), cache.dtype)
    cache = jnp.asarray(cache).at[blocks, layout.positions % block_size].set(entries, mode="drop")

    num_keys = jnp.where(is_real, layout.positions + 1, 0)
    return _attend(q, cache, tables, seqs, num_keys, scale), cache


def rotary_attention(
    qkv: jax.Array,
    cos: jax.Array,
    sin: jax.Array,
    cache: jax.Array,
    layout: TokenLayout,
    *,
    num_heads: int,
    scale: float,
) -> tuple[jax.Array, jax.Array]:
    """`paged_attention` on qkv [T, H + 2 Hkv, D], once q and k have been turned by cos and sin [T, D].

    Dimension d of a head turns with d + D / 2.
    """
    num_kv_heads = (qkv.shape[1] - num_heads) // 2
    q, k, v = jnp.split(qkv, [num_heads, num_heads + num_kv_heads], axis=1)

    def rotate(x: jax.Array) -> jax.Array:
        first, second = jnp.split(x, 2, axis=-1)
        return x * cos[:, None] + jnp.concatenate([-second, first], axis=-1) * sin[:, None]

    return paged_attention(rotate(q), rotate(k), v, cache, layout, scale=scale)


def _attend(
    q: jax.Array, cache: jax.Array, tables: jax.Array, seqs: jax.Array, num_keys: jax.Array, scale: float
) -> jax.Array:
    """Token t attends to the first num_keys[t] keys of sequence seqs[t], by a running softmax."""
    num_tokens, _, head_dim = q.shape
    _, block_size, num_kv_heads, _, _ = cache.shape
    blocks_per_pass = min(max(_PAIRS_PER_PASS // (num_tokens * block_size), 1), tables.shape[1])
    keys_per_pass = blocks_per_pass * block_size
    grouped = q.reshape(num_tokens, num_kv_heads, -1, head_dim)

    def add_pass(
        index: jax.Array, state: tuple[jax.Array, jax.Array, jax.Array]
    ) -> tuple[jax.Array, jax.Array, jax.Array]:
        peak, total, weighted = state
        columns = index * blocks_per_pass + jnp.arange(blocks_per_pass)
        blocks = tables.at[seqs[:, None], columns].get(mode="clip")
        entries = cache[blocks].reshape(num_tokens, keys_per_pass, num_kv_heads, 2, head_dim)
        visible = index * keys_per_pass + jnp.arange(keys_per_pass) < num_keys[:, None]
        # A weight of zero would not silence a NaN in an unused slot.
        entries = jnp.where(visible[:, :, None, None, None], entries, 0).astype(q.dtype)
        scores = _einsum("thgd,tkhd->thgk", grouped, entries[:, :, :, 0]) * scale
        scores = jnp.where(visible[:, None, None, :], scores, -jnp.inf)
        new_peak = jnp.maximum(peak, scores.max(-1, keepdims=True))
        weights, decay = jnp.exp(scores - new_peak), jnp.exp(peak - new_peak)
        values = _einsum("thgk,tkhd->thgd", weights.astype(q.dtype), entries[:, :, :, 1])
        return new_peak, total * decay + weights.sum(-1, keepdims=True), weighted * decay + values

    zeros = jnp.zeros_like(_widen(grouped))
    start = (zeros[..., :1] + jnp.finfo(zeros.dtype).min, zeros[..., :1], zeros)
    _, total, weighted = jax.lax.fori_loop(0, -(-num_keys.max() // keys_per_pass), add_pass, start)
    # The largest weight is one, so only a padding row has a smaller total.
    return (weighted / jnp.maximum(total, 1)).reshape(q.shape).astype(q.dtype)


def _einsum(subscripts: str, a: jax.Array, b: jax.Array) -> jax.Array:
    wide = jnp.promote_types(a.dtype, jnp.float32)
    # By default, accelerators round float32 operands to fewer bits.
    precision = jax.lax.Precision.HIGHEST if a.dtype == wide else None
    return jnp.einsum(subscripts, a, b, precision=precision, preferred_element_type=wide)


def _widen(x: jax.Array) -> jax.Array:
    return x.astype(jnp.promote_types(x.dtype, jnp.float32))


def _unit_rms(x: jax.Array, eps: float) -> jax.Array:
    return x * jax.lax.rsqrt(jnp.square(x).mean(-1, keepdims=True) + eps)


def _saturate(x: jax.Array, dtype: DTypeLike) -> jax.Array:
    limit = float(jnp.finfo(dtype).max)
    return jnp.clip(_widen(x), -limit, limit).astype(dtype)
