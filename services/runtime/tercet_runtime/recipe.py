"""How a model's weights follow from its checkpoint, so that they can be loaded again without vLLM.

A recipe holds no value of the checkpoint's, and serves any other with the same config and tensors' shapes.
"""

import itertools
import math
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from tercet_runtime.checkpoint import check_fit
from tercet_runtime.packings import HostArray
from tercet_runtime.placement import Placed, Placement
from tercet_runtime.platforms import Platform
from tercet_runtime.tensors import Tensors, read_tensors


class View(NamedTuple):
    """Part of a contiguous array, counted in elements."""

    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]

    @property
    def end(self) -> int:
        return (
            self.offset
            + 1
            + sum((size - 1) * stride for size, stride in zip(self.shape, self.strides, strict=True))
        )

    def of(self, array: HostArray) -> HostArray:
        size = array.itemsize
        strides = [stride * size for stride in self.strides]
        return np.ndarray(
            self.shape, array.dtype, array.reshape(-1).view(np.uint8), self.offset * size, strides
        )


class Copy(NamedTuple):
    tensor: str
    source: View
    destination: View


class Assembly(NamedTuple):
    """A parameter: zeros, and then these copies."""

    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    copies: list[Copy]


@dataclass(frozen=True)
class Recipe:
    """Weights go by their names in `ModuleWeights`."""

    assemblies: Mapping[str, Assembly]
    tables: Mapping[str, HostArray]  # Such as rotary angles, which follow from the config alone.
    placement: Placement

    def follow(self, tensors: Tensors, platform: Platform) -> Placed:
        check_fit(platform.footprint(self._device_bytes(platform)), platform.free_memory_bytes())
        return self.placement.place(
            itertools.chain(self.tables.items(), assemble(self.assemblies, tensors)), platform
        )

    def _device_bytes(self, platform: Platform) -> list[int]:
        totals = [0] * len(platform.meshes.stages)
        for name, each in self.assemblies.items():
            shards = platform.meshes.parallelism.shards if name in self.placement.cuts else 1
            for stage in self.placement.stages.get(name, (0,)):
                totals[stage] += math.prod(each.shape) * each.dtype.itemsize // shards
        return totals


def assemble(assemblies: Mapping[str, Assembly], tensors: Tensors) -> Iterator[tuple[str, HostArray]]:
    """Gives each parameter as soon as it is whole, so that few are ever held on the host."""
    uses: dict[str, list[tuple[str, Copy]]] = defaultdict(list)
    for name, assembly in assemblies.items():
        for copy in assembly.copies:
            uses[copy.tensor].append((name, copy))
    copies_due = {name: len(assembly.copies) for name, assembly in assemblies.items()}
    begun: dict[str, HostArray] = {}
    for tensor, values in read_tensors({name: stored for name, stored in tensors.items() if name in uses}):
        for name, copy in uses[tensor]:
            if name not in begun:
                begun[name] = np.zeros(assemblies[name].shape, assemblies[name].dtype)
            np.copyto(copy.destination.of(begun[name]), copy.source.of(values), casting="unsafe")
            copies_due[name] -= 1
            if not copies_due[name]:
                yield name, begun.pop(name)
