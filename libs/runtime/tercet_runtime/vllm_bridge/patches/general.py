"""Patches that any model may need: process groups, loading, towers and common layers."""

import functools
import itertools
import math
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from types import SimpleNamespace
from typing import Any, NoReturn
from unittest import mock

import torch
import torchax
from vllm import distributed
from vllm.config import ModelConfig, VllmConfig
from vllm.distributed import parallel_state
from vllm.model_executor.layers import rotary_embedding
from vllm.model_executor.layers.fused_moe import config as moe_config
from vllm.model_executor.model_loader import utils as loader_utils
from vllm.model_executor.models.interfaces import SupportsMultiModal
from vllm.model_executor.models.utils import StageMissingLayer

from tercet_runtime.vllm_bridge.patches.registry import LAYERS, MODELS, patch

ROUTING_BIAS = "e_score_correction_bias"
_FEWEST_ROTARY_ROWS = 2**16  # More than any vision tower's table, whose rows are not the context's.
_GROUPS = "vllm.distributed.parallel_state"


@patch("torch.cuda:device_count", "torch.cuda:_lazy_init")
def hide_gpus() -> None:
    """Make torch act as on a host with no GPU, so that it takes none of the memory that is JAX's.

    An empty CUDA_VISIBLE_DEVICES would hide them from JAX too. `plugin.activate` has set `is_available`.
    """

    def refuse() -> NoReturn:
        raise RuntimeError("Tercet gives torch no GPU")

    torch.cuda.device_count = lambda: 0
    torch.cuda._lazy_init = refuse  # torch calls it, from C++ too, before any use of a GPU.


@patch(f"{_GROUPS}:_groups", f"{_GROUPS}:GroupCoordinator.destroy(self)", f"{_GROUPS}:_EP")
def init_process_groups() -> None:
    """Create the process groups that layers ask for their rank, and stop gloo's polling threads."""
    if distributed.model_parallel_is_initialized():
        return
    torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    distributed.init_distributed_environment(world_size=1, rank=0, local_rank=0, backend="gloo")
    distributed.initialize_model_parallel()
    for reference in parallel_state._groups.values():
        if group := reference():
            group.destroy()
    torch.distributed.destroy_process_group()
    # MoE layers want an expert-parallel group too, but size themselves by the tensor-parallel one.
    device_group = SimpleNamespace(size=lambda: 1, rank=lambda: 0)
    parallel_state._EP = SimpleNamespace(world_size=1, rank_in_group=0, device_group=device_group)


@patch(f"{_GROUPS}:_TP", f"{_GROUPS}:GroupCoordinator.all_gather(self, input_, dim)")
def use_tensor_parallel_group(group: Any) -> Any:
    """Return a context in which vLLM uses `group`, since its own would need a process for each shard."""
    return mock.patch.object(parallel_state, "_TP", group)


@patch(f"{LAYERS}.rotary_embedding:_ROPE_DICT")
def clear_rotary_cache() -> None:
    """Stop vLLM from sharing rotary layers with the next model, since Tercet takes their tables away."""
    rotary_embedding._ROPE_DICT.clear()


