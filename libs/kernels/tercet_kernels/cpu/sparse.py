"""The native kernels of `tercet_kernels.sparse` and `tercet_kernels.hyper_connection`.

A token's choices ascend, and attention sums over them in that order.
"""

import jax
import jax.numpy as jnp
import numpy as np

from tercet_kernels.cpu import library
from tercet_kernels.layout import TokenLayout
from tercet_kernels.sparse import Attended, new_row_ids


def write_rows(cache: jax.Array, rows: jax.Array, ids: jax.Array) -> jax.Array:
    result = jax.ShapeDtypeStruct(cache.shape, cache.dtype)
    call = jax.ffi.ffi_call(library.target("write_rows"), result, input_output_aliases={0: 0})
    return call(cache, *_floats(rows), ids)


def pool_rows(cache: jax.Array, ids: jax.Array, biases: jax.Array) -> jax.Array:
    result = jax.ShapeDtypeStruct((len(ids), cache.shape[2] // 2), jnp.float32)
    return jax.ffi.ffi_call(library.target("pool_rows"), result)(cache, ids, *_floats(biases))


def sparse_attention(
    q: jax.Array,
    cache: jax.Array,
    ids: jax.Array,
    earlier: Attended | None = None,
    *,
    scale: float,
    values: range,
) -> Attended:
    results = _results((*q.shape[:2], len(values)), q.shape[:2])
    inputs = *_floats(q), cache, ids, *_floats(*(earlier or (jnp.empty((0, 0, 0)), jnp.empty((0, 0)))))
    call = jax.ffi.ffi_call(library.target("sparse_attention"), results)
    return Attended(*call(*inputs, scale=np.float32(scale), first_value=np.int64(values.start)))


def select_keys(
    q: jax.Array,
    weights: jax.Array,
    keys: jax.Array,
    cache: jax.Array,
    layout: TokenLayout,
    *,
    top_k: int,
    tokens_per_key: int,
) -> tuple[jax.Array, jax.Array]:
    cache = write_rows(cache, keys, new_row_ids(layout, cache.shape[1], tokens_per_key, 1))
    call = jax.ffi.ffi_call(library.target("select_keys"), jax.ShapeDtypeStruct((len(q), top_k), jnp.int32))
    inputs = *_floats(q), cache, *_sequences(layout), *_floats(weights)
    return call(*inputs, tokens_per_key=np.int64(tokens_per_key)), cache


def select_blocks(
    q: jax.Array, cache: jax.Array, layout: TokenLayout, *, top_k: int, block_keys: int, num_local: int
) -> jax.Array:
    result = jax.ShapeDtypeStruct((q.shape[0] * q.shape[1], top_k), jnp.int32)
    call = jax.ffi.ffi_call(library.target("select_blocks"), result)
    sizes = {"block_keys": np.int64(block_keys), "num_local": np.int64(num_local)}
    return call(*_floats(q), cache, *_sequences(layout), **sizes).reshape(*q.shape[:2], top_k)


def hyper_connection(
    streams: jax.Array,
    weight: jax.Array,
    scales: jax.Array,
    biases: jax.Array,
    num_rows: jax.Array,
    *,
    norm_eps: float,
    eps: float,
    iterations: int,
) -> tuple[jax.Array, jax.Array]:
    results = _results((len(streams), streams.shape[2]), (len(streams), len(weight)))
    collapsed, mixes = jax.ffi.ffi_call(library.target("hyper_connection"), results)(
        *_floats(streams, weight, scales, biases),
        jnp.asarray(num_rows, jnp.int32),
        norm_eps=np.float32(norm_eps),
        eps=np.float32(eps),
        iterations=np.int64(iterations),
    )
    return collapsed, mixes


def _sequences(layout: TokenLayout) -> list[jax.Array]:
    arrays = layout.query_starts, layout.kv_lens, layout.block_tables, layout.num_seqs
    return [jnp.asarray(each, jnp.int32) for each in arrays]


def _floats(*arrays: jax.Array) -> list[jax.Array]:
    return [jnp.asarray(each, jnp.float32) for each in arrays]


def _results(*shapes: tuple[int, ...]) -> list[jax.ShapeDtypeStruct]:
    return [jax.ShapeDtypeStruct(shape, jnp.float32) for shape in shapes]
