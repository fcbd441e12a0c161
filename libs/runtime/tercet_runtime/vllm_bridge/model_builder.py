"""Builds vLLM's model class for a checkpoint, on the host, with its parameters not yet filled."""

import pkgutil
from collections.abc import Callable
from typing import NamedTuple

import torch
from transformers import PreTrainedConfig
from vllm.config import ModelConfig, VllmConfig, set_current_vllm_config
from vllm.model_executor.layers.attention import MLAAttention
from vllm.model_executor.model_loader.utils import initialize_model
from vllm.model_executor.models.interfaces import get_eagle_decoder, supports_eagle3
from vllm.model_executor.models.registry import ModelRegistry
from vllm.utils.torch_utils import set_default_torch_dtype

from tercet_common.errors import StartupError
from tercet_common.layer_names import is_router
from tercet_common.parallelism import tensor_parallel_sizes
from tercet_common.protocol import FINAL_STATE_ID
from tercet_platform import Platform
from tercet_runtime.checkpoint import Checkpoint
from tercet_runtime.multimodal import is_unused_tensor
from tercet_runtime.vllm_bridge import patches, pooling, tensor_parallel, zaya
from tercet_runtime.vllm_bridge.attention import attention_layers
from tercet_runtime.vllm_bridge.collectives import tensor_parallel_group
from tercet_runtime.vllm_bridge.config_checks import check_settings
from tercet_runtime.vllm_bridge.errors import describe
from tercet_runtime.vllm_bridge.matrices import matrix_layers, matrix_parameters
from tercet_runtime.vllm_bridge.model_config import limit_context, read_model_config, vllm_config
from tercet_runtime.vllm_bridge.norms import norm_across_shards
from tercet_runtime.vllm_bridge.oot_layers import register_layers
from tercet_runtime.vllm_bridge.vision import building as towers

# Where vLLM would choose a class for NVIDIA's kernels: another of its own, or its wrapper of transformers'.
_PORTABLE_CLASSES = {
    "KimiLinearForCausalLM": "vllm.models.kimi_k3.amd.linear:KimiLinearForCausalLM",
    "FlintForCausalLM": "vllm.model_executor.models.transformers:TransformersMoEForCausalLM",
    "Kolibri1ForCausalLM": "tercet_runtime.vllm_bridge.kolibri:KolibriOnTransformers",
    "DeepseekV4ForCausalLM": "tercet_runtime.vllm_bridge.deepseek_v4:DeepseekV4OnTransformers",
    **dict.fromkeys(
        ("MiniMaxM3SparseForCausalLM", "MiniMaxM3SparseForConditionalGeneration"),
        "tercet_runtime.vllm_bridge.minimax_m3:MiniMaxM3OnTransformers",
    ),
}


class BuiltModel(NamedTuple):
    architecture: str
    module: torch.nn.Module
    config: VllmConfig

    @property
    def num_shards(self) -> int:
        """The tensor-parallel size. The module is one of the shards."""
        return self.config.parallel_config.tensor_parallel_size


def build_model(
    checkpoint: Checkpoint,
    platform: Platform,
    max_model_len: int | None,
    max_num_batched_tokens: int | None,
    hidden_layer_ids: tuple[int, ...],
    num_shards: int,
) -> BuiltModel:
    def configure() -> VllmConfig:
        model_config = read_model_config(checkpoint, platform.dtype, overrides={})
        if checkpoint.pooling:
            pooling.limit_input(model_config, checkpoint.pooling, max_model_len)
        elif max_model_len is not None:
            limit_context(model_config, max_model_len)
        return vllm_config(model_config, max_num_batched_tokens or platform.default_max_num_batched_tokens)

    built = build(checkpoint, platform, configure, num_shards)
    _request_hidden_states(built, hidden_layer_ids)
    return built


