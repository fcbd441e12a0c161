"""What the cases in JAX share: the card, random data, and a program that calls a kernel as a step does."""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jax.typing import DTypeLike

from benchmarks.gpu.trial import NoGpuError, Run
from tercet_kernels.gpu.cards import CARDS, Card, card_of
from tercet_kernels.gpu.compiler_options import COMPILER_OPTIONS
from tercet_kernels.launcher import Launcher, on_mesh
from tercet_kernels.simulation.gpu_interpreter import GpuInterpreter
from tercet_kernels.simulation.simulator import Simulator

# A program has as many layers as hold this, which is 20 times an H100's L2 cache, within bounds.
_PROGRAM_BYTES = 2**30
_LEAST_LAYERS, _MOST_LAYERS = 2, 32
_PERIOD = 1_000_003  # A prime, so that no two blocks or rows of a large array are the same.


class Bench(NamedTuple):
    card: Card
    launch: Launcher
    mesh: Mesh
    is_simulated: bool

    @property
    def kernel_options(self) -> dict[str, Any]:
        return {"card": self.card, "launch": self.launch}


@functools.cache
def open_bench(simulated_card: str) -> Bench:
    if simulated_card:
        jax.config.update("jax_platforms", "cpu")
        card, mesh = CARDS[simulated_card], Mesh(np.array(jax.devices()[:1]), ("card",))
        return Bench(card, Simulator(GpuInterpreter(card)), mesh, is_simulated=True)
    try:
        device = jax.devices("cuda")[0]
    except RuntimeError as error:
        raise NoGpuError(f"JAX finds no NVIDIA GPU ({' '.join(str(error).split())})") from None
    mesh = Mesh(np.array([device]), ("card",))
    return Bench(card_of(device), on_mesh(mesh), mesh, is_simulated=False)


def layered(
    bench: Bench,
    layer: Callable[[Any, Any], Any],
    shared: Any,
    own: Any,
    error: Callable[[Any], float | None],
    *,
    updates: bool = False,
) -> Run:
    """Call `layer(shared, own)` on several copies of `own` in one program, as a model's layers would.

    So no call finds its weights or its cache in L2, and Python's part is small. A layer that `updates`
    returns its output and a new `own`, and is donated the old one. `error` is given the last layer's result.
    """
    own_bytes = sum(each.size * jax.dtypes.itemsize_bits(each.dtype) // 8 for each in jax.tree.leaves(own))
    count = min(max(math.ceil(_PROGRAM_BYTES / own_bytes), _LEAST_LAYERS), _MOST_LAYERS)
    layers = jax.jit(
        lambda shared, copies: [layer(shared, each) for each in copies],
        donate_argnums=(1,) if updates else (),
        compiler_options={} if bench.is_simulated else COMPILER_OPTIONS,
    )
    put = functools.partial(
        jax.device_put, device=NamedSharding(bench.mesh, PartitionSpec()), may_alias=False
    )
    shared, copies = put(shared), [put(own) for _ in range(1 if bench.is_simulated else count)]
    program = layers.lower(shared, copies).compile()
    results: list[Any] = []

    def start() -> None:
        results[:] = program(shared, copies)
        if updates:
            copies[:] = [updated for _, updated in results]

    return Run(
        start, lambda: jax.block_until_ready(results), lambda: error(jax.device_get(results[-1])), len(copies)
    )


def normal(seed: int, shape: tuple[int, ...], dtype: DTypeLike, spread: float = 1) -> np.ndarray:
    return repeated(lambda rng, size: (spread * rng.standard_normal(size)).astype(dtype), seed, shape)


def repeated(
    draw: Callable[[np.random.Generator, int], np.ndarray], seed: int, shape: tuple[int, ...]
) -> np.ndarray:
    """Fill an array with random numbers that repeat, since drawing a billion would take many seconds."""
    return np.resize(draw(np.random.default_rng(seed), min(math.prod(shape), _PERIOD)), shape)


def sample(size: int, count: int) -> np.ndarray:
    """Choose about `count` indices, the first and the last among them."""
    return np.unique(np.linspace(0, size - 1, count).astype(int))


def row_error(output: np.ndarray, rows: np.ndarray, exact: np.ndarray) -> float:
    """The largest relative error of those rows of the output, or infinity if any of it is not finite."""
    if not np.isfinite(output).all():
        return math.inf
    exact = exact.reshape(len(rows), -1)
    difference = output[rows].astype(np.float64).reshape(exact.shape) - exact
    return float((np.linalg.norm(difference, axis=1) / np.linalg.norm(exact, axis=1)).max())
