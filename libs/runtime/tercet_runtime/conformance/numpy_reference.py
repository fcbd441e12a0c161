"""Attention and a Llama in NumPy, over a whole sequence, with no cache."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from tercet_runtime.conformance.tolerances import Array


def attention(
    q: Array,
    k: Array,
    v: Array,
    scale: float,
    window: int | None = None,
    soft_cap: float | None = None,
    sinks: Array | None = None,
    key_ends: Array | None = None,
    is_causal: bool = True,
) -> Array:
    """Compute attention from q [T, H, D] over k and v [T, Hkv, D]. `key_ends` relax a causal mask."""
    ages = np.arange(len(q))[:, None] - np.arange(len(q))
    is_later = ages < 0 if key_ends is None else (ages < 0) & (np.arange(len(q)) >= key_ends[:, None])
    is_later = is_later if is_causal else -ages >= (window or len(q))
    is_hidden = is_later | (ages >= (window or len(q)))

    def attend(head: int) -> Array:
        own_q, own_k, own_v = (x[:, head * x.shape[1] // q.shape[1]].astype(np.float64) for x in (q, k, v))
        scores = own_q @ own_k.T * scale
        scores = np.where(is_hidden, -np.inf, soft_cap * np.tanh(scores / soft_cap) if soft_cap else scores)
        peak, sink = scores.max(-1, keepdims=True), -np.inf if sinks is None else float(sinks[head])
        weights = np.exp(scores - peak)
        return weights @ own_v / (weights.sum(-1, keepdims=True) + np.exp(sink - peak))

    return np.stack([attend(head) for head in range(q.shape[1])], axis=1)


def llama_logits(
    config: Mapping[str, Any], tensors: Mapping[str, Array], token_ids: Array, cache_dtype: np.dtype[Any]
) -> Array:
    weights = {name.removesuffix(".weight"): tensor.astype(np.float64) for name, tensor in tensors.items()}
    size = config["head_dim"]
    angles = np.arange(len(token_ids))[:, None, None] * config["rope_theta"] ** (
        -np.arange(0, size, 2) / size
    )

    def norm(x: Array, name: str) -> Array:
        return x / np.sqrt(np.square(x).mean(-1, keepdims=True) + config["rms_norm_eps"]) * weights[name]

    def rotate(x: Array) -> Array:
        turned = (x[..., : size // 2] + 1j * x[..., size // 2 :]) * np.exp(1j * angles)
        return np.concatenate([turned.real, turned.imag], -1)

    x = weights["model.embed_tokens"][token_ids]
    for index in range(config["num_hidden_layers"]):
        layer = f"model.layers.{index}"
        normed = norm(x, f"{layer}.input_layernorm")
        q, k, v = (
            (normed @ weights[f"{layer}.self_attn.{part}_proj"].T).reshape(len(x), -1, size) for part in "qkv"
        )
        attended = attention(
            rotate(q), rotate(k).astype(cache_dtype), v.astype(cache_dtype), size**-0.5
        ).reshape(len(x), -1)
        x = x + attended @ weights[f"{layer}.self_attn.o_proj"].T
        normed = norm(x, f"{layer}.post_attention_layernorm")
        gate, up = (normed @ weights[f"{layer}.mlp.{part}_proj"].T for part in ("gate", "up"))
        x = x + gate / (1 + np.exp(-gate)) * up @ weights[f"{layer}.mlp.down_proj"].T
    return norm(x, "model.norm") @ weights["lm_head"].T
