"""The card's bandwidth and matmul rate, as XLA and cuBLAS reach them."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np

from benchmarks.gpu.jax_runs import Bench, layered, normal, open_bench
from benchmarks.gpu.trial import Trial


def read(simulated_card: str, num_bytes: int) -> Trial:
    trial = _trial(open_bench(simulated_card), lambda _, x: x.sum(), normal(0, (num_bytes // 4,), np.float32))
    return trial._replace(num_bytes=num_bytes)


def copy(simulated_card: str, num_bytes: int) -> Trial:
    """Half of the bytes are read, and half written."""
    bench, data = open_bench(simulated_card), normal(0, (num_bytes // 8,), np.float32)
    return _trial(bench, lambda _, x: (None, -x), data, updates=True)._replace(num_bytes=num_bytes)


def multiply(simulated_card: str, size: int) -> Trial:
    trial = _trial(open_bench(simulated_card), lambda _, x: x @ x.T, normal(0, (size, size), jnp.bfloat16))
    return trial._replace(operations=2 * size**3)


def _trial(bench: Bench, layer: Callable[..., Any], data: np.ndarray, updates: bool = False) -> Trial:
    return Trial(
        bench.card.device_kind, lambda _: layered(bench, layer, None, data, lambda _: None, updates=updates)
    )
