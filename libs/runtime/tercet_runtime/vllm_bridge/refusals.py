"""Refuses a model that uses what Tercet cannot run: first by its config, and then by its layers."""

import torch
from vllm.config import ModelConfig
from vllm.model_executor.layers.attention import (
    Attention,
    ChunkedLocalAttention,
    EncoderOnlyAttention,
    MLAAttention,
)
from vllm.model_executor.layers.attention_layer_base import AttentionLayerBase

from tercet_runtime.vllm_bridge.errors import UnsupportedFeatureError, refuse_features
from tercet_runtime.vllm_bridge.matrices import matrix_parameters, tower_modules
from tercet_runtime.vllm_bridge.recurrent import ConvWeights, RecurrentLayer
from tercet_runtime.vllm_bridge.row_cache import RowCache

_WITH_KNOWN_INDEXER = ("deepseek_v32", "glm_moe_dsa", "deepseek_v4")  # Model types.


def refuse_config(config: ModelConfig, architecture: str, *, pools: bool) -> None:
    head = {"a pooling head of its own": config.runner_type == "pooling" and not pools}
    refuse_features(architecture, _unsupported_features(config) | head)


def _unsupported_features(config: ModelConfig) -> dict[str, bool]:
    """Map each unsupported feature to whether the model uses it."""
    text = config.hf_text_config
    rope = getattr(text, "rope_parameters", None) or {}
    indexers = list(getattr(text, "indexer_types", None) or ())
    return {
        "its own kind of sparse attention": hasattr(text, "index_topk")
        and text.model_type not in _WITH_KNOWN_INDEXER,
        "a first layer with no indexer and no earlier choice": indexers[:1] == ["shared"],
        "hashed n-gram embeddings and an index of key blocks": text.model_type == "qwen4_exp_text",
        # Its angles depend on the longest sequence in the batch.
        "dynamic RoPE scaling": rope.get("rope_type") == "dynamic",
        "an encoder": config.is_encoder_decoder,
        "bidirectional attention": getattr(text, "use_bidirectional_attention", None) in (True, "all"),
        "diffusion": "diffusion" in config.hf_config.model_type,
        # vLLM's GPT-2 scales by the head size, whatever the config says.
        "unscaled attention scores": not getattr(config.hf_config, "scale_attn_weights", True),
        "attention scaled by layer": getattr(config.hf_config, "scale_attn_by_inverse_layer_idx", False),
    }


def refuse_layers(module: torch.nn.Module, architecture: str) -> None:
    routed = set(matrix_parameters(module))
    routed |= {
        each for layer in tower_modules(module) for each in layer.parameters()
    }  # Each is known to run.
    for layer in module.modules():
        if isinstance(layer, RecurrentLayer | ConvWeights | RowCache) or hasattr(layer, "reads_own_matrix"):
            continue
        is_plain = type(layer) in (Attention, ChunkedLocalAttention) and layer.head_size_v <= layer.head_size
        is_other_attention = isinstance(layer, AttentionLayerBase) and not (
            is_plain or type(layer) in (MLAAttention, EncoderOnlyAttention)
        )
        has_other_matrix = not isinstance(layer, torch.nn.Embedding) and any(
            each.ndim > 1 and each not in routed and not name.endswith("bias")
            for name, each in layer.named_parameters(recurse=False)
        )
        if is_other_attention or has_other_matrix:
            raise UnsupportedFeatureError(architecture, f"a kind of {type(layer).__name__} layer")
