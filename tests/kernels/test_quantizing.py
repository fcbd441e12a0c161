"""Rounding a weight to a scheme."""

import jax.numpy as jnp
import numpy as np
import pytest

from tercet_kernels.quantized import FLOAT4, FLOAT8, INT4, INT8
from tercet_kernels.quantizing import Scheme

FITTED = Scheme(INT4, 32, has_zeros=True, scale=np.dtype(jnp.bfloat16))
WEIGHT = np.random.default_rng(0).standard_normal((3, 200, 576), np.float32)


def error(values):
    return np.sqrt(np.mean(np.square(values - WEIGHT)))


@pytest.mark.parametrize(
    ("scheme", "most"),
    [(Scheme(INT8), 0.008), (Scheme(FLOAT8), 0.027), (Scheme(FLOAT4, 32), 0.105), (FITTED, 0.079)],
)
def test_the_error_is_that_of_the_schemes_grid(scheme, most):
    assert most / 2 < error(scheme.quantize(WEIGHT).values()) < most


def test_fitting_int4_beats_rounding_to_each_groups_range():
    groups = WEIGHT.reshape(-1, 32)
    low, step = groups.min(1, keepdims=True), np.ptp(groups, axis=1, keepdims=True) / 15
    zero = np.rint(-low / step)
    plain = ((np.rint(groups / step) + zero).clip(0, 15) - zero) * step
    assert error(FITTED.quantize(WEIGHT).values()) < 0.97 * error(plain.reshape(WEIGHT.shape))


@pytest.mark.parametrize("scheme", [Scheme(INT8), Scheme(FLOAT8), FITTED])
def test_rows_of_zeros_of_one_sign_and_of_any_size_survive(scheme):
    weight = np.float32([0, 3, -1e-20, 1e15])[:, None] * np.linspace(0.5, 1, 40, dtype=np.float32)
    rounded = scheme.quantize(weight)
    assert rounded.group_size == (8 if scheme.group_size else 40)
    np.testing.assert_allclose(rounded.values(), weight, rtol=0.08, atol=0)
