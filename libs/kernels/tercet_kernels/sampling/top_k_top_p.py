"""Draws a token under temperature, min_p, top_k and top_p, without sorting.

Each truncation keeps the tokens whose logit reaches some floor. So equal logits are kept or dropped
together, and the token is the best-scoring one above the highest floor.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from tercet_kernels.sampling import noise
from tercet_kernels.sampling.options import GREEDY_TEMPERATURE, RowOptions
from tercet_kernels.sampling.rows import (
    LOGIT_LIMIT,
    bounded,
    from_ordered,
    pick,
    row_argmax,
    row_max,
    row_sum,
    to_ordered,
)

# Hotter is no flatter in float32, and an infinite temperature would turn a banned token into NaN.
_MAX_TEMPERATURE = 1e30


def draw_tokens(logits: jax.Array, options: RowOptions, key: noise.NoiseKey) -> jax.Array:
    """[rows]: a token for each row of processed logits."""
    is_greedy = options.temperature < GREEDY_TEMPERATURE
    return lax.cond(
        is_greedy.all(), lambda: row_argmax(logits), lambda: _draw(logits, options, key, is_greedy)
    )


def drawn_from(logits: jax.Array, options: RowOptions, *, keeps_offset: bool) -> jax.Array:
    """The logits whose softmax `draw_tokens` draws from, with -inf for each token that is dropped.

    A greedy row keeps its values. The others lose their peak, for precision, unless `keeps_offset`.
    """
    is_greedy = options.temperature < GREEDY_TEMPERATURE
    temperature, peak, floor, top_p = _truncation(logits, options, is_greedy)
    scaled = (logits - peak) / temperature
    floor = _raise_to_top_p(logits, floor, peak, _weights(logits, floor, scaled), top_p)
    kept = jnp.where(logits >= floor, bounded(logits / temperature) if keeps_offset else scaled, -jnp.inf)
    return jnp.where(is_greedy[:, None], logits, kept)


class _Truncation(NamedTuple):
    """Each is [rows, 1]."""

    temperature: jax.Array
    peak: jax.Array
    floor: jax.Array  # Of min_p and top_k.
    top_p: jax.Array


def _truncation(logits: jax.Array, options: RowOptions, is_greedy: jax.Array) -> _Truncation:
    temperature = jnp.clip(options.temperature, GREEDY_TEMPERATURE, _MAX_TEMPERATURE)[:, None]
    peak = jnp.maximum(row_max(logits), -LOGIT_LIMIT)
    # min_p and top_k commute, since neither depends on the sum over what the other leaves.
    min_p_floor = jnp.maximum(peak + temperature * jnp.log(options.min_p)[:, None], -LOGIT_LIMIT)
    top_k = jnp.where(is_greedy, 0, options.top_k)[:, None]
    floor = _raise_to_top_k(logits, min_p_floor, peak, top_k)
    return _Truncation(temperature, peak, floor, jnp.where(is_greedy, 1, options.top_p)[:, None])


def _draw(logits: jax.Array, options: RowOptions, key: noise.NoiseKey, is_greedy: jax.Array) -> jax.Array:
    temperature, peak, floor, top_p = _truncation(logits, options, is_greedy)
    scaled = (logits - peak) / temperature
    scores = jnp.where(is_greedy[:, None], logits, scaled + noise.gumbel(key, logits.shape[1]))
    return lax.cond(
        (top_p < 1).any(),
        lambda: _best_in_nucleus(logits, scores, floor, _weights(logits, floor, scaled), top_p),
        lambda: _best_from(floor, logits, scores),
    )


def _weights(logits: jax.Array, floor: jax.Array, scaled: jax.Array) -> jax.Array:
    return jnp.where(logits >= floor, jnp.exp(scaled), 0)


def _best_from(floor: jax.Array, logits: jax.Array, scores: jax.Array) -> jax.Array:
    return row_argmax(jnp.where(logits >= floor, scores, -jnp.inf))


def _raise_to_top_k(logits: jax.Array, floor: jax.Array, peak: jax.Array, top_k: jax.Array) -> jax.Array:
    """Bisects the floats from `floor` to `peak` for a floor that keeps `top_k` tokens: 32 rounds at most."""

    def halve(bounds: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        low, high = bounds
        middle = (low | high) - ((low ^ high) >> 1)  # The mean, rounded up, without overflow.
        count = row_sum(logits >= from_ordered(middle))
        high = jnp.where(count > top_k, high, jnp.where(count == top_k, middle, middle - 1))
        return jnp.where(count >= top_k, middle, low), high

    low = to_ordered(floor)
    high = jnp.where((top_k > 0) & (top_k < logits.shape[1]), to_ordered(peak), low)
    low, _ = lax.while_loop(lambda bounds: (bounds[0] < bounds[1]).any(), halve, (low, high))
    return from_ordered(low)


def _raise_to_top_p(
    logits: jax.Array, floor: jax.Array, peak: jax.Array, weights: jax.Array, top_p: jax.Array
) -> jax.Array:
    """Bisects the floats from `floor` to `peak` for the lowest that `_best_in_nucleus` would accept."""
    nucleus_mass = top_p * row_sum(weights)

    def halve(bounds: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        low, high = bounds
        middle = (low & high) + ((low ^ high) >> 1)  # The mean, rounded down, without overflow.
        is_outside = _is_outside(from_ordered(middle), logits, weights, nucleus_mass) & (low < high)
        return jnp.where(is_outside, middle + 1, low), jnp.where(is_outside, high, middle)

    low = to_ordered(floor)
    high = jnp.where(top_p < 1, to_ordered(peak), low)
    low, _ = lax.while_loop(lambda bounds: (bounds[0] < bounds[1]).any(), halve, (low, high))
    return from_ordered(low)


def _is_outside(
    logit: jax.Array, logits: jax.Array, weights: jax.Array, nucleus_mass: jax.Array
) -> jax.Array:
    """Whether the tokens that are likelier than `logit` already fill the nucleus."""
    likelier_mass = row_sum(jnp.where(logits > logit, weights, 0))
    return (likelier_mass >= nucleus_mass) & (likelier_mass > 0)


def _best_in_nucleus(
    logits: jax.Array, scores: jax.Array, floor: jax.Array, weights: jax.Array, top_p: jax.Array
) -> jax.Array:
    """Takes the best token, and if the likelier ones already hold `top_p`, tries again among those.

    A try halves the mass in play on average, so about 1 + ln(1 / top_p) are needed.
    """
    nucleus_mass = top_p * row_sum(weights)

    def try_best(state: tuple[jax.Array, jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array, jax.Array]:
        _, floor, _ = state
        tokens = _best_from(floor, logits, scores)
        logit = pick(logits, tokens)
        is_outside = (top_p < 1) & _is_outside(logit, logits, weights, nucleus_mass)
        return tokens, jnp.where(is_outside, _just_above(logit), floor), is_outside.any()

    start = (jnp.zeros(logits.shape[0], jnp.int32), floor, jnp.bool(True))
    tokens, _, _ = lax.while_loop(lambda state: state[2], try_best, start)
    return tokens


def _just_above(x: jax.Array) -> jax.Array:
    """The next float that compares as greater. Devices read a subnormal one as zero."""
    return jnp.where(x == 0, jnp.finfo(x.dtype).tiny, from_ordered(to_ordered(x) + 1))
