"""The attention kernels' cases, and their results in float64."""

import contextlib
import dataclasses
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.gpu.jax_runs import layered, normal, open_bench, row_error, sample
from benchmarks.gpu.trial import Run, Trial
from tercet_kernels import reference
from tercet_kernels.gpu import attention
from tercet_kernels.layout import TokenLayout

_BLOCK_SIZE = 64  # A worker's.
_CHECKED_TOKENS = 16
_QUERY_SPREAD = 2  # A few keys then get most of the weight, so that a wrong one shows.


def paged(
    simulated_card: str,
    sequences: Sequence[Sequence[int]],
    heads: int,
    kv_heads: int,
    head_dim: int,
    latent_dim: int | None = None,
    cache_dtype: str = "bfloat16",
    blocks_per_used: int = 1,
    has_sinks: bool = False,
    **options: Any,
) -> Trial:
    """One step on a cache whose blocks are shuffled. With a `latent_dim` it is MLA's."""
    bench = open_bench(simulated_card)
    layout, num_blocks = _layout(sequences, blocks_per_used)
    if latent_dim:
        shape = reference.latent_cache_shape(num_blocks, _BLOCK_SIZE, latent_dim, head_dim - latent_dim)
    else:
        shape = reference.cache_shape(num_blocks, _BLOCK_SIZE, kv_heads, head_dim)
    positions = np.asarray(layout.positions)
    q = normal(0, (len(positions), heads, head_dim), jnp.bfloat16, _QUERY_SPREAD)
    entries, cache = normal(1, (len(q), *shape[2:]), jnp.bfloat16), normal(2, shape, jnp.dtype(cache_dtype))
    options |= {"scale": head_dim**-0.5} | ({"sinks": normal(3, (heads,), np.float32)} if has_sinks else {})

    tables = np.asarray(layout.block_tables).repeat(np.diff(layout.query_starts), axis=0)  # By token.
    written = cache.copy()
    written[tables[np.arange(len(q)), positions // _BLOCK_SIZE], positions % _BLOCK_SIZE] = entries
    firsts = np.maximum(positions + 1 - options.get("window", math.inf), 0).astype(int)

    def exact_row(token: int) -> np.ndarray:
        blocks, slots = np.divmod(np.arange(firsts[token], positions[token] + 1), _BLOCK_SIZE)
        seen = written[tables[token, blocks], slots]
        parts = (seen[:, None], seen[:, None, :latent_dim]) if latent_dim else np.unstack(seen, axis=2)
        return _attend(q[token], *parts, **options)

    tokens = sample(len(q), _CHECKED_TOKENS)
    exact = np.stack([*map(exact_row, tokens)])

    def layer(shared: Any, cache: jax.Array) -> tuple[jax.Array, jax.Array]:
        q, entries, layout = shared
        settings = options | bench.kernel_options
        if latent_dim:
            return attention.latent_attention(q, entries, cache, layout, latent_dim=latent_dim, **settings)
        return attention.paged_attention(q, entries[:, :, 0], entries[:, :, 1], cache, layout, **settings)

    def error(result: tuple[np.ndarray, np.ndarray]) -> float:
        is_cache_right = np.array_equal(result[1].view(np.uint8), written.view(np.uint8))
        return row_error(result[0], tokens, exact) if is_cache_right else math.inf

    def prepare(tiles: Mapping[str, int]) -> Run:
        kind = "decode_tile" if len(q) == len(sequences) else "prefill_tile"
        with _with_tile(kind, tiles) if tiles else contextlib.nullcontext():
            return layered(bench, layer, (q, entries, layout), cache, error, updates=True)

    keys_read = int((layout.kv_lens - firsts[layout.query_starts[:-1]]).sum())
    operations = 2 * heads * (head_dim + (latent_dim or head_dim)) * int((positions + 1 - firsts).sum())
    return Trial(bench.card.device_kind, prepare, keys_read * cache[0, 0].nbytes, operations)


def encoder(simulated_card: str, lengths: Sequence[int], heads: int, head_dim: int) -> Trial:
    bench, scale = open_bench(simulated_card), head_dim**-0.5
    starts = np.cumsum([0, *lengths], dtype=np.int32)
    q, k, v = (normal(seed, (sum(lengths), heads, head_dim), jnp.bfloat16) for seed in range(3))

    def exact_row(token: int) -> np.ndarray:
        segment = np.searchsorted(starts, token, side="right")
        seen = slice(starts[segment - 1], starts[segment])
        return _attend(q[token], k[seen], v[seen], scale=scale)

    tokens = sample(len(q), _CHECKED_TOKENS)
    exact = np.stack([*map(exact_row, tokens)])

    def layer(starts: jax.Array, qkv: Any) -> jax.Array:
        return attention.encoder_attention(
            qkv[0], qkv[1], qkv[2], starts, scale=scale, **bench.kernel_options
        )

    def prepare(_: object) -> Run:
        return layered(bench, layer, starts, (q, k, v), lambda output: row_error(output, tokens, exact))

    operations = 4 * heads * head_dim * sum(length**2 for length in lengths)
    return Trial(bench.card.device_kind, prepare, 4 * q.nbytes, operations)


def _layout(sequences: Sequence[Sequence[int]], blocks_per_used: int) -> tuple[TokenLayout, int]:
    """Return the step's layout, and the number of blocks in the cache."""
    counts, lengths = np.array(sequences).T
    table_shape = len(sequences), -(-int(lengths.max()) // _BLOCK_SIZE)
    blocks = np.random.default_rng(0).permutation(blocks_per_used * math.prod(table_shape))
    fields = (
        np.concatenate([np.arange(length - count, length) for count, length in sequences]),
        np.cumsum([0, *counts]),
        lengths,
        blocks[: math.prod(table_shape)].reshape(table_shape),
        len(sequences),
        (counts == 1).sum(),
        counts.sum(),
    )
    arrays: list[Any] = [np.asarray(each, np.int32) for each in fields]
    return TokenLayout(*arrays), len(blocks)


def _attend(
    q: np.ndarray,
    keys: np.ndarray,
    values: np.ndarray,
    *,
    scale: float,
    soft_cap: float | None = None,
    sinks: np.ndarray | None = None,
    **_: Any,
) -> np.ndarray:
    """Attend from one token's q [H, D] to all of the keys and values [K, Hkv, D], in float64."""
    keys, values = (each.astype(np.float64).swapaxes(0, 1) for each in (keys, values))
    scores = q.astype(np.float64).reshape(len(keys), -1, q.shape[1]) @ keys.mT * scale
    weights = np.exp(soft_cap * np.tanh(scores / soft_cap) if soft_cap else scores)
    totals = weights.sum(-1, keepdims=True)
    return weights @ values / (totals if sinks is None else totals + np.exp(sinks).reshape(totals.shape))


@contextlib.contextmanager
def _with_tile(kind: str, changes: Mapping[str, int]) -> Iterator[None]:
    """Trace with another tile. A caller of the kernels has no such option, since its bits would change."""
    default = getattr(attention, kind)
    with mock.patch.object(attention, kind, lambda *inputs: dataclasses.replace(default(*inputs), **changes)):
        jax.clear_caches()
        try:
            yield
        finally:
            jax.clear_caches()