@patch(
    f"{LAYERS}.rotary_embedding.base:RotaryEmbeddingBase._compute_cos_sin_cache(self)",
    f"{LAYERS}.rotary_embedding.base:RotaryEmbeddingBase._compute_inv_freq(self)",
    f"{LAYERS}.rotary_embedding.base:RotaryEmbeddingBase.max_position_embeddings",
    f"{LAYERS}.rotary_embedding:YaRNScalingRotaryEmbedding.scaling_factor",
    f"{LAYERS}.rotary_embedding:DeepseekScalingRotaryEmbedding.scaling_factor",
    f"{LAYERS}.rotary_embedding:LinearScalingRotaryEmbedding.scaling_factors",
)
@contextmanager
def shorten_rotary_tables(max_model_len: int) -> Iterator[None]:
    """Have rotary layers compute only the rows that the context reaches, and not all that config.json allows.

    The rows keep their values: frequencies, which YaRN derives from the length, still see the whole of it.
    """
    num_rows = max(max_model_len + 1, _FEWEST_ROTARY_ROWS)  # An MTP layer counts from 1.
    # A table has `max_position_embeddings` times so many rows.
    factors: dict[Any, Callable[[Any], float]] = {
        rotary_embedding.base.RotaryEmbeddingBase: lambda _: 1,
        rotary_embedding.YaRNScalingRotaryEmbedding: lambda layer: layer.scaling_factor,
        rotary_embedding.DeepseekScalingRotaryEmbedding: lambda layer: layer.scaling_factor,
        rotary_embedding.LinearScalingRotaryEmbedding: lambda layer: min(layer.scaling_factors),
    }

    def shortened(layer: Any, compute: Callable[[Any], Any], factor: Callable[[Any], float]) -> Any:
        whole = layer.max_position_embeddings
        frequencies = mock.patch.object(layer, "max_position_embeddings", whole)(layer._compute_inv_freq)
        length = min(whole, math.ceil(num_rows / factor(layer)))
        with mock.patch.multiple(layer, max_position_embeddings=length, _compute_inv_freq=frequencies):
            return compute(layer)

    with ExitStack() as stack:
        for kind, factor in factors.items():
            method = functools.partialmethod(shortened, kind._compute_cos_sin_cache, factor)
            stack.enter_context(mock.patch.object(kind, "_compute_cos_sin_cache", method))
        yield


@patch("vllm.model_executor.model_loader.utils:get_model_architecture(model_config)")
def after_finding_model_class(callback: Callable[[], None]) -> Any:
    """Return a context that calls back once vLLM has imported a model's class, an inner model's too."""
    find = loader_utils.get_model_architecture

    def find_and_call_back(config: ModelConfig) -> Any:
        found = find(config)
        callback()
        return found

    return mock.patch.object(loader_utils, "get_model_architecture", find_and_call_back)


@patch(f"{MODELS}.interfaces:SupportsMultiModal._mark_tower_model(self, vllm_config, modalities)")
def excuse_unused_towers() -> Any:
    """Return a context in which a tower that is left out may fail to be laid out, as without `timm`.

    vLLM lays it out with no memory, and then drops it.
    """
    mark = SupportsMultiModal._mark_tower_model

    @contextmanager
    def excusing(model: Any, config: VllmConfig, modalities: Any, **options: Any) -> Iterator[None]:
        limit = config.model_config.multimodal_config.get_limit_per_prompt
        is_used = any(map(limit, [modalities] if isinstance(modalities, str) else modalities))
        excused = (
            () if is_used or options.get("targets") else (Exception,)
        )  # With targets, all is built here.
        with mark(model, config, modalities, **options), suppress(*excused):
            yield

    return mock.patch.object(SupportsMultiModal, "_mark_tower_model", excusing)


@patch(f"{MODELS}.interfaces:SupportsMultiModal._tower_model_names")
def tower_names(module: torch.nn.Module) -> tuple[str, ...]:
    """Return the names of the modules that a class has marked as its towers, built or not."""
    return getattr(module, "_tower_model_names", ())


@patch("torch.nn:Module._non_persistent_buffers_set")
def make_saved_buffers_parameters(layer: torch.nn.Module) -> None:
    """Turn the buffers that a checkpoint holds into parameters, whose loading is checked and recorded."""
    for name in [name for name in layer._buffers if name not in layer._non_persistent_buffers_set]:
        layer.register_parameter(name, torch.nn.Parameter(layer._buffers.pop(name), requires_grad=False))


@patch(f"{MODELS}.utils:StageMissingLayer")
def drop_unused_towers(module: torch.nn.Module, is_unused: Callable[[str], bool]) -> None:
    """Remove what vLLM keeps of a tower that is left out: a loose parameter, or a layer that it overlooks."""
    for held in (module._parameters, module._buffers, module._modules):
        for name in list(filter(is_unused, held)):
            if not isinstance(held[name], StageMissingLayer):
                held[name] = None


@patch(f"{LAYERS}.attention:MLAAttention.process_weights_after_loading(self)")
def skip_mla_weight_processing(layer: torch.nn.Module) -> None:
    """Keep an MLA layer from laying its weights out for vLLM's own kernels."""
    layer.process_weights_after_loading = lambda *_: None


