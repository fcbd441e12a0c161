"""Pools the hidden states of packed inputs into one row for each, in float32.

A scatter adds a row's tokens one by one, in order. So its bits do not depend on the other rows, and one
row's NaN reaches no other, as it would through a matmul.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp


class PooledTokens(NamedTuple):
    """Which of a step's T tokens each of its R rows pools. All are int32."""

    owners: Any  # [T]; the row that pools each token, or R for none
    origins: Any  # [R]; the index of an input's first token
    firsts: Any  # [R]; the index of the first that it pools
    ends: Any  # [R]


def pool(hidden: jax.Array, tokens: PooledTokens, modes: Sequence[str]) -> jax.Array:
    """Pool hidden [T, H] in each of sentence-transformers' modes, and join the results: [R, modes * H]."""
    wide = hidden.astype(jnp.float32)
    return jnp.concatenate([_pool_by(mode, wide, tokens) for mode in modes], axis=1)


def _pool_by(mode: str, hidden: jax.Array, tokens: PooledTokens) -> jax.Array:
    owners, origins, firsts, ends = tokens
    counts = jnp.maximum(ends - firsts, 1).astype(jnp.float32)[:, None]
    match mode:
        case "cls":
            return hidden[firsts]
        case "lasttoken":
            return hidden[ends - 1]
        case "max":
            return jax.ops.segment_max(hidden, owners, len(ends))
        case "mean":
            return jax.ops.segment_sum(hidden, owners, len(ends)) / counts
        case "mean_sqrt_len_tokens":
            return jax.ops.segment_sum(hidden, owners, len(ends)) / jnp.sqrt(counts)
        case "weightedmean":  # A token weighs its position, counted from one.
            weights = jnp.arange(1, len(hidden) + 1) - origins.at[owners].get(mode="clip")
            totals = counts * (firsts + 1 + ends - 2 * origins)[:, None] / 2
            return jax.ops.segment_sum(hidden * weights[:, None], owners, len(ends)) / totals
    raise ValueError(f"unknown pooling mode {mode!r}")
