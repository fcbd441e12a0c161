"""What the survey knows of single model types."""

from typing import NamedTuple

from tests.support.families import GEMMA3N, LLAMA4, WINDOW

SCALE = 1.5  # For a factor whose default is 1, which would hide that it is left out.

# Keys that vLLM's class reads, with the values that transformers' class takes for granted.
_FOR_VLLM = {
    "afmoe": {"score_func": "sigmoid", "route_norm": True, "n_group": 1, "topk_group": 1},
    "glm4_moe": {"head_dim": 16},
    "glm4v_moe_text": {"head_dim": 16, "use_qk_norm": False},
    "glm4v_text": {"attention_bias": True},
    "glm4_moe_lite": {"first_k_dense_replace": 1},
    "inkling_text": {"use_embed_norm": True},
    "longcat_flash": {
        "mla_scale_q_lora": True,
        "mla_scale_kv_lora": True,
        "zero_expert_type": "identity",
        "zero_expert_num": 4,
        "head_dim": 8,
    },
    "minimax_m2": {"rotary_dim": 8, "scoring_func": "sigmoid", "use_routing_bias": True},
}
# Features that the default config leaves off.
_FEATURES = {
    "deepseek_v2": {"topk_method": "group_limited_greedy"},
    "laguna": {
        "layer_types": ["full_attention", "sliding_attention"],
        "num_attention_heads_per_layer": [4, 6],
    },
    "llama4_text": LLAMA4 | {"num_hidden_layers": 2, "layer_types": None, "moe_layers": None},
    "phimoe": {"attention_bias": True, "lm_head_bias": True},
}
# Sizes that must agree with others.
_SIZES = {
    "dory": {"n_input_layers": 1, "n_recurrent_layers": 2, "n_output_layers": 1},
    "falcon": {"ffn_hidden_size": None, "num_key_value_heads": None},
    "ernie4_5_vl_moe_text": {"moe_intermediate_size": [32, 16]},
    "gemma3n_text": GEMMA3N,
    "gemma4_text": {"global_head_dim": 32},
    "gemma4_unified": {"vision_config": {"mm_embed_dim": 32, "output_proj_dims": 32}},
    "gpt_bigcode": {"num_key_value_heads": None},
    "qwen4_exp_text": {
        "indexer_n_heads": 2,
        "indexer_kv_heads": 1,
        "indexer_head_dim": 16,
        "indexer_budget": 16,
        "indexer_compress_ratio": 4,
    },
}
# M-RoPE's sections must add up to half of what is rotated.
_MROPE = {
    model_type: {
        "rope_parameters": {"rope_type": "default", "rope_theta": 500.0, "mrope_section": sections} | others
    }
    for model_type, sections, others in (
        *((each, [4, 2, 2], {}) for each in ("qwen2_vl_text", "qwen2_5_omni_text", "qwen3_omni_moe_text")),
        *(
            (each, [4, 2, 2], {})
            for each in ("glm4v_text", "glm_ocr_text", "paddleocr_vl_text", "cosmos3_edge_text")
        ),
        ("ernie4_5_vl_moe_text", [3, 3, 2], {}),
        ("glm4v_moe_text", [2, 1, 1], {"partial_rotary_factor": 0.5}),
    )
}
_TABLES = _FOR_VLLM, _FEATURES, _SIZES, _MROPE
PECULIAR = {
    model_type: {key: value for each in _TABLES for key, value in each.get(model_type, {}).items()}
    for model_type in set().union(*_TABLES)
}


class Difference(NamedTuple):
    cause: str
    settings: dict  # With which transformers must match, for the cause to be given.
    factor: float = 1.0  # On its logits, too.


_INCLUSIVE_WINDOW = Difference(
    "vLLM's window is one token wider than transformers', on purpose, to follow the model's training. "
    "With that window they match.",
    {"sliding_window": WINDOW + 1},
)
_SCALED_LOGITS = "vLLM scales the logits as the language model's own class does, and transformers does not."
KNOWN_DIFFERENCES = {
    **dict.fromkeys(("cohere2", "cohere2_moe"), _INCLUSIVE_WINDOW),
    **dict.fromkeys(("granite_speech", "granite_speech_plus"), Difference(_SCALED_LOGITS, {}, 1 / SCALE)),
    "cohere2_vision": Difference(f"As Cohere2. And {_SCALED_LOGITS}", _INCLUSIVE_WINDOW.settings, 0.0625),
}
