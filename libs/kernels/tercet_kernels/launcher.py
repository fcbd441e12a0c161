"""How a platform calls a function that holds Pallas kernels."""

import functools
from collections.abc import Callable
from typing import Any, Protocol

import jax
from jax.sharding import Mesh, PartitionSpec


class Launcher(Protocol):
    """Calls a function that holds Pallas kernels: on a chip, or in `simulation.simulator.Simulator`."""

    def __call__[R](self, kernel: Callable[..., R], *arrays: Any, **options: Any) -> R: ...


def on_mesh(mesh: Mesh) -> Launcher:
    """Launch kernels under shard_map, because XLA cannot partition a Pallas call.

    The mesh also tells them which chip they are for.
    """

    def launch[R](kernel: Callable[..., R], *arrays: Any, **options: Any) -> R:
        call, whole = functools.partial(kernel, **options), PartitionSpec()
        if jax.sharding.get_abstract_mesh().manual_axes:  # The whole program already does.
            return call(*arrays)
        return jax.shard_map(call, mesh=mesh, in_specs=whole, out_specs=whole, check_vma=False)(*arrays)

    return launch
