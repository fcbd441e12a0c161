"""The native kernels as JAX functions. Rows from `num_rows` on cost nothing and come back unspecified."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from tercet_kernels.cpu import library
from tercet_kernels.cpu.packing import PackedWeight
from tercet_kernels.layout import TokenLayout

BLOCK_SIZE = 16  # kBlockSize in native/kernels.h


def matmul(
    x: jax.Array,
    packed: PackedWeight,
    num_rows: jax.Array,
    *,
    norm: tuple[jax.Array, float] | None = None,
    gated: bool = False,
    addend: jax.Array | None = None,
) -> jax.Array:
    """x [T, K] times the transposed weight: [T, N]. The options give the bits of separate kernels."""
    if gated and packed.num_outputs % (2 * library.panel_width()):
        result = silu_and_mul(matmul(x, packed, num_rows, norm=norm), num_rows)
        return result if addend is None else result + addend
    norm_weight, eps = norm or (np.empty(0), 0)
    width = packed.num_outputs // 2 if gated else packed.num_outputs
    call = jax.ffi.ffi_call(library.target("matmul"), _result(x.shape[0], width))
    extras = map(_float32, (norm_weight, np.empty((0, 0)) if addend is None else addend))
    arguments = _float32(x), packed.panels, _int32(num_rows), *extras, *packed.groups
    return call(*arguments, **packed.attributes, norm_eps=np.float32(eps), gated=gated)


def grouped_matmul(x: jax.Array, packed: PackedWeight, group_sizes: jax.Array) -> jax.Array:
    """The rows of x [M, K] are in groups, each for its own weight: [M, N]. Any rows past them are padding."""
    return _multiply_groups(x, packed, jnp.cumsum(group_sizes) - group_sizes, group_sizes)


def matmul_by_head(x: jax.Array, packed: PackedWeight, num_rows: jax.Array) -> jax.Array:
    """Each head of x [T, G, K] times its own weight: [T, G, N]."""
    bucket, heads, depth = x.shape
    by_head = x.swapaxes(0, 1).reshape(-1, depth)
    product = _multiply_groups(by_head, packed, jnp.arange(heads) * bucket, jnp.full(heads, num_rows))
    return product.reshape(heads, bucket, -1).swapaxes(0, 1)


def embed(packed: PackedWeight, token_ids: jax.Array) -> jax.Array:
    """The weight's rows for token_ids [T]: [T, K]. Every id must be valid, padding included."""
    call = jax.ffi.ffi_call(library.target("embed"), _result(token_ids.shape[0], packed.depth))
    arguments = packed.panels, _int32(token_ids), *packed.groups
    return call(*arguments, **packed.attributes, num_outputs=np.int64(packed.num_outputs))


def rms_norm(x: jax.Array, weight: jax.Array, eps: float, num_rows: jax.Array) -> jax.Array:
    """Scales each row of x [T, N] to a root mean square of one, then by weight [N]."""
    call = jax.ffi.ffi_call(library.target("rms_norm"), _result(*x.shape))
    return call(_float32(x), _float32(weight), _int32(num_rows), eps=np.float32(eps))


def layer_norm(
    x: jax.Array, weight: jax.Array, bias: jax.Array, eps: float, num_rows: jax.Array
) -> jax.Array:
    """Standardizes each row of x [T, N], then applies weight [N] and bias [N]."""
    call = jax.ffi.ffi_call(library.target("layer_norm"), _result(*x.shape))
    return call(_float32(x), _float32(weight), _float32(bias), _int32(num_rows), eps=np.float32(eps))


def silu_and_mul(x: jax.Array, num_rows: jax.Array) -> jax.Array:
    """SiLU of the left half of x [T, 2N], times the right half: [T, N]."""
    call = jax.ffi.ffi_call(library.target("silu_and_mul"), _result(x.shape[0], x.shape[1] // 2))
    return call(_float32(x), _int32(num_rows))


def cache_shape(num_blocks: int, block_size: int, num_kv_heads: int, head_dim: int) -> tuple[int, ...]:
    """The shape of one layer's cache. A head has values [slot, head_dim], then keys [head_dim, slot]."""
    if block_size != BLOCK_SIZE:
        raise ValueError(f"the CPU kernels use blocks of {BLOCK_SIZE} tokens, not {block_size}")
    return (num_blocks, num_kv_heads, 2, block_size * head_dim)


def paged_attention(
    q: jax.Array, k: jax.Array, v: jax.Array, cache: jax.Array, layout: TokenLayout, **options: Any
) -> tuple[jax.Array, jax.Array]:
    """Writes k and v [T, Hkv, D] to the cache, then attends causally from q [T, H, D].

    Returns the output [T, H, D] and the cache, which is updated in place if it was donated.

    With `paired`, a bfloat16 cache is laid out for the processor's bfloat16 dot products, if it has them.
    Queries and softmax weights are then rounded to bfloat16. Every call on one cache must say the same.
    """
    return _attend("paged_attention", (q, k, v), q.shape, cache, layout, **options)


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
    """`paged_attention` on qkv [T, H + 2 Hkv, D], once q and k have been turned by cos and sin [T, D]."""
    shape = (len(qkv), num_heads, qkv.shape[2])
    return _attend("rotary_attention", (qkv, cos, sin), shape, cache, layout, **options)


def latent_attention(
    q: jax.Array, entries: jax.Array, cache: jax.Array, layout: TokenLayout, *, scale: float, latent_dim: int
) -> tuple[jax.Array, jax.Array]:
    """`reference.latent_attention`, on the reference's cache."""
    out, cache = _attend("latent_attention", (q, entries), q.shape, cache, layout, scale=scale)
    return out[:, :, :latent_dim], cache


def _attend(
    kernel: str,
    inputs: tuple[jax.Array, ...],
    shape: tuple[int, ...],
    cache: jax.Array,
    layout: TokenLayout,
    *,
    scale: float,
    window: int | None = None,
    soft_cap: float | None = None,
    sinks: jax.Array | None = None,
    key_ends: jax.Array | None = None,
    alibi_slopes: jax.Array | None = None,
    paired: bool = False,
) -> tuple[jax.Array, jax.Array]:
    call = jax.ffi.ffi_call(
        library.target(kernel),
        (_result(*shape), jax.ShapeDtypeStruct(cache.shape, cache.dtype)),
        input_output_aliases={len(inputs): 1},
    )
    indices = (layout.query_starts, layout.kv_lens, layout.block_tables, layout.num_seqs)
    out, cache = call(
        *map(_float32, inputs),
        cache,
        *map(_int32, indices),
        *(_float32(np.empty(0) if by_head is None else by_head) for by_head in (sinks, alibi_slopes)),
        _int32(np.empty(0) if key_ends is None else key_ends),
        scale=np.float32(scale),
        soft_cap=np.float32(soft_cap or 0),
        window=np.int64(window or 0),
        paired=paired and library.multiplies_pairs() and cache.dtype == jnp.bfloat16 and shape[2] % 2 == 0,
    )
    return out, cache


def _multiply_groups(x: jax.Array, packed: PackedWeight, starts: jax.Array, sizes: jax.Array) -> jax.Array:
    call = jax.ffi.ffi_call(library.target("grouped_matmul"), _result(len(x), packed.num_outputs))
    return call(
        _float32(x), packed.panels, _int32(starts), _int32(sizes), *packed.groups, **packed.attributes
    )


def _result(*shape: int) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(shape, jnp.float32)


def _float32(x: ArrayLike) -> jax.Array:
    return jnp.asarray(x, jnp.float32)


def _int32(x: ArrayLike) -> jax.Array:
    return jnp.asarray(x, jnp.int32)
