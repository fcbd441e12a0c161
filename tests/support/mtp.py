"""Tiny checkpoints with an MTP layer in its family's published layout, and the same layer in transformers.

An MTP layer joins a token and a hidden state, and gives them to a decoder layer, a norm and an LM head. Those
last three are a model of one layer, which is saved beside the checkpoint as the reference.
"""

from typing import NamedTuple

import numpy as np
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig
from transformers.models.deepseek_v3.modeling_deepseek_v3 import DeepseekV3RotaryEmbedding

from tests.support.checkpoints import TINY, auto_class, edit_tensors, tiny_checkpoint
from tests.support.families import SETTINGS
from tests.support.tiny_tokenizers import write_folder

VOCAB_SIZE, HIDDEN_SIZE, NUM_LAYERS = 400, TINY["hidden_size"], TINY["num_hidden_layers"]
LAYER = f"model.layers.{NUM_LAYERS}."

_HALF = HIDDEN_SIZE // 2
_LOGIT_SCALE = 4  # Enough confidence for several drafts.
_REFERENCE = "reference"


class Layout(NamedTuple):
    one_layer: dict  # The settings of a model that has only the MTP layer's kind of decoder layer.
    names: dict  # For the beginning of each name in that model, and for the joining layers, the checkpoint's.
    config: dict


def _under(prefix, **names):
    parts = {"model.layers.0.": "", "enorm.": "enorm.", "hnorm.": "hnorm.", "eh_proj.": "eh_proj."}
    return {own: prefix + name for own, name in (parts | names).items()}


_COUNTED = {"num_nextn_predict_layers": 1}
_HEAD_NORM = {"model.norm.": "shared_head.norm."}
_SHARING = _under(LAYER, **_HEAD_NORM)
_OWN_VOCABULARY = {"model.embed_tokens.": f"{LAYER}embed_tokens.", "lm_head.": f"{LAYER}shared_head.head."}
_SPARSE_MLP = {"first_k_dense_replace": 0}
_QWEN = {
    "model.layers.0.": "mtp.layers.0.",
    "model.norm.": "mtp.norm.",
    "enorm.": "mtp.pre_fc_norm_embedding.",
    "hnorm.": "mtp.pre_fc_norm_hidden.",
    "eh_proj.": "mtp.fc.",
}
_ATTENDING = {"layer_types": ["full_attention"]}
_MIMO = "model.mtp.layers.0."
LAYOUTS = {
    "deepseek_v3": Layout(_SPARSE_MLP, _SHARING | _OWN_VOCABULARY, _COUNTED),
    "qwen3_5": Layout(_ATTENDING, _QWEN, {"mtp_num_hidden_layers": 1}),
    "qwen3_5_moe": Layout(_ATTENDING, _QWEN, {"mtp_num_hidden_layers": 1}),
    "qwen3_next": Layout(_ATTENDING, _QWEN, {}),
    "deepseek_v32": Layout(_SPARSE_MLP, _SHARING | _OWN_VOCABULARY, _COUNTED),
    "glm_moe_dsa": Layout(
        _SPARSE_MLP | {"indexer_types": ["full"]}, _under("model.layers.3.", **_HEAD_NORM), _COUNTED
    ),
    "glm4_moe": Layout(_SPARSE_MLP, _SHARING, _COUNTED),
    "glm4_moe_lite": Layout(
        _SPARSE_MLP | {"mlp_layer_types": ["sparse"]}, _SHARING | _OWN_VOCABULARY, _COUNTED
    ),
    "hy_v3": Layout(
        {"mlp_layer_types": ["sparse"]}, _under(LAYER, **{"model.norm.": "final_layernorm."}), _COUNTED
    ),
    "mimo_v2_flash": Layout(
        {"layer_types": ["sliding_attention"], "mlp_layer_types": ["dense"]},
        {"model.layers.0.post_attention_layernorm.": f"{_MIMO}pre_mlp_layernorm."}
        | _under(_MIMO, **{"model.norm.": "final_layernorm."}),
        {},
    ),
    "nemotron_h": Layout(
        {"num_hidden_layers": None, "hybrid_override_pattern": "*E"},
        _under("mtp.layers.0.")
        | {"backbone.layers.": "mtp.layers.", "backbone.norm_f.": "mtp.layers.1.final_layernorm."},
        _COUNTED,
    ),
    # Its MTP layer rotates even without a window, and transformers' layers only with one: here, a wide one.
    "exaone_moe": Layout(
        {"layer_types": ["sliding_attention"], "sliding_window": 4096, "mlp_layer_types": ["dense"]},
        _QWEN,
        _COUNTED | {"mtp_layer_types": ["full_attention"]},
    ),
}
_GLM_EXPERTS = {"n_routed_experts": 8, "num_experts_per_tok": 3, "moe_intermediate_size": 32}
_EXAONE = {"num_experts": 8, "num_experts_per_tok": 3, "moe_intermediate_size": 32, "sliding_window": 8}
_SETTINGS = SETTINGS | {
    "glm4_moe": _GLM_EXPERTS,
    "glm4_moe_lite": SETTINGS["deepseek_v3"],
    "exaone_moe": _EXAONE | {"layer_types": ["sliding_attention", "full_attention"]},
}
_SHARED = ("embed_tokens.weight", "embeddings.weight", "lm_head.weight")


