"""Checks the kernels of sparse attention, which `tercet_kernels.sparse` describes.

An index is given small whole numbers. Every dtype holds those, so scores are exact, and many are equal.
"""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from tercet_kernels.layout import TokenLayout
from tercet_kernels.sparse import Attended, new_row_ids
from tercet_platform import Platform
from tercet_runtime.conformance.pool import BlockPool, mixed_steps
from tercet_runtime.conformance.tolerances import Array, require, require_close, tolerance

_TOP_K = 128  # The least that a kernel is likely to take.
_INDEX_HEADS, _INDEX_DIM = 8, 128
_BUCKET = 128
_STALE = 100  # In unused slots. Such a key would often win.


def check_index(platform: Platform) -> None:
    """Check a lightning indexer, with a key for each token and for every four, and the choice of blocks."""
    check_select_keys(platform, 1, [_TOP_K + 170, _TOP_K + 1, 3])
    check_select_keys(platform, 4, [75, 18], top_k=4)
    _check_select_blocks(platform)


def check_rows(platform: Platform) -> None:
    """Check the kernels that read chosen rows, in a cache whose other rows are NaN."""
    _check_attention(platform)
    _check_pool_rows(platform)


def check_select_keys(
    platform: Platform, tokens_per_key: int, lengths: Sequence[int], top_k: int = _TOP_K
) -> None:
    rng, pool = np.random.default_rng(0), BlockPool(platform.block_size, max(lengths))
    # A token's queries, and then its key. A query's first number serves as its weight too.
    inputs = [rng.integers(-2, 3, (length, _INDEX_HEADS + 1, _INDEX_DIM)) for length in lengths]
    shape = platform.index_cache(
        pool.num_blocks, pool.block_size // tokens_per_key, _INDEX_DIM, tokens_per_key
    )

    def select(rows: jax.Array, cache: jax.Array, layout: TokenLayout) -> tuple[jax.Array, jax.Array]:
        q, sizes = rows[:, :-1], {"top_k": top_k, "tokens_per_key": tokens_per_key}
        return platform.select_keys(q, q[:, :, 0], rows[:, -1], cache, layout, **sizes)

    for seq, position, chosen in _run_steps(platform, select, shape, pool, inputs):
        q, keys = (
            inputs[seq][position, :-1],
            inputs[seq][tokens_per_key - 1 : position + 1 : tokens_per_key, -1],
        )
        _require_best(chosen, q[:, 0] @ np.maximum(q @ keys.T, 0), f"the token at {position}")


def _check_select_blocks(platform: Platform) -> None:
    size, lengths, rng = 6, [70, 19], np.random.default_rng(0)
    pool = BlockPool(platform.block_size, max(lengths))
    inputs = [rng.integers(-2, 3, (length, 3 + 1, 24)) for length in lengths]
    shape = jax.ShapeDtypeStruct((pool.num_blocks, pool.block_size, 24), platform.kv_cache_dtype)

    def select(rows: jax.Array, cache: jax.Array, layout: TokenLayout) -> tuple[jax.Array, jax.Array]:
        cache = platform.write_rows(cache, rows[:, -1], new_row_ids(layout, pool.block_size, 1, 1))
        return platform.select_blocks(
            rows[:, :-1], cache, layout, top_k=4, block_keys=size, num_local=2
        ), cache

    for seq, position, chosen in _run_steps(platform, select, shape, pool, inputs):
        products = inputs[seq][position, :-1] @ inputs[seq][: position + 1, -1].T
        peaks = np.maximum.reduceat(products, np.arange(0, position + 1, size), axis=1).astype(np.float64)
        peaks[:, -2:] = np.inf
        for head, scores in enumerate(peaks):
            _require_best(chosen[head], scores, f"head {head} of the token at {position}")


def _check_attention(platform: Platform) -> None:
    """Check sinks and then two sets of rows."""
    rng, (queries, heads, key_dim), values, scale = np.random.default_rng(0), (9, 5, 72), range(40, 104), 0.15
    cache, rows, ids, chosen = _chosen_rows(platform, platform.kv_cache_dtype, values.stop, queries)
    q = rng.standard_normal((queries, heads, key_dim)).astype(platform.dtype)
    sinks = rng.uniform(0, 3, (queries, heads)).astype(np.float32)

    def attend(q: jax.Array, cache: jax.Array, ids: jax.Array) -> jax.Array:
        attended = Attended(jnp.zeros((queries, heads, len(values)), q.dtype), jnp.asarray(sinks))
        for part in jnp.split(ids, [11], axis=1):
            attended = platform.sparse_attention(q, cache, part, attended, scale=scale, values=values)
        return attended.values

    scores = q.astype(np.float64) @ rows[:, :key_dim].T * scale
    weights = np.exp(scores) * chosen[:, None]
    exact = weights @ rows[:, values] / (weights.sum(-1) + np.exp(sinks))[..., None]
    actual = _jit(platform, attend)(q, cache, ids)
    require_close("attention to chosen rows", actual, exact, tolerance(platform, cache=True))


