"""Checks the kernels of encoders and vision towers: attention without a cache, and matmuls with biases."""

import functools
import itertools
import math
from collections.abc import Callable

import numpy as np

from tercet_kernels.reference import GeluForm
from tercet_platform import Platform
from tercet_runtime.conformance import numpy_reference
from tercet_runtime.conformance.matmuls import _jit, _packed
from tercet_runtime.conformance.tolerances import Array, random_weight, require, require_close, tolerance

_SCALE = 0.15
_LENGTHS = (5, 0, 530, 1, 37)  # The third crosses a TPU's tile, and a CPU's span.
_SPOILED = 4  # The segment whose values are NaN.
_PADDING = 30


def encoder_checks(platform: Platform) -> dict[str, Callable[[], None]]:
    return {
        "matmul with a bias": functools.partial(check_biased_matmul, platform),
        "encoder attention": functools.partial(check_attention, platform, 4, 2, 32, None),
        "encoder attention with a window": functools.partial(check_attention, platform, 1, 1, 72, 65),
    }


def check_attention(platform: Platform, heads: int, kv_heads: int, head_dim: int, window: int | None) -> None:
    """Check segments among NaN, which is in the padding and in one segment's values."""
    starts = np.cumsum([0, *_LENGTHS, 0], dtype=np.int32)
    rows = np.random.default_rng(0).standard_normal((starts[-1] + _PADDING, heads + 2 * kv_heads, head_dim))
    rows[starts[-1] :] = rows[starts[_SPOILED] : starts[_SPOILED + 1], -kv_heads:] = np.nan
    inputs = np.split(rows.astype(platform.dtype), [heads, heads + kv_heads], axis=1)
    attend = functools.partial(platform.encoder_attention, scale=_SCALE, window=window)
    output = np.asarray(_jit(platform, attend)(*map(platform.meshes.place, inputs), starts))
    given, due = (output.shape, output.dtype), (inputs[0].shape, platform.dtype)
    require(given == due, f"the output has the shape and dtype {given}, not {due}")
    for index, own in enumerate(itertools.starmap(slice, itertools.pairwise(starts))):
        if index == _SPOILED:
            is_spoiled = np.isnan(output[own].astype(np.float32)).all()
            require(is_spoiled, "a segment whose values are NaN has outputs that are not")
        elif own.stop > own.start:
            q, k, v = (each[own] for each in inputs)
            exact = numpy_reference.attention(q, k, v, _SCALE, window, is_causal=False)
            require_close(f"attention within {len(q)} tokens", output[own], exact, tolerance(platform))


def check_biased_matmul(platform: Platform) -> None:
    rng, num_rows = np.random.default_rng(0), 21
    weight = random_weight(platform, rng, 72, 128)
    x, bias, addend = (
        rng.standard_normal(shape).astype(platform.dtype) for shape in ((32, 128), 72, (32, 72))
    )
    packed = _packed(platform, weight)
    product = x.astype(np.float64) @ weight.astype(np.float64).T + bias.astype(np.float64)
    forms: tuple[GeluForm | None, ...] = None, "exact", "tanh"
    for form in forms:
        multiply = functools.partial(platform.biased_matmul, gelu=form)
        output = _jit(platform, multiply)(x, packed, np.int32(num_rows), bias=bias, addend=addend)
        require_close(
            f"a product with a bias, {form or 'no'} GELU and an addend",
            np.asarray(output)[:num_rows],
            (_gelu(product, form) + addend.astype(np.float64))[:num_rows],
            tolerance(platform, weights=True),
        )


def _gelu(x: Array, form: GeluForm | None) -> Array:
    if form == "tanh":
        return x / 2 * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)))
    return x / 2 * (1 + np.vectorize(math.erf)(x / math.sqrt(2))) if form else x
