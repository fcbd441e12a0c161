"""Lays out a model's cache: which arrays it has, in the order of the layers, and which layer uses each."""

import dataclasses

from tercet_platform import Platform
from tercet_runtime.model import AttentionSpec
from tercet_runtime.state import LayerSpec
from tercet_runtime.vllm_bridge import attention, pipeline_parallel
from tercet_runtime.vllm_bridge.model_builder import BuiltModel


def bind_cache_layers(built: BuiltModel, platform: Platform) -> tuple[LayerSpec, ...]:
    """Tell each layer which arrays of the cache are its own, and return a spec for each array."""
    architecture, module, _ = built
    attention_specs = iter(attention.bind_attention(module, architecture, platform))
    specs: list[LayerSpec] = []
    for layer, stage in pipeline_parallel.mark_stages(module, platform.meshes.parallelism.stages).items():
        if hasattr(layer, "state_specs"):  # It describes its own arrays, as a recurrent layer does.
            layer.cache_index = len(specs)
            specs += [dataclasses.replace(spec, stage=stage) for spec in layer.state_specs]
        else:
            layer.impl.cache_index, spec = len(specs), next(attention_specs)
            specs.append(dataclasses.replace(spec, stage=stage, kv_copies=_kv_copies(spec, built)))
    for layer in filter(attention.cache_owner_name, module.modules()):
        layer.impl.cache_index = layer.impl.cache_owner.impl.cache_index
    return tuple(specs)


def _kv_copies(spec: AttentionSpec, built: BuiltModel) -> int:
    num_heads: int = 1 if spec.latent_dim else built.config.model_config.get_total_num_kv_heads()
    return max(1, built.num_shards // num_heads)