def _with(family, **changes):
    settings = _SETTINGS[family]
    if "text_config" in settings:
        return settings | {"text_config": settings["text_config"] | changes}
    return settings | changes


def _text_tensors(folder):
    tensors = load_file(folder / "model.safetensors")
    return {name.replace("language_model.", ""): tensor for name, tensor in tensors.items()}


def tiny_mtp_checkpoint(folder, family="deepseek_v3"):
    """All random. Where the layer has its own embedding and LM head, they differ, so that a mix-up shows."""
    layout, reference = LAYOUTS[family], folder / _REFERENCE
    tiny_checkpoint(folder, family, **_with(family, vocab_size=VOCAB_SIZE, **layout.config))
    one_layer = _with(family, vocab_size=VOCAB_SIZE, **{"num_hidden_layers": 1} | layout.one_layer)
    layer = _text_tensors(tiny_checkpoint(reference, family, seed=1, **one_layer))
    if "lm_head." in layout.names:
        layer["lm_head.weight"] *= _LOGIT_SCALE
        edit_tensors(reference, {"lm_head.weight": layer["lm_head.weight"]})
    else:
        stored = load_file(folder / "model.safetensors")
        shared = [name for name in stored if name.endswith(_SHARED)]
        edit_tensors(reference, {name: stored[name].clone() for name in shared})
    generator = torch.Generator().manual_seed(1)
    shapes = {"enorm": (HIDDEN_SIZE,), "hnorm": (HIDDEN_SIZE,), "eh_proj": (HIDDEN_SIZE, 2 * HIDDEN_SIZE)}
    joining = {
        f"{name}.weight": torch.normal(float(len(shape) == 1), 0.15, shape, generator=generator).bfloat16()
        for name, shape in shapes.items()
    }
    save_file(joining, reference / "joining")
    renamed = {
        layout.names[start] + name.removeprefix(start): tensor.clone()
        for name, tensor in (layer | joining).items()
        if (start := next(filter(name.startswith, layout.names), None))
    }
    edit_tensors(folder, renamed)
    write_folder(folder)
    return folder


def agreeing_checkpoint(folder):
    """A model whose next token follows mostly from the last two, and an MTP layer built to predict it.

    A token's code fills the first half of a state, and the first attention layer copies the code before it
    into the second. The MTP layer has the older code only from the state that it is given. The final norms
    flip signs, so a state from before them is useless. The other layers are random and faint, in the model
    and in the MTP layer, so some drafts are wrong.
    """
    tensors = load_file(tiny_mtp_checkpoint(folder) / "model.safetensors")
    faint = {
        name: each / 32
        for name, each in tensors.items()
        if name.endswith(("o_proj.weight", "down_proj.weight"))
    }
    signs = (
        2.0 * torch.randint(2, (VOCAB_SIZE + 1, HIDDEN_SIZE), generator=torch.Generator().manual_seed(2)) - 1
    )
    embedding, flips = signs[:-1], signs[-1]
    embedding[:, 0], embedding[:, _HALF:] = 1, 0
    join = torch.zeros(HIDDEN_SIZE, 2 * HIDDEN_SIZE)
    join[:_HALF, :_HALF] = torch.eye(_HALF) / 2**0.5  # `enorm` has scaled up a row that is half zeros.
    join[_HALF:, HIDDEN_SIZE : HIDDEN_SIZE + _HALF] = torch.eye(_HALF)
    lm_head = tensors[f"{LAYER}shared_head.head.weight"]
    built = {
        "model.embed_tokens": embedding,
        "model.norm": flips,
        "lm_head": lm_head,
        f"{LAYER}embed_tokens": embedding,
        f"{LAYER}enorm": torch.ones(HIDDEN_SIZE),
        f"{LAYER}hnorm": flips,
        f"{LAYER}eh_proj": join,
        f"{LAYER}shared_head.norm": flips,
        "model.layers.0.input_layernorm": torch.ones(HIDDEN_SIZE),
    } | {f"model.layers.0.self_attn.{name}": each for name, each in _copying_attention(folder).items()}
    edit_tensors(folder, faint | {f"{name}.weight": each.bfloat16().clone() for name, each in built.items()})
    return folder


