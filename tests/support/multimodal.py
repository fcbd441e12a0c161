"""Tiny multimodal checkpoints, laid out as their families are on the hub."""

import json
import re

# By every name that towers' configs have for each size.
_TOWER_SIZES = {
    **dict.fromkeys(("num_hidden_layers", "depth", "num_layers", "encoder_layers", "layers"), 1),
    **dict.fromkeys(("hidden_size", "embed_dim", "d_model", "mm_embed_dim", "output_proj_dims"), 32),
    **dict.fromkeys(("intermediate_size", "encoder_ffn_dim", "vision_output_dim"), 32),
    **dict.fromkeys(("projector_input_dim", "projector_output_dim", "projection_dim"), 32),
    **dict.fromkeys(("num_attention_heads", "num_heads", "num_key_value_heads"), 2),
    **dict.fromkeys(("encoder_attention_heads",), 2),
    **dict.fromkeys(("head_dim", "global_head_dim", "position_embedding_size"), 16),
    **dict.fromkeys(("out_hidden_size", "output_dim", "text_hidden_size"), 64),
    **dict.fromkeys(("deepstack_visual_indexes", "fullatt_block_indexes"), (0,)),
}


def tiny_towers(model_type):
    """The settings of each tower. Text never passes through one, so they need not fit each other."""
    from transformers import AutoConfig

    default = AutoConfig.for_model(model_type)
    towers = {name: getattr(default, name) for name in default.sub_configs if name != "text_config"}
    return {name: _shrunk(tower.to_dict()) for name, tower in towers.items() if tower}


def _shrunk(stated):
    sizes = {name: size for name, size in _TOWER_SIZES.items() if stated.get(name) is not None}
    settings = stated | json.loads(json.dumps(sizes))
    return {name: value for name, value in settings.items() if name != "layer_types"}


def as_published(folder, model_type):
    """Undoes what today's `save_pretrained` writes otherwise than the family's own checkpoints have it."""
    if rewrite := _REWRITES.get(model_type):
        path = folder / "config.json"
        config = json.loads(path.read_text())
        rewrite(folder, config)
        path.write_text(json.dumps(config))


def _flatten_config(folder, config):
    text = config.pop("text_config")
    rope = text.pop("rope_parameters")
    scaling = {"type": "mrope", "mrope_section": rope["mrope_section"]}
    config |= text | config | {"rope_theta": rope["rope_theta"], "rope_scaling": scaling}


def rewrite_tensors(folder, rewrite):
    from safetensors.torch import load_file, save_file

    path = folder / "model.safetensors"
    pairs = (rewrite(name, tensor.clone()) for name, tensor in load_file(path).items())
    save_file({name: tensor.contiguous() for name, tensor in pairs}, path, {"format": "pt"})


def _transpose_experts(folder, config):
    rewrite_tensors(folder, lambda name, tensor: (name, tensor.mT if ".experts." in name else tensor))


def _name_own_code(folder, config):
    rewrite_tensors(folder, lambda name, tensor: (name.replace(".model.blocks.", ".model.layers."), tensor))
    config["architectures"] = ["KimiK25ForConditionalGeneration"]
    config["auto_map"] = {"AutoConfig": "configuration_kimi_k25.KimiK25Config"}
    config["text_config"] |= {"model_type": "kimi_k2", "architectures": ["DeepseekV3ForCausalLM"]}


def _rename_dense_mlp(folder, config):
    dense = re.compile(r"block_sparse_moe(?=\.\w+_proj)")
    rewrite_tensors(folder, lambda name, tensor: (dense.sub("mlp", name), tensor))


def _split_convolutions(folder, config):
    """`save_pretrained` cuts them in thirds, though values are wider than queries and keys."""
    import torch
    from safetensors.torch import load_file, save_file

    tensors = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
    keys = config["linear_num_key_heads"] * config["linear_key_head_dim"]
    for first in [name for name in tensors if "q_conv1d" in name]:
        names = [first.replace("q_conv1d", f"{part}_conv1d") for part in "qkv"]
        parts = torch.cat([tensors[name] for name in names]).tensor_split([keys, 2 * keys])
        tensors |= {name: part.clone() for name, part in zip(names, parts, strict=True)}
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})


def _stack_experts(folder, config):
    """All of a layer's experts are in two tensors, and the checkpoint also has an MTP layer's."""
    import torch
    from safetensors.torch import load_file, save_file

    tensors = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
    numbers = range(config["text_config"]["num_experts"])
    for experts in {name.partition(".experts.")[0] + ".experts" for name in tensors if ".experts." in name}:
        gate, up, down = (
            torch.stack([tensors.pop(f"{experts}.{number}.{part}_proj.weight") for number in numbers])
            for part in ("gate", "up", "down")
        )
        tensors |= {f"{experts}.gate_up_proj": torch.cat([gate, up], 1), f"{experts}.down_proj": down}
    save_file(tensors | {"mtp.norm.weight": torch.ones(64)}, folder / "model.safetensors", {"format": "pt"})


def _nest_sparse_settings(folder, config):
    text = config["text_config"]
    text["moe_layer_freq"] = [int(each == "sparse") for each in text.pop("mlp_layer_types")]
    text["hidden_act"] = "swigluoai"
    text["sparse_attention_config"] = {
        "sparse_attention_freq": [int(each == "minimax_m3_sparse") for each in text.pop("layer_types")],
        "sparse_num_index_heads": text.pop("index_n_heads"),
        "sparse_index_dim": text.pop("index_head_dim"),
        "sparse_block_size": text.pop("index_block_size"),
        "sparse_topk_blocks": text.pop("index_topk_blocks"),
        "sparse_local_block": text.pop("index_local_blocks"),
        "sparse_init_block": 0,
        "sparse_score_type": "max",
    }


def _as_deepseeks_own(folder, config):
    """The names of its own code, with a tensor of its MTP layer, and a ratio for each layer."""
    import torch
    from safetensors.torch import load_file, save_file

    def rename(name):
        name = name.removeprefix("model.").replace("embed_tokens", "embed").replace("hc_head.hc_", "hc_head_")
        return name.replace(".attn.norm.", ".attn.kv_norm.")

    tensors = {rename(name): each.clone() for name, each in load_file(folder / "model.safetensors").items()}
    save_file(tensors | {"mtp.0.norm.weight": torch.ones(64)}, folder / "model.safetensors", {"format": "pt"})
    ratios = {"sliding_attention": 0, "compressed_sparse_attention": 4, "heavily_compressed_attention": 128}
    config["compress_ratios"] = [*map(ratios.get, config.pop("layer_types")), 0]
    if config["compress_rates"].items() <= ratios.items():
        del config["compress_rates"]
    config["num_hash_layers"] = config.pop("mlp_layer_types").count("hash_moe")
    yarn = config.pop("rope_parameters")["compress"]
    if yarn["rope_type"] == "yarn":
        sizes = {key: yarn[key] for key in ("factor", "original_max_position_embeddings")}
        config["rope_scaling"] = {"type": "yarn"} | sizes
    del config["partial_rotary_factor"]


_REWRITES = {
    "qwen3_5_moe": _stack_experts,
    "deepseek_v4": _as_deepseeks_own,
    "minimax_m3_vl": _nest_sparse_settings,
    "olmo_hybrid": _split_convolutions,
    "kimi_linear": _rename_dense_mlp,
    "qwen2_5_vl": _flatten_config,
    "qwen3_vl_moe": _transpose_experts,
    "kimi_k25": _name_own_code,
}
