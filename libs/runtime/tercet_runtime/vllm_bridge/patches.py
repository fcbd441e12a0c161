"""Every change that Tercet makes to vLLM, transformers or torch where they offer no supported way in.

Layers are replaced through `register_oot` (`oot_layers.py`), and attention through a back end
(`attention_backend.py`). What those cannot reach is here, and nowhere else. Each patch declares what it
relies on, and tests/runtime/test_vllm_patches.py checks that against the installed versions.
"""

import functools
import itertools
import math
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from types import SimpleNamespace
from typing import Any
from unittest import mock

import torch
import torchax
from transformers.conversion_mapping import get_checkpoint_conversion_mapping
from transformers.core_model_loading import WeightRenaming
from vllm import distributed
from vllm.config import ModelConfig, VllmConfig
from vllm.distributed import parallel_state
from vllm.model_executor.layers import rotary_embedding
from vllm.model_executor.layers.fused_moe import config as moe_config
from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead, VocabParallelEmbedding
from vllm.model_executor.model_loader import utils as loader_utils
from vllm.model_executor.models.interfaces import EagleModelMixin, SupportsMultiModal
from vllm.model_executor.models.transformers import TransformersForCausalLM
from vllm.model_executor.models.utils import StageMissingLayer, WeightsMapper

ROUTING_BIAS = "e_score_correction_bias"
_FEWEST_ROTARY_ROWS = 2**16  # More than any vision tower's table, whose rows are not the context's.

# For each patch, what it relies on: `module:name`, or `module:function(its, leading, parameters)`.
# `module:Class.attribute` may also be an attribute that the class assigns to `self`.
PATCHES: dict[str, tuple[str, ...]] = {}

_LAYERS, _MODELS = "vllm.model_executor.layers", "vllm.model_executor.models"
_GROUPS = "vllm.distributed.parallel_state"


def _patch[F: Callable[..., Any]](*relies_on: str) -> Callable[[F], F]:
    def declare(function: F) -> F:
        PATCHES[function.__name__] = relies_on
        return function

    return declare


@_patch(f"{_GROUPS}:_groups", f"{_GROUPS}:GroupCoordinator.destroy(self)", f"{_GROUPS}:_EP")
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


@_patch(f"{_GROUPS}:_TP", f"{_GROUPS}:GroupCoordinator.all_gather(self, input_, dim)")
def use_tensor_parallel_group(group: Any) -> Any:
    """Return a context in which vLLM uses `group`, since its own would need a process for each shard."""
    return mock.patch.object(parallel_state, "_TP", group)


@_patch(f"{_LAYERS}.rotary_embedding:_ROPE_DICT")
def clear_rotary_cache() -> None:
    """Stop vLLM from sharing rotary layers with the next model, since Tercet takes their tables away."""
    rotary_embedding._ROPE_DICT.clear()


