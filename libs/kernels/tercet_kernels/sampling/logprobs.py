"""The logprobs of given tokens, with their ranks and their alternatives."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from tercet_kernels.sampling.rows import (
    bounded,
    can_sample,
    map_tiles,
    pad_to_groups,
    pick,
    row_argmax,
    row_max,
    row_sum,
    to_ordered,
)

_MAX_WITHOUT_SORTING = 256  # Alternatives. For more, sorting a row is faster than a pass for each.


class TokenScores(NamedTuple):
    """The logprobs of a batch. A row's alternatives are unspecified past its count."""

    logprobs: jax.Array  # float32 [rows]; NaN for a row whose logits cannot be sampled
    ranks: jax.Array  # int32 [rows]; 1 plus the number of likelier tokens
    top_token_ids: jax.Array  # int32 [rows, width]; those that were listed, or else the likeliest, best first
    top_logprobs: jax.Array  # float32 [rows, width]


def score_tokens(
    logits: jax.Array,
    token_ids: jax.Array,
    num_alternatives: jax.Array,
    listed_ids: jax.Array,
    *,
    max_alternatives: int,
    tile_rows: int | None,
    as_logits: bool = False,
) -> TokenScores:
    """Scores one token in each row of logits. A row with a negative `num_alternatives` is skipped.

    `listed_ids` is [rows, any width]. Each entry that is not negative takes the place of that alternative.
    With `as_logits`, nothing is normalized.
    """
    width = max(max_alternatives, listed_ids.shape[1])

    def score_tile(tile: tuple[jax.Array, jax.Array, jax.Array, jax.Array]) -> TokenScores:
        logits, token_ids, num_alternatives, listed_ids = tile
        count = num_alternatives.max()

        def score() -> TokenScores:
            padded = pad_to_groups(bounded(logits), -jnp.inf)
            likeliest = _widen(_likeliest(padded, count, max_alternatives), width)
            listed = _widen(listed_ids, width)
            scores = _score(padded, token_ids, jnp.where(listed >= 0, listed, likeliest), as_logits)
            return scores._replace(logprobs=jnp.where(can_sample(logits), scores.logprobs, jnp.nan))

        return lax.cond(count >= 0, score, lambda: jax.tree.map(jnp.zeros_like, jax.eval_shape(score)))

    num_rows = jnp.where(num_alternatives >= 0, jnp.arange(len(token_ids)) + 1, 0).max()
    return map_tiles(score_tile, (logits, token_ids, num_alternatives, listed_ids), num_rows, tile_rows)


def _score(logits: jax.Array, token_ids: jax.Array, top_token_ids: jax.Array, as_logits: bool) -> TokenScores:
    peak = row_max(logits)
    log_total = jnp.log(row_sum(jnp.exp(logits - peak)))

    def normalized(values: jax.Array) -> jax.Array:
        return values if as_logits else values - peak - log_total

    logit = pick(logits, token_ids)
    return TokenScores(
        logprobs=normalized(logit)[:, 0],
        ranks=1 + row_sum(logits > logit)[:, 0],
        top_token_ids=top_token_ids,
        top_logprobs=normalized(jnp.take_along_axis(logits, top_token_ids, axis=-1, mode="clip")),
    )


def _widen(token_ids: jax.Array, width: int) -> jax.Array:
    return jnp.pad(token_ids, ((0, 0), (0, width - token_ids.shape[1])), constant_values=-1)


def _likeliest(logits: jax.Array, count: jax.Array, width: int) -> jax.Array:
    """[rows, width], of which the first `count` are filled. Among equals, the lowest id comes first."""
    if width <= _MAX_WITHOUT_SORTING:
        return _repeated_maxima(logits, count, max(width, 1))
    return lax.cond(
        count > _MAX_WITHOUT_SORTING,
        lambda: jnp.argsort(-to_ordered(logits), stable=True)[:, :width],
        lambda: _repeated_maxima(logits, count, width),
    )


def _repeated_maxima(logits: jax.Array, count: jax.Array, width: int) -> jax.Array:
    """Takes the maximum `count` times. `lax.top_k` would pay for all `width`, and may compile to a sort."""
    rows = jnp.arange(logits.shape[0])

    def take_best(index: jax.Array, state: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        remaining, found = state
        best = row_argmax(remaining)
        return remaining.at[rows, best].set(-jnp.inf), found.at[:, index].set(best)

    _, found = lax.fori_loop(0, count, take_best, (logits, jnp.zeros((len(rows), width), jnp.int32)))
    return found
