"""Builds one tensor shard of a model, and works out where the weights of all shards come from."""

import dataclasses
import itertools
import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from tercet_platform import Platform
from tercet_runtime.checkpoint import Checkpoint, check_fit
from tercet_runtime.checkpoint_tensors import read_tensors
from tercet_runtime.model import Model
from tercet_runtime.platforms.host_memory import host_memory
from tercet_runtime.vllm_bridge import conversion, load_recorder
from tercet_runtime.vllm_bridge import weight_loading as weights
from tercet_runtime.vllm_bridge.attention import layers_with_cache_scales
from tercet_runtime.vllm_bridge.conversion import ConvertedModel
from tercet_runtime.vllm_bridge.kv_cache_scales import cache_scale_layers
from tercet_runtime.vllm_bridge.matrices import parameter_name
from tercet_runtime.vllm_bridge.model_builder import BuiltModel
from tercet_runtime.vllm_bridge.moe import expert_stacks
from tercet_runtime.vllm_bridge.quantization_schemes import choose_schemes
from tercet_runtime.vllm_bridge.torch_arrays import as_tensor
from tercet_runtime.weight_load_plan import ParameterPlan, WeightLoadPlan
from tercet_runtime.weight_sharding import PlacedWeights, Quantize, WeightPlacement

type Build = Callable[[int], BuiltModel]  # Takes the number of shards, and builds one of them.


class WeightSource(NamedTuple):
    """The unsharded weights: arrays on the host, and a plan for reading the rest from the checkpoint."""

    plan: WeightLoadPlan  # Its `tables` are the arrays on the host.
    is_reusable: bool  # Whether the plan is free of the checkpoint's values, and so can be cached.

    def load(self, checkpoint: Checkpoint, platform: Platform, quantize: Quantize) -> PlacedWeights:
        if self.is_reusable:
            return self.plan.load(checkpoint.tensors, platform, quantize)
        tables = self.plan.tables
        held = ((name, tables.pop(name)) for name in list(tables))  # Each is freed once it is placed.
        weights = itertools.chain(held, self.plan.read(checkpoint.tensors, platform))
        return self.plan.placement.place(weights, platform, quantize)


def prepare(
    build: Build, checkpoint: Checkpoint, platform: Platform, *, seed: int = 0, one_by_one: bool = False
) -> tuple[ConvertedModel, WeightSource]:
    """Return one converted shard and the weights' source. With no tensors, the weights are random."""
    num_shards = platform.meshes.parallelism.shards
    built = build(num_shards) if num_shards > 1 else None  # First, since it may be refused.
    filled, parameter_plans, has_values = _fill(build, checkpoint, platform, seed, one_by_one)
    if built:
        conversion.match_loaded_model(built, filled)
    shard = whole = conversion.convert(filled, checkpoint, platform)
    if built:
        conversion.check_shard_specs(shard := conversion.convert(built, checkpoint, platform), whole)
    parameters = {name: parameter_name(name, whole.placement.matrices) for name in whole.arrays}
    assembled = {name: parameter_plans[own] for name, own in parameters.items() if own in parameter_plans}
    scales = cache_scale_layers(filled.module, layers_with_cache_scales(filled.module))
    tables = {
        name: array for name, array in whole.arrays.items() if name not in assembled and name not in scales
    }
    if has_values:  # Drop the other references, so that placing a weight frees it.
        whole.arrays.update({name: np.empty_like(array) for name, array in tables.items()})
    return shard, WeightSource(
        WeightLoadPlan(assembled, tables, shard.placement, scales), is_reusable=not has_values
    )


def staged(shard: ConvertedModel, model: Model, platform: Platform) -> WeightPlacement:
    """Return the shard's placement, with each weight assigned to the pipeline stages that read it."""
    if platform.meshes.parallelism.stages == 1:
        return shard.placement
    abstract = shard.placement.describe(shard.arrays.items(), platform).weights
    return shard.placement.staged_for(dataclasses.replace(model, weights=abstract), platform)


def _fill(
    build: Build, checkpoint: Checkpoint, platform: Platform, seed: int, one_by_one: bool
) -> tuple[BuiltModel, dict[str, ParameterPlan], bool]:
    """Build the unsharded model, and record its load. If that is more than copies, really load it.

    Return the model, the plans of its unfilled parameters, and whether any parameter was filled.
    """

    def load(built: BuiltModel, tensors: Iterator[weights.NamedTensor]) -> None:
        batches = ([each] for each in tensors) if one_by_one else [tensors]
        weights.fill_from_tensors(built.module, built.config, batches, checkpoint.tensors)

    if tensors := checkpoint.weights:
        built = build(1)
        with load_recorder.LoadRecorder(built.module, tensors) as recorder:
            load(built, recorder.read())
        if parameter_plans := recorder.parameter_plans():
            return built, parameter_plans, False
    built = build(1)
    _check_filled_fit(built, checkpoint, platform)
    if any(stored.encoding for stored in tensors.values()):
        with load_recorder.LoadRecorder(built.module, tensors, only_quantized=True) as recorder:
            load(built, recorder.read())
        return built, recorder.quantized_parameter_plans(), True
    if tensors:
        load(built, ((name, as_tensor(array)) for name, array in read_tensors(tensors)))
    else:
        weights.fill_randomly(built.module, seed)
    return built, {}, True


def _check_filled_fit(built: BuiltModel, checkpoint: Checkpoint, platform: Platform) -> None:
    """Check that the filled weights fit the host, and, once quantized, the devices."""
    sizes = {each: each.nbytes for each in built.module.parameters()}
    unfilled = sum(math.prod(stored.shape) for stored in checkpoint.tensors.values() if stored.encoding)
    unfilled *= platform.weight_dtype(checkpoint.dtype).itemsize
    check_fit(sum(sizes.values()) - unfilled, host_memory().free_bytes)
    schemes = choose_schemes(built.module, checkpoint, platform)
    for name, scheme in schemes.items():
        matrix = built.module.get_parameter(parameter_name(name, schemes))
        sizes[matrix] = scheme.num_bytes(tuple(matrix.shape))
    parallelism = platform.meshes.parallelism
    for _, stack in expert_stacks(built.module):
        sizes[stack] //= parallelism.expert_ranks(len(stack))
    on_device = (sum(sizes.values()) - unfilled) // (parallelism.shards * parallelism.stages)
    check_fit(on_device, platform.least_free_memory().free_bytes)
