"""The references against PyTorch in float64."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from torch.nn import functional

from tercet_kernels import reference
from tests.support import attention_cases as cases


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def exact(array):
    return torch.from_numpy(np.asarray(array).astype(np.float64))


@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float32, 1e-5), (jnp.bfloat16, 1e-2)])
def test_row_kernels_match_torch(dtype, tolerance):
    shapes = [(5, 38), (7, 38), (38,), (38,)]
    x, matrix, weight, bias = (normal(*shape, seed=i).astype(dtype) for i, shape in enumerate(shapes))

    @jax.jit
    def run(x, packed):
        return [
            reference.matmul(x, packed, 5),
            reference.embed(packed, jnp.array([6, 0, 6])),
            reference.rms_norm(x, weight, 0.1, 5),
            reference.layer_norm(x, weight, bias, 0.1, 5),
            reference.silu_and_mul(x, 5),
        ]

    expected = [
        functional.linear(exact(x), exact(matrix)),
        exact(matrix)[[6, 0, 6]],
        functional.rms_norm(exact(x), (38,), exact(weight), 0.1),
        functional.layer_norm(exact(x), (38,), exact(weight), exact(bias), 0.1),
        functional.silu(exact(x)[:, :19]) * exact(x)[:, 19:],
    ]
    for result, wanted in zip(run(x, reference.pack_weight(matrix)), expected, strict=True):
        assert result.dtype == dtype
        np.testing.assert_allclose(exact(result), wanted, rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize("cache_dtype", [np.float32, np.float16])
def test_attention_matches_torch_in_a_pool_of_nan(cache_dtype):
    sequences = cases.random_sequences([150, 1, 37], 6, 2, 8)
    steps = cases.random_steps(sequences, max_chunk=60, seed=0)
    outputs, cache = cases.run_steps(reference, sequences, steps, 256, cache_dtype)

    for (q, k, v, _), output in zip(sequences, outputs, strict=True):
        inputs = [exact(x).transpose(0, 1) for x in (q, k.astype(cache_dtype), v.astype(cache_dtype))]
        expected = functional.scaled_dot_product_attention(
            *inputs, is_causal=True, scale=cases.SCALE, enable_gqa=True
        )
        np.testing.assert_allclose(output, expected.transpose(0, 1), atol=1e-5)
    assert np.isfinite(cache).sum() == sum(2 * sequence.k.size for sequence in sequences)


def test_attention_memory_does_not_grow_with_the_widest_context():
    sequences = cases.random_sequences([64], 8, 8, 64)
    q, k, v, layout = cases.step_inputs(sequences, [(0, 0, 64)], 512)
    layout = layout._replace(block_tables=np.zeros((2, 2048), np.int32))
    cache = cases.nan_cache(reference, sequences, np.float32)
    compiled = cases.jitted_attention(reference).lower(q, k, v, cache, layout).compile()

    all_keys_for_all_tokens = k.nbytes * 2048 * cases.BLOCK_SIZE
    assert compiled.memory_analysis().temp_size_in_bytes < all_keys_for_all_tokens / 100
