"""A TPU's attention and grouped matmul, by tokamax's kernels, and its quantized matmul, by Qwix."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import qwix
import tokamax
from jax.experimental.pallas import tpu as pltpu
from jax.typing import DTypeLike
from tokamax._src.ops.batched_rpa.kernel.configs import KVLayout, num_lane_folds_in_head_dim
from tokamax._src.ops.batched_rpa.kernel.wrapper import get_kv_cache_shape
from tokamax._src.ops.experimental.mla.api import multi_head_latent_attention
from tokamax._src.ops.gmm_v2.gmm_v2 import TileSizes, TilingRequest, calculate_tiling_from_request, gmm_v2

from tercet_kernels import reference
from tercet_kernels.attention_ahead import attend_ahead
from tercet_kernels.launcher import Launcher
from tercet_kernels.layout import TokenLayout
from tercet_kernels.nan_isolation import mark_affected, zero_bad_values
from tercet_kernels.quantized import FLOAT4, ZERO_POINT_STEPS, Quantized
from tercet_kernels.reference import Weight, saturate
from tercet_kernels.tpu_attention import ragged_paged_attention

_LANES = 128  # The kernels take heads in whole multiples of this.
_LATENT_HEADS = 16  # The MLA kernel takes a multiple of this many heads, so a shard's are padded.
_FP8_PACKING = 4  # FP8 numbers in a 32-bit word.
# The narrowest experts that the grouped matmul is given, and the multiple that a group of codes must be.
_LEAST_DEPTH, _LEAST_WIDTH, _LEAST_GROUP = 64, 128, 16


def matmul(x: jax.Array, packed: Weight, num_rows: jax.Array) -> jax.Array:
    """Compute `reference.matmul`, with Qwix for quantized weights."""
    if not isinstance(packed, Quantized) or packed.zeros is not None:  # Qwix takes only whole zero points.
        return reference.matmul(x, packed, num_rows)
    # Qwix applies a row's one scale to the result. Otherwise it widens the codes to the scales' dtype.
    scales = packed.scales.astype(jnp.float32 if packed.scales.shape[1] == 1 else x.dtype)
    weight, along_depth = qwix.QArray(packed.codes, scales), (((1,), (1,)), ((), ()))
    return qwix.dot_general(x, weight, along_depth, preferred_element_type=jnp.float32).astype(x.dtype)


def cache_shape(
    num_blocks: int,
    block_size: int,
    num_kv_heads: int,
    head_dim: int,
    *,
    dtype: DTypeLike,
    chip: pltpu.ChipVersion,
) -> tuple[int, ...]:
    """The kernel's layout, which pads each head to a multiple of 128, and FP8 heads to an even number."""
    return get_kv_cache_shape(num_blocks, block_size, num_kv_heads, head_dim, dtype, chip_version=chip)


def unpack_heads(blocks: jax.Array, num_kv_heads: int, head_dim: int) -> jax.Array:
    """Blocks of an FP8 cache, with each token's heads one after another on the last axis.

    The kernel packs four rows of lanes into a word, across heads. A head that is several rows wide has its
    first row among those of the others, then its second, and so on.
    """
    *leading, _, _, width = blocks.shape
    folds = _num_folds(head_dim, blocks.dtype)
    rows = blocks.reshape(*leading, -1, width)[..., : folds * num_kv_heads * 2, :]
    return rows.reshape(*leading, folds, num_kv_heads, 2 * width).swapaxes(-2, -3).reshape(*leading, -1)


def pack_heads(blocks: jax.Array, num_kv_heads: int, head_dim: int) -> jax.Array:
    """Undoes `unpack_heads`."""
    leading, folds = blocks.shape[:-1], _num_folds(head_dim, blocks.dtype)
    by_fold = blocks.reshape(*leading, num_kv_heads, folds, -1).swapaxes(-2, -3)
    rows = by_fold.reshape(*leading, folds * num_kv_heads * 2, -1)
    rows = jnp.pad(rows, [*[(0, 0)] * len(leading), (0, -rows.shape[-2] % _FP8_PACKING), (0, 0)])
    return rows.reshape(*leading, -1, _FP8_PACKING, rows.shape[-1])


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
    launch: Launcher,
) -> tuple[jax.Array, jax.Array]:
    """`reference.paged_attention`, on a cache of `cache_shape`."""
    options = {"sm_scale": scale, "sliding_window": window, "soft_cap": soft_cap}
    sinks = None if sinks is None else sinks.astype(jnp.float32)
    (q, k, v), is_bad = zero_bad_values(q, k, v)
    k, v = _as_stored(k, cache), _as_stored(v, cache)
    out, cache = launch(ragged_paged_attention, q, k, v, cache, *ragged_batch(layout), sinks, **options)
    if key_ends is not None:  # The kernel is causal.
        read = functools.partial(_read_block, cache, k.shape[1], k.shape[2])
        out = attend_ahead(
            q, out, key_ends, layout, read, scale=scale, window=window, soft_cap=soft_cap, sinks=sinks
        )
    return mark_affected(out, is_bad, layout), cache


