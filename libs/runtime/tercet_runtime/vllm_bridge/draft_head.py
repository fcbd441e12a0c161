"""Builds vLLM's class for a draft head and converts it to JAX, with no target model in the process."""

from typing import Any

import jax
import jax.numpy as jnp
from vllm.config import VllmConfig

from tercet_kernels.layout import TokenLayout
from tercet_platform import Platform
from tercet_runtime import mtp
from tercet_runtime.draft_head_checkpoint import EAGLE3_ARCHITECTURE, DraftHeadCheckpoint
from tercet_runtime.model import DraftHead, KVCache, ModuleWeights
from tercet_runtime.target_shape import TargetShape
from tercet_runtime.vllm_bridge import conversion, model_builder, patches
from tercet_runtime.vllm_bridge.errors import UnsupportedFeatureError
from tercet_runtime.vllm_bridge.model_builder import BuiltModel
from tercet_runtime.vllm_bridge.model_config import read_model_config, vllm_config


def build_head(
    head: DraftHeadCheckpoint, platform: Platform, max_model_len: int | None, num_shards: int
) -> BuiltModel:
    """Build the head. Either kind gets `combine_hidden_states`, `forward` and `draft_logits`."""
    is_mtp, target = head.checkpoint.architecture != EAGLE3_ARCHITECTURE, head.target
    # Published heads name several classes, or the target's, and some copy the target's tying.
    overrides: dict[str, Any] = {
        "architectures": [head.checkpoint.architecture],
        "tie_word_embeddings": False,
    }
    if is_mtp:
        count_key = mtp.read_layout(head.checkpoint.folder).count_key
        overrides |= {"draft_vocab_size": target.vocab_size, count_key: 1}
    else:
        overrides |= {"num_aux_hidden_states": len(target.hidden_layer_ids)}

    def configure() -> VllmConfig:
        model_config = read_model_config(head.checkpoint, platform.dtype, overrides, is_draft_head=True)
        model_config.hf_text_config.update(overrides)  # A multimodal model's is apart.
        model_config.max_model_len = min(model_config.max_model_len, max_model_len or 2**31)
        config = vllm_config(model_config, platform.default_max_num_batched_tokens)
        patches.configure_draft_head(config)
        return config

    built = model_builder.build(head.checkpoint, platform, configure, num_shards)
    if not (is_mtp or built.module.model.use_aux_hidden_state):
        raise UnsupportedFeatureError(built.architecture, "only the target's final hidden state")
    (patches.adapt_mtp if is_mtp else patches.adapt_eagle3)(built.module)
    return built


def head_to_jax(
    converted: conversion.ConvertedModel,
    target: TargetShape,
    weights: ModuleWeights,
    target_token_ids: Any,
    platform: Platform,
) -> DraftHead:
    traced = converted.traced

    def combine(weights: ModuleWeights, states: jax.Array, num_rows: jax.Array) -> jax.Array:
        return traced.map_rows("combine_hidden_states", weights, states.astype(platform.dtype), num_rows)

    def forward(
        weights: ModuleWeights, cache: KVCache, token_ids: jax.Array, states: jax.Array, layout: TokenLayout
    ) -> tuple[tuple[jax.Array, jax.Array], KVCache]:
        return traced.forward(weights, cache, layout, token_ids, layout.rotary, states)

    def logits(weights: ModuleWeights, hidden: jax.Array, num_rows: jax.Array) -> jax.Array:
        return traced.map_rows("draft_logits", weights, hidden, num_rows).astype(jnp.float32)

    return DraftHead(
        target=target,
        draft_vocab_size=len(target_token_ids),
        max_model_len=converted.built.config.model_config.max_model_len,
        attention_layers=traced.attention_layers,
        weights=weights,
        target_token_ids=target_token_ids,
        combine=combine,
        forward=forward,
        logits=logits,
    )
