"""Tensor parallelism: how the weights of each of vLLM's layers are divided among the shards.

vLLM builds one shard of the model, and every device runs that shard's trace. So nothing in the trace may
depend on the TP rank: shards differ only in their weights.
"""

from collections.abc import Callable
from typing import Any

import torch
from vllm.model_executor.layers import linear
from vllm.model_executor.layers.attention import Attention
from vllm.model_executor.layers.fused_moe.routed_experts import RoutedExperts
from vllm.model_executor.layers.vocab_parallel_embedding import VocabParallelEmbedding
from vllm.model_executor.models.transformers.fusers.rms_norm import TPAwareNormMixin

from tercet_common.errors import StartupError
from tercet_runtime.vllm_bridge.attention import attention_layers
from tercet_runtime.vllm_bridge.row_cache import RowCache
from tercet_runtime.weight_sharding import ShardSpec

type ShardSpecs = dict[str, ShardSpec | None]  # By parameter name within the layer.


class ShardingError(StartupError):
    def __init__(self, architecture: str, reason: str) -> None:
        super().__init__(f"{architecture} cannot run with this --tensor-parallel-size: {reason}.")


def shard_sections(axis: int, shards: int, *sections: tuple[int, int]) -> ShardSpec:
    """Divide an axis made of sections, each given as (size on one shard, shards that share each part)."""
    ranges: list[list[range]] = [[] for _ in range(shards)]
    start = 0
    for size, copies in sections:
        for shard, own in enumerate(ranges):
            first = start + shard // copies * size
            own.append(range(first, first + size))
        start += shards // copies * size
    return ShardSpec(axis, tuple(map(tuple, ranges)))


def _by_output(layer: Any, copies: tuple[int, ...] = ()) -> ShardSpecs:
    sizes = layer.output_partition_sizes
    spec = shard_sections(0, layer.tp_size, *zip(sizes, copies or [1] * len(sizes), strict=True))
    return {"weight": spec, "bias": spec}


def _by_head(layer: Any) -> ShardSpecs:
    return _by_output(layer, (1, layer.num_kv_head_replicas, layer.num_kv_head_replicas))


def _by_input(layer: Any) -> ShardSpecs:
    once = _on_first_shard(layer.output_size, layer.tp_size)
    weight = shard_sections(1, layer.tp_size, (layer.input_size_per_partition, 1))
    return {"weight": weight, "bias": None if layer.skip_bias_add else once}


def _by_expert(layer: Any) -> ShardSpecs:
    """Give each shard a part of each expert, unless `expert_parallel.py` deals them out whole."""
    config = layer.moe_config
    if config.ep_size > 1:
        return {}
    width, activation = layer.intermediate_size_per_partition, layer.activation
    widths = [2 * width] if activation.value == "swigluoai" else [width] * (1 + activation.is_gated)
    inner = shard_sections(1, config.tp_size, *((each, 1) for each in widths))
    return {
        "w13_weight": inner,
        "w13_bias": inner,
        "w2_weight": shard_sections(2, config.tp_size, (width, 1)),
        "w2_bias": _on_first_shard(layer.local_num_experts, config.tp_size),
    }


def _on_first_shard(size: int, shards: int) -> ShardSpec:
    """Give a bias to shard 0 alone, because it is added before the all-reduce."""
    return ShardSpec(0, ((range(size),), *[()] * (shards - 1)))


# A subclass takes the entry of its nearest base. The parameters of any other layer are whole on each shard.
_SHARDING_RULES: dict[type, Callable[[Any], ShardSpecs]] = {
    linear.ColumnParallelLinear: _by_output,
    linear.QKVParallelLinear: _by_head,
    linear.RowParallelLinear: _by_input,
    linear.ReplicatedLinear: lambda _: {},
    VocabParallelEmbedding: _by_output,
    RoutedExperts: _by_expert,
}


def find_shard_specs(module: torch.nn.Module, architecture: str, shards: int) -> dict[str, ShardSpec]:
    """Return the spec of each sharded parameter, by name."""
    sinks = {layer.impl.options.get("sinks") for layer in attention_layers(module)}
    sinks |= {getattr(layer, "sinks", None) for layer in module.modules() if isinstance(layer, RowCache)}
    shard_specs = {
        name: shard_sections(0, shards, (len(each), 1))
        for name, each in module.named_parameters()
        if each in sinks
    }
    for name, layer in module.named_modules():
        if isinstance(layer, Attention) and "alibi_slopes" in layer.impl.options:
            shard_specs[f"{name}.alibi_slopes"] = shard_sections(0, shards, (layer.num_heads, 1))
        rule = _rule_for(layer)
        own = {*layer.parameters(recurse=False), *layer.buffers(recurse=False)} - sinks
        if rule and getattr(layer, "tp_size", shards) > 1:
            shard_specs |= {f"{name}.{parameter}": spec for parameter, spec in rule(layer).items() if spec}
        elif not rule and own and hasattr(layer, "tp_rank") and not isinstance(layer, TPAwareNormMixin):
            raise ShardingError(architecture, f"its {type(layer).__name__} layers shard themselves")
    return shard_specs


def _rule_for(layer: torch.nn.Module) -> Callable[[Any], ShardSpecs] | None:
    return next((_SHARDING_RULES[kind] for kind in type(layer).__mro__ if kind in _SHARDING_RULES), None)