def build(
    checkpoint: Checkpoint, platform: Platform, configure: Callable[[], VllmConfig], num_shards: int
) -> BuiltModel:
    """Build one tensor shard. Its parameters take no memory until they are filled."""
    if checkpoint.quant_config and checkpoint.quant_config.targets and not platform.takes_quantized_weights:
        raise StartupError(
            f"{checkpoint.folder} is quantized with {checkpoint.quant_config.method}, "
            f"which the {platform.name} platform does not read."
        )
    patches.hide_gpus()
    _import_model_class(checkpoint.architecture)
    try:
        config = configure()
        _check_shards(config.model_config, checkpoint.architecture, num_shards)
        # Set late, because the config's constructor would look for that many GPUs.
        config.parallel_config.tensor_parallel_size = num_shards
        if checkpoint.with_vision:
            towers.configure(config.model_config, num_shards)
        if platform.meshes.parallelism.by_expert:
            _shard_by_expert(config, checkpoint.architecture, num_shards)
        with set_current_vllm_config(config), set_default_torch_dtype(config.model_config.dtype):
            patches.init_process_groups()
            with (
                tensor_parallel_group(num_shards),
                patches.excuse_unused_towers(),
                patches.allow_ungated_experts(),
                patches.shorten_rotary_tables(config.model_config.max_model_len),
                patches.after_finding_model_class(register_layers),
            ):
                module = initialize_model(config)
                zaya.replace_layers(module, checkpoint.architecture, num_shards)
                patches.add_nemotron_mtp_vocabulary(module)
                if checkpoint.pooling:
                    pooling.add_head(module, checkpoint.pooling)
                module.eval().requires_grad_(False)
    except StartupError:
        raise
    except Exception as error:  # A bad config.json can fail anywhere in vLLM or transformers.
        raise StartupError(_explain(error, checkpoint, num_shards)) from error
    finally:
        patches.clear_rotary_cache()

    if checkpoint.has_towers:
        patches.drop_unused_towers(
            module, lambda name: is_unused_tensor(name, with_vision=checkpoint.with_vision)
        )
    if checkpoint.with_vision:
        towers.adapt(module, config.model_config)
    patches.rotate_llama4_in_pairs(module)
    patches.approximate_bloom_gelu(module)
    patches.feed_per_layer_inputs(module)
    patches.adapt_kimi_linear(module)
    patches.adapt_olmo_hybrid(module, norm_across_shards)
    if config.model_config.dtype == torch.float32:
        module.float()  # Some layers make their parameters bfloat16, whatever the model's dtype.
    patches.make_loaded_buffers_parameters(module)
    # The model is built in the activations' dtype, for the sake of its rotary tables and norms.
    routers = {layer.weight for name, layer in matrix_layers(module) if is_router(name)}
    for matrix in matrix_parameters(module):
        dtype = platform.weight_dtype(checkpoint.router_dtype if matrix in routers else checkpoint.dtype)
        matrix.data = torch.empty(matrix.shape, dtype=getattr(torch, dtype.name))
    for layer in attention_layers(module):
        if isinstance(layer, MLAAttention):
            patches.skip_mla_weight_processing(layer)
    check_settings(module, config.model_config, checkpoint.architecture)
    return BuiltModel(checkpoint.architecture, module, config)


def _request_hidden_states(built: BuiltModel, layer_ids: tuple[int, ...]) -> None:
    """Make the module's `forward` also return the inputs of these layers."""
    layer_ids = tuple(layer_id for layer_id in layer_ids if layer_id != FINAL_STATE_ID)
    if not layer_ids:
        return
    module, model_config = built.module, built.config.model_config
    if supports_eagle3(module) and get_eagle_decoder(module) is not None:
        module.set_aux_hidden_state_layers(layer_ids)
    elif not (model_config.is_multimodal_model and patches.request_inner_hidden_states(module, layer_ids)):
        raise StartupError(
            f"vLLM's class for {built.architecture} does not offer the hidden states that EAGLE3 needs."
        )
    num_layers = model_config.get_total_num_hidden_layers()
    if not all(0 <= layer_id <= num_layers for layer_id in layer_ids):
        raise StartupError(
            f"Cannot take hidden states from layers {list(layer_ids)} of a model with {num_layers} layers."
        )


def _explain(error: Exception, checkpoint: Checkpoint, num_shards: int) -> str:
    """Say why the model could not be built."""
    subject = f"vLLM's class for {checkpoint.architecture}"
    if isinstance(error, AttributeError) and isinstance(error.obj, PreTrainedConfig):
        return f"{subject} needs the setting `{error.name}`, and does not find it in config.json."
    if "nvidia" in ModelRegistry.models[checkpoint.architecture].load_model_cls().__module__.split("."):
        return f"{subject} is written for NVIDIA GPUs, and cannot be built here: {describe(error)}"
    shards = f" as {num_shards} tensor shards" if num_shards > 1 else ""
    return f"Cannot build the model in {checkpoint.folder}{shards}: {describe(error)}"


def _import_model_class(architecture: str) -> None:
    """Import and register the class. Otherwise vLLM would inspect it in a slow subprocess."""
    if architecture not in ModelRegistry.get_supported_archs():
        raise StartupError(f"vLLM has no model class for the architecture {architecture!r}.")
    try:
        name = _PORTABLE_CLASSES.get(architecture)
        model_class = (
            pkgutil.resolve_name(name) if name else ModelRegistry.models[architecture].load_model_cls()
        )
    except Exception as error:  # Some classes import packages that only a CUDA host has.
        raise StartupError(f"Cannot import vLLM's class for {architecture}: {describe(error)}") from error
    ModelRegistry.register_model(architecture, model_class)


def _check_shards(config: ModelConfig, architecture: str, num_shards: int) -> None:
    heads, kv_heads = config.model_arch_config.total_num_attention_heads, config.get_total_num_kv_heads()
    # A model without attention has no heads. Its recurrent layers check their own.
    if heads and num_shards not in (sizes := tensor_parallel_sizes(heads, kv_heads)):
        raise tensor_parallel.ShardingError(
            architecture,
            f"its {heads} heads and {kv_heads} key/value heads allow {', '.join(map(str, sizes))}",
        )


def _shard_by_expert(config: VllmConfig, architecture: str, num_shards: int) -> None:
    if not config.model_config.is_moe:
        raise StartupError(f"--enable-expert-parallel is set, but {architecture} has no experts.")
    if (num_experts := config.model_config.get_num_experts()) % num_shards:
        raise tensor_parallel.ShardingError(architecture, f"it must divide the {num_experts} experts")
    config.parallel_config.enable_expert_parallel = True