def _read_block(
    cache: jax.Array, num_kv_heads: int, head_dim: int, block_id: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """Return a block's keys and values, each [block size, Hkv, D]. `unpack_heads` describes its layout."""
    block, folds = cache[block_id], _num_folds(head_dim, cache.dtype)
    rows = block.reshape(len(block), -1, block.shape[-1])[:, : folds * num_kv_heads * 2, : head_dim // folds]
    heads = (
        rows.reshape(len(block), folds, num_kv_heads * 2, -1).swapaxes(1, 2).reshape(len(block), -1, head_dim)
    )
    return heads[:, 0::2], heads[:, 1::2]


def latent_cache_shape(num_blocks: int, block_size: int, latent_dim: int, rotary_dim: int) -> tuple[int, ...]:
    """The kernel's layout, which pads both parts of an entry to a multiple of 128."""
    return num_blocks, sum(size + -size % _LANES for size in (latent_dim, rotary_dim)), block_size


def latent_attention(
    q: jax.Array,
    entries: jax.Array,
    cache: jax.Array,
    layout: TokenLayout,
    *,
    scale: float,
    latent_dim: int,
    launch: Launcher,
) -> tuple[jax.Array, jax.Array]:
    """`reference.latent_attention`, on a cache of `latent_cache_shape`. The kernel needs v7x or later."""
    (q, entries), is_bad = zero_bad_values(q, entries)
    num_heads = q.shape[1]
    q = jnp.pad(q, ((0, 0), (0, -num_heads % _LATENT_HEADS), (0, 0)))
    q_latent, q_rotary = jnp.split(q, [latent_dim], axis=-1)
    inputs = (
        q_latent.swapaxes(0, 1),
        q_rotary,
        *jnp.split(_as_stored(entries, cache), [latent_dim], axis=-1),
        cache,
    )
    out, cache = launch(_latent_kernel, *inputs, *ragged_batch(layout), sm_scale=scale)
    return mark_affected(out.swapaxes(0, 1)[:, :num_heads, :latent_dim], is_bad, layout), cache


@functools.partial(jax.jit, static_argnames="sm_scale")
def _latent_kernel(*inputs: jax.Array, sm_scale: float) -> tuple[jax.Array, jax.Array]:
    """It is jitted so that layers share one trace."""
    with tokamax.config.cross_compile(True):  # It would check the process's default device, not the mesh's.
        return multi_head_latent_attention(*inputs, sm_scale=sm_scale, implementation="mosaic_tpu")


def grouped_matmul(
    x: jax.Array, packed: Weight, group_sizes: jax.Array, *, launch: Launcher, reads_fp4: bool
) -> jax.Array:
    """`reference.grouped_matmul`, by `gmm_v2`. A chip that `reads_fp4` is given such codes as they are."""
    if not _fits_grouped_kernel(packed):
        return reference.grouped_matmul(x, packed, group_sizes)
    # Activations stay in bfloat16, and rows of padding are left unwritten.
    multiply = functools.partial(
        launch, gmm_v2, tile_info=_grouped_tiles, maybe_quantize_lhs=False, zero_initialize=False
    )
    if not isinstance(packed, Quantized):
        return multiply(x, packed, group_sizes)
    codes, scales, zeros = packed
    if codes.dtype == FLOAT4 and not reads_fp4:
        codes = codes.astype(jnp.float8_e5m2)  # It holds each of them exactly.
    wide = scales.astype(jnp.float32)
    if zeros is None:
        return multiply(x, codes, group_sizes, wide[:, :, None])
    # The kernel takes no zero points. Their term is a far smaller product, of each group's sum.
    product = multiply(x, codes, group_sizes, wide[:, :, None], preferred_element_type=jnp.float32)
    totals = x.reshape(len(x), scales.shape[1], -1).sum(-1, dtype=jnp.float32)
    offsets = reference.grouped_matmul(totals, zeros * wide / ZERO_POINT_STEPS, group_sizes)
    return (product - offsets).astype(x.dtype)


def _grouped_tiles(request: TilingRequest) -> TileSizes:
    """Have tokamax's tuner leave room for two things that it does not count, or a tile may not fit.

    One is the few rows of output that are carried between tiles. The other is an output in float32, whose
    extra bytes are as many as those of a partial sum.
    """
    carried_bytes = request.dims.size_lhs_sublane * request.dims.size_n * jnp.float32.dtype.itemsize
    room = request.vmem_limit_bytes - carried_bytes
    return calculate_tiling_from_request(
        dataclasses.replace(request, vmem_limit_bytes=room, has_partial_sum=True)
    )


def _fits_grouped_kernel(packed: Weight) -> bool:
    """Small experts that are cut into many shards may be too narrow, or have groups that suit no tile."""
    _, depth, width = packed.shape
    if isinstance(packed, Quantized) and packed.scales.shape[1] > 1:
        group = depth // packed.scales.shape[1]
        if group % _LEAST_GROUP or (group % _LANES and _LANES % group):
            return False
    return depth >= _LEAST_DEPTH and width >= _LEAST_WIDTH


def _num_folds(head_dim: int, dtype: DTypeLike) -> int:
    return num_lane_folds_in_head_dim(head_dim, dtype, KVLayout.HEAD_ALONG_SUBLANE, _LANES)


def _as_stored(x: jax.Array, cache: jax.Array) -> jax.Array:
    return x if x.dtype == cache.dtype else saturate(x, cache.dtype)


def ragged_batch(layout: TokenLayout) -> tuple[jax.Array, ...]:
    # Where the kernels' three kinds of sequence end: decodes, whole prefills (unused), the rest.
    distribution = jnp.stack([layout.num_decodes, layout.num_decodes, layout.num_seqs])
    return layout.kv_lens, layout.block_tables.reshape(-1), layout.query_starts, distribution
