"""Converts a built vLLM model into host arrays and plain JAX functions of them."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import torch
from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead

from tercet_common.pooling.config import PoolingConfig
from tercet_common.protocol import FINAL_STATE_ID
from tercet_kernels.layout import TokenLayout
from tercet_platform import Platform
from tercet_runtime.checkpoint import Checkpoint
from tercet_runtime.lora import LoraBatch
from tercet_runtime.model import KVCache, Model, ModuleWeights
from tercet_runtime.vision.tower import Features, Tower
from tercet_runtime.vllm_bridge import attention, norms, patches, recurrent, tensor_parallel
from tercet_runtime.vllm_bridge.cache_layers import bind_cache_layers
from tercet_runtime.vllm_bridge.expert_parallel import find_expert_specs
from tercet_runtime.vllm_bridge.features import takes_embeddings
from tercet_runtime.vllm_bridge.kv_cache_scales import add_cache_scales
from tercet_runtime.vllm_bridge.lora_layers import find_lora_layers
from tercet_runtime.vllm_bridge.matrices import (
    matrix_layers,
    parameter_name,
    take_matrices,
)
from tercet_runtime.vllm_bridge.model_builder import BuiltModel
from tercet_runtime.vllm_bridge.moe import bind_experts, count_experts, is_expert_stack
from tercet_runtime.vllm_bridge.quantization_schemes import choose_schemes
from tercet_runtime.vllm_bridge.refusals import refuse_layers
from tercet_runtime.vllm_bridge.rotary import RotaryTable
from tercet_runtime.vllm_bridge.torch_arrays import take
from tercet_runtime.vllm_bridge.tracing import TracedModule
from tercet_runtime.vllm_bridge.vision import building as towers
from tercet_runtime.weight_packing import HostArray
from tercet_runtime.weight_sharding import WeightPlacement


class ConvertedModel(NamedTuple):
    built: BuiltModel
    traced: TracedModule
    arrays: dict[str, HostArray]  # The module's weights, by their names in `ModuleWeights`.
    placement: WeightPlacement
    tower: Tower | None
    pooling: PoolingConfig | None


def convert(built: BuiltModel, checkpoint: Checkpoint, platform: Platform) -> ConvertedModel:
    """Take the module's weights out, and bind its layers to the platform's kernels."""
    architecture, module, config = built
    model_config = config.model_config
    refuse_layers(module, architecture)
    schemes = choose_schemes(module, checkpoint, platform)
    add_cache_scales(attention.layers_with_cache_scales(module), checkpoint, platform)
    shard_specs = (
        tensor_parallel.find_shard_specs(module, architecture, built.num_shards)
        if built.num_shards > 1
        else {}
    ) | find_expert_specs(module, platform.meshes.parallelism)
    shard_specs |= recurrent.find_shard_specs(module)
    patches.replace_transformers_rotary(module, functools.partial(RotaryTable, config=model_config))
    for layer in module.modules():
        if type(layer) is torch.nn.LayerNorm and len(layer.normalized_shape) == 1:
            patches.replace_forward(layer, norms.layer_norm)
    attention_layers = bind_cache_layers(built, platform)
    matrices = take_matrices(module, platform)
    bind_experts(module, architecture)
    arrays = {name: matrix for name, (matrix, _) in matrices.items()} | {
        name: take(each) for name, each in (*module.named_parameters(), *module.named_buffers())
    }
    placement = WeightPlacement(
        matrices={name: packing for name, (_, packing) in matrices.items()},
        shard_specs={
            name: spec for name in arrays if (spec := shard_specs.get(parameter_name(name, matrices)))
        },
        schemes=schemes,
    )
    tower = towers.bind(module, model_config, platform) if checkpoint.with_vision else None
    return ConvertedModel(
        built, TracedModule(built, platform, attention_layers), arrays, placement, tower, checkpoint.pooling
    )


def match_loaded_model(shard: BuiltModel, whole: BuiltModel) -> None:
    """Repeat on a shard what loading did to the whole: tying or untying the LM head, or adding its bias."""
    weights: dict[torch.nn.Parameter, torch.nn.Parameter] = {}
    for name, layer in matrix_layers(shard.module):
        own = torch.nn.Parameter(layer.weight.data, requires_grad=False)
        loaded = whole.module.get_submodule(name)
        layer.weight = weights.setdefault(loaded.weight, own)
        if isinstance(layer, ParallelLMHead) and layer.bias is None and loaded.bias is not None:
            layer.add_bias()


def check_shard_specs(shard: ConvertedModel, whole: ConvertedModel) -> None:
    """Refuse a model whose shard, as vLLM builds it, has other shapes than our shard specs give."""
    implied = {name: list(part.shape) for name, part in shard.arrays.items()}
    for name, spec in shard.placement.shard_specs.items():
        implied[name][spec.axis] = spec.whole_size
    actual = {name: list(array.shape) for name, array in whole.arrays.items()}
    if others := [name for name in implied | actual if implied.get(name) != actual.get(name)]:
        raise tensor_parallel.ShardingError(
            shard.built.architecture, f"it has its own way to shard {others[0]}"
        )


def to_jax(converted: ConvertedModel, hidden_layer_ids: tuple[int, ...]) -> Model:
    """Return the model's JAX functions and sizes. Its `weights` are None."""
    traced, model_config = converted.traced, converted.built.config.model_config
    hidden_size = model_config.get_hidden_size()
    pooling, dtype = converted.pooling, str(model_config.dtype).removeprefix("torch.")

    def forward(
        weights: ModuleWeights,
        cache: KVCache,
        token_ids: jax.Array,
        layout: TokenLayout,
        adapters: LoraBatch | None = None,
        features: Features | None = None,
    ) -> tuple[jax.Array, KVCache]:
        output, cache = traced.forward(
            weights, cache, layout, token_ids, layout.rotary, adapters=adapters, features=features
        )
        if not hidden_layer_ids:
            return output, cache
        inner_ids = sorted(set(hidden_layer_ids) - {FINAL_STATE_ID})
        final, layer_inputs = output if inner_ids else (output, ())
        # vLLM gives each layer's input once, in the order of the layers.
        by_layer = dict(zip(inner_ids, layer_inputs, strict=True)) | {FINAL_STATE_ID: final}
        return jnp.concatenate([final, *(by_layer[each] for each in hidden_layer_ids)], axis=1), cache

    def logits(weights: ModuleWeights, hidden: jax.Array, num_rows: jax.Array) -> jax.Array:
        if pooling:
            return traced.map_rows("project", weights, hidden.astype(dtype), num_rows).astype(jnp.float32)
        final = hidden[:, : hidden.shape[1] - len(hidden_layer_ids) * hidden_size]
        return traced.map_rows("compute_logits", weights, final, num_rows).astype(jnp.float32)

    find_layers = functools.partial(find_lora_layers, converted.built, converted.placement)
    tower = converted.tower
    return Model(
        architecture=converted.built.architecture,
        vocab_size=model_config.get_vocab_size(),
        hidden_size=hidden_size,
        hidden_layer_ids=hidden_layer_ids,
        max_model_len=model_config.max_model_len,
        attention_layers=traced.attention_layers,
        weights=None,
        forward=forward,
        logits=logits,
        head_kind="pool" if pooling else "sample",
        pooling=pooling,
        lora_layers=functools.cache(find_layers),
        num_experts=count_experts(converted.built.module),
        rotary_axes=(3,) if tower and model_config.uses_mrope else (),
        takes_embeddings=takes_embeddings(converted.built.module, model_config),
        tower=tower,
        encode=traced.encode if tower else None,
        expert_stacks=tuple(filter(is_expert_stack, converted.placement.matrices)),
    )
