"""Patches for single families of models."""

import functools
from collections.abc import Callable, Iterator
from types import SimpleNamespace
from typing import Any

import torch
from transformers.conversion_mapping import get_checkpoint_conversion_mapping
from transformers.core_model_loading import WeightRenaming
from vllm.config import ModelConfig
from vllm.model_executor.layers import rotary_embedding
from vllm.model_executor.models.transformers import TransformersForCausalLM
from vllm.model_executor.models.utils import WeightsMapper

from tercet_runtime.vllm_bridge.patches.registry import LAYERS, MODELS, patch


@patch("vllm.config:ModelConfig.try_get_generation_config(self)")
def hide_generation_config(config: ModelConfig) -> None:
    """Build the model from config.json alone, which is all that transformers and the caches go by.

    Llama 4's class would take this setting from generation_config.json, or else from --max-model-len.
    """
    is_tuned = getattr(config.hf_text_config, "attn_temperature_tuning", False)
    config.try_get_generation_config = functools.partial(dict, attn_temperature_tuning=is_tuned)


@patch(
    f"{MODELS}.clip:CLIPVisionTransformer.load_weights(self, weights)",
    f"{MODELS}.siglip:SiglipVisionTransformer.load_weights(self, weights)",
)
def load_tower_by_either_name(tower: torch.nn.Module) -> None:
    """Let CLIP and SigLIP load tensors without "vision_model." in their names, as transformers saves."""

    def load_weights(weights: Iterator[tuple[str, torch.Tensor]]) -> set[str]:
        renamed = ((name.removeprefix("vision_model."), tensor) for name, tensor in weights)
        return {f"vision_model.{name}" for name in tower.vision_model.load_weights(renamed)}

    tower.load_weights = load_weights


@patch(
    f"{MODELS}.llama4:Llama4ForCausalLM.permute_qk_weight_for_rotary(self, name, loaded_weight)",
    f"{LAYERS}.rotary_embedding.base:RotaryEmbeddingBase.is_neox_style",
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


@patch(f"{MODELS}.gemma3n:Gemma3nTextModel.get_per_layer_input_embeddings(self, input_ids)")
def feed_per_layer_inputs(module: torch.nn.Module) -> None:
    """Give Gemma 3n's layers their own embeddings, which vLLM passes through a buffer or not at all."""
    decoder = next((each for each in module.modules() if type(each).__name__ == "Gemma3nTextModel"), None)
    if decoder is None:
        return

    def forward(input_ids: torch.Tensor, positions: torch.Tensor) -> torch.Tensor:
        inputs = decoder.get_per_layer_input_embeddings(input_ids)
        return decoder(input_ids, positions, inputs.reshape(len(input_ids), len(decoder.layers), -1))

    module.forward = forward


@patch(
    f"{MODELS}.deepseek_v2:Indexer.forward(self, hidden_states, qr, positions, rotary_emb)",
    f"{MODELS}.deepseek_v2:Indexer.process_weights_after_loading(self)",
    f"{MODELS}.deepseek_v2:Indexer.indexer_op",
    f"{MODELS}.deepseek_v2:Indexer.k_cache",
    f"{LAYERS}.sparse_attn_indexer:init_indexer_wk_weights_proj(indexer)",
)
def adapt_indexer(indexer: torch.nn.Module, cache: torch.nn.Module) -> None:
    """Give DeepSeek's indexer this cache, and take away its CUDA operator and its copy of two matrices."""
    del indexer.indexer_op, indexer.wk_weights_proj
    indexer.k_cache = cache
    indexer.process_weights_after_loading = lambda *_: None


@patch(f"{LAYERS}.mla:MultiHeadLatentAttentionWrapper.is_sparse")
def ignore_top_k_events(attention: torch.nn.Module) -> None:
    """Let a sparse MLA layer tell its back end that the indexer is done, as it would tell a CUDA stream."""
    attention.impl = SimpleNamespace(record_logical_topk_ready=lambda: None)


@patch(
    f"{MODELS}.transformers.base:Base.replace_modules(self)",
    f"{MODELS}.transformers.base:Base._create_attention_instances(self, prefix)",
    f"{MODELS}.transformers.base:Base._patch_config(self)",
    f"{MODELS}.transformers.base:Base._weight_conversions(self)",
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


@patch(f"{MODELS}.bloom:BloomMLP.gelu_impl")
def approximate_bloom_gelu(module: torch.nn.Module) -> None:
    """Give Bloom the tanh form of GELU that it was trained with. vLLM's class has the exact one."""
    for layer in module.modules():
        if type(layer).__name__ == "BloomMLP":
            layer.gelu_impl = torch.nn.GELU("tanh")


@patch(
    f"{MODELS}.olmo_hybrid:OlmoHybridAttention._apply_qk_norm(self, q, k)",
    f"{MODELS}.olmo_hybrid:OlmoHybridModel.hf_to_vllm_mapper",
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


@patch("vllm.models.kimi_k3.amd.linear:KimiMoE.process_weights_after_loading(self)")
def adapt_kimi_linear(module: torch.nn.Module) -> None:
    """Keep Kimi Linear's experts from looking for an AMD GPU to lay their weights out for."""
    for layer in module.modules():
        if type(layer).__name__ == "KimiMoE":
            layer.process_weights_after_loading = lambda: None
