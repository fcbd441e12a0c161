"""Tiny DeepSeek-V3 checkpoints with an MTP layer in the published layout, and a plain PyTorch evaluation."""

import numpy as np
import torch
from safetensors.torch import load_file
from transformers import AutoConfig, AutoModelForCausalLM
from transformers.models.deepseek_v3.modeling_deepseek_v3 import DeepseekV3RotaryEmbedding

from tests.support.checkpoints import TINY, edit_config, edit_tensors, tiny_checkpoint
from tests.support.families import FAMILIES
from tests.support.tiny_tokenizers import write_folder

VOCAB_SIZE, HIDDEN_SIZE, NUM_LAYERS = 400, TINY["hidden_size"], TINY["num_hidden_layers"]
LAYER = f"model.layers.{NUM_LAYERS}."

_SETTINGS = FAMILIES["deepseek_v3"] | {"vocab_size": VOCAB_SIZE}
_HALF = HIDDEN_SIZE // 2
_LOGIT_SCALE = 4  # Enough confidence for several drafts.


def tiny_mtp_checkpoint(folder):
    """All random. The layer's embedding and LM head differ from the model's, so that a mix-up shows."""
    tiny_checkpoint(folder, "deepseek_v3", **_SETTINGS, num_hidden_layers=NUM_LAYERS + 1)
    edit_config(folder, num_hidden_layers=NUM_LAYERS, num_nextn_predict_layers=1)
    shapes = {
        "embed_tokens": (VOCAB_SIZE, HIDDEN_SIZE),
        "enorm": (HIDDEN_SIZE,),
        "hnorm": (HIDDEN_SIZE,),
        "eh_proj": (HIDDEN_SIZE, 2 * HIDDEN_SIZE),
        "shared_head.norm": (HIDDEN_SIZE,),
        "shared_head.head": (VOCAB_SIZE, HIDDEN_SIZE),
    }
    generator = torch.Generator().manual_seed(1)
    own = {
        f"{LAYER}{name}.weight": torch.normal(float(len(shape) == 1), 0.15, shape, generator=generator)
        for name, shape in shapes.items()
    }
    own[f"{LAYER}shared_head.head.weight"] *= _LOGIT_SCALE
    edit_tensors(folder, {name: tensor.bfloat16() for name, tensor in own.items()})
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
    """The MTP layer around transformers' own decoder layer, in float32 and with no cache."""

    target_token_ids = np.arange(VOCAB_SIZE)

    def __init__(self, folder):
        longer = AutoModelForCausalLM.from_pretrained(
            folder, dtype=torch.float32, attn_implementation="eager", num_hidden_layers=NUM_LAYERS + 1
        ).requires_grad_(False)
        self._block, self._rotary = longer.model.layers[NUM_LAYERS], longer.model.rotary_emb
        self._eps = longer.config.rms_norm_eps
        self._weights = {
            name.removeprefix(LAYER).removesuffix(".weight"): tensor.float()
            for name, tensor in load_file(folder / "model.safetensors").items()
            if name.startswith(LAYER)
        }

    def logits(self, target_states, next_token_ids):
        """After the last token. Tokens beyond the target's states are drafts, and take the layer's own."""
        states = torch.tensor(target_states, dtype=torch.float32)
        embedded = self._weights["embed_tokens"][list(next_token_ids)]
        while True:
            output = self._layer(embedded[: len(states)], states)[-1]
            if len(states) == len(embedded):
                return (self._weights["shared_head.head"] @ output).numpy()
            states = torch.cat([states, output[None]])

    def _layer(self, embedded, states):
        joined = torch.cat([self._norm("enorm", embedded), self._norm("hnorm", states)], dim=1)
        x = (joined @ self._weights["eh_proj"].T)[None]
        mask = torch.full((len(states), len(states)), -torch.inf).triu(1)[None, None]
        angles = self._rotary(x, torch.arange(len(states))[None])
        return self._norm("shared_head.norm", self._block(x, mask, position_embeddings=angles)[0])

    def _norm(self, name, x):
        return torch.nn.functional.rms_norm(x, x.shape[-1:], self._weights[name], self._eps)
