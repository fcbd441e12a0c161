"""A weight load plan: which part of which tensor goes into each parameter, so a start needs no vLLM.

A plan holds none of the checkpoint's values, so it serves any with the same config and tensor shapes.
"""

import functools
import itertools
import logging
import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from tercet_kernels.quantized import Quantized
from tercet_kernels.quantizing import Scheme
from tercet_platform import Platform
from tercet_platform.meshes import Meshes
from tercet_runtime.checkpoint import check_fit
from tercet_runtime.checkpoint_tensors import Tensors, read_tensors
from tercet_runtime.quantization.cache_scales import find_cache_scales, read_cache_scales
from tercet_runtime.weight_packing import HostArray, HostWeight
from tercet_runtime.weight_sharding import PlacedWeights, Quantize, WeightPlacement

logger = logging.getLogger(__name__)


class StridedView(NamedTuple):
    """A strided view of a contiguous array, counted in elements."""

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

    def has_whole_rows(self, depth: int) -> bool:
        """Whether the view takes only whole rows of an array whose rows have `depth` elements."""
        *outer, step = self.strides
        return (self.shape[-1], step) == (depth, 1) and not any(
            each % depth for each in (self.offset, *outer)
        )

    def narrowed(self, width: int) -> "StridedView":
        """Return the view of the same rows in an array whose rows have `width` elements."""
        *outer, depth = self.shape
        offset, *strides = (each // depth * width for each in (self.offset, *self.strides[:-1]))
        return StridedView(offset, (*outer, width), (*strides, 1))

    def of(self, array: HostArray) -> HostArray:
        size = array.itemsize
        strides = [stride * size for stride in self.strides]
        return np.ndarray(
            self.shape, array.dtype, array.reshape(-1).view(np.uint8), self.offset * size, strides
        )


class TensorCopy(NamedTuple):
    tensor: str
    source: StridedView
    destination: StridedView


class ParameterPlan(NamedTuple):
    """How to fill one parameter: start from zeros, then make these copies."""

    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    copies: list[TensorCopy]


@dataclass
class WeightLoadPlan:
    """How to make and place every weight, by its name in `ModuleWeights`."""

    parameter_plans: Mapping[str, ParameterPlan]
    tables: dict[str, HostArray]  # Such as rotary angles, which follow from the config alone.
    placement: WeightPlacement
    cache_scales: Mapping[str, int] = field(default_factory=dict)  # The attention layer of each.

    def load(self, tensors: Tensors, platform: Platform, quantize: Quantize) -> PlacedWeights:
        weights = self.read(tensors, platform)
        return self.placement.place(itertools.chain(self.tables.items(), weights), platform, quantize)

    def read(self, tensors: Tensors, platform: Platform) -> Iterator[tuple[str, HostWeight]]:
        """Check that the weights fit the devices, then read all but the tables, one at a time."""
        stored = {
            name: scheme for name in self.parameter_plans if (scheme := self._stored_scheme(name, tensors))
        }
        device_bytes = self._device_bytes({**self.placement.schemes, **stored}, platform)
        check_fit(platform.meshes.footprint(device_bytes), platform.least_free_memory().free_bytes)
        found = find_cache_scales(tensors) if self.cache_scales else {}
        scales = [(name, read_cache_scales(found[layer])) for name, layer in self.cache_scales.items()]
        is_needed = functools.partial(self._is_needed, platform.meshes)
        return itertools.chain(scales, assemble(self.parameter_plans, tensors, stored, is_needed))

    def _is_needed(self, meshes: Meshes, name: str, copy: TensorCopy) -> bool:
        """Whether a copy may fill what this host's devices hold. One of another host's expert does not."""
        spec = self.placement.shard_specs.get(name)
        if spec is None or spec.axis:
            return True
        row_size = math.prod(self.parameter_plans[name].shape[1:])
        return any(
            copy.destination.offset < rows.stop * row_size and rows.start * row_size < copy.destination.end
            for shard in spec.local_shards(meshes)
            for rows in spec.ranges[shard]
        )

    def _stored_scheme(self, name: str, tensors: Tensors) -> Scheme | None:
        """Return the checkpoint's scheme for a matrix, if the matrix can stay quantized."""
        parameter = self.parameter_plans[name]
        encodings = [tensors[copy.tensor].encoding for copy in parameter.copies]
        if not any(encodings) or name not in self.placement.matrices or self.placement.matrices[name]:
            return None
        schemes, depth = {each.scheme if each else None for each in encodings}, parameter.shape[-1]
        if len(schemes) == 1 and all(
            tensors[tensor].shape[-1] == depth
            and source.has_whole_rows(depth)
            and destination.has_whole_rows(depth)
            for tensor, source, destination in parameter.copies
        ):
            return schemes.pop()
        logger.warning("%s is dequantized, as its parts differ in scheme or are not stored by row", name)
        return None

    def _device_bytes(self, schemes: Mapping[str, Scheme], platform: Platform) -> list[int]:
        totals = [0] * len(platform.meshes.stages)
        for name, (shape, dtype, _) in self.parameter_plans.items():
            size = schemes[name].num_bytes(shape) if name in schemes else math.prod(shape) * dtype.itemsize
            shards = len(spec.ranges) if (spec := self.placement.shard_specs.get(name)) else 1
            for stage in self.placement.stages.get(name, (0,)):
                totals[stage] += size // shards
        return totals


def assemble(
    parameter_plans: Mapping[str, ParameterPlan],
    tensors: Tensors,
    schemes: Mapping[str, Scheme],
    is_needed: Callable[[str, TensorCopy], bool],
) -> Iterator[tuple[str, HostWeight]]:
    """Yield each parameter as soon as it is complete, so that the host holds few at a time.

    The parameters in `schemes` are quantized in the checkpoint, and stay quantized. A copy that is not
    needed leaves zeros, which take no memory. Its tensor is still read, since the fingerprint covers it.
    """
    uses: dict[str, list[tuple[str, TensorCopy]]] = defaultdict(list)
    for name, parameter in parameter_plans.items():
        for copy in parameter.copies:
            uses[copy.tensor].append((name, copy))
    copies_due = {name: len(parameter.copies) for name, parameter in parameter_plans.items()}
    begun: dict[str, HostWeight] = {}
    for tensor, values in read_tensors({name: stored for name, stored in tensors.items() if name in uses}):
        for name, copy in uses[tensor]:
            if name not in begun:
                shape, dtype, _ = parameter_plans[name]
                begun[name] = schemes[name].blank(shape) if name in schemes else np.zeros(shape, dtype)
            if is_needed(name, copy):
                _make_copy(copy, values, begun[name])
            copies_due[name] -= 1
            if not copies_due[name]:
                yield name, begun.pop(name)


def _make_copy(copy: TensorCopy, source: HostWeight, destination: HostWeight) -> None:
    if not isinstance(destination, Quantized):
        values = source.values() if isinstance(source, Quantized) else source
        np.copyto(copy.destination.of(destination), copy.source.of(values), casting="unsafe")
        return
    for part, whole in zip(source, destination, strict=True):
        if whole is not None:
            bits, width = f"u{whole.itemsize}", whole.shape[-1]  # NumPy is slow to copy the narrow types.
            rows = copy.source.narrowed(width).of(np.ascontiguousarray(part).view(bits))
            copy.destination.narrowed(width).of(whole.view(bits))[...] = rows