def _copying_attention(folder):
    """Every head attends one position back, by rotation alone: a code's first value is always 1."""
    config = AutoConfig.from_pretrained(folder)
    heads, plain, latent = config.num_attention_heads, config.qk_nope_head_dim, config.kv_lora_rank
    assert latent == _HALF
    one_back = torch.exp(-1j * DeepseekV3RotaryEmbedding(config).inv_freq)
    queries = torch.zeros(heads, plain + config.qk_rope_head_dim, config.q_lora_rank)
    queries[:, plain:, 0] = 100 * torch.view_as_real(one_back).flatten()
    constant = torch.zeros(config.q_lora_rank, HIDDEN_SIZE)
    constant[0, 0] = 1
    latent_and_key = torch.zeros(latent + config.qk_rope_head_dim, HIDDEN_SIZE)
    latent_and_key[:latent, :latent] = torch.eye(latent)
    latent_and_key[latent::2, 0] = 1
    values = torch.eye(heads * config.v_head_dim, latent)
    keys_and_values = torch.cat([torch.zeros(heads, plain, latent), values.view(heads, -1, latent)], dim=1)
    return {
        "q_a_proj": constant,
        "q_a_layernorm": torch.ones(config.q_lora_rank),
        "q_b_proj": queries.flatten(0, 1),
        "kv_a_proj_with_mqa": latent_and_key,
        "kv_a_layernorm": torch.ones(latent),
        "kv_b_proj": keys_and_values.flatten(0, 1),
        "o_proj": torch.cat([torch.zeros_like(values.T), values.T]),
    }


class ReferenceMtp:
    """The MTP layer of a `tiny_mtp_checkpoint`, in float32 and with no cache."""

    target_token_ids = np.arange(VOCAB_SIZE)

    def __init__(self, folder):
        folder /= _REFERENCE
        self._model = (
            auto_class(AutoConfig.from_pretrained(folder))
            .from_pretrained(folder, dtype=torch.float32, attn_implementation="eager")
            .requires_grad_(False)
        )
        self._decoder = self._model.get_decoder()
        self._joining = {name: tensor.float() for name, tensor in load_file(folder / "joining").items()}

    def logits(self, target_states, next_token_ids):
        """After the last token. Tokens beyond the target's states are drafts, and take the layer's own."""
        states = torch.tensor(target_states, dtype=torch.float32)
        embedded = self._model.get_input_embeddings()(torch.tensor(list(next_token_ids)))
        while True:
            output = self._layer(embedded[: len(states)], states)[-1]
            if len(states) == len(embedded):
                return self._model.lm_head(output).numpy()
            states = torch.cat([states, output[None]])

    def _layer(self, embedded, states):
        joined = torch.cat([self._norm("enorm", embedded), self._norm("hnorm", states)], dim=1)
        x = joined @ self._joining["eh_proj.weight"].T
        return self._decoder(inputs_embeds=x[None], use_cache=False).last_hidden_state[0]

    def _norm(self, name, x):
        """The family's own kind of norm, with another weight."""
        norm = getattr(self._decoder, "norm", None) or self._decoder.norm_f
        return torch.func.functional_call(norm, {"weight": self._joining[f"{name}.weight"]}, x)
