"""Watches vLLM's loader fill a module, and writes what it did as a recipe."""

import logging
import weakref
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from tercet_runtime.adapter.arrays import as_array, as_tensor
from tercet_runtime.model import ModuleWeights
from tercet_runtime.recipe import Assembly, Copy, HostArray, Recipe, View, assemble
from tercet_runtime.tensors import Tensors, read_tensors

logger = logging.getLogger(__name__)


class Recorder(TorchDispatchMode):  # type: ignore[misc]
    """While it is entered, it notes every copy from a tensor that `read` gave."""

    def __init__(self, module: torch.nn.Module, tensors: Tensors) -> None:
        super().__init__()
        self._module = module
        self._tensors = tensors
        self._buffers = {name: buffer.clone() for name, buffer in module.named_buffers()}
        # Both by the address of a tensor's storage.
        self._sources: dict[int, tuple[str, weakref.ref[torch.UntypedStorage]]] = {}
        self._copies: dict[int, list[Copy]] = defaultdict(list)

    def read(self) -> Iterator[tuple[str, torch.Tensor]]:
        for name, array in read_tensors(self._tensors):
            tensor = as_tensor(array)
            self._sources[_address(tensor)] = name, weakref.ref(tensor.untyped_storage())
            yield name, tensor

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.ops.aten.copy_.default:
            destination, source = args[:2]
            if known := self._sources.get(_address(source)):
                name, storage = known
                if storage() is not None:  # Or another tensor has been given its address.
                    self._copies[_address(destination)].append(Copy(name, _view(source), _view(destination)))
        return func(*args, **kwargs or {})

    def assemblies(self) -> dict[str, Assembly] | None:
        """By the names of the filled module's parameters. None unless they give each one bit for bit."""
        parameters = dict(self._module.named_parameters())
        assemblies = {
            name: Assembly(tuple(each.shape), as_array(each).dtype, self._copies[_address(each)])
            for name, each in parameters.items()
        }
        exact = {
            name
            for name, array in assemble(assemblies, self._tensors)
            if _have_same_bits(array, as_array(parameters[name]))
        }
        changed_buffers = {
            name
            for name, buffer in self._module.named_buffers()
            if self._copies.get(_address(buffer))
            or name not in self._buffers
            or not torch.equal(buffer, self._buffers[name])
        }
        # vLLM drops an LM head that equals the embedding, and another checkpoint's need not.
        kept = set(map(_address, parameters.values()))
        dropped = {copy.tensor for address in self._copies.keys() - kept for copy in self._copies[address]}
        if computed := parameters.keys() - exact | changed_buffers | dropped:
            logger.info("vLLM does more than copy to load %s, so every start will import it", min(computed))
            return None
        named = self._module.named_parameters(remove_duplicate=False)
        by_parameter = dict(zip(parameters.values(), assemblies.values(), strict=True))
        return {name: by_parameter[parameter] for name, parameter in named}


def write_recipe(assemblies: dict[str, Assembly], weights: ModuleWeights) -> Recipe:
    return Recipe(
        matrices={name: assemblies[f"{name}.weight"] for name in weights.matrices},
        tensors={name: assemblies[name] for name in weights.tensors if name in assemblies},
        tables={name: np.asarray(table) for name, table in weights.tensors.items() if name not in assemblies},
    )


def _address(tensor: torch.Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


def _view(tensor: torch.Tensor) -> View:
    return View(tensor.storage_offset(), tuple(tensor.shape), tensor.stride())


def _have_same_bits(first: HostArray, second: HostArray) -> bool:
    words = f"u{first.itemsize}"
    return np.array_equal(first.view(words), second.view(words))
