"""Sparse attention in plain JAX: an index chooses rows of a cache, and attention reads only those.

A cache of rows is [blocks, rows of a block, width]. A row's id counts through the whole cache, and a negative
id stands for no row. A choice ranks scores by size, with NaN highest. Among equal scores the earliest wins,
so a token's choice depends on its own scores alone.

Tokens are taken a few at a time, and their rows in passes, so memory does not grow with the context.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from tercet_kernels.layout import TokenLayout
from tercet_kernels.reference import saturate, token_sequences, wide_einsum

_TOKENS_AT_ONCE = 32
_ROWS_PER_PASS = 2048
_LARGEST = float(np.finfo(np.float32).max)


class Attended(NamedTuple):
    """Attention over some rows, to which more can be added. Sinks are zero values with a log total."""

    values: jax.Array  # [R, H, value size]
    log_totals: jax.Array  # float32 [R, H]; the logarithm of softmax's denominator


def row_ids(rows: jax.Array, layout: TokenLayout, rows_per_block: int) -> jax.Array:
    """Find rows [T, G, K], which count from the start of each token's sequence, in a cache of G heads.

    A block has `rows_per_block` rows of each head in turn. Negative rows and padding get no id.
    """
    is_real, seqs = token_sequences(layout)
    columns, slots = jnp.divmod(rows, rows_per_block)
    blocks = jnp.asarray(layout.block_tables).at[seqs[:, None, None], columns].get(mode="clip")
    ids = (blocks * rows.shape[1] + jnp.arange(rows.shape[1])[:, None]) * rows_per_block + slots
    return jnp.where(is_real[:, None, None] & (rows >= 0), ids, -1)


def new_row_ids(layout: TokenLayout, rows_per_block: int, tokens_per_row: int, num_heads: int) -> jax.Array:
    """Return the ids [T * heads] of the rows that a step makes. The last of a row's tokens makes it."""
    rows, offsets = jnp.divmod(layout.positions, tokens_per_row)
    rows = jnp.where(offsets == tokens_per_row - 1, rows, -1)
    return row_ids(jnp.tile(rows[:, None, None], (1, num_heads, 1)), layout, rows_per_block).reshape(-1)


def write_rows(cache: jax.Array, rows: jax.Array, ids: jax.Array) -> jax.Array:
    """Store rows [R, width] at ids [R]."""
    blocks, slots = jnp.divmod(ids, cache.shape[1])
    blocks = jnp.where(ids < 0, len(cache), blocks)  # Past the last block, where the scatter drops it.
    return jnp.asarray(cache).at[blocks, slots].set(saturate(rows, cache.dtype), mode="drop")


