"""A replica's devices, as a (data, model) mesh for each pipeline stage.

Every program is written for one device and runs under `shard_map`, so the only traffic between devices is
what it asks for. An array that differs among devices is their parts, joined along the first axis.
"""

import functools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec
from jax.stages import Lowered

from tercet_common.parallelism import ONE_DEVICE, Parallelism
from tercet_platform.topology import arrange_devices

DATA_AXIS, MODEL_AXIS = "data", "model"

WHOLE = PartitionSpec()
BY_DP_RANK = PartitionSpec(DATA_AXIS)
BY_SHARD = PartitionSpec(MODEL_AXIS)
BY_DEVICE = PartitionSpec((DATA_AXIS, MODEL_AXIS))

type Shaped = jax.Array | jax.ShapeDtypeStruct


class Meshes:
    """Places arrays and runs programs on the meshes. Stage -1 is the last, with the LM head and sampler."""

    def __init__(self, devices: Sequence[jax.Device], parallelism: Parallelism = ONE_DEVICE) -> None:
        self.parallelism = parallelism
        self.stages = tuple(
            Mesh(own, (DATA_AXIS, MODEL_AXIS), axis_types=(AxisType.Auto, AxisType.Auto))
            for own in arrange_devices(devices, parallelism)
        )
        self._is_single = len(devices) == 1

    @property
    def local_devices(self) -> list[jax.Device]:
        return [device for mesh in self.stages for device in mesh.local_devices]

    @functools.cached_property
    def local_places(self) -> list[tuple[int, int]]:
        """The (data-parallel rank, tensor shard) of each device that this host has in every stage."""
        own = set(self.stages[0].local_devices)
        return [
            (rank, shard) for (rank, shard), each in np.ndenumerate(self.stages[0].devices) if each in own
        ]

    def sharding(self, spec: PartitionSpec = WHOLE, stage: int = -1) -> NamedSharding:
        return NamedSharding(self.stages[stage], WHOLE if self._is_single else spec)

    def describe(self, part: Any, spec: PartitionSpec = WHOLE, stage: int = -1) -> jax.ShapeDtypeStruct:
        """Describe the global array of which each device holds a part like `part`."""
        ranks, shards = self.parallelism.dp_ranks, self.parallelism.shards
        count = {WHOLE: 1, BY_DP_RANK: ranks, BY_SHARD: shards, BY_DEVICE: ranks * shards}[spec]
        shape = part.shape and (count * part.shape[0], *part.shape[1:])
        return jax.ShapeDtypeStruct(shape, part.dtype, sharding=self.sharding(spec, stage))

    def place(self, array: np.ndarray[Any, Any] | jax.Array, stage: int = -1) -> jax.Array:
        """Copy an array to each of the stage's devices."""
        return self.place_parts([array] * len(self._local(stage)), WHOLE, stage)

    def place_shards(self, shards: Mapping[int, np.ndarray[Any, Any]], stage: int) -> jax.Array:
        return self.place_parts([shards[shard] for shard, _ in self._local(stage)], BY_SHARD, stage)

    def place_parts(self, parts: Sequence[Any], spec: PartitionSpec, stage: int) -> jax.Array:
        """Make an array of a part for each of `local_places`."""
        if self._is_single:
            return jax.device_put(parts[0], self.sharding())
        whole = self.describe(parts[0], spec, stage)
        placed = jax.device_put(list(parts), [device for _, device in self._local(stage)])
        return jax.make_array_from_single_device_arrays(whole.shape, whole.sharding, placed)

    def pass_on(self, array: jax.Array, stage: int) -> jax.Array:
        """Start sending each device's part to the matching device of the next stage."""
        parts = {each.device: each.data for each in array.addressable_shards}
        return self.place_parts([parts[device] for _, device in self._local(stage)], BY_DEVICE, stage + 1)

    def per_device[**P, R](
        self, function: Callable[P, R], in_specs: Any, out_specs: Any, stage: int = -1
    ) -> Callable[P, R]:
        if self._is_single:
            return function
        return jax.shard_map(
            function, mesh=self.stages[stage], in_specs=in_specs, out_specs=out_specs, check_vma=False
        )

    def as_one_device[R](self, work: Callable[[], R]) -> R:
        """Call `work` in a context where it can trace one device's functions, with collectives."""
        if self._is_single:
            return work()
        results: list[R] = []
        jax.eval_shape(self.per_device(lambda: results.append(work()), (), None))
        return results[0]

    def gather_dp_ranks[T](self, arrays: T) -> T:
        """Inside a program, gather the rows of all data-parallel ranks, so any host can read them."""
        if self.parallelism.dp_ranks == 1:
            return arrays
        return jax.lax.all_gather(arrays, DATA_AXIS, tiled=True)

    def is_dp_rank(self, dp_rank: jax.Array) -> jax.Array | bool:
        """Inside a program, tell whether this device belongs to that data-parallel rank."""
        return self.parallelism.dp_ranks == 1 or jax.lax.axis_index(DATA_AXIS) == dp_rank

    def footprint(self, device_bytes: Sequence[int]) -> int:
        """Return the free memory that is used up if each device of stage s holds `device_bytes[s]`."""
        if self.local_devices[0].platform != "cpu":
            return max(device_bytes)
        return sum(device_bytes) * len(self.stages[0].local_devices)  # They share the host's memory.

    def _local(self, stage: int) -> list[tuple[int, jax.Device]]:
        """This host's devices, each with its tensor shard."""
        mesh = self.stages[stage]
        own = set(mesh.local_devices)
        return [(shard, device) for (_, shard), device in np.ndenumerate(mesh.devices) if device in own]


def part_of(array: Shaped) -> jax.ShapeDtypeStruct:
    """Return the shape and dtype of one device's part of an array."""
    return jax.ShapeDtypeStruct(array.sharding.shard_shape(array.shape), array.dtype)


def specs_of(arrays: Any) -> Any:
    return jax.tree.map(lambda array: getattr(array.sharding, "spec", WHOLE), arrays)


def device_bytes(arrays: Iterable[Shaped | None]) -> int:
    """Return the bytes that one device holds of these arrays."""
    parts = map(part_of, jax.tree.leaves(list(arrays)))
    return sum(math.prod(part.shape) * jax.dtypes.itemsize_bits(part.dtype) // 8 for part in parts)


def lower_zeros(shapes: Any) -> Lowered:
    """Lower a program that allocates a tree of arrays. It can be cached, where `jnp.zeros` would compile."""

    def allocate() -> Any:
        return jax.tree.map(lambda each: jnp.zeros(each.shape, each.dtype), shapes)

    return jax.jit(allocate, out_shardings=jax.tree.map(lambda each: each.sharding, shapes)).lower()
