"""Reads a checkpoint's config.json into the configs that vLLM builds a model from."""

import functools
from typing import Any

import numpy as np
from transformers import PreTrainedConfig
from vllm.config import (
    AttentionConfig,
    CacheConfig,
    CompilationConfig,
    DeviceConfig,
    LoadConfig,
    ModelConfig,
    SchedulerConfig,
    VllmConfig,
)
from vllm.v1.attention.backends.registry import AttentionBackendEnum, register_backend

from tercet_common.errors import StartupError
from tercet_common.model_files import MODULES_FILE
from tercet_runtime.checkpoint import Checkpoint
from tercet_runtime.quantization.formats import CONFIG_KEYS
from tercet_runtime.vllm_bridge import patches, pooling
from tercet_runtime.vllm_bridge.refusals import refuse_config
from tercet_runtime.vllm_bridge.vllm_platform import TercetPlatform

# Rotary tables have a row for each position, and are built before the size of the KV pool is known.
_LONGEST_DEFAULT_CONTEXT = 2**20


def read_model_config(
    checkpoint: Checkpoint, dtype: np.dtype[Any], overrides: dict[str, Any], *, is_draft_head: bool = False
) -> ModelConfig:
    # vLLM would take any checkpoint that sentence-transformers saved for a pooling model.
    options: dict[str, Any] = {"runner": "generate"} if (checkpoint.folder / MODULES_FILE).exists() else {}
    if is_draft_head:  # And some MTP classes, too.
        options = {"runner": "draft"}
    elif checkpoint.pooling:
        options = pooling.model_options(checkpoint.pooling)
        overrides = overrides | pooling.config_overrides(checkpoint.pooling)
    config = ModelConfig(
        **options,
        model=str(checkpoint.folder),
        config_format="hf",
        hf_overrides=functools.partial(_as_unquantized, overrides) if checkpoint.quant_config else overrides,
        language_model_only=not checkpoint.with_vision,
        limit_mm_per_prompt={"audio": 0},
        # A tower that is not built is still laid out, and its heads need not divide among the shards.
        mm_encoder_tp_mode="data",
        dtype=dtype.name,
        trust_remote_code=False,
        skip_tokenizer_init=True,
        enforce_eager=True,
    )
    _add_routing_defaults(config.hf_text_config)
    _restate_for_vllm(config)
    if not checkpoint.with_vision:
        _drop_mrope(config.hf_text_config)
    config.max_model_len = min(config.max_model_len, _original_context(config) or _LONGEST_DEFAULT_CONTEXT)
    patches.hide_generation_config(config)
    refuse_config(config, checkpoint.architecture, pools=checkpoint.pooling is not None)
    return config


def _add_routing_defaults(config: PreTrainedConfig) -> None:
    """Set the MoE routing options that transformers takes for granted and vLLM reads from config.json.

    A model that has no routing bias after all lacks that tensor, and is refused.
    """
    if not hasattr(config, "n_routed_experts"):
        return
    if not hasattr(config, "topk_method"):
        config.topk_method = "noaux_tc"
    if config.topk_method == "noaux_tc" and not hasattr(config, "scoring_func"):
        config.scoring_func = "sigmoid"
    if getattr(config, "n_group", 1) is None:
        config.n_group = config.topk_group = 1


def _restate_for_vllm(config: ModelConfig) -> None:
    """Set what vLLM's class would read otherwise than transformers does."""
    text = config.hf_text_config
    if text is not config.hf_config and hasattr(config.hf_config, "tie_word_embeddings"):
        text.tie_word_embeddings = config.hf_config.tie_word_embeddings  # The outer one holds.
    match text.model_type:
        case "kimi_linear":  # Its class would pad narrow shards of experts.
            text.min_moe_intermediate_per_partition = 1
        case "mimo_v2_flash":  # transformers adds the token itself to this key's window, and vLLM does not.
            text.sliding_window_size = text.sliding_window
        case "glm4v_text" | "glm_ocr_text":  # vLLM's default is a half.
            text.rope_parameters.setdefault("partial_rotary_factor", 1.0)
        case "glm_moe_dsa":  # vLLM has other keys for the layers that reuse a choice, and another default.
            text.index_topk_pattern = ["S" if each == "shared" else "F" for each in text.indexer_types]
            text.indexer_rope_interleave = getattr(text, "indexer_rope_interleave", True)
        case "param2moe":
            text.rope_theta = text.rope_parameters["rope_theta"]


def _drop_mrope(config: PreTrainedConfig) -> None:
    """Use plain RoPE, which M-RoPE equals on text. Its table is smaller, and attention can absorb it."""
    for key in ("mrope_section", "mrope_interleaved"):
        (getattr(config, "rope_parameters", None) or {}).pop(key, None)


def _as_unquantized(overrides: dict[str, Any], config: PreTrainedConfig) -> PreTrainedConfig:
    """Hide the quantization config, for which vLLM would build layers for its own kernels."""
    config.update(overrides)
    for key in CONFIG_KEYS:
        vars(config).pop(key, None)
        vars(config.get_text_config()).pop(key, None)
    return config


def _original_context(config: ModelConfig) -> int | None:
    """Return the length up to which a model with LongRoPE uses its short factors."""
    rope = getattr(config.hf_text_config, "rope_parameters", None) or {}
    return rope.get("original_max_position_embeddings") if rope.get("rope_type") == "longrope" else None


def limit_context(config: ModelConfig, max_model_len: int) -> None:
    """Set the context. Past LongRoPE's original length, the long factors then apply at every position."""
    longest = config.get_and_verify_max_len(None)
    if _original_context(config):
        longest = max(longest, config.hf_text_config.max_position_embeddings)
    if config.is_attention_free:  # It has no positions, so vLLM's figure is only a default.
        longest = max(longest, max_model_len)
    if not 0 < max_model_len <= longest:
        raise StartupError(
            f"--max-model-len is {max_model_len}, but must be from 1 to this model's context, {longest}."
        )
    config.max_model_len = max_model_len


def vllm_config(model_config: ModelConfig, max_num_batched_tokens: int) -> VllmConfig:
    # The cache config's window applies to every layer that has none, so set it only if all layers slide.
    layer_types = set(getattr(model_config.hf_text_config, "layer_types", None) or ())
    has_window = layer_types <= {"sliding_attention"}
    register_backend(AttentionBackendEnum.CUSTOM, TercetPlatform.get_attn_backend_cls())
    return VllmConfig(
        model_config=model_config,
        cache_config=CacheConfig(sliding_window=model_config.get_sliding_window() if has_window else None),
        scheduler_config=SchedulerConfig(
            max_model_len=model_config.max_model_len,
            is_encoder_decoder=False,
            max_num_batched_tokens=max_num_batched_tokens,
            max_num_seqs=1,
        ),
        attention_config=AttentionConfig(backend=AttentionBackendEnum.CUSTOM),  # Or some classes pick one.
        device_config=DeviceConfig("cpu"),
        load_config=LoadConfig(load_format="safetensors", use_tqdm_on_load=False),
        # Plain PyTorch all the way down, which is what torchax can trace.
        compilation_config=CompilationConfig(mode=0, custom_ops=["none"]),
    )