def _check_pool_rows(platform: Platform) -> None:
    cache, rows, ids, _ = _chosen_rows(platform, platform.dtype, 2 * 24, 5)
    biases = np.random.default_rng(0).standard_normal((ids.shape[1], 24)).astype(np.float32)
    values, gates = np.split(rows[ids], 2, axis=-1)
    weights = np.exp(gates + biases) * (ids >= 0)[..., None]
    actual = _jit(platform, platform.pool_rows)(cache, ids, biases)
    require_close("a pool of rows", actual, (weights * values).sum(1) / weights.sum(1), tolerance(platform))


def check_hyper_connection(platform: Platform) -> None:
    rng, (tokens, count, size), eps = np.random.default_rng(0), (5, 3, 44), 1e-2
    streams = rng.standard_normal((tokens, count, size)).astype(platform.dtype)
    weight = rng.standard_normal(((2 + count) * count, count * size), np.float32) / 8
    scales, biases = rng.standard_normal((2, len(weight)), np.float32)
    flat = streams.reshape(tokens, -1).astype(np.float64)
    logits = flat / np.sqrt(np.square(flat).mean(1, keepdims=True) + 0.1) @ weight.T * scales + biases
    before, after = np.split(1 / (1 + np.exp(-logits[:, : 2 * count])), 2, axis=1)
    matrix = np.exp(logits[:, 2 * count :].reshape(tokens, count, count))
    matrix = matrix / matrix.sum(2, keepdims=True) + eps
    for axis in (1, 2, 1):
        matrix /= matrix.sum(axis, keepdims=True) + eps
    exact = np.concatenate([before + eps, 2 * after, matrix.reshape(tokens, -1)], axis=1)

    kernel = functools.partial(platform.hyper_connection, norm_eps=0.1, eps=eps, iterations=2)
    collapsed, mixes = _jit(platform, kernel)(streams, weight, scales, biases, np.int32(tokens))
    require_close("a hyper-connection's mixes", mixes, exact, tolerance(platform))
    weighed = (exact[:, :count, None] * flat.reshape(streams.shape)).sum(1)
    require_close("a hyper-connection's output", collapsed, weighed, tolerance(platform))


def _chosen_rows(platform: Platform, dtype: Any, width: int, queries: int) -> tuple[Any, Array, Array, Array]:
    """Return a cache, its rows as stored, each query's ids, and those as a mask. Other rows are NaN."""
    rng, shape = np.random.default_rng(1), (12, 16, width)
    written = rng.permutation(12 * 16).astype(np.int32)[:120]
    ids = np.stack([rng.permutation(written)[:70] for _ in range(queries)])
    ids[:, 1:][rng.random((queries, 69)) < np.linspace(0, 1, queries)[:, None]] = -1
    rows = rng.standard_normal((12 * 16, width)).astype(platform.dtype)
    cache = platform.meshes.place(np.full(shape, np.nan, dtype))
    cache = _jit(platform, platform.write_rows)(cache, rows[written], written)
    return cache, rows.astype(dtype).astype(np.float64), ids, (ids[:, :, None] == np.arange(len(rows))).any(1)


def _run_steps(
    platform: Platform,
    select: Callable[..., tuple[jax.Array, jax.Array]],
    shape: jax.ShapeDtypeStruct,
    pool: BlockPool,
    inputs: Sequence[Array],
) -> Iterator[tuple[int, int, Array]]:
    """Yield each token's sequence, position and choice, through steps of decodes, of chunks and of both."""
    cache, step = platform.meshes.place(np.full(shape.shape, _STALE, shape.dtype)), _jit(platform, select)
    for chunks in mixed_steps([*map(len, inputs)], _BUCKET):
        layout = pool.append({seq: chunk.stop - chunk.start for seq, chunk in chunks.items()}, _BUCKET)
        rows = np.full((_BUCKET, *inputs[0].shape[1:]), np.nan, platform.dtype)
        rows[: layout.num_tokens] = np.concatenate([inputs[seq][chunk] for seq, chunk in chunks.items()])
        chosen, cache = step(rows, cache, layout)
        tokens = (
            (seq, position) for seq, chunk in chunks.items() for position in range(chunk.start, chunk.stop)
        )
        yield from ((*token, own) for token, own in zip(tokens, np.asarray(chosen), strict=False))


def _require_best(chosen: Array, scores: Array, who: str) -> None:
    best = np.argsort(-scores, kind="stable")[: len(chosen)]
    due = np.sort(np.pad(best, (0, len(chosen) - len(best)), constant_values=-1))
    wrong = np.setxor1d(chosen, due).tolist()
    require(np.array_equal(np.sort(chosen), due), f"the choice of {who} is wrong about {wrong[:8]}")


def _jit(platform: Platform, function: Callable[..., Any]) -> Callable[..., Any]:
    return jax.jit(function, compiler_options=dict(platform.compiler_options))
