"""The block size and the arrays of a model's KV cache on a platform."""

import math
from collections.abc import Sequence

import jax

from tercet_platform import Platform
from tercet_platform.meshes import BY_DEVICE
from tercet_runtime.model import AttentionSpec, EncoderSpec
from tercet_runtime.state import LayerSpec
from tercet_runtime.state.sparse_index import RowSpec


def choose_block_size(
    platform: Platform, layers: Sequence[LayerSpec], max_model_len: int, max_num_seqs: int
) -> int:
    if isinstance(layers[0], EncoderSpec):
        return max_model_len  # It has no blocks, so its tables may as well be short.
    has_mla = any(isinstance(layer, AttentionSpec) and layer.latent_dim for layer in layers)
    size = platform.latent_block_size(max_model_len, max_num_seqs) if has_mla else platform.block_size
    return math.lcm(size, *(layer.tokens_per_row for layer in layers if isinstance(layer, RowSpec)))


def kv_cache_shapes(
    platform: Platform, layers: Sequence[LayerSpec], num_blocks: int, block_size: int
) -> list[jax.ShapeDtypeStruct]:
    return [layer_cache_shape(platform, layer, num_blocks, block_size) for layer in layers]


def layer_cache_shape(
    platform: Platform, layer: LayerSpec, num_blocks: int, block_size: int
) -> jax.ShapeDtypeStruct:
    """Describe a layer's array, of which each device of the layer's stage holds `num_blocks`."""
    part = layer.state.array_shape(layer, platform, num_blocks, block_size)
    return platform.meshes.describe(part, BY_DEVICE, layer.stage)
