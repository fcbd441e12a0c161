"""The native kernels of encoders and vision towers."""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from torch.nn import functional

from tercet_kernels import cpu
from tercet_kernels.cpu import encoder_ops
from tercet_kernels.quantized import INT8
from tercet_kernels.quantizing import Scheme
from tests.support.segments import SCALE, attend_in_torch, random_segments

PAIRINGS = [False, True][: 1 + cpu.multiplies_pairs()]
LENGTHS = [5, 0, 1, 16, 66, 129, 257, 700, 31]


def attend(q, k, v, starts, **options):
    output = jax.jit(functools.partial(encoder_ops.encoder_attention, scale=SCALE, **options))(
        q, k, v, starts
    )
    return np.asarray(output)[: starts[-1]]


@pytest.mark.parametrize("paired", PAIRINGS)
@pytest.mark.parametrize(
    ("heads", "kv_heads", "head_dim", "window"),
    [(3, 3, 32, None), (2, 2, 64, 65), (5, 1, 72, None), (4, 2, 80, 300), (1, 1, 6, 1), (2, 1, 32, 2)],
)
def test_attention_matches_torch_with_the_same_bits_anywhere(heads, kv_heads, head_dim, window, paired):
    *arrays, starts = random_segments(LENGTHS, heads, kv_heads, head_dim, padding=19)
    together = attend(*arrays, starts, window=window, paired=paired)
    exact = attend_in_torch(*arrays, starts, window)
    np.testing.assert_allclose(together, exact, atol=0.05 if paired else 1e-5)

    for start, end in itertools.pairwise(starts):
        # It follows a neighbour of NaN, whose keys and values are also left in the threads' scratch memory.
        moved = [np.full_like(each, np.nan) for each in arrays]
        for target, source in zip(moved, arrays, strict=True):
            target[37 : 37 + end - start] = source[start:end]
        bounds = np.int32([0, 37, *[37 + end - start] * (len(starts) - 2)])
        output = attend(*moved, bounds, window=window, paired=paired)
        assert np.isnan(output[:37]).all()
        assert output[37:].tobytes() == together[start:end].tobytes()


def test_attention_within_thousands_of_tokens():
    *arrays, starts = random_segments([3000], 1, 1, 64)
    np.testing.assert_allclose(attend(*arrays, starts), attend_in_torch(*arrays, starts), atol=1e-5)


@pytest.mark.parametrize("starts", [[1, 4], [0, 5, 4], [0, 9]])
def test_bounds_that_are_out_of_order_or_range_are_an_error(starts):
    x = np.ones((8, 1, 4), np.float32)
    with pytest.raises(jax.errors.JaxRuntimeError, match="an entry of starts"):
        attend(x, x, x, np.int32(starts))


@pytest.mark.parametrize(("form", "approximate"), [("exact", "none"), ("tanh", "tanh")])
def test_gelu_matches_torch(form, approximate):
    x = np.float32([[*np.linspace(-12, 12, 40001), -1e30, 1e30, np.nan]])
    exact = functional.gelu(torch.from_numpy(x).double(), approximate=approximate)
    np.testing.assert_allclose(encoder_ops.gelu(x, form, 1), exact, rtol=2e-7, atol=3e-7)


@pytest.mark.parametrize("kind", ["float32", "bfloat16", "int8"])
def test_a_biased_matmul_has_the_bits_of_separate_kernels(kind):
    random = np.random.default_rng(0)
    x, addend, weight, bias, scales = (
        random.standard_normal(shape, np.float32) for shape in ((400, 192), (400, 75), (75, 192), 75, 192)
    )
    weight = Scheme(INT8).quantize(weight) if kind == "int8" else weight.astype(jnp.dtype(kind))
    packed = cpu.pack_weight(weight, compact=True, paired=True)
    product = np.asarray(cpu.matmul(x, packed, 400, norm=(scales, 0.1)))
    expected = product + bias, np.asarray(encoder_ops.gelu(product + bias, "tanh", 400)) + addend

    @jax.jit
    def run(packed, num_rows):
        multiply = functools.partial(
            encoder_ops.biased_matmul, x, packed, num_rows, norm=(scales, 0.1), bias=bias
        )
        return multiply(), multiply(gelu="tanh", addend=addend)

    for count in (1, 3, 13, 400):
        for result, wanted in zip(run(packed, count), expected, strict=True):
            assert np.asarray(result)[:count].tobytes() == wanted[:count].tobytes()
