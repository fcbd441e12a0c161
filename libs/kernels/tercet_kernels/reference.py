"""Every kernel in plain JAX: the standard for the fast ones, and the fallback where there is none.

Results have the dtype of the activations; sums are taken in float32 or wider. `num_rows` is
accepted for the sake of a common signature, and padding rows are computed like any other.
"""

from collections.abc import Callable
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from tercet_kernels.layout import TokenLayout
from tercet_kernels.quantized import Quantized

# Attention gathers about this many (token, key) pairs at a time, which bounds its memory.
_PAIRS_PER_PASS = 16384


type Weight = jax.Array | np.ndarray | Quantized
type GeluForm = Literal["exact", "tanh"]


def pack_weight(weight: Weight) -> Weight:
    """Return the weight [N, K] as it is: these kernels need no layout of their own."""
    return weight


def matmul(
    x: jax.Array,
    packed: Weight,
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
    result = wide_einsum("tk,nk->tn", x, _values(packed, x.dtype)).astype(x.dtype)
    return finish_product(result, num_rows, gated, addend)


def finish_product(
    product: jax.Array, num_rows: jax.Array, gated: bool, addend: jax.Array | None
) -> jax.Array:
    """Apply `matmul`'s options `gated` and `addend` to a product."""
    if gated:
        product = silu_and_mul(product, num_rows)
    return product if addend is None else product + addend


def pack_stack(weights: Weight) -> Weight:
    """Transpose weights [G, N, K], one for each expert or head, and any scales with them."""
    return _transposed(weights)


def grouped_matmul(x: jax.Array, packed: Weight, group_sizes: jax.Array) -> jax.Array:
    """Multiply each group of rows of x [M, K] by its own weight: [M, N]. Any later rows are padding."""
    return jax.lax.ragged_dot(x, _stack_values(packed, x.dtype), group_sizes, **_wide_sums(x)).astype(x.dtype)


def matmul_by_head(x: jax.Array, packed: Weight, num_rows: jax.Array) -> jax.Array:
    """Each head of x [T, G, K] times its own weight: [T, G, N]."""
    return wide_einsum("tgk,gkn->tgn", x, _stack_values(packed, x.dtype)).astype(x.dtype)


def embed(packed: Weight, token_ids: jax.Array) -> jax.Array:
    """The weight's rows for token_ids [T]: [T, K], in the weight's dtype, or float32 if it is quantized."""
    if isinstance(packed, Quantized):
        return _values(packed.map(lambda each: jnp.asarray(each)[token_ids]), jnp.float32)
    return jnp.asarray(packed)[token_ids]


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


def gelu(x: jax.Array, form: GeluForm, num_rows: jax.Array) -> jax.Array:
    """GELU of each number of x [T, N], by the error function or by its approximation with tanh."""
    return jax.nn.gelu(_widen(x), approximate=form == "tanh").astype(x.dtype)


def cache_shape(num_blocks: int, block_size: int, num_kv_heads: int, head_dim: int) -> tuple[int, ...]:
    """The shape of one layer's cache. The axis of two holds keys, then values."""
    return (num_blocks, block_size, num_kv_heads, 2, head_dim)


def paged_attention(
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    cache: jax.Array,
    layout: TokenLayout,
    *,
    scale: float,
    window: int | None = None,
    soft_cap: float | None = None,
    sinks: jax.Array | None = None,
    key_ends: jax.Array | None = None,
    alibi_slopes: jax.Array | None = None,
) -> tuple[jax.Array, jax.Array]:
    """Writes k and v [T, Hkv, D] to the cache, then attends causally from q [T, H, D].

    Returns the output [T, H, D] and the new cache.

    A token sees only the last `window` keys, its own among them; the blocks before those may hold anything.
    A scaled score s becomes `soft_cap * tanh(s / soft_cap)`. `sinks` [H] are the scores of one more key for
    each head, whose value is zero. A token whose entry of `key_ends` [T] is not 0 also sees the later keys
    before that position, which are all in this step. With `alibi_slopes` [H], a score falls by the slope
    for each position that its key is behind.
    """
    cache = _write(jnp.stack([k, v], axis=2), cache, layout)
    grouped = q.reshape(*k.shape[:2], -1, q.shape[2])

    def parts(found: jax.Array) -> tuple[jax.Array, jax.Array]:
        return found[:, :, :, 0], found[:, :, :, 1]

    options = window, soft_cap, sinks, key_ends, alibi_slopes
    return _attend(grouped, cache, layout, parts, v.shape[2], scale, *options), cache


def latent_cache_shape(num_blocks: int, block_size: int, latent_dim: int, rotary_dim: int) -> tuple[int, ...]:
    """The shape of one MLA layer's cache."""
    return (num_blocks, block_size, latent_dim + rotary_dim)


def latent_attention(
    q: jax.Array, entries: jax.Array, cache: jax.Array, layout: TokenLayout, *, scale: float, latent_dim: int
) -> tuple[jax.Array, jax.Array]:
    """Writes entries [T, D] to the cache, then attends causally from q [T, H, D]: [T, H, latent_dim].

    An entry is the key of every head, and its first `latent_dim` numbers are the value.
    """
    cache = _write(entries, cache, layout)

    def parts(found: jax.Array) -> tuple[jax.Array, jax.Array]:
        return found[:, :, None], found[:, :, None, :latent_dim]

    return _attend(q[:, None], cache, layout, parts, latent_dim, scale), cache


def rotary_attention(
    qkv: jax.Array,
    cos: jax.Array,
    sin: jax.Array,
    cache: jax.Array,
    layout: TokenLayout,
    *,
    num_heads: int,
    **options: Any,
) -> tuple[jax.Array, jax.Array]:
    """`paged_attention` on qkv [T, H + 2 Hkv, D], once q and k have been rotated by cos and sin [T, D].

    Dimension d of a head is paired with d + D / 2.
    """
    num_kv_heads = (qkv.shape[1] - num_heads) // 2
    q, k, v = jnp.split(qkv, [num_heads, num_heads + num_kv_heads], axis=1)

    def rotate(x: jax.Array) -> jax.Array:
        first, second = jnp.split(x, 2, axis=-1)
        return x * cos[:, None] + jnp.concatenate([-second, first], axis=-1) * sin[:, None]

    return paged_attention(rotate(q), rotate(k), v, cache, layout, **options)


def token_sequences(layout: TokenLayout) -> tuple[jax.Array, jax.Array]:
    """Return whether each token is real, and the index of its sequence."""
    tokens = jnp.arange(len(layout.positions))
    is_real = tokens < layout.num_tokens
    seqs = jnp.searchsorted(layout.query_starts[1:], tokens, side="right", method="compare_all")
    return is_real, jnp.where(is_real, seqs, 0)


def _write(entries: jax.Array, cache: jax.Array, layout: TokenLayout) -> jax.Array:
    num_blocks, block_size = cache.shape[:2]
    is_real, seqs = token_sequences(layout)
    columns, slots = jnp.divmod(layout.positions, block_size)
    # Padding is sent past the last block, where the scatter drops it.
    blocks = jnp.where(is_real, jnp.asarray(layout.block_tables)[seqs, columns], num_blocks)
    return jnp.asarray(cache).at[blocks, slots].set(saturate(entries, cache.dtype), mode="drop")


def _attend(
    q: jax.Array,
    cache: jax.Array,
    layout: TokenLayout,
    parts: Callable[[jax.Array], tuple[jax.Array, jax.Array]],
    value_dim: int,
    scale: float,
    window: int | None = None,
    soft_cap: float | None = None,
    sinks: jax.Array | None = None,
    key_ends: jax.Array | None = None,
    alibi_slopes: jax.Array | None = None,
) -> jax.Array:
    """Attend from q [T, Hkv, H / Hkv, D] by online softmax. `parts` splits entries into keys and values."""
    num_tokens, block_size, tables = len(q), cache.shape[1], jnp.asarray(layout.block_tables)
    blocks_per_pass = min(max(_PAIRS_PER_PASS // (num_tokens * block_size), 1), tables.shape[1])
    keys_per_pass = blocks_per_pass * block_size
    is_real, seqs = token_sequences(layout)
    ends = jnp.where(is_real, layout.positions + 1, 0)[:, None]
    starts = jnp.maximum(ends - window, 0) if window else jnp.zeros_like(ends)
    if key_ends is not None:
        ends = jnp.maximum(ends, (is_real * key_ends)[:, None])
    first_columns = starts // block_size

    def add_pass(
        index: jax.Array, state: tuple[jax.Array, jax.Array, jax.Array]
    ) -> tuple[jax.Array, jax.Array, jax.Array]:
        peak, total, weighted = state
        column = first_columns + index * blocks_per_pass
        blocks = tables.at[seqs[:, None], column + jnp.arange(blocks_per_pass)].get(mode="clip")
        positions = column * block_size + jnp.arange(keys_per_pass)
        visible = (starts <= positions) & (positions < ends)
        found = cache[blocks].reshape(num_tokens, keys_per_pass, *cache.shape[2:])
        # A weight of zero would not silence a NaN in an unused slot.
        keys, values = (
            jnp.where(visible[:, :, None, None], part.astype(q.dtype), 0) for part in parts(found)
        )
        scores = wide_einsum("thgd,tkhd->thgk", q, keys) * scale
        if soft_cap:
            scores = soft_cap * jnp.tanh(scores / soft_cap)
        if alibi_slopes is not None:
            scores -= alibi_slopes.reshape(*q.shape[1:3], 1) * (ends - 1 - positions)[:, None, None]
        scores = jnp.where(visible[:, None, None, :], scores, -jnp.inf)
        new_peak = jnp.maximum(peak, scores.max(-1, keepdims=True))
        weights, decay = jnp.exp(scores - new_peak), jnp.exp(peak - new_peak)
        added = wide_einsum("thgk,tkhd->thgd", weights.astype(q.dtype), values)
        return new_peak, total * decay + weights.sum(-1, keepdims=True), weighted * decay + added

    zeros = jnp.zeros_like(_widen(q), shape=(*q.shape[:3], 1))
    peak, total = zeros + jnp.finfo(zeros.dtype).min, zeros
    if sinks is not None:
        peak, total = zeros + sinks.reshape(*q.shape[1:3], 1), zeros + 1
    num_passes = -(-(ends - first_columns * block_size).max() // keys_per_pass)
    _, total, weighted = jax.lax.fori_loop(
        0, num_passes, add_pass, (peak, total, zeros.repeat(value_dim, -1))
    )
    # The largest weight is one, so only a padding row has a smaller total.
    return (weighted / jnp.maximum(total, 1)).reshape(num_tokens, -1, value_dim).astype(q.dtype)


def _values(weight: Any, dtype: DTypeLike) -> jax.Array:
    return jnp.asarray(weight.values() if isinstance(weight, Quantized) else weight, dtype)


def _stack_values(packed: Weight, dtype: DTypeLike) -> jax.Array:
    if isinstance(packed, Quantized):
        return _values(_transposed(packed), dtype).swapaxes(1, 2)
    return _values(packed, dtype)


def _transposed(stack: Any) -> Any:
    return jax.tree.map(lambda each: each.swapaxes(1, 2), stack)


def wide_einsum(subscripts: str, a: jax.Array, b: jax.Array) -> jax.Array:
    """`jnp.einsum`, with sums and a result in float32 or wider."""
    return jnp.einsum(subscripts, a, b, **_wide_sums(a))


def _wide_sums(x: jax.Array) -> dict[str, Any]:
    wide = jnp.promote_types(x.dtype, jnp.float32)
    # By default, accelerators round float32 operands to fewer bits.
    return {
        "precision": jax.lax.Precision.HIGHEST if x.dtype == wide else None,
        "preferred_element_type": wide,
    }


def _widen(x: jax.Array) -> jax.Array:
    return x.astype(jnp.promote_types(x.dtype, jnp.float32))


def _unit_rms(x: jax.Array, eps: float) -> jax.Array:
    return x * jax.lax.rsqrt(jnp.square(x).mean(-1, keepdims=True) + eps)


def saturate(x: jax.Array, dtype: DTypeLike) -> jax.Array:
    """Cast to a cache's dtype, clamping to its largest finite value."""
    limit = float(jnp.finfo(dtype).max)
    return jnp.clip(_widen(x), -limit, limit).astype(dtype)
