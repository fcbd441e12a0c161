"""Makes any architecture's default config tiny, and keeps what is peculiar to it."""

from tests.support.checkpoints import TINY
from tests.support.families import FAMILIES, WINDOW

_LATENT = {
    "q_lora_rank": 48,
    "kv_lora_rank": 32,
    "qk_nope_head_dim": 16,
    "qk_rope_head_dim": 8,
    "v_head_dim": 16,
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
    "n_group": 2,
    "topk_group": 1,
    "word_embed_proj_dim": 64,
    "rotary_dim": 8,
}
# Where a default is None, transformers derives a value and the published config.json states one.
_ALWAYS_STATED = ("num_key_value_heads", "head_dim", "num_experts_per_tok", "n_group", "topk_group")
_ROUTED_AS_DEEPSEEK = {"scoring_func": "sigmoid", "topk_method": "noaux_tc"}
_PECULIAR = {}


def tiny_settings(model_type):
    """For `tiny_checkpoint`."""
    from transformers import AutoConfig

    if model_type in FAMILIES:
        return FAMILIES[model_type]
    default = AutoConfig.for_model(model_type)
    stated = default.to_dict()
    sizes = _SIZES | (
        _LATENT | {"num_key_value_heads": 4, "head_dim": None} if "kv_lora_rank" in stated else {}
    )
    settings = dict.fromkeys(TINY)
    for alias, size in sizes.items():
        name = default.attribute_map.get(alias, alias)
        if stated.get(name) is not None or (name in stated and name in _ALWAYS_STATED):
            settings[name] = size
    if stated.get("sliding_window"):
        settings["sliding_window"] = WINDOW
    if set(stated.get("layer_types") or ()) == {"sliding_attention", "full_attention"}:
        settings["layer_types"] = ["sliding_attention", "full_attention"]
    return settings | _PECULIAR.get(model_type, {})
