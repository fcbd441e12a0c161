"""A GPU's attention: paged, MLA's and an encoder's. The caches have the layouts of `reference`."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp

from tercet_kernels.encoder_attention import segment_ids
from tercet_kernels.gpu import attention_kernels as kernels
from tercet_kernels.gpu.attention_kernels import Layer, Queries
from tercet_kernels.gpu.attention_keys import LatentKeys, PackedKeys, PagedKeys
from tercet_kernels.gpu.attention_schedule import split_tasks, whole_tasks
from tercet_kernels.gpu.attention_tiles import (
    Heads,
    Tile,
    decode_tile,
    most_chunk_tokens,
    most_decode_tokens,
    prefill_tile,
    split_columns,
)
from tercet_kernels.gpu.cards import Card
from tercet_kernels.launcher import Launcher
from tercet_kernels.layout import TokenLayout
from tercet_kernels.reference import saturate, token_sequences

SCRATCH_BYTES = 64 * 2**20  # The most that the sums of decodes' spans take, at any batch and context.
_CHUNK_SCRATCH_FACTOR = 4  # Chunks have many more tokens, and get so many times as much.
_LONG_PREFIX = 2048  # After fewer keys, storing and merging a chunk's spans would cost what it saves.


class _Split(NamedTuple):
    """A kernel whose tasks are single spans, and the sequences that it takes."""

    name: str
    tile: Tile
    is_taken: jax.Array
    most_tokens_each: int
    scratch_bytes: int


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
    card: Card,
    launch: Launcher,
    scratch_bytes: int = SCRATCH_BYTES,
) -> tuple[jax.Array, jax.Array]:
    """`reference.paged_attention`. The values may be narrower than the keys, and the output then is too."""
    cache = _write_keys_and_values(k, v, cache, layout)
    layer = Layer(_heads(q, k, v, cache.dtype), card, scale, soft_cap, window)
    keys = PagedKeys(cache, layout.block_tables)
    options = {"layer": layer, "scratch_bytes": scratch_bytes}
    return launch(_attend_paged, q, keys, layout, sinks, key_ends, alibi_slopes, **options), cache


def latent_attention(
    q: jax.Array,
    entries: jax.Array,
    cache: jax.Array,
    layout: TokenLayout,
    *,
    scale: float,
    latent_dim: int,
    card: Card,
    launch: Launcher,
    scratch_bytes: int = SCRATCH_BYTES,
) -> tuple[jax.Array, jax.Array]:
    """`reference.latent_attention`. An entry is read once, as both key and value."""
    cache = _write_latents(entries, cache, layout, latent_dim)
    latent, rotary = split_columns(0, latent_dim), split_columns(latent_dim, q.shape[2])
    layer = Layer(
        Heads(q.shape[1], latent + rotary, latent, q.dtype, cache.dtype, is_latent=True), card, scale
    )
    keys = LatentKeys(cache, layout.block_tables)
    return launch(_attend_paged, q, keys, layout, layer=layer, scratch_bytes=scratch_bytes), cache


def encoder_attention(
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    starts: jax.Array,
    *,
    scale: float,
    window: int | None = None,
    card: Card,
    launch: Launcher,
) -> jax.Array:
    """`encoder_attention.encoder_attention`."""
    starts = jnp.asarray(starts)
    tokens, segments = jnp.arange(len(q)), segment_ids(starts, len(q))
    positions, end_keys = tokens - starts[segments], jnp.append(jnp.diff(starts), 0)[segments]
    first_keys = jnp.zeros_like(tokens)
    if window:
        end_keys = jnp.minimum(end_keys, positions + window)
        first_keys = jnp.clip(positions + 1 - window, 0, end_keys)
    queries, layer = Queries(q, first_keys, end_keys), Layer(_heads(q, k, v, k.dtype), card, scale)
    return launch(_attend_segments, queries, PackedKeys(k, v, starts), layer=layer)


def _heads(q: jax.Array, k: jax.Array, v: jax.Array, cache_dtype: jnp.dtype) -> Heads:
    columns = split_columns(0, k.shape[2]), split_columns(0, v.shape[2])
    return Heads(q.shape[1] // k.shape[1], *columns, q.dtype, cache_dtype)


# The functions below are jitted so that layers share one trace.


@functools.partial(jax.jit, static_argnames="layer")
def _attend_segments(queries: Queries, keys: PackedKeys, *, layer: Layer) -> jax.Array:
    tile, num_tokens, num_segments = (
        prefill_tile(layer.heads, layer.card),
        len(queries.q),
        len(keys.starts) - 1,
    )
    every = jnp.ones(num_segments, bool)
    tasks = whole_tasks(keys.starts, every, num_tokens, layer.heads.group, tile.rows, num_segments)
    return kernels.run_whole("encoder_attention", layer, tile, queries, keys, tasks)


@functools.partial(jax.jit, static_argnames=("layer", "scratch_bytes"))
def _attend_paged(
    q: jax.Array,
    keys: PagedKeys | LatentKeys,
    layout: TokenLayout,
    sinks: jax.Array | None = None,
    key_ends: jax.Array | None = None,
    alibi_slopes: jax.Array | None = None,
    *,
    layer: Layer,
    scratch_bytes: int,
) -> jax.Array:
    """Take a prompt's tiles through all of their keys, and sequences with few tiles a span at a time."""
    by_head = (None if each is None else each.astype(jnp.float32) for each in (sinks, alibi_slopes))
    queries = Queries(q, *_visible_keys(layout, layer.window, key_ends), *by_head)
    starts, context = layout.query_starts, keys.block_tables.shape[1] * keys.cache.shape[1]
    splits = _choose_splits(layer, queries, starts, context, scratch_bytes)

    is_whole = ~functools.reduce(jnp.logical_or, [split.is_taken for split in splits])
    most_whole = min(len(is_whole), len(q) // (splits[0].most_tokens_each + 1))
    tile = prefill_tile(layer.heads, layer.card)
    tasks = whole_tasks(starts, is_whole, len(q), layer.heads.group, tile.rows, most_whole)
    out = kernels.run_whole("attention_prefill", layer, tile, queries, keys, tasks)
    for split in splits:
        out = _attend_by_spans(split, layer, queries, keys, starts, context, out)
    return out


def _choose_splits(
    layer: Layer, queries: Queries, starts: jax.Array, context: int, scratch_bytes: int
) -> list[_Split]:
    """Return the decodes, and then the short chunks that follow a long prefix, if a step can have any."""
    (num_tokens, num_heads, _), lengths = queries.q.shape, jnp.diff(starts)
    narrow, wide = decode_tile(layer.heads, layer.card), prefill_tile(layer.heads, layer.card)
    few = most_decode_tokens(layer.heads, narrow)
    most = most_chunk_tokens(layer.heads, num_heads, wide, layer.card)
    decodes = _Split("attention_decode", narrow, lengths <= few, few, scratch_bytes)
    if min(most, num_tokens) <= few or min(context, layer.window or context) <= _LONG_PREFIX:
        return [decodes]
    first_keys, end_keys = _keys_by_sequence(queries, starts)
    is_chunk = (few < lengths) & (lengths <= most) & (end_keys - first_keys - lengths >= _LONG_PREFIX)
    return [decodes, _Split("attention_chunk", wide, is_chunk, most, _CHUNK_SCRATCH_FACTOR * scratch_bytes)]


def _attend_by_spans(
    split: _Split,
    layer: Layer,
    queries: Queries,
    keys: PagedKeys | LatentKeys,
    starts: jax.Array,
    context: int,
    out: jax.Array,
) -> jax.Array:
    """Fill in the rows of `out` that the split takes."""
    span_bounds = layer.spans.bounds(context)
    most_spans = len(span_bounds) - 1
    most_tokens = min(len(out), len(split.is_taken) * split.most_tokens_each)
    slot_bytes = out.shape[1] * (out.shape[2] + 2) * jnp.float32.dtype.itemsize
    num_slots = min(split.scratch_bytes // slot_bytes, most_tokens * most_spans) if most_spans > 1 else 0
    tasks, merges = split_tasks(
        starts,
        split.is_taken,
        *_keys_by_sequence(queries, starts),
        span_bounds=span_bounds,
        most_tokens=most_tokens,
        num_slots=num_slots,
        group=layer.heads.group,
        rows=split.tile.rows,
    )
    out, scratch = kernels.run_split(split.name, layer, split.tile, queries, keys, tasks, out, num_slots)
    return out if scratch is None else kernels.merge_spans(layer, scratch, merges, queries.sinks, out)


def _keys_by_sequence(queries: Queries, starts: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Return the range of positions that any of each sequence's new tokens sees."""
    firsts, ends = queries.first_keys.at[starts[:-1]], queries.end_keys.at[starts[1:] - 1]
    return firsts.get(mode="clip"), ends.get(mode="clip")


def _visible_keys(
    layout: TokenLayout, window: int | None, key_ends: jax.Array | None
) -> tuple[jax.Array, jax.Array]:
    """Return the range of positions that each token sees. It is empty for padding."""
    is_real = jnp.arange(len(layout.positions)) < layout.num_tokens
    ends = jnp.where(is_real, layout.positions + 1, 0)
    firsts = jnp.maximum(ends - window, 0) if window else jnp.zeros_like(ends)
    return firsts, ends if key_ends is None else jnp.maximum(ends, jnp.where(is_real, key_ends, 0))


@jax.jit
def _write_keys_and_values(k: jax.Array, v: jax.Array, cache: jax.Array, layout: TokenLayout) -> jax.Array:
    k, v = _move_nan_to_keys(saturate(k, cache.dtype), saturate(v, cache.dtype), v.dtype)
    v = jnp.pad(v, ((0, 0), (0, 0), (0, k.shape[2] - v.shape[2])))
    return _write(jnp.stack([k, v], axis=2), cache, layout)


@functools.partial(jax.jit, static_argnames="latent_dim")
def _write_latents(entries: jax.Array, cache: jax.Array, layout: TokenLayout, latent_dim: int) -> jax.Array:
    stored = saturate(entries, cache.dtype)
    if latent_dim < entries.shape[1]:
        rotary, latent = _move_nan_to_keys(stored[:, latent_dim:], stored[:, :latent_dim], entries.dtype)
        stored = jnp.concatenate([latent, rotary], axis=1)
    return _write(stored, cache, layout)


def _move_nan_to_keys(keys: jax.Array, values: jax.Array, read_as: jnp.dtype) -> tuple[jax.Array, jax.Array]:
    """Replace a value that is not finite by zero, and its key by NaN.

    A tile's earlier tokens give a later one's value a weight of zero, which would not silence a NaN. Their
    blocks may then serve other requests from the prefix cache. A key reaches only the tokens that see it.
    """
    is_good = jnp.isfinite(values.astype(read_as)).all(-1, keepdims=True)
    return jnp.where(is_good, keys, jnp.nan), jnp.where(is_good, values, 0)


def _write(entries: jax.Array, cache: jax.Array, layout: TokenLayout) -> jax.Array:
    """Scatter in place. Unless it is promised distinct slots, XLA writes each number with an atomic loop."""
    is_real, seqs = token_sequences(layout)
    columns, slots = jnp.divmod(layout.positions, cache.shape[1])
    dropped = len(cache) + jnp.arange(len(entries))
    blocks = jnp.where(is_real, layout.block_tables[seqs, columns], dropped)
    return cache.at[blocks, slots].set(entries, mode="drop", unique_indices=True)
