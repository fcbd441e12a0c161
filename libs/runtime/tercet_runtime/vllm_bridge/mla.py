"""Multi-head latent attention (MLA) in its absorbed form: the cache holds latents, not keys and values.

A head's key projection is applied to its query instead, and its value projection to the attended latent.
Prefill takes the same path as decode, so a row's bits do not depend on how its prompt was chunked.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import torch
from torchax.interop import jax_view, torch_view
from vllm.model_executor.layers.attention import MLAAttention

from tercet_runtime.vllm_bridge.kv_cache_scales import CacheScales
from tercet_runtime.vllm_bridge.trace_context import current_trace

# Takes queries [T, H, D] and new entries [T, D], and returns the attended latents.
type Attend = Callable[[jax.Array, jax.Array], jax.Array]


def latent_attention(projection: str, layer: MLAAttention, *inputs: torch.Tensor, **_: Any) -> torch.Tensor:
    """Run in place of `MLAAttention.forward`. `projection` is the name of its `kv_b_proj`."""
    return absorbed(functools.partial(_attend_to_all, layer), projection, layer, *inputs)


def absorbed(
    attend: Attend,
    projection: str,
    layer: torch.nn.Module,
    query: torch.Tensor,
    latent: torch.Tensor,
    rotary_key: torch.Tensor,
) -> torch.Tensor:
    """Put the two halves of the matrix named `projection` around `attend`."""
    trace = current_trace.get()
    platform, (to_latent, to_values) = trace.platform, trace.matrices[projection]
    plain, rotary = jnp.split(jax_view(query), [layer.qk_nope_head_dim], axis=-1)
    q = jnp.concatenate([platform.matmul_by_head(plain, to_latent, trace.num_rows), rotary], axis=-1)
    entries = jnp.concatenate([jax_view(latent), jax_view(rotary_key).reshape(trace.bucket, -1)], axis=-1)
    scales = CacheScales(layer, is_latent=True)
    attended = scales.restore(attend(*scales.apply(q, entries)))
    return torch_view(platform.matmul_by_head(attended, to_values, trace.num_rows).reshape(trace.bucket, -1))


def _attend_to_all(layer: MLAAttention, q: jax.Array, entries: jax.Array) -> jax.Array:
    trace, index = current_trace.get(), layer.impl.cache_index
    attended, trace.cache[index] = trace.platform.latent_attention(
        q,
        entries,
        trace.cache[index],
        trace.layouts[index],
        scale=layer.impl.scale,
        latent_dim=layer.kv_lora_rank,
    )
    trace.attended.add(index)
    return attended
