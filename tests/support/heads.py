"""Tiny random EAGLE3 heads in the published layouts, and a plain PyTorch evaluation of their files."""

import json
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

from tests.support.checkpoints import TINY

VOCAB_SIZE, HIDDEN_SIZE = TINY["vocab_size"], TINY["hidden_size"]
DRAFT_VOCAB_SIZE = 70
TARGET_LAYERS = 7  # So that EAGLE3's own choice of layers is 2, 3 and 4.

_HEADS, _KV_HEADS, _HEAD_DIM, _INTERMEDIATE_SIZE = 4, 2, 16, 48
_ROPE_THETA, _NORM_EPS = 500.0, 1e-5

LAYER_CONFIG = {
    "model_type": "llama",
    "vocab_size": VOCAB_SIZE,
    "hidden_size": HIDDEN_SIZE,
    "intermediate_size": _INTERMEDIATE_SIZE,
    "num_hidden_layers": 1,
    "num_attention_heads": _HEADS,
    "num_key_value_heads": _KV_HEADS,
    "hidden_act": "silu",
    "max_position_embeddings": 256,
    "rms_norm_eps": _NORM_EPS,
    "rope_theta": _ROPE_THETA,
}
ORIGINAL_CONFIG = LAYER_CONFIG | {"architectures": ["LlamaForCausalLM"], "draft_vocab_size": DRAFT_VOCAB_SIZE}
SPECULATORS_CONFIG = {
    "architectures": ["Eagle3Speculator"],
    "speculators_model_type": "eagle3",
    "speculators_config": {
        "algorithm": "eagle3",
        "default_proposal_method": "greedy",
        "proposal_methods": [{"proposal_type": "greedy", "speculative_tokens": 3}],
        "verifier": {"architectures": ["LlamaForCausalLM"], "name_or_path": "tiny"},
    },
    "draft_vocab_size": DRAFT_VOCAB_SIZE,
    "eagle_aux_hidden_state_layer_ids": [1, 3, 6],
    "norm_before_residual": True,
    "target_hidden_size": None,
    "transformer_layer_config": LAYER_CONFIG | {"head_dim": _HEAD_DIM, "rope_scaling": None},
}
# As the first release of the trainer wrote it. Users keep their heads, so this must never change.
FORMAT_1_CONFIG = {
    "architectures": ["LlamaForCausalLMEagle3"],
    "model_type": "llama",
    "tercet_head_format": 1,
    "dtype": "bfloat16",
    "vocab_size": VOCAB_SIZE,
    "draft_vocab_size": DRAFT_VOCAB_SIZE,
    "num_hidden_layers": 1,
    "hidden_size": HIDDEN_SIZE,
    "intermediate_size": _INTERMEDIATE_SIZE,
    "num_attention_heads": _HEADS,
    "num_key_value_heads": _HEADS,
    "head_dim": _HEAD_DIM,
    "hidden_act": "silu",
    "rms_norm_eps": _NORM_EPS,
    "rope_theta": _ROPE_THETA,
    "max_position_embeddings": 256,
    "tie_word_embeddings": False,
    "eagle_config": {"eagle_aux_hidden_state_layer_ids": [2, 3, 4]},
}

# The configuration, the name of the one layer, and its number of key and value heads.
_LAYOUTS = {
    "original": (ORIGINAL_CONFIG, "midlayer", _KV_HEADS),
    "speculators": (SPECULATORS_CONFIG, "layers.0", _KV_HEADS),
    "format 1": (FORMAT_1_CONFIG, "midlayer", _HEADS),
}


