"""A TPU's lightning indexer, by tokamax's kernel. It needs v7x or later.

Its keys are in FP8, each with a power of two for a scale, as DeepSeek's own are.
"""

import functools

import jax
import jax.numpy as jnp
from tokamax._src.ops.lightning_indexer import pallas_mosaic_tpu as indexer
from tokamax._src.ops.lightning_indexer.kernel.streamindex_topk import streamindex_topk

from tercet_kernels import sparse
from tercet_kernels.launcher import Launcher
from tercet_kernels.layout import TokenLayout
from tercet_kernels.nan_isolation import zero_bad_values
from tercet_kernels.tpu import ragged_batch

_LANES = 128
_PACKING = 4  # Bytes in a 32-bit word.
_FP8 = jnp.float8_e4m3fn
_EXPONENT_BIAS = 127
_LEAST_PEAK = 1e-4  # A key of zeros needs a scale too.


def fits_indexer(head_dim: int, tokens_per_key: int) -> bool:
    """With compressed keys, the kernel shows a token the key that later tokens of its chunk complete."""
    return head_dim <= _LANES and tokens_per_key == 1


def index_cache(num_blocks: int, keys_per_block: int) -> jax.ShapeDtypeStruct:
    """The kernel's layout: a key's codes fill one row of lanes, and its scale begins a second."""
    return jax.ShapeDtypeStruct((num_blocks, keys_per_block // _PACKING, _PACKING, 2 * _LANES), jnp.uint8)


def select_keys(
    q: jax.Array,
    weights: jax.Array,
    keys: jax.Array,
    cache: jax.Array,
    layout: TokenLayout,
    *,
    top_k: int,
    launch: Launcher,
) -> tuple[jax.Array, jax.Array]:
    """`sparse.select_keys`, on a cache of `index_cache`. A token's NaN shows through its latent instead."""
    (q, weights, keys), _ = zero_bad_values(q, weights, keys)
    keys_per_block = cache.shape[1] * _PACKING
    ids = sparse.new_row_ids(layout, keys_per_block, 1, 1)
    blocks, slots = jnp.divmod(jnp.where(ids < 0, len(cache) * keys_per_block, ids), keys_per_block)
    cache = cache.at[blocks, *jnp.divmod(slots, _PACKING)].set(_as_stored(keys), mode="drop")
    chosen = launch(_indexer_kernel, q, weights, cache, *ragged_batch(layout), top_k=top_k)
    return jnp.where((jnp.arange(len(q)) < layout.num_tokens)[:, None], chosen, -1), cache


def _as_stored(keys: jax.Array) -> jax.Array:
    wide = jnp.pad(keys.astype(jnp.float32), ((0, 0), (0, _LANES - keys.shape[1])))
    peaks = jnp.maximum(jnp.abs(wide).max(1, keepdims=True), _LEAST_PEAK)
    _, exponents = jnp.frexp(peaks / float(jnp.finfo(_FP8).max))
    codes = jnp.ldexp(wide, -exponents).astype(_FP8).view(jnp.uint8)
    scales = jnp.pad((exponents + _EXPONENT_BIAS).astype(jnp.uint8), ((0, 0), (0, _LANES - 1)))
    return jnp.concatenate([codes, scales], axis=1)


@functools.partial(jax.jit, static_argnames="top_k")
def _indexer_kernel(*inputs: jax.Array, top_k: int) -> jax.Array:
    """Run tokamax's form for the TensorCore, with its tiles. No interpreter runs its SparseCore form."""
    tiles = indexer._tc_heuristics_config(indexer.PallasTpuLightningIndexer().bind(*inputs, k=top_k))
    chosen: jax.Array = streamindex_topk(
        *inputs,
        k=top_k,
        compression_ratio=1,
        num_kv_pages_per_block=tiles.num_kv_pages_per_block,
        num_queries_per_block=tiles.num_queries_per_block,
        vmem_limit_bytes=tiles.vmem_limit_bytes,
        decode_req_batch_size=tiles.decode_req_batch_size,
        tc_topk=True,
    )
    return chosen
