"""Calls a language model with features in place of some tokens' embeddings: an image's, or a prompt's own."""

import inspect

import torch
from vllm.config import ModelConfig
from vllm.model_executor.models.interfaces import requires_raw_input_tokens, supports_multimodal
from vllm.sequence import IntermediateTensors


def takes_embeddings(module: torch.nn.Module, config: ModelConfig) -> bool:
    """Whether embeddings can stand for tokens, whose ids the model then needs for nothing else."""
    needs_ids = requires_raw_input_tokens(module) or _has_layer_embeddings(config)
    # vLLM's wrapper of a transformers model passes its `kwargs` on.
    parameters = inspect.signature(module.forward).parameters
    return ("inputs_embeds" in parameters or "kwargs" in parameters) and not needs_ids


def forward_with_features(
    module: torch.nn.Module,
    config: ModelConfig,
    token_ids: torch.Tensor,
    positions: torch.Tensor,
    values: torch.Tensor,
    is_feature: torch.Tensor,
) -> torch.Tensor:
    """vLLM's classes merge features by a mask and through buffers of their own, which cannot be traced."""
    language_model = module.get_language_model() if supports_multimodal(module) else module
    embedded = language_model.embed_input_ids(token_ids)
    first, *deep = values.to(embedded.dtype).split(embedded.shape[1], dim=1)
    embedded = torch.where(is_feature[:, None], first, embedded)
    if deep:  # Qwen3-VL adds these to the output of its first layers.
        added = {
            f"deepstack_input_embeds_{layer}": torch.where(is_feature[:, None], each, torch.zeros_like(each))
            for layer, each in enumerate(deep)
        }
        return language_model.model(None, positions, None, embedded, IntermediateTensors(added))
    if _has_layer_embeddings(config):  # Gemma 4 gives an image's tokens those of the padding token.
        as_text = token_ids.masked_fill(is_feature, config.hf_text_config.pad_token_id)
        by_layer = language_model.model.get_per_layer_inputs(as_text)
        return language_model.model(None, positions, None, embedded, by_layer)
    return module(None, positions, inputs_embeds=embedded)


def _has_layer_embeddings(config: ModelConfig) -> bool:
    return bool(getattr(config.hf_text_config, "hidden_size_per_layer_input", None))
