"""The plain form of attention without a cache, against PyTorch in float64."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tercet_kernels.encoder_attention import encoder_attention
from tests.support.segments import SCALE, attend_in_torch, random_segments


@pytest.mark.parametrize(
    ("window", "dtype", "tolerance"), [(None, np.float32, 1e-5), (40, jnp.bfloat16, 2e-2)]
)
def test_segments_match_torch_and_keep_their_nan(window, dtype, tolerance):
    *arrays, starts = random_segments([5, 0, 300, 1, 270], 4, 2, 8, padding=200)
    q, k, v = (each.astype(dtype) for each in arrays)
    attend = jax.jit(functools.partial(encoder_attention, scale=SCALE, window=window))
    clean = np.asarray(attend(q, k, v, starts))[: starts[-1]]
    assert clean.dtype == dtype
    np.testing.assert_allclose(clean.astype(float), attend_in_torch(q, k, v, starts, window), atol=tolerance)

    v[100] = np.nan
    spoiled = np.asarray(attend(q, k, v, starts))[: starts[-1]]
    assert np.isnan(spoiled[100]).all()
    np.testing.assert_array_equal(np.delete(spoiled, np.s_[5:305], 0), np.delete(clean, np.s_[5:305], 0))


def test_memory_does_not_grow_with_the_square_of_the_tokens():
    tokens = jax.ShapeDtypeStruct((16384, 16, 72), jnp.float32)
    attend = jax.jit(functools.partial(encoder_attention, scale=SCALE))
    program = attend.lower(tokens, tokens, tokens, jax.ShapeDtypeStruct((9,), jnp.int32)).compile()
    assert program.memory_analysis().temp_size_in_bytes < 8 * tokens.size * 4
