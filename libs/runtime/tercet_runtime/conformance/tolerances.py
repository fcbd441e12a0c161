"""How close a platform's results must be to the exact ones."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from tercet_platform import Platform

type Array = np.ndarray[Any, Any]

_ROUNDINGS = 4
_FLOAT32_TOLERANCE = 2e-5  # Here the order of a sum matters more than one rounding.
_QUANTIZED_TOLERANCE = 0.05  # Enough for activations in FP8.


class NonconformanceError(Exception):
    """A platform has broken its contract."""


def require(condition: object, problem: str) -> None:
    if not condition:
        raise NonconformanceError(problem)


def tolerance(platform: Platform, *, weights: bool = False, cache: bool = False) -> float:
    """Return the relative error allowed in a row from a kernel that reads the weights or the cache."""
    # The references read keys and values as they are stored, so an FP8 cache's own rounding is no error.
    has_fp8_cache = cache and platform.kv_cache_dtype.itemsize == 1
    dtypes = [
        platform.precision,
        platform.dtype,
        *([platform.kv_cache_dtype] if cache and not has_fp8_cache else []),
    ]
    rounding = _ROUNDINGS * max(float(jnp.finfo(dtype).eps) for dtype in dtypes)
    is_quantized = has_fp8_cache or (weights and platform.quantization)
    return max(rounding, _QUANTIZED_TOLERANCE if is_quantized else _FLOAT32_TOLERANCE)


def require_close(what: str, actual: ArrayLike, exact: Array, allowed: float) -> None:
    """Compares each row on its own, so that one wrong token is not lost among many."""
    rows = np.asarray(actual).astype(np.float64)
    require(rows.shape == exact.shape, f"{what} has the shape {rows.shape}, not {exact.shape}")
    rows, exact = rows.reshape(len(rows), -1), exact.reshape(len(exact), -1)
    errors = np.linalg.norm(rows - exact, axis=1) / np.linalg.norm(exact, axis=1)
    if len(wrong := np.flatnonzero(~(errors <= allowed))):
        raise NonconformanceError(
            f"{what} is wrong in {len(wrong)} of {len(rows)} rows. The first is row {wrong[0]}, "
            f"with a relative error of {errors[wrong[0]]:.2g} where {allowed:.2g} is allowed"
        )


def random_weight(platform: Platform, rng: np.random.Generator, outputs: int, depth: int) -> Array:
    """Make a weight. One that will be quantized has just two values, which any scheme can hold."""
    weight = rng.standard_normal((outputs, depth))
    if platform.quantization:
        weight = np.sign(weight)
    return (weight * depth**-0.5).astype(platform.weight_dtype(jnp.dtype("bfloat16")))