def pool_rows(cache: jax.Array, ids: jax.Array, biases: jax.Array) -> jax.Array:
    """Average the rows of each of ids [R, K] to float32 [R, D], or give zeros if it has none.

    A row is D values and then D gates. In each dimension, the weights are a softmax of the gates plus
    biases [K, D].
    """
    has_rows = (ids >= 0).any(1)
    size = min(len(ids), _TOKENS_AT_ONCE)
    (queue,) = jnp.nonzero(has_rows, size=len(ids) + -len(ids) % size, fill_value=len(ids))

    def add_pass(index: jax.Array, pooled: jax.Array) -> jax.Array:
        places = queue.reshape(-1, size)[index]
        own = jnp.take(ids, places, axis=0, mode="clip")
        values, gates = jnp.split(_read(cache, own, jnp.float32), 2, axis=-1)
        weights = jax.nn.softmax(gates + biases, axis=1, where=(own >= 0)[:, :, None])
        return pooled.at[places].set((weights * values).sum(1), mode="drop")

    zeros = jnp.zeros((len(ids), cache.shape[2] // 2), jnp.float32)
    return jax.lax.fori_loop(0, -(-has_rows.sum() // size), add_pass, zeros)  # Most tokens have no rows.


def sparse_attention(
    q: jax.Array,
    cache: jax.Array,
    ids: jax.Array,
    earlier: Attended | None = None,
    *,
    scale: float,
    values: range,
) -> Attended:
    """Attend from each of q [R, H, D] to its rows, ids [R, K], and to whatever `earlier` was made from.

    A row's key is its first D numbers, and its value those at `values`. No other row is read.
    """
    per_pass = min(ids.shape[1], _ROWS_PER_PASS)
    earlier = earlier or Attended(
        jnp.zeros((*q.shape[:2], len(values)), q.dtype), jnp.full(q.shape[:2], -jnp.inf, jnp.float32)
    )

    def attend(query: jax.Array, own: jax.Array, start: Attended) -> Attended:
        def add_pass(index: jax.Array, state: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
            peak, total, weighted = state
            rows = _read(cache, own[index], q.dtype)
            scores = wide_einsum("hd,kd->hk", query, rows[:, : q.shape[2]]) * scale
            scores = jnp.where(own[index] >= 0, scores, -jnp.inf)
            new_peak = jnp.maximum(peak, scores.max(1, keepdims=True))
            weights, decay = jnp.exp(scores - new_peak), jnp.exp(peak - new_peak)
            added = wide_einsum("hk,kd->hd", weights.astype(q.dtype), rows[:, values.start : values.stop])
            return new_peak, total * decay + weights.sum(1, keepdims=True), weighted * decay + added

        peak = jnp.maximum(start.log_totals, -_LARGEST)[:, None]
        state = peak, jnp.exp(start.log_totals[:, None] - peak), start.values.astype(jnp.float32)
        num_passes = jnp.where((own >= 0).any(1), jnp.arange(len(own)) + 1, 0).max()
        peak, total, weighted = jax.lax.fori_loop(0, num_passes, add_pass, state)
        # The largest weight is one, so only a query with no rows has a smaller total.
        return Attended((weighted / jnp.maximum(total, 1)).astype(q.dtype), (peak + jnp.log(total))[:, 0])

    padded = jnp.pad(ids, ((0, 0), (0, -ids.shape[1] % per_pass)), constant_values=-1)
    return _for_each_token(attend, q, padded.reshape(len(ids), -1, per_pass), earlier)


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
    """DeepSeek's lightning indexer: write keys [T, D] to the cache, and choose `top_k` for each token.

    Key n stands for `tokens_per_key` tokens. The last of them writes it, and is the first to see it. Its
    score is a sum over the heads of q [T, H, D], of weights [T, H] times ReLU of their product with it.

    Returns the numbers of the chosen keys, [T, top_k] in any order and -1 for none, and the cache.
    """
    cache = write_rows(cache, keys, new_row_ids(layout, cache.shape[1], tokens_per_key, 1))
    per_pass = min(_ROWS_PER_PASS, layout.block_tables.shape[1] * cache.shape[1])

    def choose(query: jax.Array, weight: jax.Array, table: jax.Array, num_tokens: jax.Array) -> jax.Array:
        def score(numbers: jax.Array) -> jax.Array:
            products = wide_einsum("hd,kd->hk", query, _read_keys(cache, table, numbers, q.dtype))
            return _ranked((jnp.maximum(products, 0) * weight[:, None]).sum(0))

        return _best(score, num_tokens // tokens_per_key, top_k, per_pass)

    return _for_each_token(choose, q, weights, *_contexts(layout)), cache


def select_blocks(
    q: jax.Array, cache: jax.Array, layout: TokenLayout, *, top_k: int, block_keys: int, num_local: int
) -> jax.Array:
    """MiniMax's indexer: for each head of q [T, G, D], choose `top_k` blocks of `block_keys` cached keys.

    A block's score is the head's largest product with a key that the token sees. The last `num_local` blocks
    always win. Returns their numbers, [T, G, top_k] in any order and -1 for none.
    """
    per_pass = -(-min(_ROWS_PER_PASS, layout.block_tables.shape[1] * cache.shape[1]) // block_keys)

    def choose(query: jax.Array, table: jax.Array, num_tokens: jax.Array) -> jax.Array:
        num_blocks = -(-num_tokens // block_keys)

        def score(blocks: jax.Array) -> jax.Array:
            numbers = blocks[:, None] * block_keys + jnp.arange(block_keys)
            products = _ranked(wide_einsum("d,bkd->bk", query, _read_keys(cache, table, numbers, q.dtype)))
            peaks = jnp.where(numbers < num_tokens, products, -jnp.inf).max(1)
            return jnp.where(blocks >= num_blocks - num_local, jnp.inf, peaks)

        return _best(score, num_blocks, top_k, per_pass)

    return _for_each_token(jax.vmap(choose, (0, None, None)), q, *_contexts(layout))


def _best(score: Callable[[jax.Array], jax.Array], count: jax.Array, top_k: int, per_pass: int) -> jax.Array:
    """Choose `top_k` of `range(count)`. `lax.top_k` is stable, and the best so far come before the rest."""

    def add_pass(index: jax.Array, best: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        numbers = index * per_pass + jnp.arange(per_pass)
        scores = jnp.where(numbers < count, score(numbers), -jnp.inf)
        scores, places = jax.lax.top_k(jnp.concatenate([best[0], scores]), top_k)
        return scores, jnp.concatenate([best[1], numbers])[places]

    none = jnp.full(top_k, -jnp.inf, jnp.float32), jnp.full(top_k, -1, jnp.int32)
    num_passes = jnp.where(count > top_k, -(-count // per_pass), 0)
    _, numbers = jax.lax.fori_loop(0, num_passes, add_pass, none)
    return jnp.where(count > top_k, numbers, jnp.where(jnp.arange(top_k) < count, jnp.arange(top_k), -1))


def _ranked(scores: jax.Array) -> jax.Array:
    """Make scores finite, and zeros alike: `lax.top_k` puts a negative zero lower."""
    return jnp.where(scores == 0, 0, jnp.nan_to_num(scores.astype(jnp.float32), nan=_LARGEST))


def _contexts(layout: TokenLayout) -> tuple[jax.Array, jax.Array]:
    """Return each token's block table, and how many tokens it sees."""
    is_real, seqs = token_sequences(layout)
    return jnp.asarray(layout.block_tables)[seqs], jnp.where(is_real, layout.positions + 1, 0)


def _read(cache: jax.Array, ids: jax.Array, dtype: Any) -> jax.Array:
    """No row reads as zeros: a weight of zero would not silence a NaN."""
    rows = jnp.asarray(cache)[jnp.divmod(jnp.maximum(ids, 0), cache.shape[1])]
    return jnp.where((ids >= 0)[..., None], rows.astype(dtype), 0)


def _read_keys(cache: jax.Array, table: jax.Array, numbers: jax.Array, dtype: Any) -> jax.Array:
    columns, slots = jnp.divmod(numbers, cache.shape[1])
    return jnp.asarray(cache)[table.at[columns].get(mode="clip"), slots].astype(dtype)


def _for_each_token[R](function: Callable[..., R], *arrays: Any) -> R:
    result: R = jax.lax.map(lambda each: function(*each), arrays, batch_size=_TOKENS_AT_ONCE)
    return result
