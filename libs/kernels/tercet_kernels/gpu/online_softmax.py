"""Softmax attention over keys that come a few at a time, inside a kernel. Scores are in base 2."""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental.pallas import triton as plgpu

_LOWEST = float(jnp.finfo(jnp.float32).min)  # Minus infinity would give NaN when it is taken from itself.
_LEAST_TOTAL = 2.0**-100  # Not one: the peak is rounded, so the largest weight may be less than that.


class Softmax(NamedTuple):
    """The sums of some keys for each of R rows. Keys that a row does not see change none of its bits."""

    peak: jax.Array  # [R]; the largest score
    total: jax.Array  # [R]; the sum of the weights, each of which is 2 ** (score - peak)
    weighted: tuple[jax.Array, ...]  # [R, width] for each part of the head; the weighted sum of the values


def empty(rows: int, widths: Sequence[int]) -> Softmax:
    zeros = tuple(jnp.zeros((rows, width), jnp.float32) for width in widths)
    return Softmax(jnp.full(rows, _LOWEST, jnp.float32), jnp.zeros(rows, jnp.float32), zeros)


def add_keys(softmax: Softmax, scores: jax.Array, factor: float, values: Sequence[jax.Array]) -> Softmax:
    """Add keys, with parts [K, width] of their values. Their scores are `scores` [R, K] times `factor` > 0.

    The factor comes last so that it and the peak take one multiply-add.
    """
    peak = jnp.maximum(softmax.peak, scores.max(1) * factor)
    weights, decay = exp2(multiply_add(scores, factor, -peak[:, None])), exp2(softmax.peak - peak)
    rounded = weights.astype(values[0].dtype)
    weighted = tuple(
        sums * decay[:, None] + dot(rounded, part)
        for sums, part in zip(softmax.weighted, values, strict=True)
    )
    return Softmax(peak, softmax.total * decay + weights.sum(1), weighted)


def merge(earlier: Softmax, later: Softmax) -> Softmax:
    peak = jnp.maximum(earlier.peak, later.peak)
    first, second = exp2(earlier.peak - peak), exp2(later.peak - peak)
    weighted = tuple(
        a * first[:, None] + b * second[:, None]
        for a, b in zip(earlier.weighted, later.weighted, strict=True)
    )
    return Softmax(peak, earlier.total * first + later.total * second, weighted)


def finish(softmax: Softmax, sinks: jax.Array | None) -> list[jax.Array]:
    """Return the parts of the output. `sinks` [R] are the scores of one more key, whose value is zero."""
    if sinks is not None:
        no_values = tuple(map(jnp.zeros_like, softmax.weighted))
        softmax = merge(softmax, Softmax(sinks, jnp.ones_like(sinks), no_values))
    share = 1 / jnp.maximum(softmax.total, _LEAST_TOTAL)  # The output of a row that sees no key is zero.
    return [sums * share[:, None] for sums in softmax.weighted]


def dot(a: jax.Array, b: jax.Array, *, trans_b: bool = False) -> jax.Array:
    """Multiply with sums in float32. By default, tensor cores would round float32 operands to fewer bits."""
    precision = lax.Precision.HIGHEST if a.dtype == jnp.float32 else lax.Precision.DEFAULT
    return plgpu.dot(a, b, trans_b=trans_b, precision=precision)


def exp2(x: jax.Array) -> jax.Array:
    """2 ** x. `jnp.exp2` takes three more instructions, for results that are too small to matter here."""
    return _instruction("ex2.approx.ftz.f32 $0, $1;", x)


def multiply_add(x: jax.Array, factor: float, addend: jax.Array) -> jax.Array:
    """XLA never fuses the two by itself."""
    others = jnp.full_like(x, factor), jnp.broadcast_to(addend, x.shape)
    return _instruction("fma.rn.f32 $0, $1, $2, $3;", x, *others)


def _instruction(ptx: str, *operands: jax.Array) -> jax.Array:
    result, constraints = jax.ShapeDtypeStruct(operands[0].shape, jnp.float32), "=f" + ",f" * len(operands)
    return plgpu.elementwise_inline_asm(
        ptx, args=operands, constraints=constraints, pack=1, result_shape_dtypes=[result]
    )[0]
