"""Settings for tiny checkpoints of the model families, each with what sets its family apart."""

from typing import NamedTuple

CHUNK = 16  # Of chunked attention: one block.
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
_GEMMA4 = {
    "num_hidden_layers": 4,
    "layer_types": ["sliding_attention", "full_attention"] * 2,
    "sliding_window": WINDOW,
    "global_head_dim": 32,
    "final_logit_softcapping": 5.0,
    "vocab_size_per_layer_input": 300,
}
# As E2B has them: per-layer inputs, and later layers with wider MLPs that share the earlier ones' caches.
GEMMA4_E = _GEMMA4 | {
    "hidden_size_per_layer_input": 16,
    "num_kv_shared_layers": 2,
    "use_double_wide_mlp": True,
}
# As 26B-A4B has them: experts, and full layers with fewer heads whose keys are also their values.
GEMMA4_MOE = _GEMMA4 | {
    "num_hidden_layers": 2,
    "layer_types": _MIXED["layer_types"],
    "hidden_size_per_layer_input": 0,
    "attention_k_eq_v": True,
    "num_global_key_value_heads": 1,
    "use_bidirectional_attention": "vision",
    "enable_moe_block": True,
    "num_experts": 8,
    "top_k_experts": 3,
    "moe_intermediate_size": 48,
}
GEMMA3N = {
    "num_hidden_layers": 4,
    "layer_types": _MIXED["layer_types"] * 2,
    "num_kv_shared_layers": 2,
    "sliding_window": WINDOW,
    "activation_sparsity_pattern": [0.95, 0.0, 0.0, 0.0],
    "vocab_size_per_layer_input": 280,
    "hidden_size_per_layer_input": 16,
}
LLAMA4 = {
    "no_rope_layers": [1, 0],
    "attention_chunk_size": CHUNK,
    "floor_scale": 8,
    "num_local_experts": 4,
    "intermediate_size_mlp": 96,
    "rope_parameters": _LLAMA3_ROPE,
}
# Its published config.json has keys of its own, which vLLM's class reads.
MIMO_V2 = {
    "hybrid_layer_pattern": [0, 1],
    "moe_layer_freq": [0, 1],
    "layernorm_epsilon": 1e-5,
    "sliding_window_size": WINDOW - 1,
    "rope_theta": 5_000_000.0,
    "swa_rope_theta": 10_000.0,
    "partial_rotary_factor": 0.334,
    "swa_num_attention_heads": 4,
    "swa_num_key_value_heads": 4,
    "add_swa_attention_sink_bias": True,
    **dict.fromkeys(("head_dim", "swa_head_dim"), 24),
    **dict.fromkeys(("v_head_dim", "swa_v_head_dim"), 16),
    "n_routed_experts": 8,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 32,
}
# These have towers, and are served as text models.
MULTIMODAL = {
    "gemma4": {"text_config": GEMMA4_E, "vision_config": {"num_hidden_layers": 1, "hidden_size": 48}},
    "llama4": _UNTIED | {"text_config": LLAMA4},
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

_DELTA_NET = {
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 24,
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
}
_QWEN_EXPERTS = {
    "num_experts": 8,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 32,
    "shared_expert_intermediate_size": 32,
}
_MAMBA = {"mamba_n_heads": 8, "mamba_d_head": 16, "mamba_d_state": 24, "mamba_chunk_size": 16}
_CONV_LAYERS = {"num_hidden_layers": 3, "layer_types": ["conv", "full_attention", "conv"]}
RECURRENT = {
    "qwen3_5_text": _DELTA_NET | {"tie_word_embeddings": True},
    "nemotron_h": {
        "num_hidden_layers": None,
        "hybrid_override_pattern": "M*EM-",
        "mamba_num_heads": 8,
        "mamba_head_dim": 16,
        "ssm_state_size": 24,
        "n_groups": 2,
        "chunk_size": 16,
        "n_routed_experts": 8,
        "moe_intermediate_size": 32,
        "moe_shared_expert_intermediate_size": 32,
        "moe_latent_size": 32,
        "routed_scaling_factor": 2.5,
    },
    # vLLM reads the two sizes that the published config.json repeats under other names.
    "lfm2": _CONV_LAYERS | {"conv_dim": 64, "block_dim": 64, "block_auto_adjust_ff_dim": False},
    "qwen3_5_moe_text": _DELTA_NET | _QWEN_EXPERTS | {"intermediate_size": None},
    "qwen3_next": _DELTA_NET | _QWEN_EXPERTS,
    "olmo_hybrid": _DELTA_NET,
    "kimi_linear": {
        "head_dim": None,
        "num_key_value_heads": 4,
        "num_hidden_layers": 3,
        "kv_lora_rank": 32,
        "qk_nope_head_dim": 16,
        "qk_rope_head_dim": 8,
        "v_head_dim": 24,
        "num_experts": 8,
        "num_experts_per_token": 3,
        "moe_intermediate_size": 32,
        # As in the published config.json.
        "first_k_dense_replace": 1,
        "mla_use_nope": True,
        "linear_attn_config": {
            "head_dim": 16,
            "num_heads": 4,
            "short_conv_kernel_size": 4,
            "kda_layers": [1, 3],
            "full_attn_layers": [2],
        },
    },
    "granitemoehybrid": _MAMBA  # With one group, whose norm spans the tensor shards.
    | {
        "num_hidden_layers": 3,
        "layer_types": ["mamba", "attention", "mamba"],
        "position_embedding_type": "nope",
        "intermediate_size": 32,
        "shared_intermediate_size": 32,
        "embedding_multiplier": 2.0,
        "residual_multiplier": 0.7,
        "attention_multiplier": 0.2,
        "logits_scaling": 1.5,
    },
    "falcon_h1": _MAMBA
    | {
        "mamba_d_ssm": 128,
        "mamba_rms_norm": True,
        "mamba_norm_before_gate": False,
        "mlp_multipliers": [0.8, 0.6],
        "ssm_multipliers": [0.9, 1.2, 1.4, 0.7, 1.1],
        "ssm_in_multiplier": 1.25,
        "ssm_out_multiplier": 0.8,
        "key_multiplier": 0.7,
    },
    "mamba2": dict.fromkeys(
        ("intermediate_size", "num_attention_heads", "num_key_value_heads", "max_position_embeddings")
    )
    | {"num_heads": 8, "state_size": 24, "n_groups": 4, "chunk_size": 16, "time_step_limit": (0.02, 0.1)},
    "zamba2": {
        "head_dim": None,
        "num_key_value_heads": 4,
        "num_hidden_layers": 3,
        "layers_block_type": ["hybrid", "mamba", "hybrid"],
        "mamba_d_state": 24,
        "chunk_size": 16,
        "adapter_rank": 8,
        "use_shared_attention_adapter": True,
        "use_mem_rope": True,
    },
    "lfm2_moe": _CONV_LAYERS | {"num_dense_layers": 1, "num_experts": 8, "moe_intermediate_size": 32},
    "lfm3": {"num_hidden_layers": 4, "layer_types": ["conv", "sliding_attention", "full_attention", "conv"]}
    | {"sliding_window": WINDOW, "conv_bias": True},
    "zaya": {
        "intermediate_size": None,
        "num_experts": 4,
        "moe_intermediate_size": 32,
        "router_hidden_size": 16,
        "layer_types": ["hybrid_sliding", "hybrid"],
        "sliding_window": WINDOW,
        "attention_bias": True,
    },
}
# As the hub has them: with a vision tower.
_QWEN3_5_ROPE = {
    "rope_parameters": _INTERLEAVED_MROPE | {"partial_rotary_factor": 0.5, "mrope_section": [2, 1, 1]}
}
RECURRENT_MULTIMODAL = {
    "qwen3_5": {"text_config": RECURRENT["qwen3_5_text"] | _QWEN3_5_ROPE, "tie_word_embeddings": True},
    "qwen3_5_moe": {
        "text_config": RECURRENT["qwen3_5_moe_text"] | _QWEN3_5_ROPE | {"moe_intermediate_size": 48}
    },
}

# With fewer index heads, many scores would be exactly zero, and transformers breaks ties in no fixed way.
_INDEXER = {"index_topk": 6, "index_n_heads": 32, "index_head_dim": 16}
_CSA, _HCA = "compressed_sparse_attention", "heavily_compressed_attention"
# Of 40 tokens, each attends to a small part.
SPARSE = {
    "deepseek_v32": WITH_EXPERTS["deepseek_v3"] | _INDEXER,
    "glm_moe_dsa": WITH_EXPERTS["deepseek_v3"]
    | _INDEXER
    | {
        "num_hidden_layers": 3,
        "indexer_types": ["full", "full", "shared"],
        "n_group": 1,
        "topk_group": 1,
        "rope_parameters": {"rope_type": "default", "rope_theta": 500.0},
    },
    "deepseek_v4": _INDEXER
    | {
        "index_topk": 3,
        "num_hidden_layers": 3,
        "layer_types": ["sliding_attention", _CSA, _HCA],
        "compress_rates": {_CSA: 4, _HCA: 16},
        "num_hash_layers": 1,
        "sliding_window": WINDOW,
        "num_key_value_heads": 1,
        "head_dim": 32,
        "qk_rope_head_dim": 8,
        "q_lora_rank": 48,
        "o_groups": 2,
        "o_lora_rank": 24,
        "intermediate_size": None,
        "moe_intermediate_size": 48,
        "n_routed_experts": 8,
        "num_experts_per_tok": 3,
        "swiglu_limit": 1.5,
        "compress_rope_theta": 900.0,
        "rope_parameters": _YARN,
    },
    "minimax_m3_vl": {
        "projector_hidden_size": 32,
        "text_config": {
            "num_hidden_layers": 3,
            "layer_types": ["full_attention", "minimax_m3_sparse", "minimax_m3_sparse"],
            "mlp_layer_types": ["dense", "sparse", "sparse"],
            "intermediate_size": 48,
            "dense_intermediate_size": 96,
            "shared_intermediate_size": 32,
            "num_local_experts": 8,
            "num_experts_per_tok": 3,
            "swiglu_limit": 1.5,
            "rotary_dim": 8,
            "partial_rotary_factor": 0.5,
            "index_n_heads": 2,
            "index_head_dim": 24,
            "index_block_size": 4,
            "index_topk_blocks": 3,
        },
    },
}

HY3 = {
    "num_experts": 8,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 32,
    # The published config.json has these, which vLLM reads and transformers takes for granted.
    "expert_hidden_dim": 32,
    "first_k_dense_replace": 1,
    "route_norm": True,
    "qk_norm": True,
}
SETTINGS = (
    FAMILIES
    | MULTIMODAL
    | RECURRENT
    | RECURRENT_MULTIMODAL
    | SPARSE
    | {"mimo_v2_flash": MIMO_V2, "hy_v3": HY3}
)


class Published(NamedTuple):
    architecture: str
    model_type: str
    changes: dict | None = None  # To the settings of its model type.


# The families that are served most, each by a checkpoint's name on the hub.
PUBLISHED = {
    "meta-llama/Llama-4-Scout-17B-16E-Instruct": Published("Llama4ForConditionalGeneration", "llama4"),
    "google/gemma-4-E2B-it": Published("Gemma4ForConditionalGeneration", "gemma4"),
    "google/gemma-4-26B-A4B-it": Published(
        "Gemma4ForConditionalGeneration", "gemma4", {"text_config": GEMMA4_MOE}
    ),
    "meta-llama/Llama-3.1-8B-Instruct": Published("LlamaForCausalLM", "llama"),
    "Qwen/Qwen3-0.6B": Published("Qwen3ForCausalLM", "qwen3"),
    "Qwen/Qwen3-Coder-30B-A3B-Instruct": Published("Qwen3MoeForCausalLM", "qwen3_moe"),
    "Qwen/Qwen3-VL-4B-Instruct": Published("Qwen3VLForConditionalGeneration", "qwen3_vl"),
    "Qwen/Qwen3-VL-30B-A3B-Instruct": Published("Qwen3VLMoeForConditionalGeneration", "qwen3_vl_moe"),
    "Qwen/Qwen3-Next-80B-A3B-Instruct": Published("Qwen3NextForCausalLM", "qwen3_next"),
    "Qwen/Qwen3.5-0.8B": Published("Qwen3_5ForConditionalGeneration", "qwen3_5"),
    "openai/gpt-oss-20b": Published("GptOssForCausalLM", "gpt_oss"),
    "deepseek-ai/DeepSeek-V3": Published("DeepseekV3ForCausalLM", "deepseek_v3"),
    "moonshotai/Kimi-K2.5": Published("KimiK25ForConditionalGeneration", "kimi_k25"),
    "XiaomiMiMo/MiMo-V2-Flash": Published("MiMoV2FlashForCausalLM", "mimo_v2_flash"),
    "tencent/Hy3-preview": Published("HYV3ForCausalLM", "hy_v3"),
    "nvidia/NVIDIA-Nemotron-3-Nano-30B-A3B-BF16": Published("NemotronHForCausalLM", "nemotron_h"),
    "ibm-granite/granite-4.0-h-tiny": Published("GraniteMoeHybridForCausalLM", "granitemoehybrid"),
    "LiquidAI/LFM2-350M": Published("Lfm2ForCausalLM", "lfm2"),
    "deepseek-ai/DeepSeek-V3.2": Published("DeepseekV32ForCausalLM", "deepseek_v32"),
    "zai-org/GLM-5": Published("GlmMoeDsaForCausalLM", "glm_moe_dsa"),
    "deepseek-ai/DeepSeek-V4-Flash": Published("DeepseekV4ForCausalLM", "deepseek_v4"),
    "MiniMaxAI/MiniMax-M3": Published("MiniMaxM3SparseForConditionalGeneration", "minimax_m3_vl"),
}
