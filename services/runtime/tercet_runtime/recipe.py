"""How a model's weights follow from its checkpoint, so that they can be loaded again without vLLM.

A recipe holds no value of the checkpoint's, and serves any other with the same config and tensors' shapes.
"""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import numpy as np

from tercet_runtime.model import ModuleWeights
from tercet_runtime.platforms import Platform
from tercet_runtime.tensors import Tensors, read_tensors

type HostArray = np.ndarray[Any, Any]


class View(NamedTuple):
    """Part of a contiguous array, counted in elements."""

    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]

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
    """Each by its name in `ModuleWeights`."""

    matrices: Mapping[str, Assembly]
    tensors: Mapping[str, Assembly]
    tables: Mapping[str, HostArray]  # Such as rotary angles, which follow from the config alone.

    @property
    def nbytes(self) -> int:
        assemblies = [*self.matrices.values(), *self.tensors.values()]
        return sum(math.prod(each.shape) * each.dtype.itemsize for each in assemblies)

    def follow(self, tensors: Tensors, platform: Platform) -> ModuleWeights:
        weights = ModuleWeights({}, {name: platform.place(table) for name, table in self.tables.items()})
        for name, array in assemble({**self.matrices, **self.tensors}, tensors):
            if name in self.matrices:
                weights.matrices[name] = jax.tree.map(platform.place, platform.kernels.pack_weight(array))
            else:
                weights.tensors[name] = platform.place(array)
        return weights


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
