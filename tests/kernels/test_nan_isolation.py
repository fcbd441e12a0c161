"""What the TPU's attention does with bad numbers, on its real kernels."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tercet_runtime.conformance.pool import BlockPool
from tests.runtime.accelerators import tpu


@functools.cache
def attention(is_latent, kv_cache_dtype):
    """The function, its inputs for three prompts of five tokens, and an empty cache."""
    platform, rng = tpu("TPU_7X", kv_cache_dtype=kv_cache_dtype), np.random.default_rng(0)
    if is_latent:
        attend = functools.partial(platform.latent_attention, latent_dim=128)
        shapes, cache = [(16, 2, 192), (16, 192)], platform.latent_cache_shape(4, 256, 128, 64)
    else:
        attend = platform.paged_attention
        shapes, cache = [(16, 4, 64), (16, 2, 64), (16, 2, 64)], platform.cache_shape(4, 256, 2, 64)
    inputs = [rng.normal(size=shape).astype(jnp.bfloat16) for shape in shapes]
    return jax.jit(functools.partial(attend, scale=0.1)), inputs, np.zeros(cache, platform.kv_cache_dtype)


@pytest.mark.slow_after(1)
@pytest.mark.parametrize("bad", [np.nan, np.inf, -np.inf, 3e38])
@pytest.mark.parametrize(("is_latent", "kv_cache_dtype"), [(False, "auto"), (False, "fp8"), (True, "auto")])
def test_a_bad_number_reaches_the_rest_of_its_prompt_and_nothing_else(is_latent, kv_cache_dtype, bad):
    attend, inputs, cache = attention(is_latent, kv_cache_dtype)
    layout = BlockPool(256, 256).append({0: 5, 1: 5, 2: 5}, 16)
    output, written = attend(*inputs, cache, layout)
    expected = np.float32(output)[:15]
    assert np.isfinite(expected).all()
    # MLA's kernel copies unwritten memory to slots past a sequence's end, which it never uses as they are.
    is_poison = np.isnan(np.float32(written))
    assert not (is_poison[..., :5] if is_latent else is_poison).any()
    expected[7:10] = np.nan
    for index in range(len(inputs)):
        spoiled = [each.copy() for each in inputs]
        spoiled[index][[7, 15], ..., 3] = bad  # The second is padding.
        output, written = attend(*spoiled, cache, layout)
        np.testing.assert_array_equal(np.float32(output)[:15], expected)
        assert np.abs(np.float32(written)[~is_poison]).max() < 10
