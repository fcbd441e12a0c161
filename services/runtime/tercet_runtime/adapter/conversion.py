"""Turns a built vLLM model into JAX arrays and plain functions of them."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch
from vllm.model_executor.layers.attention import Attention
from vllm.model_executor.layers.attention_layer_base import AttentionLayerBase

from tercet_kernels.layout import TokenLayout
from tercet_runtime.adapter import layers
from tercet_runtime.adapter.arrays import as_array
from tercet_runtime.adapter.construction import BuiltModel, matrix_layers
from tercet_runtime.adapter.errors import UnsupportedFeatureError
from tercet_runtime.adapter.rotary import tabulate_rotary_embeddings
from tercet_runtime.adapter.tracing import TracedModule
from tercet_runtime.model import AttentionSpec, KVCache, Model, ModuleWeights
from tercet_runtime.platforms import Platform

type Place = Callable[[np.ndarray[Any, Any]], Any]


def convert(
    built: BuiltModel, platform: Platform, place: Place
) -> tuple[TracedModule, ModuleWeights, tuple[AttentionSpec, ...]]:
    """Moves each weight out of the module, through `place`, and frees torch's copy."""
    architecture, module, config = built
    model_config = config.model_config
    _refuse_layers_without_kernels(module, architecture)
    tabulate_rotary_embeddings(module, architecture, model_config.max_model_len, model_config.dtype)
    layers.route_row_operations(module, platform.kernels)
    attention_layers = layers.route_attention(module, platform.kernels)
    weights = ModuleWeights(_take_matrices(module, platform, place), _take_tensors(module, place))
    traced = TracedModule(module, architecture, is_batch_invariant=platform.is_batch_invariant)
    return traced, weights, attention_layers


def to_jax(built: BuiltModel, platform: Platform, place: Place, hidden_layer_ids: tuple[int, ...]) -> Model:
    traced, weights, attention_layers = convert(built, platform, place)
    model_config = built.config.model_config
    hidden_size = model_config.get_hidden_size()
    return Model(
        architecture=built.architecture,
        vocab_size=model_config.get_vocab_size(),
        hidden_size=hidden_size,
        hidden_layer_ids=hidden_layer_ids,
        max_model_len=model_config.max_model_len,
        attention_layers=attention_layers,
        weights=weights,
        forward=functools.partial(_forward, traced, hidden_layer_ids),
        logits=functools.partial(_logits, traced, len(hidden_layer_ids) * hidden_size),
    )


def _forward(
    traced: TracedModule,
    layer_ids: tuple[int, ...],
    weights: ModuleWeights,
    cache: KVCache,
    token_ids: jax.Array,
    layout: TokenLayout,
) -> tuple[jax.Array, KVCache]:
    output, cache = traced.forward(weights, cache, layout, token_ids, layout.positions)
    if not layer_ids:
        return output, cache
    final, layer_inputs = output
    # vLLM gives each layer's input once, in the order of the layers.
    by_layer = dict(zip(sorted(set(layer_ids)), layer_inputs, strict=True))
    return jnp.concatenate([final, *(by_layer[layer_id] for layer_id in layer_ids)], axis=1), cache


def _logits(
    traced: TracedModule, extra_width: int, weights: ModuleWeights, hidden: jax.Array, num_rows: jax.Array
) -> jax.Array:
    final = hidden[:, : hidden.shape[1] - extra_width]
    return traced.map_rows("compute_logits", weights, final, num_rows).astype(jnp.float32)


def _refuse_layers_without_kernels(module: torch.nn.Module, architecture: str) -> None:
    routed = {layer for _, layer in matrix_layers(module)}
    for layer in module.modules():
        is_other_attention = isinstance(layer, AttentionLayerBase) and (
            type(layer) is not Attention or layer.head_size_v != layer.head_size
        )
        has_matrix = any(parameter.ndim > 1 for parameter in layer.parameters(recurse=False))
        is_other_matrix = has_matrix and layer not in routed and not isinstance(layer, torch.nn.Embedding)
        if is_other_attention or is_other_matrix:
            raise UnsupportedFeatureError(architecture, f"a kind of {type(layer).__name__} layer")


def _take_matrices(module: torch.nn.Module, platform: Platform, place: Place) -> dict[str, Any]:
    """Tied layers share one matrix, under the name of the first."""
    users: dict[torch.nn.Parameter, list[tuple[str, torch.nn.Module]]] = {}
    for name, layer in matrix_layers(module):
        users.setdefault(layer.weight, []).append((name, layer))
    matrices = {}
    for weight, named_layers in users.items():
        name = named_layers[0][0]
        matrices[name] = jax.tree.map(place, platform.kernels.pack_weight(_take(weight)))
        for _, layer in named_layers:
            # Some layers read their weight's dtype, to learn that of the activations.
            del layer.weight
            layer.weight = torch.empty(0, dtype=getattr(torch, platform.dtype.name))
            layer.quant_method = layers.KernelMatrix(platform.kernels, name, platform.dtype)
    return matrices


def _take_tensors(module: torch.nn.Module, place: Place) -> dict[str, jax.Array]:
    return {
        name: place(_take(tensor)) for name, tensor in (*module.named_parameters(), *module.named_buffers())
    }


def _take(tensor: torch.Tensor) -> np.ndarray[Any, Any]:
    """The tensor's memory as an array. The tensor is left empty, whoever else refers to it."""
    data, tensor.data = tensor.data, torch.empty(0, dtype=tensor.dtype)
    return as_array(data)
