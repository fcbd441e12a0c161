"""The cases of quantized matmuls and experts, and their results in float64."""

import importlib.util
import math
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.gpu.jax_runs import layered, normal, open_bench, repeated, row_error, sample
from benchmarks.gpu.trial import NotRunError, Run, Trial
from tercet_kernels.gpu import matmul
from tercet_kernels.gpu.matmul_kernel import choose_tiles
from tercet_kernels.quantized import FLOAT4, FLOAT8, INT4, INT8, Quantized
from tercet_kernels.quantizing import Scheme

_BFLOAT16 = np.dtype(jnp.bfloat16)
_SCHEMES = {
    "int8": Scheme(INT8),
    "int4": Scheme(INT4, 32, has_zeros=True, scale=_BFLOAT16),
    "w4a16": Scheme(INT4, 128, scale=_BFLOAT16),
    "fp8 blocks": Scheme(FLOAT8, 128),
    "mxfp4": Scheme(FLOAT4, 32, scale=_BFLOAT16),
    "nvfp4": Scheme(FLOAT4, 16),
}
_CHECKED_ROWS, _CHECKED_COLUMNS = 32, 512


def dense(simulated_card: str, shape: Sequence[int], kind: str, rows: int) -> Trial:
    bench = open_bench(simulated_card)
    weight, x = _random_weight(kind, tuple(shape)), normal(0, (rows, shape[1]), _BFLOAT16)
    packed: Any = matmul.pack_weight(weight)
    checked, columns = sample(rows, _CHECKED_ROWS), sample(shape[0], _CHECKED_COLUMNS)
    exact = x[checked].astype(np.float64) @ _exact_values(weight, columns).T

    def prepare(changes: Mapping[str, int]) -> Run:
        tiles = choose_tiles(x, packed, bench.card)._replace(**changes) if changes else None

        def layer(shared: Any, packed: Any) -> jax.Array:
            return matmul.matmul(shared[0], packed, shared[1], tiles=tiles, **bench.kernel_options)

        shared = x, np.int32(rows)
        return layered(bench, layer, shared, packed, lambda out: row_error(out[:, columns], checked, exact))

    return Trial(bench.card.device_kind, prepare, _num_bytes(kind, shape), 2 * rows * math.prod(shape))


def experts(simulated_card: str, shape: Sequence[int], top_k: int, kind: str, tokens: int) -> Trial:
    """The gate and up projections, with each token's experts chosen at random."""
    bench = open_bench(simulated_card)
    stack, x = _random_weight(kind, tuple(shape)), normal(0, (tokens * top_k, shape[2]), _BFLOAT16)
    packed = matmul.pack_stack(stack, bench.card, _BFLOAT16)
    if matmul.is_for_tokamax(packed, bench.card, _BFLOAT16) and not importlib.util.find_spec("tokamax"):
        raise NotRunError("tokamax is not installed")
    chosen = np.sort(np.random.default_rng(0).random((tokens, shape[0])).argsort()[:, :top_k], axis=None)
    sizes = np.bincount(chosen, minlength=shape[0]).astype(np.int32)
    checked, columns = sample(len(x), _CHECKED_ROWS), sample(shape[1], _CHECKED_COLUMNS)
    exact = np.stack([_exact_values(stack, (chosen[row], columns)) @ x[row].astype(float) for row in checked])

    def prepare(changes: Mapping[str, int]) -> Run:
        tiles = matmul.grouped_tiles(x, packed, bench.card)._replace(**changes)

        def layer(shared: Any, packed: Any) -> jax.Array:
            return matmul.grouped_matmul(shared[0], packed, shared[1], tiles=tiles, **bench.kernel_options)

        return layered(
            bench, layer, (x, sizes), packed, lambda out: row_error(out[:, columns], checked, exact)
        )

    num_bytes = _num_bytes(kind, (int(np.count_nonzero(sizes)), *shape[1:]))
    return Trial(bench.card.device_kind, prepare, num_bytes, 2 * len(x) * math.prod(shape[1:]))


def _random_weight(kind: str, shape: tuple[int, ...]) -> np.ndarray | Quantized:
    if not (scheme := _SCHEMES.get(kind)):
        return normal(1, shape, _BFLOAT16, spread=0.02)
    groups = scheme.blank(shape).scales.shape
    limit = float(jnp.iinfo(scheme.code).max if scheme.code in (INT4, INT8) else jnp.finfo(scheme.code).max)
    codes = repeated(lambda rng, size: rng.uniform(-limit, limit, size).astype(scheme.code), 1, shape)
    scales = repeated(
        lambda rng, size: (rng.uniform(0.02, 0.1, size) / limit).astype(scheme.scale), 2, groups
    )
    zeros = repeated(lambda rng, size: rng.integers(-16, 16, size, np.int8), 3, groups)
    return Quantized(codes, scales, zeros if scheme.has_zeros else None)


def _exact_values(weight: np.ndarray | Quantized, index: Any) -> np.ndarray:
    part = weight.map(lambda each: each[index]).values() if isinstance(weight, Quantized) else weight[index]
    return part.astype(np.float64)


def _num_bytes(kind: str, shape: Sequence[int]) -> int:
    return _SCHEMES[kind].num_bytes(tuple(shape)) if kind in _SCHEMES else 2 * math.prod(shape)
