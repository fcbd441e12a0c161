"""Builds, fills and converts vLLM's EAGLE3 head, with no target in the process."""

import functools
from types import SimpleNamespace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from vllm.config import VllmConfig

from tercet_kernels.layout import TokenLayout
from tercet_runtime.adapter import construction, conversion
from tercet_runtime.adapter.construction import BuiltModel
from tercet_runtime.adapter.errors import UnsupportedFeatureError
from tercet_runtime.adapter.tracing import TracedModule
from tercet_runtime.checkpoint import Checkpoint
from tercet_runtime.eagle3 import TargetShape
from tercet_runtime.model import DraftHead, KVCache, ModuleWeights
from tercet_runtime.platforms import Platform


def build_head(
    checkpoint: Checkpoint,
    target: TargetShape,
    platform: Platform,
    max_model_len: int | None,
    num_shards: int,
) -> BuiltModel:
    def configure() -> VllmConfig:
        # Published heads name several classes, and some keep the target's word on tying.
        overrides = {
            "architectures": [checkpoint.architecture],
            "num_aux_hidden_states": len(target.hidden_layer_ids),
            "tie_word_embeddings": False,
        }
        model_config = construction.read_model_config(checkpoint, platform.dtype, overrides)
        model_config.max_model_len = min(model_config.max_model_len, max_model_len or 2**31)
        config = construction.vllm_config(model_config, platform.default_max_num_batched_tokens)
        # The class reads no more of vLLM's settings for speculation, which would need a target's too.
        config.speculative_config = SimpleNamespace(
            draft_model_config=model_config, enable_adaptive_verification=False
        )
        return config

    built = construction.build(checkpoint, platform, configure, num_shards)
    if not built.module.model.use_aux_hidden_state:
        raise UnsupportedFeatureError(built.architecture, "only the target's final hidden state")
    # vLLM would scatter the logits over the target's vocabulary. Ours stay in the head's.
    built.module.draft_id_to_target_id = None
    built.module.draft_logits = functools.partial(built.module.logits_processor, built.module.lm_head)
    return built


def draft_vocab_size(built: BuiltModel) -> int:
    return built.module.config.draft_vocab_size


def head_to_jax(
    converted: conversion.Converted,
    target: TargetShape,
    weights: ModuleWeights,
    target_token_ids: Any,
    platform: Platform,
) -> DraftHead:
    traced = converted.traced
    return DraftHead(
        target=target,
        draft_vocab_size=len(target_token_ids),
        max_model_len=converted.built.config.model_config.max_model_len,
        attention_layers=converted.attention_layers,
        weights=weights,
        target_token_ids=target_token_ids,
        combine=functools.partial(_combine, traced, platform.dtype),
        forward=functools.partial(_forward, traced),
        logits=functools.partial(_logits, traced),
    )


def _combine(
    traced: TracedModule, dtype: np.dtype[Any], weights: ModuleWeights, states: jax.Array, num_rows: jax.Array
) -> jax.Array:
    return traced.map_rows("combine_hidden_states", weights, states.astype(dtype), num_rows)


def _forward(
    traced: TracedModule,
    weights: ModuleWeights,
    cache: KVCache,
    token_ids: jax.Array,
    states: jax.Array,
    layout: TokenLayout,
) -> tuple[tuple[jax.Array, jax.Array], KVCache]:
    return traced.forward(weights, cache, layout, token_ids, layout.positions, states)


def _logits(
    traced: TracedModule, weights: ModuleWeights, hidden: jax.Array, num_rows: jax.Array
) -> jax.Array:
    return traced.map_rows("draft_logits", weights, hidden, num_rows).astype(jnp.float32)
