"""Pipeline parallelism: assigns a model's layers to stages, and marks in its trace where each begins."""

import itertools

import torch
from vllm.model_executor.layers.attention_layer_base import AttentionLayerBase

from tercet_common.errors import StartupError
from tercet_runtime import pipeline_stages
from tercet_runtime.vllm_bridge.attention import cache_owner_name
from tercet_runtime.vllm_bridge.trace_context import current_trace


def mark_stages(module: torch.nn.Module, num_stages: int) -> dict[torch.nn.Module, int]:
    """Mark the first decoder layer of each later stage, and return the stage of each layer with a cache."""
    owners = {
        layer: _decoder_layer(module, name)
        for name, layer in module.named_modules()
        if isinstance(layer, AttentionLayerBase) and not cache_owner_name(layer)
    }
    if num_stages > 1:
        _refuse_reused_attention(module, owners)
    layers = list(dict.fromkeys(owners.values()))
    # A cache stays on one stage, so the last has the first layer that shares its own, and all after it.
    shared = set(filter(None, map(cache_owner_name, module.modules())))
    if first := next((own for layer, own in owners.items() if shared and layer.layer_name in shared), None):
        layers = layers[: layers.index(first) + 1]
    if num_stages > len(layers):
        which = " that stages can divide" if shared else ""
        raise StartupError(
            f"--pipeline-parallel-size is {num_stages}, but the model has {len(layers)} layers{which}."
        )
    # Spare layers go to the earlier stages, since the last also has the LM head.
    stage_of = {layer: index * num_stages // len(layers) for index, layer in enumerate(layers)}
    for before, layer in itertools.pairwise(layers):
        if stage_of[layer] != stage_of[before]:
            layer.register_forward_pre_hook(
                lambda *_: pipeline_stages.begin_next_stage(current_trace.get().num_rows)
            )
    return {layer: stage_of.get(owner, num_stages - 1) for layer, owner in owners.items()}


def _refuse_reused_attention(module: torch.nn.Module, owners: dict[torch.nn.Module, torch.nn.Module]) -> None:
    """Zamba2's decoder layers hold one block of attention, whose names do not tell which cache each uses."""
    named = module.named_modules(remove_duplicate=False)
    if any(owners[layer] is not _decoder_layer(module, name) for name, layer in named if layer in owners):
        raise StartupError(
            "--pipeline-parallel-size must be 1, since the model's layers share their attention."
        )


def _decoder_layer(module: torch.nn.Module, name: str) -> torch.nn.Module:
    """Return the decoder layer that contains the named module: its first ancestor in a ModuleList."""
    for part in name.split("."):
        parent, module = module, module.get_submodule(part)
        if isinstance(parent, torch.nn.ModuleList):
            break
    return module
