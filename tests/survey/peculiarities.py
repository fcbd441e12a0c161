"""What the survey knows of single model types."""

from typing import NamedTuple

from tests.support.families import WINDOW

# Keys that vLLM's class reads, with the values that transformers' class takes for granted.
_FOR_VLLM = {
    "afmoe": {"score_func": "sigmoid", "route_norm": True, "n_group": 1, "topk_group": 1},
    "glm4_moe": {"head_dim": 16},
    "glm4_moe_lite": {"first_k_dense_replace": 1},
    "hy_v3": {"first_k_dense_replace": 1, "expert_hidden_dim": 32, "route_norm": True, "qk_norm": True},
    "inkling_text": {"use_embed_norm": True},
    "longcat_flash": {
        "mla_scale_q_lora": True,
        "mla_scale_kv_lora": True,
        "zero_expert_type": "identity",
        "zero_expert_num": 4,
        "head_dim": 8,
    },
    "mimo_v2_flash": {
        "hybrid_layer_pattern": [0, 1],
        "moe_layer_freq": [0, 1],
        "layernorm_epsilon": 1e-5,
        "sliding_window_size": WINDOW,
        "swa_num_attention_heads": 4,
        "swa_num_key_value_heads": 4,
        "add_swa_attention_sink_bias": True,
        "head_dim": 24,
        "swa_head_dim": 24,
        "v_head_dim": 16,
        "swa_v_head_dim": 16,
    },
    "minimax_m2": {"rotary_dim": 8, "scoring_func": "sigmoid", "use_routing_bias": True},
}
# Features that the default config leaves off.
_FEATURES = {
    "deepseek_v2": {"topk_method": "group_limited_greedy"},
    "granitemoehybrid": {"layer_types": ["linear_attention", "full_attention"]},
    "laguna": {
        "layer_types": ["full_attention", "sliding_attention"],
        "num_attention_heads_per_layer": [4, 6],
    },
    "lfm2_moe": {"layer_types": ["conv", "full_attention"]},
    "phimoe": {"attention_bias": True, "lm_head_bias": True},
}
# Sizes that must agree with others.
_SIZES = {
    "dory": {"n_input_layers": 1, "n_recurrent_layers": 2, "n_output_layers": 1},
    "falcon": {"ffn_hidden_size": None, "num_key_value_heads": None},
    "gemma3n_text": {
        "num_hidden_layers": 6,
        "num_kv_shared_layers": 1,
        "layer_types": None,
        "activation_sparsity_pattern": [0.95] * 2 + [0.0] * 4,
    },
    "gemma4_text": {"global_head_dim": 32},
    "gpt_bigcode": {"num_key_value_heads": None},
    "mamba2": {"num_heads": 8},
    "qwen4_exp_text": {
        "indexer_n_heads": 2,
        "indexer_kv_heads": 1,
        "indexer_head_dim": 16,
        "indexer_budget": 16,
        "indexer_compress_ratio": 4,
    },
    "zaya": {"num_experts_per_tok": 1},
}
PECULIAR = _FOR_VLLM | _FEATURES | _SIZES


class Difference(NamedTuple):
    cause: str
    settings: dict  # With which transformers must match, for the cause to be given.


_INCLUSIVE_WINDOW = Difference(
    "vLLM's window is one token wider than transformers', on purpose, to follow the model's training. "
    "With that window they match.",
    {"sliding_window": WINDOW + 1},
)
KNOWN_DIFFERENCES = dict.fromkeys(("cohere2", "cohere2_moe"), _INCLUSIVE_WINDOW)
