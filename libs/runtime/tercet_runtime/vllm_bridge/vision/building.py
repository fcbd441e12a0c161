"""Readies a vision tower as its model is built, and describes it."""

from typing import Any

import torch
from vllm.config import ModelConfig
from vllm.model_executor.layers.attention import Attention
from vllm.model_executor.layers.conv import ConvLayerBase

from tercet_common.errors import StartupError
from tercet_platform import Platform
from tercet_runtime.vision.tower import Tower
from tercet_runtime.vllm_bridge import patches
from tercet_runtime.vllm_bridge.errors import UnsupportedFeatureError
from tercet_runtime.vllm_bridge.matrices import tower_layers
from tercet_runtime.vllm_bridge.vision.families import family_of
from tercet_runtime.vllm_bridge.vision.layers import patch_embedding

_REMEDY = "--language-model-only serves it without images."


def configure(config: ModelConfig, num_shards: int) -> None:
    """Choose how the tower is built, or refuse it. One that the shards do not divide is whole on each."""
    family = family_of(config)
    is_outside = config.hf_config.image_token_id >= config.get_vocab_size()
    features = family.unsupported_features() | {"an image token outside its vocabulary": is_outside}
    if feature := next(filter(features.get, features), None):
        raise StartupError(f"{UnsupportedFeatureError(config.architecture, feature)} {_REMEDY}")
    vision = family.vision
    heads = getattr(vision, "num_heads", None) or vision.num_attention_heads
    divides = heads % num_shards == vision.intermediate_size % num_shards == 0
    config.multimodal_config.mm_encoder_tp_mode = "weights" if divides else "data"
    config.multimodal_config.mm_device_do_normalize = False  # The processor does it.


def adapt(module: torch.nn.Module, config: ModelConfig) -> None:
    """Call it before the weights are loaded."""
    for tower in map(module.get_submodule, tower_layers(module)):
        for name, layer in list(tower.named_modules()):
            if isinstance(layer, ConvLayerBase) and layer.enable_linear:
                tower.set_submodule(name, patch_embedding(layer))
            patches.make_saved_buffers_parameters(layer)
    family_of(config).adapt(module)


def bind(module: torch.nn.Module, config: ModelConfig, platform: Platform) -> Tower:
    """Let the language model's attention see across a view where the family does, and describe the tower."""
    family = family_of(config)
    bidirectional = [
        layer for layer in module.modules() if isinstance(layer, Attention) and family.is_bidirectional(layer)
    ]
    has_own_kernel = type(platform).paged_attention is not Platform.paged_attention
    if bidirectional and has_own_kernel and "key_ends" not in platform.attention_options:
        raise StartupError(
            f"{config.architecture} attends in both directions within an image, "
            f"which the {platform.name} platform cannot do. {_REMEDY}"
        )
    for layer in bidirectional:
        layer.impl.sees_ahead = True
    views, vision = family.view_format(), family.vision
    per_token = _products(config.hf_text_config)
    per_patch_pair = 2 * vision.hidden_size * _num_full_layers(vision)
    return Tower(
        views=views,
        feature_token_id=config.hf_config.image_token_id,
        feature_size=config.get_hidden_size() * (1 + family.num_deep_features),
        is_bidirectional=bool(bidirectional),
        tokens_per_feature=views.patches_per_feature * _products(vision) / per_token,
        tokens_per_feature_pair=views.patches_per_feature**2 * per_patch_pair / per_token,
        scratch_per_feature=views.patches_per_feature
        * (2 * vision.intermediate_size + 6 * vision.hidden_size),
        layers=tower_layers(module),
    )


def _products(config: Any) -> int:
    """About how many weights a row meets in a transformer's layers, whatever their kind."""
    return _depth(config) * 12 * config.hidden_size**2


def _num_full_layers(vision: Any) -> int:
    """The layers in which a patch attends to its whole view. Qwen2.5-VL's others have small windows."""
    return len(getattr(vision, "fullatt_block_indexes", range(_depth(vision))))


def _depth(config: Any) -> int:
    return getattr(config, "depth", None) or config.num_hidden_layers
