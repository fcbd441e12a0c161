"""Patches for encoders and their poolers."""

from collections.abc import Callable
from typing import Any

import torch

from tercet_runtime.vllm_bridge.patches.registry import LAYERS, MODELS, patch


@patch(
    f"{MODELS}.bert:BertEmbedding.position_embedding_type",
    f"{MODELS}.bert:TOKEN_TYPE_SHIFT",
    f"{MODELS}.modernbert:ModernBertAttention.all_head_size",
)
def adapt_encoder(module: torch.nn.Module) -> None:
    """Drop BERT's unused table of positions, and give ModernBERT's attention one tensor shard's heads."""
    for layer in module.modules():
        if hasattr(layer, "token_type_embeddings"):
            layer._buffers.pop("position_ids", None)
        if hasattr(layer, "Wqkv") and hasattr(layer, "all_head_size"):
            layer.attn.num_heads = layer.attn.num_kv_heads = layer.Wqkv.num_heads
            layer.all_head_size = layer.Wqkv.num_heads * layer.head_dim


@patch(
    f"{LAYERS}.pooler:DispatchPooler.poolers_by_task",
    f"{LAYERS}.pooler.seqwise:SequencePooler.pooling",
    f"{LAYERS}.pooler.seqwise:ClassifierPoolerHead.classifier",
    f"{LAYERS}.pooler.seqwise:EmbeddingPoolerHead.projector",
)
def classify(module: torch.nn.Module, pooled: torch.Tensor) -> torch.Tensor:
    """Run the layers of a classifier's pooler on rows that are already pooled."""
    pooler = module.pooler.poolers_by_task["classify"]
    if inner := getattr(pooler.pooling, "head", None):  # BERT and ModernBERT have a layer before it.
        pooled = inner.projector(pooled)
    return pooler.head.classifier(pooled)


@patch(f"{MODELS}.bert:BertEmbeddingModel.load_weights(self, weights)")
def filter_loaded_tensors(module: torch.nn.Module, keep: Callable[[Any], Any]) -> None:
    """Have the module's `load_weights` see only the named tensors that `keep` yields of those it is given."""
    load = module.load_weights
    module.load_weights = lambda tensors: load(keep(tensors))
