"""Refuses a model whose config.json has a setting that vLLM's class silently ignores."""

import re
from typing import Any

import torch
from vllm.config import ModelConfig
from vllm.model_executor.layers.activation import SiluAndMul
from vllm.model_executor.layers.fused_moe.routed_experts import RoutedExperts

from tercet_common.errors import StartupError
from tercet_runtime.vllm_bridge.attention import attention_layers


def check_settings(module: torch.nn.Module, config: ModelConfig, architecture: str) -> None:
    settings = config.hf_text_config
    faults = {
        "has windows on other layers than config.json names": _misplaces_windows(module, config),
        "has chunks on other layers than config.json names": _misplaces_chunks(module, config),
        "uses SiLU where config.json names another activation": _assumes_silu(module, settings),
        "overlooks `rope_interleave` in config.json": _assumes_interleaving(module, settings),
    }
    for fault, is_present in faults.items():
        if is_present:
            raise StartupError(f"vLLM's class for {architecture} {fault}.")


def _misplaces_windows(module: torch.nn.Module, config: ModelConfig) -> bool:
    """Whether the windows differ from `layer_types`, which some classes ignore."""
    layers, layer_types = attention_layers(module), getattr(config.hf_text_config, "layer_types", None) or ()
    if len(layers) != len(layer_types) or (config.get_sliding_window() or 2**31) >= config.max_model_len:
        return False
    named = ["sliding" in kind for kind in layer_types]
    return named != [bool(each.sliding_window) for each in layers]


def _misplaces_chunks(module: torch.nn.Module, config: ModelConfig) -> bool:
    named = [
        kind == "chunked_attention" for kind in getattr(config.hf_text_config, "layer_types", None) or ()
    ]
    return any(named) and named != [
        hasattr(each, "attention_chunk_size") for each in attention_layers(module)
    ]


def _assumes_silu(module: torch.nn.Module, settings: Any) -> bool:
    if re.search("silu|swish|swiglu", str(getattr(settings, "hidden_act", None) or "silu")):
        return False
    return any(
        isinstance(layer, SiluAndMul)
        or (isinstance(layer, RoutedExperts) and layer.activation.value == "silu")
        for layer in module.modules()
    )


def _assumes_interleaving(module: torch.nn.Module, settings: Any) -> bool:
    is_interleaved = any(not getattr(layer, "is_neox_style", True) for layer in module.modules())
    return is_interleaved and not getattr(settings, "rope_interleave", True)