@_patch(
    f"{_LAYERS}.rotary_embedding.base:RotaryEmbeddingBase._compute_cos_sin_cache(self)",
    f"{_LAYERS}.rotary_embedding.base:RotaryEmbeddingBase._compute_inv_freq(self)",
    f"{_LAYERS}.rotary_embedding.base:RotaryEmbeddingBase.max_position_embeddings",
    f"{_LAYERS}.rotary_embedding:YaRNScalingRotaryEmbedding.scaling_factor",
    f"{_LAYERS}.rotary_embedding:DeepseekScalingRotaryEmbedding.scaling_factor",
    f"{_LAYERS}.rotary_embedding:LinearScalingRotaryEmbedding.scaling_factors",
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


@_patch("vllm.config:ModelConfig.try_get_generation_config(self)")
def hide_generation_config(config: ModelConfig) -> None:
    """Build the model from config.json alone, which is all that transformers and the caches go by.

    Llama 4's class would take this setting from generation_config.json, or else from --max-model-len.
    """
    is_tuned = getattr(config.hf_text_config, "attn_temperature_tuning", False)
    config.try_get_generation_config = functools.partial(dict, attn_temperature_tuning=is_tuned)


@_patch("vllm.model_executor.model_loader.utils:get_model_architecture(model_config)")
def after_finding_model_class(callback: Callable[[], None]) -> Any:
    """Return a context that calls back once vLLM has imported a model's class, an inner model's too."""
    find = loader_utils.get_model_architecture

    def find_and_call_back(config: ModelConfig) -> Any:
        found = find(config)
        callback()
        return found

    return mock.patch.object(loader_utils, "get_model_architecture", find_and_call_back)


@_patch(f"{_MODELS}.interfaces:SupportsMultiModal._mark_tower_model(self, vllm_config, modalities)")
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


@_patch(f"{_MODELS}.interfaces:SupportsMultiModal._tower_model_names")
def tower_names(module: torch.nn.Module) -> tuple[str, ...]:
    """Return the names of the modules that a class has marked as its towers, built or not."""
    return getattr(module, "_tower_model_names", ())


@_patch(
    f"{_MODELS}.clip:CLIPVisionTransformer.load_weights(self, weights)",
    f"{_MODELS}.siglip:SiglipVisionTransformer.load_weights(self, weights)",
)
def load_tower_by_either_name(tower: torch.nn.Module) -> None:
    """Let CLIP and SigLIP load tensors without "vision_model." in their names, as transformers saves."""

    def load_weights(weights: Iterator[tuple[str, torch.Tensor]]) -> set[str]:
        renamed = ((name.removeprefix("vision_model."), tensor) for name, tensor in weights)
        return {f"vision_model.{name}" for name in tower.vision_model.load_weights(renamed)}

    tower.load_weights = load_weights


@_patch("torch.nn:Module._non_persistent_buffers_set")
def make_saved_buffers_parameters(layer: torch.nn.Module) -> None:
    """Turn the buffers that a checkpoint holds into parameters, whose loading is checked and recorded."""
    for name in [name for name in layer._buffers if name not in layer._non_persistent_buffers_set]:
        layer.register_parameter(name, torch.nn.Parameter(layer._buffers.pop(name), requires_grad=False))


@_patch(f"{_MODELS}.utils:StageMissingLayer")
def drop_unused_towers(module: torch.nn.Module, is_unused: Callable[[str], bool]) -> None:
    """Remove what vLLM keeps of a tower that is left out: a loose parameter, or a layer that it overlooks."""
    for held in (module._parameters, module._buffers, module._modules):
        for name in list(filter(is_unused, held)):
            if not isinstance(held[name], StageMissingLayer):
                held[name] = None


@_patch(
    f"{_MODELS}.llama4:Llama4ForCausalLM.permute_qk_weight_for_rotary(self, name, loaded_weight)",
    f"{_LAYERS}.rotary_embedding.base:RotaryEmbeddingBase.is_neox_style",
)
def rotate_llama4_in_pairs(module: torch.nn.Module) -> None:
    """Rotate Llama 4's heads as they are stored, where vLLM would reorder the rows of q and k as it loads.

    That would take more than copies, and would leave a LoRA adapter's rows in the old order.
    """
    for model in module.modules():
        if hasattr(type(model), "permute_qk_weight_for_rotary"):
            model.permute_qk_weight_for_rotary = lambda name, weight: (name, weight)
            for layer in model.modules():
                if isinstance(layer, rotary_embedding.RotaryEmbedding):
                    layer.is_neox_style = False


@_patch(f"{_MODELS}.interfaces:EagleModelMixin._set_aux_hidden_state_layers(self, layers)")
def request_inner_hidden_states(module: torch.nn.Module, layer_ids: tuple[int, ...]) -> bool:
    """Ask a multimodal class's decoder for what the class does not offer. Return whether it has them."""
    decoder = next((each for each in module.modules() if isinstance(each, EagleModelMixin)), None)
    if decoder is not None:
        decoder._set_aux_hidden_state_layers(layer_ids)
    return decoder is not None


@_patch(f"{_MODELS}.gemma3n:Gemma3nTextModel.get_per_layer_input_embeddings(self, input_ids)")
def feed_per_layer_inputs(module: torch.nn.Module) -> None:
    """Give Gemma 3n's layers their own embeddings, which vLLM passes through a buffer or not at all."""
    decoder = next((each for each in module.modules() if type(each).__name__ == "Gemma3nTextModel"), None)
    if decoder is None:
        return

    def forward(input_ids: torch.Tensor, positions: torch.Tensor) -> torch.Tensor:
        inputs = decoder.get_per_layer_input_embeddings(input_ids)
        return decoder(input_ids, positions, inputs.reshape(len(input_ids), len(decoder.layers), -1))

    module.forward = forward


@_patch(f"{_LAYERS}.attention:MLAAttention.process_weights_after_loading(self)")
def skip_mla_weight_processing(layer: torch.nn.Module) -> None:
    """Keep an MLA layer from laying its weights out for vLLM's own kernels."""
    layer.process_weights_after_loading = lambda *_: None


@_patch(
    f"{_MODELS}.deepseek_v2:Indexer.forward(self, hidden_states, qr, positions, rotary_emb)",
    f"{_MODELS}.deepseek_v2:Indexer.process_weights_after_loading(self)",
    f"{_MODELS}.deepseek_v2:Indexer.indexer_op",
    f"{_MODELS}.deepseek_v2:Indexer.k_cache",
    f"{_LAYERS}.sparse_attn_indexer:init_indexer_wk_weights_proj(indexer)",
)
def adapt_indexer(indexer: torch.nn.Module, cache: torch.nn.Module) -> None:
    """Give DeepSeek's indexer this cache, and take away its CUDA operator and its copy of two matrices."""
    del indexer.indexer_op, indexer.wk_weights_proj
    indexer.k_cache = cache
    indexer.process_weights_after_loading = lambda *_: None


@_patch(f"{_LAYERS}.mla:MultiHeadLatentAttentionWrapper.is_sparse")
def ignore_top_k_events(attention: torch.nn.Module) -> None:
    """Let a sparse MLA layer tell its back end that the indexer is done, as it would tell a CUDA stream."""
    attention.impl = SimpleNamespace(record_logical_topk_ready=lambda: None)


@_patch(
    f"{_MODELS}.transformers.base:Base.replace_modules(self)",
    f"{_MODELS}.transformers.base:Base._create_attention_instances(self, prefix)",
    f"{_MODELS}.transformers.base:Base._patch_config(self)",
    f"{_MODELS}.transformers.base:Base._weight_conversions(self)",
    "transformers.models.deepseek_v4.modeling_deepseek_v4:DeepseekV4CSACompressor.forward"
    "(self, hidden_states, q_residual)",
    "transformers.models.deepseek_v4.modeling_deepseek_v4:DeepseekV4HyperConnection.forward"
    "(self, hidden_streams)",
    "transformers.models.minimax_m3_vl.modeling_minimax_m3_vl:MiniMaxM3VLIndexer.forward"
    "(self, hidden_states, position_embeddings)",
)
def extend_transformers_backend(model_type: str) -> Any:
    """Return vLLM's Transformers back end for a language model alone, as a base class with one more hook.

    A subclass defines `create_attention(create_dense)`, whose argument would create vLLM's own attention.
    Tensors are only renamed: transformers joins some by value, which a load plan cannot record.
    """

    class Extensible(TransformersForCausalLM):  # type: ignore[misc]
        def _patch_config(self) -> None:
            self.config = self.text_config
            super()._patch_config()

        def _weight_conversions(self) -> list[WeightRenaming]:
            conversions = get_checkpoint_conversion_mapping(model_type) or []
            return [each for each in conversions if isinstance(each, WeightRenaming)]

        def _create_attention_instances(self, prefix: str = "") -> None:
            self.create_attention(functools.partial(super()._create_attention_instances, prefix))

    return Extensible


@_patch(f"{_LAYERS}.attention:MLAAttention.forward(self, q, kv_c_normed, k_pe)")
def replace_forward(layer: torch.nn.Module, forward: Callable[..., torch.Tensor]) -> None:
    """Have a layer that is not pluggable call `forward(layer, ...)`: torch's Linear and LayerNorm, and MLA.

    MLAAttention never hands a whole batch to its back end: it runs prefill and decode by different methods.
    """
    layer.forward = functools.partial(forward, layer)


@_patch(f"{_LAYERS}.attention.attention:set_default_quant_scales(layer, register_buffer)")
def drop_attention_buffers(layer: torch.nn.Module) -> None:
    """Remove vLLM's own KV cache scales, which would be unused arguments of every step."""
    layer._buffers.clear()


@_patch(f"{_LAYERS}.fused_moe.runner.shared_experts:SharedExperts._layer")
def call_shared_experts(shared_experts: torch.nn.Module, x: torch.Tensor) -> torch.Tensor:
    """Call the shared experts' MLP without its wrapper, which schedules it on CUDA streams."""
    return shared_experts._layer(x)


@_patch(f"{_LAYERS}.fused_moe.routed_experts:RoutedExperts.{ROUTING_BIAS}")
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


@_patch("torchax.tensor:Tensor.type_as(self, other)")
def mend_type_as() -> Any:
    """Return a context in which `x.type_as(y)` takes a slice for y, and leaves x as it was."""
    return mock.patch.object(torchax.tensor.Tensor, "type_as", lambda x, other: x.to(other.dtype))


@_patch(f"{_MODELS}.bloom:BloomMLP.gelu_impl")
def approximate_bloom_gelu(module: torch.nn.Module) -> None:
    """Give Bloom the tanh form of GELU that it was trained with. vLLM's class has the exact one."""
    for layer in module.modules():
        if type(layer).__name__ == "BloomMLP":
            layer.gelu_impl = torch.nn.GELU("tanh")


@_patch("vllm.model_executor.model_loader.weight_utils:default_weight_loader(param, loaded_weight)")
def intercept_loading(
    parameter: torch.nn.Parameter, weight_loader: Callable[..., Any], copy: Callable[..., Any]
) -> None:
    """Send both of the ways in which a model's `load_weights` fills a parameter through these functions."""
    parameter.weight_loader, parameter.copy_ = weight_loader, copy


@_patch(
    f"{_LAYERS}.fused_moe.config:current_platform",
    f"{_LAYERS}.fused_moe.config:FusedMoEConfig.is_act_and_mul",
)
def allow_ungated_experts() -> Any:
    """Return a context in which experts need no gate. vLLM allows that only where it has kernels for it."""
    platform = mock.Mock(wraps=moe_config.current_platform, is_xpu=lambda: True)
    return mock.patch.object(moe_config, "current_platform", platform)


@_patch(
    f"{_MODELS}.olmo_hybrid:OlmoHybridAttention._apply_qk_norm(self, q, k)",
    f"{_MODELS}.olmo_hybrid:OlmoHybridModel.hf_to_vllm_mapper",
)
def adapt_olmo_hybrid(module: torch.nn.Module, across_shards: Callable[..., torch.Tensor]) -> None:
    """Also read norms by the names that transformers saves, and run the QK norm as `across_shards(norm, x)`.

    vLLM would keep shard 0's part of the queries and keys on every shard.
    """
    names = {"attention_layer_norm": "input_layernorm", "feedforward_layer_norm": "post_attention_layernorm"}
    for layer in module.modules():
        if type(layer).__name__ == "OlmoHybridModel":
            layer.hf_to_vllm_mapper |= WeightsMapper(orig_to_new_substr=names)
            module.hf_to_vllm_mapper = layer.hf_to_vllm_mapper  # Where LoRA looks for it.
        elif type(layer).__name__ == "OlmoHybridAttention" and layer.tp_size > 1:
            norms = layer.q_norm, layer.k_norm
            layer._apply_qk_norm = lambda *qk, norms=norms: tuple(map(across_shards, norms, qk))


@_patch("vllm.models.kimi_k3.amd.linear:KimiMoE.process_weights_after_loading(self)")
def adapt_kimi_linear(module: torch.nn.Module) -> None:
    """Keep Kimi Linear's experts from looking for an AMD GPU to lay their weights out for."""
    for layer in module.modules():
        if type(layer).__name__ == "KimiMoE":
            layer.process_weights_after_loading = lambda: None


@_patch("transformers.models.llama.modeling_llama:LlamaRotaryEmbedding.max_seq_len_cached")
def replace_transformers_rotary(module: torch.nn.Module, replace: Callable[[Any], torch.nn.Module]) -> None:
    """Swap transformers' rotary embeddings, which share no base class, for what `replace` makes of them."""
    for name, layer in list(module.named_modules()):
        if hasattr(layer, "rope_type") and hasattr(layer, "max_seq_len_cached"):
            module.set_submodule(name, replace(layer))


@_patch("transformers.models.llama.modeling_llama:apply_rotary_pos_emb")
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


@_patch(
    "vllm.config:SpeculativeConfig.draft_model_config",
    "vllm.config:SpeculativeConfig.target_model_config",
    "vllm.config:SpeculativeConfig.num_speculative_tokens",
    "vllm.config:SpeculativeConfig.enable_adaptive_verification",
    "vllm.config:SpeculativeConfig.use_multi_module_mtp(self)",
)
def configure_draft_head(config: VllmConfig) -> None:
    """Give a draft head the settings that it reads. A real SpeculativeConfig would need a target."""
    config.speculative_config = SimpleNamespace(
        draft_model_config=config.model_config,
        target_model_config=None,
        num_speculative_tokens=1,
        enable_adaptive_verification=False,
        use_multi_module_mtp=lambda: False,
    )


@_patch(f"{_MODELS}.llama_eagle3:Eagle3LlamaForCausalLM.draft_id_to_target_id")
def adapt_eagle3(module: torch.nn.Module) -> None:
    """Keep an EAGLE3 head's logits in its own vocabulary. vLLM would scatter them over the target's."""
    module.draft_id_to_target_id = None
    module.draft_logits = functools.partial(module.logits_processor, module.lm_head)


@_patch(
    f"{_MODELS}.nemotron_h_mtp:NemotronHMTP.is_unused_checkpoint_weight(self, name)",
    f"{_MODELS}.nemotron_h_mtp:NemotronHMTP.lm_head",
    f"{_MODELS}.nemotron_h_mtp:NemotronHMultiTokenPredictor.embed_tokens",
)
def add_nemotron_mtp_vocabulary(module: torch.nn.Module) -> None:
    """Give Nemotron-H's MTP layer an embedding and an LM head to load. vLLM would lend it the target's."""
    if type(module).__name__ == "NemotronHMTP":
        sizes = module.config.vocab_size, module.config.hidden_size
        module.model.embed_tokens, module.lm_head = VocabParallelEmbedding(*sizes), ParallelLMHead(*sizes)
        module.is_unused_checkpoint_weight = lambda _: False


@_patch(f"{_MODELS}.deepseek_mtp:DeepSeekMTP.forward(self, input_ids, positions, hidden_states)")
def adapt_mtp(module: torch.nn.Module) -> None:
    """Give an MTP layer the methods of an EAGLE3 head, and count its positions from 1."""
    run = module.forward

    def forward(input_ids: torch.Tensor, positions: torch.Tensor, states: torch.Tensor) -> Any:
        # Some classes blank the token at position 0, which here is the first of any window, and a real one.
        # Rotary attention sees only distances, so the shift changes nothing else.
        output = run(input_ids, positions + 1, states)
        return (
            output if isinstance(output, tuple) else (output, output)
        )  # For logits, and for the next draft.

    module.forward = forward
    module.combine_hidden_states = lambda states: states
    module.draft_logits = module.compute_logits


@_patch(
    f"{_MODELS}.bert:BertEmbedding.position_embedding_type",
    f"{_MODELS}.bert:TOKEN_TYPE_SHIFT",
    f"{_MODELS}.modernbert:ModernBertAttention.all_head_size",
)
def adapt_encoder(module: torch.nn.Module) -> None:
    """Drop BERT's unused table of positions, and give ModernBERT's attention one tensor shard's heads."""
    for layer in module.modules():
        if hasattr(layer, "token_type_embeddings"):
            layer._buffers.pop("position_ids", None)
        if hasattr(layer, "Wqkv") and hasattr(layer, "all_head_size"):
            layer.attn.num_heads = layer.attn.num_kv_heads = layer.Wqkv.num_heads
            layer.all_head_size = layer.Wqkv.num_heads * layer.head_dim


@_patch(
    f"{_LAYERS}.pooler:DispatchPooler.poolers_by_task",
    f"{_LAYERS}.pooler.seqwise:SequencePooler.pooling",
    f"{_LAYERS}.pooler.seqwise:ClassifierPoolerHead.classifier",
    f"{_LAYERS}.pooler.seqwise:EmbeddingPoolerHead.projector",
)
def classify(module: torch.nn.Module, pooled: torch.Tensor) -> torch.Tensor:
    """Run the layers of a classifier's pooler on rows that are already pooled."""
    pooler = module.pooler.poolers_by_task["classify"]
    if inner := getattr(pooler.pooling, "head", None):  # BERT and ModernBERT have a layer before it.
        pooled = inner.projector(pooled)
    return pooler.head.classifier(pooled)


@_patch(f"{_MODELS}.bert:BertEmbeddingModel.load_weights(self, weights)")
def filter_loaded_tensors(module: torch.nn.Module, keep: Callable[[Any], Any]) -> None:
    """Have the module's `load_weights` see only the named tensors that `keep` yields of those it is given."""
    load = module.load_weights
    module.load_weights = lambda tensors: load(keep(tensors))
