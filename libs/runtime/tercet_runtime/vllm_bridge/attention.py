"""Finds a model's attention layers, and describes their KV caches."""

import functools

import torch
from vllm.model_executor.layers.attention import Attention, EncoderOnlyAttention, MLAAttention

from tercet_common.errors import StartupError
from tercet_kernels import reference
from tercet_platform import Platform
from tercet_runtime.model import AttentionSpec, EncoderSpec
from tercet_runtime.vllm_bridge import patches
from tercet_runtime.vllm_bridge.encoder_attention import encoder_attention
from tercet_runtime.vllm_bridge.errors import refuse_features
from tercet_runtime.vllm_bridge.mla import latent_attention

_OPTION_NAMES = {
    "window": "a sliding window",
    "soft_cap": "a soft cap",
    "sinks": "sinks",
    "alibi_slopes": "ALiBi",
}


def attention_layers(module: torch.nn.Module) -> list[Attention | MLAAttention]:
    """Return the attention layers that have a cache of their own, in the order of their arrays."""
    layers = (layer for layer in module.modules() if isinstance(layer, Attention | MLAAttention))
    return [layer for layer in layers if not cache_owner_name(layer)]


def layers_with_cache_scales(module: torch.nn.Module) -> list[torch.nn.Module]:
    """Return the layers that would apply a checkpoint's scales to an FP8 cache, sparse ones among them."""
    dense = set(attention_layers(module))
    return [
        layer for layer in module.modules() if layer in dense or getattr(layer, "takes_cache_scales", False)
    ]


def cache_owner_name(layer: torch.nn.Module) -> str | None:
    """Return the `layer_name` of the earlier layer whose cache this one attends to, if it has none itself."""
    return getattr(layer, "kv_sharing_target_layer_name", None)


def bind_attention(module: torch.nn.Module, architecture: str, platform: Platform) -> list[AttentionSpec]:
    """Give each attention layer its kernel, and return the specs of those with a cache of their own."""
    names = {each: name for name, each in (*module.named_modules(), *module.named_parameters())}
    owners, sharers = attention_layers(module), list(filter(cache_owner_name, module.modules()))
    for layer in (*owners, *sharers):
        _bind_kernel(layer, architecture, platform)
        _bind_chunks(layer, architecture, platform)
        if sinks := names.get(layer.impl.options.get("sinks")):
            layer.impl.find_sinks = functools.partial(functools.reduce, getattr, sinks.split("."), module)
        if isinstance(layer, MLAAttention):
            patches.replace_forward(layer, functools.partial(latent_attention, names[layer.kv_b_proj]))
    for layer in sharers:
        owner = next(each for each in owners if each.layer_name == cache_owner_name(layer))
        refuse_features(architecture, {"one cache for unlike layers": _spec(layer) != _spec(owner)})
        layer.impl.cache_owner, owner.impl.is_shared = owner, True
    return list(map(_spec, owners))


def _bind_kernel(layer: Attention | MLAAttention, architecture: str, platform: Platform) -> None:
    patches.drop_attention_buffers(layer)
    if isinstance(layer, EncoderOnlyAttention):
        patches.replace_forward(layer, encoder_attention)
        return
    has_own_kernel = type(platform).paged_attention is not Platform.paged_attention
    supported = platform.attention_options if has_own_kernel else _OPTION_NAMES  # The reference takes all.
    if lacking := sorted(layer.impl.options.keys() - supported):
        raise StartupError(
            f"{architecture} uses attention with {_OPTION_NAMES[lacking[0]]}, "
            f"which the {platform.name} platform does not have."
        )
    layer.impl.kernel = platform.paged_attention if has_own_kernel else reference.paged_attention
    if slopes := layer.impl.options.get("alibi_slopes"):  # As a weight, since each tensor shard has its own.
        layer.register_buffer("alibi_slopes", torch.tensor(slopes, dtype=torch.float32))


def _bind_chunks(layer: Attention | MLAAttention, architecture: str, platform: Platform) -> None:
    chunk_size = getattr(layer, "attention_chunk_size", None)
    if not chunk_size or chunk_size >= layer.impl.max_model_len:
        return
    if chunk_size % platform.block_size:
        raise StartupError(
            f"{architecture} attends in chunks of {chunk_size} tokens, and the {platform.name} platform "
            f"needs a multiple of {platform.block_size}."
        )
    layer.impl.chunk_size = chunk_size


def _spec(layer: Attention | MLAAttention) -> AttentionSpec:
    return (EncoderSpec if isinstance(layer, EncoderOnlyAttention) else AttentionSpec)(
        layer.num_heads,
        layer.num_kv_heads,
        layer.head_size,
        window=layer.impl.options.get("window"),
        latent_dim=layer.kv_lora_rank if isinstance(layer, MLAAttention) else None,
        chunk_size=layer.impl.chunk_size,
    )
