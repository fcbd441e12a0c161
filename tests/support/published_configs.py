"""The shapes of published models, as their config.json gives them."""

import json

LLAMA_8B = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "dtype": "bfloat16",
    "num_hidden_layers": 32,
    "vocab_size": 128256,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 131072,
    "rope_theta": 500000.0,
    "rope_scaling": {
        "rope_type": "llama3",
        "factor": 8.0,
        "low_freq_factor": 1.0,
        "high_freq_factor": 4.0,
        "original_max_position_embeddings": 8192,
    },
}
LLAMA_70B = LLAMA_8B | {
    "num_hidden_layers": 80,
    "hidden_size": 8192,
    "intermediate_size": 28672,
    "num_attention_heads": 64,
}


def _cut_short(architecture, model_type, vocab, hidden, inner, heads, kv_heads, head_dim=None, **others):
    sizes = {"vocab_size": vocab, "hidden_size": hidden, "intermediate_size": inner, "num_hidden_layers": 2}
    attention = {"num_attention_heads": heads, "num_key_value_heads": kv_heads}
    named = {"architectures": [architecture], "model_type": model_type, "dtype": "bfloat16"}
    context = {"max_position_embeddings": 32768}
    return named | sizes | attention | context | ({"head_dim": head_dim} if head_dim else {}) | others


_BOTH_KINDS = {"layer_types": ["sliding_attention", "full_attention"]}
_DEEPSEEK_ROPE = {
    "type": "yarn",
    "factor": 40,
    "original_max_position_embeddings": 4096,
    "beta_fast": 32,
    "beta_slow": 1,
    "mscale": 1.0,
    "mscale_all_dim": 1.0,
}
# One model of each family, cut to two layers. What is not given, transformers' defaults have as published.
# fmt: off
CUT_SHORT = {
    "Llama-3.1-8B": LLAMA_8B | {"num_hidden_layers": 2},
    "Qwen2.5-7B": _cut_short("Qwen2ForCausalLM", "qwen2", 152064, 3584, 18944, 28, 4),
    "Qwen3-8B": _cut_short("Qwen3ForCausalLM", "qwen3", 151936, 4096, 12288, 32, 8, 128),
    "Mistral-7B-v0.1": _cut_short(
        "MistralForCausalLM", "mistral", 32000, 4096, 14336, 32, 8, sliding_window=4096),
    "Phi-3-mini-4k": _cut_short("Phi3ForCausalLM", "phi3", 32064, 3072, 8192, 32, 32, sliding_window=2047),
    "gemma-2-9b": _cut_short("Gemma2ForCausalLM", "gemma2", 256000, 3584, 14336, 16, 8, 256, **_BOTH_KINDS),
    "gemma-3-1b": _cut_short(
        "Gemma3ForCausalLM", "gemma3_text", 262144, 1152, 6912, 4, 1, 256, sliding_window=512, **_BOTH_KINDS),
    "gpt2": {"architectures": ["GPT2LMHeadModel"], "model_type": "gpt2", "n_layer": 2},
    "Mixtral-8x7B": _cut_short("MixtralForCausalLM", "mixtral", 32000, 4096, 14336, 32, 8),
    "Qwen3-30B-A3B": _cut_short("Qwen3MoeForCausalLM", "qwen3_moe", 151936, 2048, 6144, 32, 4, 128),
    "gpt-oss-20b": _cut_short(
        "GptOssForCausalLM", "gpt_oss", 201088, 2880, 2880, 64, 8, 64, num_local_experts=32),
    "DeepSeek-V3": _cut_short(
        "DeepseekV3ForCausalLM", "deepseek_v3", 129280, 7168, 18432, 128, 128, first_k_dense_replace=1,
        scoring_func="sigmoid", topk_method="noaux_tc", rope_scaling=_DEEPSEEK_ROPE),
}
# fmt: on
DEEPSEEK_V3 = CUT_SHORT["DeepSeek-V3"] | {
    "num_hidden_layers": 61,
    "first_k_dense_replace": 3,
    "max_position_embeddings": 163840,
    "quantization_config": {"quant_method": "fp8", "fmt": "e4m3", "weight_block_size": [128, 128]},
}
QWEN3_5_0_8B = {
    "architectures": ["Qwen3_5ForConditionalGeneration"],
    "model_type": "qwen3_5",
    "tie_word_embeddings": True,
    "text_config": {
        "model_type": "qwen3_5_text",
        "dtype": "bfloat16",
        "num_hidden_layers": 24,
        "layer_types": (["linear_attention"] * 3 + ["full_attention"]) * 6,
        "vocab_size": 248320,
        "hidden_size": 1024,
        "intermediate_size": 3584,
        "num_attention_heads": 8,
        "num_key_value_heads": 2,
        "head_dim": 256,
        "linear_num_key_heads": 16,
        "linear_num_value_heads": 16,
        "linear_key_head_dim": 128,
        "linear_value_head_dim": 128,
        "linear_conv_kernel_dim": 4,
        "max_position_embeddings": 262144,
        "tie_word_embeddings": True,
        "rope_parameters": {
            "rope_type": "default",
            "rope_theta": 10000000,
            "partial_rotary_factor": 0.25,
            "mrope_section": [11, 11, 10],
            "mrope_interleaved": True,
        },
    },
    "vision_config": {
        "depth": 12,
        "hidden_size": 768,
        "intermediate_size": 3072,
        "num_heads": 12,
        "out_hidden_size": 1024,
    },
}
LFM2_350M = {
    "architectures": ["Lfm2ForCausalLM"],
    "model_type": "lfm2",
    "dtype": "bfloat16",
    "num_hidden_layers": 16,
    "full_attn_idxs": [2, 5, 8, 10, 12, 14],
    "vocab_size": 65536,
    "hidden_size": 1024,
    "block_dim": 1024,
    "block_ff_dim": 6656,  # The MLP has two thirds of it, rounded up to 4,608.
    "conv_dim": 1024,
    "conv_L_cache": 3,
    "num_attention_heads": 16,
    "num_key_value_heads": 8,
    "max_position_embeddings": 128000,
    "rope_theta": 1000000.0,
}
_M3_TEXT = {
    "num_hidden_layers": 2,
    "max_position_embeddings": 1048576,
    "partial_rotary_factor": 0.5,
    "moe_layer_freq": [0, 1],
    "sparse_attention_config": {"sparse_attention_freq": [0, 1]},
}
# With sparse attention, and cut to a layer of each kind.
SPARSE_CUT_SHORT = {
    "DeepSeek-V3.2": CUT_SHORT["DeepSeek-V3"]
    | {
        "architectures": ["DeepseekV32ForCausalLM"],
        "model_type": "deepseek_v32",
        "max_position_embeddings": 163840,
    },
    "DeepSeek-V4-Flash": {
        "architectures": ["DeepseekV4ForCausalLM"],
        "model_type": "deepseek_v4",
        "dtype": "bfloat16",
        "num_hidden_layers": 2,
        "num_hash_layers": 1,
        "compress_ratios": [4, 128],
    },
    "MiniMax-M3": {
        "architectures": ["MiniMaxM3SparseForConditionalGeneration"],
        "model_type": "minimax_m3_vl",
        "dtype": "bfloat16",
        "text_config": _M3_TEXT,
        "vision_config": {"num_hidden_layers": 1},
    },
}


def folder_of(config, folder):
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    return folder
