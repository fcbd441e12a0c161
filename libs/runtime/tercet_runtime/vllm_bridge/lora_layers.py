"""Maps the linear layers that a LoRA adapter names, which are transformers', to vLLM's matrices."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig
from transformers.pytorch_utils import Conv1D
from vllm.model_executor.layers.linear import LinearBase

from tercet_common.errors import StartupError
from tercet_common.layer_names import spellings, unnested
from tercet_runtime.lora import LoraLayer, LoraTarget, Ranges
from tercet_runtime.multimodal import auto_model_class, is_unused_tensor
from tercet_runtime.vllm_bridge.errors import describe
from tercet_runtime.vllm_bridge.matrices import split_layers, tower_modules
from tercet_runtime.vllm_bridge.model_builder import BuiltModel
from tercet_runtime.weight_sharding import ShardSpec, WeightPlacement

# Their classes do not declare LoRA, but their loaders leave a weight's rows in order, which is all it takes.
_ALSO_SUPPORTED = ("GPT2LMHeadModel",)

type _Source = tuple[str, int, int]  # One of transformers' layers: its name, input size and output size.


def find_lora_layers(built: BuiltModel, placement: WeightPlacement) -> tuple[LoraLayer, ...]:
    """List the matrices that adapters may change: those that transformers' layers make up exactly."""
    module = built.module
    if not getattr(module, "supports_lora", False) and built.architecture not in _ALSO_SUPPORTED:
        raise StartupError(f"vLLM's class for {built.architecture} does not support LoRA.")
    sources: dict[torch.nn.Module, dict[int, _Source]] = defaultdict(dict)
    for source in _linear_layers(built):
        if found := next(filter(None, (_locate(module, name) for name in spellings(source[0]))), None):
            layer, part = found
            sources[layer][part] = source
    left_out = {
        *split_layers(module),
        *tower_modules(module),
    }  # An image has the same features under any adapter.
    named, layers = dict(module.named_modules()), []
    for name in placement.matrices:
        if (layer := named.get(name)) in sources and layer not in left_out:
            parts = [source for _, source in sorted(sources[layer].items())]
            if targets := _targets(layer, parts, built.num_shards, placement.shard_specs.get(name)):
                layers.append(LoraLayer(name, targets))
    if not layers:
        raise StartupError(f"{built.architecture} has no linear layer that a LoRA adapter could change.")
    return tuple(layers)


def _linear_layers(built: BuiltModel) -> Iterator[_Source]:
    """Yield the linear layers inside the decoder layers of transformers' own model."""
    folder = Path(built.config.model_config.model)
    try:
        # Read anew, since vLLM's classes rewrite theirs.
        config = AutoConfig.from_pretrained(folder, trust_remote_code=False)
        with torch.device("meta"):
            model = auto_model_class(folder).from_config(
                config, attn_implementation="eager", trust_remote_code=False
            )
    except Exception as error:  # Such as a config that only vLLM has a class for.
        raise StartupError(
            f"LoRA names layers as transformers does, which cannot build {built.architecture}: "
            f"{describe(error)}"
        ) from error
    for name, layer in model.named_modules():
        if not any(map(str.isdecimal, name.split("."))) or is_unused_tensor(name, with_vision=False):
            continue
        if isinstance(layer, torch.nn.Linear):
            yield name, layer.in_features, layer.out_features
        elif isinstance(layer, Conv1D):
            yield name, layer.nx, layer.nf


def _locate(module: torch.nn.Module, name: str) -> tuple[torch.nn.Module, int] | None:
    """Find the vLLM layer that holds one of transformers' layers, and its index among the fused parts."""
    if mapper := getattr(module, "hf_to_vllm_mapper", None):
        name = mapper.get_rename_mapper().map_name(f"{name}.weight").removesuffix(".weight")
    parent, _, leaf = name.rpartition(".")
    fusions = getattr(module, "packed_modules_mapping", {}).items()
    for own, part in [(leaf, 0), *((fused, parts.index(leaf)) for fused, parts in fusions if leaf in parts)]:
        try:
            layer = module.get_submodule(f"{parent}.{own}")
        except AttributeError:
            continue
        if isinstance(layer, LinearBase) or type(layer) is torch.nn.Linear:
            return layer, part
    return None


def _targets(layer: Any, parts: list[_Source], shards: int, spec: ShardSpec | None) -> tuple[LoraTarget, ...]:
    if isinstance(layer, LinearBase):
        sizes = [
            sum(layer.output_partition_sizes),
            getattr(layer, "input_size_per_partition", layer.input_size),
        ]
    else:
        sizes = [layer.out_features, layer.in_features]
    ranges: list[Ranges] = [((range(size),),) * shards for size in sizes]
    if spec:
        ranges[spec.axis], sizes[spec.axis] = spec.ranges, spec.whole_size
    targets, start = [], 0
    for name, num_inputs, num_outputs in parts:
        if num_inputs != sizes[1]:
            return ()
        outputs = tuple(_within(own, start, start + num_outputs) for own in ranges[0])
        targets.append(LoraTarget(unnested(name), num_inputs, num_outputs, ranges[1], outputs))
        start += num_outputs
    return tuple(targets) if start == sizes[0] else ()


def _within(ranges: Iterable[range], start: int, end: int) -> tuple[range, ...]:
    """Clip the ranges to [start, end), and count them from `start`."""
    clipped = (range(max(each.start, start) - start, min(each.stop, end) - start) for each in ranges)
    return tuple(filter(None, clipped))