@patch(f"{LAYERS}.attention:MLAAttention.forward(self, q, kv_c_normed, k_pe)")
def replace_forward(layer: torch.nn.Module, forward: Callable[..., torch.Tensor]) -> None:
    """Have a layer that is not pluggable call `forward(layer, ...)`: torch's Linear and LayerNorm, and MLA.

    MLAAttention never hands a whole batch to its back end: it runs prefill and decode by different methods.
    """
    layer.forward = functools.partial(forward, layer)


@patch(f"{LAYERS}.attention.attention:set_default_quant_scales(layer, register_buffer)")
def drop_attention_buffers(layer: torch.nn.Module) -> None:
    """Remove vLLM's own KV cache scales, which would be unused arguments of every step."""
    layer._buffers.clear()


@patch(f"{LAYERS}.fused_moe.runner.shared_experts:SharedExperts._layer")
def call_shared_experts(shared_experts: torch.nn.Module, x: torch.Tensor) -> torch.Tensor:
    """Call the shared experts' MLP without its wrapper, which schedules it on CUDA streams."""
    return shared_experts._layer(x)


@patch(f"{LAYERS}.fused_moe.routed_experts:RoutedExperts.{ROUTING_BIAS}")
def make_loaded_buffers_parameters(module: torch.nn.Module) -> None:
    """Turn MoE routing biases and Gemma 4's layer scales from buffers into parameters.

    A missing one is then reported, and a weight load plan can fill them.
    """
    parameters: dict[torch.Tensor, torch.nn.Parameter] = {}
    for layer, name in itertools.product(
        module.modules(), (ROUTING_BIAS, "balancing_biases", "layer_scalar")
    ):
        if (buffer := layer._buffers.pop(name, None)) is not None:
            parameter = torch.nn.Parameter(buffer.data, requires_grad=False)
            layer.register_parameter(name, parameters.setdefault(buffer, parameter))


@patch("torchax.tensor:Tensor.type_as(self, other)")
def mend_type_as() -> Any:
    """Return a context in which `x.type_as(y)` takes a slice for y, and leaves x as it was."""
    return mock.patch.object(torchax.tensor.Tensor, "type_as", lambda x, other: x.to(other.dtype))


@patch("vllm.model_executor.model_loader.weight_utils:default_weight_loader(param, loaded_weight)")
def intercept_loading(
    parameter: torch.nn.Parameter, weight_loader: Callable[..., Any], copy: Callable[..., Any]
) -> None:
    """Send both of the ways in which a model's `load_weights` fills a parameter through these functions."""
    parameter.weight_loader, parameter.copy_ = weight_loader, copy


@patch(
    f"{LAYERS}.fused_moe.config:current_platform",
    f"{LAYERS}.fused_moe.config:FusedMoEConfig.is_act_and_mul",
)
def allow_ungated_experts() -> Any:
    """Return a context in which experts need no gate. vLLM allows that only where it has kernels for it."""
    platform = mock.Mock(wraps=moe_config.current_platform, is_xpu=lambda: True)
    return mock.patch.object(moe_config, "current_platform", platform)


@patch("transformers.models.llama.modeling_llama:LlamaRotaryEmbedding.max_seq_len_cached")
def replace_transformers_rotary(module: torch.nn.Module, replace: Callable[[Any], torch.nn.Module]) -> None:
    """Swap transformers' rotary embeddings, which share no base class, for what `replace` makes of them."""
    for name, layer in list(module.named_modules()):
        if hasattr(layer, "rope_type") and hasattr(layer, "max_seq_len_cached"):
            module.set_submodule(name, replace(layer))


@patch("transformers.models.llama.modeling_llama:apply_rotary_pos_emb")
@contextmanager
def wrap_transformers_rotation(module: torch.nn.Module, wrapper: Callable[..., Any]) -> Iterator[None]:
    """While the model is traced, have it call `wrapper(apply_rotary_pos_emb, ...)` for that function."""
    names = {kind.__module__ for layer in module.modules() for kind in type(layer).__mro__}
    with ExitStack() as stack:
        for source in filter(None, map(sys.modules.get, names)):
            if rotate := vars(source).get("apply_rotary_pos_emb"):
                wrapped = functools.partial(wrapper, rotate)
                stack.enter_context(mock.patch.object(source, "apply_rotary_pos_emb", wrapped))
        yield
