"""Reading FP8 inside a kernel, on any card."""

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike

from tercet_kernels.gpu.cards import Card

_CONVERTS_E4M3 = 89  # The first compute capability that has an instruction for it.
_OVERFLOWS_PAST_448 = 140


def widen(x: jax.Array, dtype: DTypeLike, card: Card) -> jax.Array:
    """Convert floats to `dtype`. FP8 goes through float16, which holds each of its values, and its NaN."""
    if x.dtype == jnp.float8_e4m3fn and card.compute_capability < _CONVERTS_E4M3:
        x = _e4m3_by_bits(x)
    elif x.dtype.itemsize == 1:
        x = x.astype(jnp.float16)
    # Pallas cannot convert between two 16-bit floats directly.
    return x if x.dtype == dtype else x.astype(jnp.float32).astype(dtype)


def _e4m3_by_bits(x: jax.Array) -> jax.Array:
    """Move the bits to their places in a float16, whose exponent has one bit more and a bias of 8 more."""
    # Widening copies the sign into the exponent's extra bit, which the mask clears.
    bits = (lax.bitcast_convert_type(x, jnp.int8).astype(jnp.int16) << 7) & ~0x4000
    value = lax.bitcast_convert_type(bits, jnp.float16) * 2**8
    # NaN has become 480. Only that overflows here, and infinity times zero is NaN. A select is slower.
    return value + value * _OVERFLOWS_PAST_448 * 0
