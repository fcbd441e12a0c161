"""Makes any architecture's default config tiny, and keeps what is peculiar to it."""

import re

from tests.support.checkpoints import TINY
from tests.support.families import SETTINGS, WINDOW
from tests.survey.peculiarities import PECULIAR, SCALE

_LATENT = {
    "q_lora_rank": 48,
    "kv_lora_rank": 32,
    "qk_nope_head_dim": 16,
    "qk_rope_head_dim": 8,
    "v_head_dim": 16,
    "num_key_value_heads": 4,
    "head_dim": None,
}
# By every name that configs have for each size.
_SIZES = {
    **TINY,
    **dict.fromkeys(("ffn_dim", "ffn_hidden_size", "n_inner", "intermediate_size_mlp"), 96),
    **dict.fromkeys(("dense_intermediate_size", "prefix_dense_intermediate_size"), 96),
    **dict.fromkeys(("num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts"), 8),
    **dict.fromkeys(("num_experts_per_tok", "moe_topk", "moe_k"), 2),
    **dict.fromkeys(
        ("moe_intermediate_size", "shared_expert_intermediate_size", "shared_intermediate_size"), 32
    ),
    **dict.fromkeys(("first_k_dense_replace", "num_dense_layers"), 1),
    "sliding_window": WINDOW,
    "n_group": 2,
    "topk_group": 1,
    "word_embed_proj_dim": 64,
    "rotary_dim": 8,
    "vocab_size_per_layer_input": TINY["vocab_size"],
    "hidden_size_per_layer_input": 16,
}
# Where a default is None, transformers derives a value that may not be tiny, or fails.
_ALWAYS_STATED = ("num_key_value_heads", "head_dim", "num_experts_per_tok", "n_group", "topk_group")
_MAX_LAYERS = 6


def tiny_settings(architecture):
    """For `tiny_checkpoint`."""
    from transformers import AutoConfig

    model_type = architecture.model_type
    default = AutoConfig.for_model(model_type)
    if not architecture.is_multimodal:
        return _text_settings(model_type, default)
    if model_type in SETTINGS:
        return SETTINGS[model_type]
    text = default.get_text_config()
    nested = _text_settings(text.model_type, text) | {"model_type": text.model_type}
    padding = {"pad_token_id": 0} if vars(default).get("pad_token_id") else {}
    return {"text_config": nested} | padding | PECULIAR.get(model_type, {})


def _text_settings(model_type, default):
    if model_type in SETTINGS:
        return SETTINGS[model_type]
    stated = default.to_dict()
    settings = dict.fromkeys(TINY)
    for alias, size in (_SIZES | (_LATENT if stated.get("kv_lora_rank") else {})).items():
        name = default.attribute_map.get(alias, alias)
        if stated.get(name) is not None or (name in stated and name in _ALWAYS_STATED):
            settings[name] = size
    scales = {
        name: SCALE
        for name, value in stated.items()
        if isinstance(value, float) and value == 1 and re.search("scal|multiplier", name)
    }
    return settings | scales | _first_layers(default) | PECULIAR.get(model_type, {})


def _first_layers(default):
    """As few as have every kind of layer."""
    by_layer = {
        name: values
        for name, values in vars(default).items()
        if isinstance(values, list) and len(values) == default.num_hidden_layers and name not in _SIZES
    }
    firsts = (values.index(value) for values in by_layer.values() for value in values)
    depth = min(max([1, *firsts]) + 1, _MAX_LAYERS)
    name = default.attribute_map.get("num_hidden_layers", "num_hidden_layers")
    return {name: depth} | {name: values[:depth] for name, values in by_layer.items()}
