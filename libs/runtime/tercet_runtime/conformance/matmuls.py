"""Checks the kernels that read a packed weight."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from tercet_kernels.quantized import FLOAT4, FLOAT8, INT4, INT8, Quantized
from tercet_kernels.quantizing import Scheme
from tercet_platform import Platform
from tercet_runtime.conformance.tolerances import Array, random_weight, require, require_close, tolerance

# A vocabulary, or a shard of one, fits no tile.
_SHAPES = ((256, 128), (301, 576))
_NUM_GROUPS = 3
_EXPERT = 192, 320  # Neither do gpt-oss's experts, or many others' shards.
# An idle expert and padding; groups that overflow a tile and share others; a device with no rows.
_GROUP_SIZES = (9, 0, 20), (270, 1, 17), (0, 0, 0)
_SCHEMES = (Scheme(INT8), Scheme(FLOAT8, 64), Scheme(INT4, 32, has_zeros=True), Scheme(FLOAT4, 32))


def check_matmul(platform: Platform) -> None:
    rng = np.random.default_rng(0)
    matmul = _jit(platform, platform.matmul)
    buckets = platform.token_buckets(64)
    for (outputs, depth), bucket in zip(_SHAPES, (buckets[0], buckets[-1]), strict=True):
        weight = random_weight(platform, rng, outputs, depth)
        packed = _packed(platform, weight)
        for num_rows in (1, bucket - 1, bucket):
            x = rng.standard_normal((bucket, depth)).astype(platform.dtype)
            x[num_rows:] = np.nan
            product = matmul(x, packed, np.int32(num_rows))
            what = f"the product of {num_rows} rows in {bucket} and a weight {weight.shape}"
            require(product.dtype == x.dtype, f"{what} is {product.dtype}, not {x.dtype}")
            require(len(product) == bucket, f"{what} has {len(product)} rows")
            exact = x[:num_rows].astype(np.float64) @ weight.astype(np.float64).T
            require_close(what, np.asarray(product)[:num_rows], exact, tolerance(platform, weights=True))


def check_embedding(platform: Platform) -> None:
    rng = np.random.default_rng(0)
    embed = _jit(platform, platform.embed)
    weight = random_weight(platform, rng, *_SHAPES[-1])
    token_ids = rng.integers(len(weight), size=platform.token_buckets(64)[-1], dtype=np.int32)
    token_ids[:3] = len(weight) - 1, 0, 0
    rows, exact = embed(_packed(platform, weight), token_ids), weight[token_ids].astype(np.float64)
    require_close("the embedding", rows, exact, tolerance(platform, weights=True))


def check_quantized(platform: Platform) -> None:
    """Check every kernel that reads a weight on each kind of code, if the platform takes them."""
    rng = np.random.default_rng(0)
    for scheme in _SCHEMES if platform.takes_quantized_weights else ():
        stack = scheme.quantize(rng.standard_normal((_NUM_GROUPS, *_EXPERT)))
        _check_stack(platform, f"{scheme.code} codes", stack, stack.values().astype(np.float64))
        weight = stack.map(lambda each: each[0])
        packed, exact = _packed(platform, weight), weight.values().astype(np.float64)
        x = rng.standard_normal((16, exact.shape[1])).astype(platform.dtype)
        allowed = tolerance(platform, weights=True)
        product = _jit(platform, platform.matmul)(x, packed, np.int32(16))
        require_close(f"the product with {scheme.code} codes", product, x @ exact.T, allowed)
        rows = _jit(platform, platform.embed)(packed, np.arange(16, dtype=np.int32))
        require_close(f"the embedding in {scheme.code} codes", rows, exact[:16], allowed)


def check_stacks(platform: Platform) -> None:
    """Check the matmuls by expert and by MLA head."""
    rng = np.random.default_rng(0)
    stack = np.stack([random_weight(platform, rng, *_EXPERT) for _ in range(_NUM_GROUPS)])
    exact = stack.astype(np.float64)
    packed = _check_stack(platform, "weights", stack, exact)
    x = rng.standard_normal((16, _NUM_GROUPS, stack.shape[2])).astype(platform.dtype)
    product = _jit(platform, platform.matmul_by_head)(x, packed, np.int32(15))[:15]
    expected = np.einsum("tgk,gnk->tgn", x[:15].astype(np.float64), exact)
    require_close("the product by head", product, expected, tolerance(platform, weights=True))


def _check_stack(platform: Platform, what: str, stack: Array | Quantized, exact: Array) -> Any:
    """Check `grouped_matmul`, and return the packed stack."""
    packed = jax.tree.map(platform.meshes.place, platform.pack_stack(stack))
    multiply, allowed = _jit(platform, platform.grouped_matmul), tolerance(platform, weights=True)
    for sizes in _GROUP_SIZES:
        x = np.random.default_rng(1).standard_normal((288, exact.shape[2])).astype(platform.dtype)
        product = np.asarray(multiply(x, packed, np.array(sizes, np.int32)))
        groups = np.split(x.astype(np.float64), np.cumsum(sizes))
        expected = np.concatenate([rows @ weight.T for rows, weight in zip(groups, exact, strict=False)])
        if len(expected):
            require_close(f"the product with experts' {what}", product[: len(expected)], expected, allowed)
    return packed


def _packed(platform: Platform, weight: Array | Quantized) -> Any:
    return jax.tree.map(platform.meshes.place, platform.pack_weight(weight))


def _jit(platform: Platform, kernel: Callable[..., jax.Array]) -> Callable[..., jax.Array]:
    return jax.jit(kernel, compiler_options=dict(platform.compiler_options))
