"""Settings for tiny checkpoints of the model families, each with what sets its family apart."""

WINDOW = 12  # Less than a block and than a chunk, and a divisor of neither.

_YARN = {"rope_type": "yarn", "rope_theta": 500.0, "factor": 4.0, "original_max_position_embeddings": 32}
_LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 500.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 32,
}
_MIXED = {"sliding_window": WINDOW, "layer_types": ["sliding_attention", "full_attention"]}

DENSE = {
    "llama": {"rope_parameters": _LLAMA3_ROPE},
    "qwen2": {"dtype": "float16"},
    "qwen3": {"tie_word_embeddings": True, "rope_parameters": _YARN},
    "mistral": {"sliding_window": WINDOW},
    "phi3": {"sliding_window": WINDOW},
    "gemma2": _MIXED
    | {"attn_logit_softcapping": 1.5, "final_logit_softcapping": 5.0, "query_pre_attn_scalar": 8},
    "gemma3_text": _MIXED | {"query_pre_attn_scalar": 8},
}
WITH_EXPERTS = {
    "mixtral": {"num_local_experts": 4, "num_experts_per_tok": 2},
    "qwen3_moe": {
        "num_experts": 8,
        "num_experts_per_tok": 3,
        "moe_intermediate_size": 32,
        "norm_topk_prob": True,
    },
    "gpt_oss": _MIXED
    | {
        "num_local_experts": 8,
        "num_experts_per_tok": 4,
        "rope_parameters": _YARN | {"beta_fast": 32.0, "beta_slow": 1.0, "truncate": False},
    },
    "deepseek_v3": {
        "head_dim": None,
        "num_key_value_heads": 4,
        "first_k_dense_replace": 1,
        "n_routed_experts": 16,
        "n_shared_experts": 1,
        "num_experts_per_tok": 3,
        "n_group": 4,
        "topk_group": 2,
        "moe_intermediate_size": 32,
        # The published config.json has these two, which vLLM reads and transformers takes for granted.
        "scoring_func": "sigmoid",
        "topk_method": "noaux_tc",
        "q_lora_rank": 48,
        "kv_lora_rank": 32,
        "qk_nope_head_dim": 16,
        "qk_rope_head_dim": 8,
        "v_head_dim": 24,
        "rope_parameters": _YARN
        | {"beta_fast": 32.0, "beta_slow": 1.0, "mscale": 1.0, "mscale_all_dim": 1.0},
    },
}
FAMILIES = DENSE | WITH_EXPERTS

_MROPE = {"rope_type": "default", "rope_theta": 500.0, "mrope_section": [4, 2, 2]}
_INTERLEAVED_MROPE = _MROPE | {"mrope_interleaved": True}
_UNTIED = {"tie_word_embeddings": False}
# These have towers, and are served as text models.
MULTIMODAL = {
    "gemma3": {"text_config": DENSE["gemma3_text"]},
    "qwen2_5_vl": {"text_config": {"rope_parameters": _MROPE, "head_dim": None}},
    "qwen3_vl": {"text_config": {"rope_parameters": _INTERLEAVED_MROPE}, "tie_word_embeddings": True},
    "qwen3_vl_moe": {
        # With an inner width of half the hidden size, transposed experts would have the same shape.
        "text_config": WITH_EXPERTS["qwen3_moe"]
        | {"rope_parameters": _INTERLEAVED_MROPE, "moe_intermediate_size": 48}
    },
    "mistral3": _UNTIED | {"text_config": {"model_type": "mistral"}},
    "kimi_k25": _UNTIED
    | {
        "text_config": WITH_EXPERTS["deepseek_v3"] | {"n_group": 1, "topk_group": 1},
        "projection_hidden_size": 32,
    },
    "idefics3": {"text_config": {"model_type": "llama"}, "pad_token_id": 0},
    "llava": {"text_config": {"model_type": "llama"}, "vision_feature_layer": -1},
}