def tiny_head(folder, layout="original", *, logit_scale=1.0):
    """Only in the `speculators` layout has it an embedding of its own. `logit_scale` sets its confidence."""
    config, layer, kv_heads = _LAYOUTS[layout]
    shapes = {
        "fc": (HIDDEN_SIZE, 3 * HIDDEN_SIZE),
        f"{layer}.hidden_norm": (HIDDEN_SIZE,),
        f"{layer}.input_layernorm": (HIDDEN_SIZE,),
        f"{layer}.self_attn.q_proj": (_HEADS * _HEAD_DIM, 2 * HIDDEN_SIZE),
        f"{layer}.self_attn.k_proj": (kv_heads * _HEAD_DIM, 2 * HIDDEN_SIZE),
        f"{layer}.self_attn.v_proj": (kv_heads * _HEAD_DIM, 2 * HIDDEN_SIZE),
        f"{layer}.self_attn.o_proj": (HIDDEN_SIZE, _HEADS * _HEAD_DIM),
        f"{layer}.post_attention_layernorm": (HIDDEN_SIZE,),
        f"{layer}.mlp.gate_proj": (_INTERMEDIATE_SIZE, HIDDEN_SIZE),
        f"{layer}.mlp.up_proj": (_INTERMEDIATE_SIZE, HIDDEN_SIZE),
        f"{layer}.mlp.down_proj": (HIDDEN_SIZE, _INTERMEDIATE_SIZE),
        "norm": (HIDDEN_SIZE,),
        "lm_head": (DRAFT_VOCAB_SIZE, HIDDEN_SIZE),
    }
    if layout == "speculators":
        shapes["embed_tokens"] = (VOCAB_SIZE, HIDDEN_SIZE)
    generator = torch.Generator().manual_seed(1)
    tensors = {
        f"{name}.weight": torch.normal(float(len(shape) == 1), 0.15, shape, generator=generator).bfloat16()
        for name, shape in shapes.items()
    }
    tensors["lm_head.weight"] *= logit_scale
    kept = torch.randperm(VOCAB_SIZE, generator=generator)[:DRAFT_VOCAB_SIZE].sort().values
    tensors["d2t"] = kept - torch.arange(DRAFT_VOCAB_SIZE)
    tensors["t2d"] = torch.isin(torch.arange(VOCAB_SIZE), kept)
    folder = Path(folder)
    folder.mkdir(exist_ok=True)
    save_file(tensors, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(config))
    return folder


class ReferenceHead:
    """EAGLE3 as its paper defines it, in float64 and with no cache."""

    def __init__(self, folder, target_folder):
        tensors = load_file(folder / "model.safetensors")
        self.target_token_ids = (torch.arange(len(tensors["d2t"])) + tensors["d2t"]).numpy()
        shared = load_file(target_folder / "model.safetensors")["model.embed_tokens.weight"]
        tensors.setdefault("embed_tokens.weight", shared)
        self._weights = {
            name.split(".")[-2]: tensor.double() for name, tensor in tensors.items() if "." in name
        }
        config = json.loads((folder / "config.json").read_text())
        self._norm_before_residual = config.get("norm_before_residual", False)

    def logits(self, target_states, next_token_ids):
        """After the last token. Tokens beyond the target's states are drafts, and take the head's own."""
        states = torch.tensor(target_states, dtype=torch.float64) @ self._weights["fc"].T
        embedded = self._weights["embed_tokens"][list(next_token_ids)]
        while True:
            output = self._layer(embedded[: len(states)], states)[-1]
            if len(states) == len(embedded):
                return (self._weights["lm_head"] @ self._norm("norm", output)).numpy()
            states = torch.cat([states, output[None]])

    def _layer(self, embedded, states):
        weights = self._weights
        normed = self._norm("hidden_norm", states)
        joined = torch.cat([self._norm("input_layernorm", embedded), normed], dim=1)
        q, k, v = (
            (joined @ weights[name].T).unflatten(1, (-1, _HEAD_DIM)).transpose(0, 1)
            for name in ("q_proj", "k_proj", "v_proj")
        )
        attended = torch.nn.functional.scaled_dot_product_attention(
            _rotate(q), _rotate(k), v, is_causal=True, enable_gqa=True
        )
        x = normed if self._norm_before_residual else states
        x = x + attended.transpose(0, 1).flatten(1) @ weights["o_proj"].T
        y = self._norm("post_attention_layernorm", x)
        gated = torch.nn.functional.silu(y @ weights["gate_proj"].T) * (y @ weights["up_proj"].T)
        return x + gated @ weights["down_proj"].T

    def _norm(self, name, x):
        return x / (x.square().mean(-1, keepdim=True) + _NORM_EPS).sqrt() * self._weights[name]


def _rotate(x):
    """x is [heads, positions, head_dim], and its two halves are the parts of complex numbers."""
    frequencies = _ROPE_THETA ** (-torch.arange(0, _HEAD_DIM, 2, dtype=torch.float64) / _HEAD_DIM)
    turned = torch.complex(*x.chunk(2, -1)) * torch.exp(1j * torch.arange(x.shape[1])[:, None] * frequencies)
    return torch.cat([turned.real, turned.imag], -1)
