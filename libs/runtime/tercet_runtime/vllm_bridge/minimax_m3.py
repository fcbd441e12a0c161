"""MiniMax-M3's language model on transformers' class, with its sparse attention and its experts replaced.

In a sparse layer, an indexer chooses blocks of tokens for each KV head, and the head attends only to those.
"""

import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import torch
from torchax.interop import jax_view, torch_view
from transformers.models.minimax_m3_vl import modeling_minimax_m3_vl as modeling
from vllm.model_executor.layers.attention import Attention
from vllm.model_executor.layers.linear import MergedColumnParallelLinear
from vllm.model_executor.models.transformers.utils import replace_linear_class
from vllm.model_executor.models.utils import WeightsMapper

from tercet_kernels.moe import Router
from tercet_platform.meshes import MODEL_AXIS
from tercet_runtime.config_file import read_config
from tercet_runtime.state.sparse_index import RowSpec
from tercet_runtime.vllm_bridge import patches
from tercet_runtime.vllm_bridge.errors import refuse_features
from tercet_runtime.vllm_bridge.kv_cache_scales import CacheScales
from tercet_runtime.vllm_bridge.row_cache import RowCache
from tercet_runtime.vllm_bridge.trace_context import current_trace
from tercet_runtime.vllm_bridge.transformers_layers import replace_experts, replace_linears

_MAPPER = WeightsMapper(
    orig_to_new_prefix={"language_model.": "model."},
    orig_to_new_stacked={
        f".{mlp}.{part}_proj.": (f".{mlp}.gate_up_proj.", index)
        for mlp in ("mlp", "shared_experts")
        for index, part in enumerate(("gate", "up"))
    },
)


class MiniMaxM3OnTransformers(patches.extend_transformers_backend("minimax_m3_vl")):  # type: ignore[misc]
    def replace_modules(self) -> None:
        self._refuse_variants()
        config = self.text_config
        router = Router(top_k=config.num_experts_per_tok, scoring="sigmoid", renormalizes=True)
        swiglu = {
            "swiglu_limit": config.swiglu_limit,
            "swiglu_alpha": config.swiglu_alpha,
            "swiglu_beta": 1.0,
        }
        for index, layer in enumerate(self.model.layers):
            if layer.self_attn.indexer:
                replace_linears(layer.self_attn.indexer)
                # vLLM cannot trace past the indexer, and would expect this layer's input to be whole.
                layer.self_attn.o_proj = replace_linear_class(layer.self_attn.o_proj, "rowwise")
            mlp = getattr(layer.mlp, "shared_experts", layer.mlp)
            sizes = mlp.down_proj.out_features, [mlp.down_proj.in_features] * 2
            mlp.gate_up_proj = MergedColumnParallelLinear(*sizes, bias=False, return_bias=False)
            replace_linears(mlp, down_proj="rowwise")
            if mlp is not layer.mlp:
                prefix = f"model.layers.{index}.mlp"
                replace_experts(layer.mlp, prefix, router, activation="swigluoai_uninterleave", **swiglu)
        super().replace_modules()
        self.hf_to_vllm_mapper |= _MAPPER

    def create_attention(self, create_dense: Callable[[], None]) -> None:
        create_dense()
        shards = self.tp_group.world_size
        for attention in (layer.self_attn for layer in self.model.layers if layer.self_attn.indexer):
            dense, indexer = attention.attn, attention.indexer
            attention.attn = BlockSparseAttention(
                dense, max(1, shards // self.text_config.num_key_value_heads)
            )
            indexer.keys = RowCache(RowSpec(dense.num_heads, 1, indexer.head_dim, holds="block_index"))
            patches.replace_forward(indexer, functools.partial(_choose_blocks, attention.attn.spec))

    def _refuse_variants(self) -> None:
        """transformers would drop the first three settings without a word."""
        config, stated = self.text_config, read_config(Path(self.model_config.model))
        stated = stated.get("text_config") or stated
        sparse = stated.get("sparse_attention_config") or {}
        features = {
            "first blocks that are always chosen": sparse.get("sparse_init_block"),
            "blocks scored by other than their best key": sparse.get("sparse_score_type", "max") != "max",
            "a gate on its attention": stated.get("attention_output_gate"),
            "an indexer without one head for each key/value head": "minimax_m3_sparse" in config.layer_types
            and config.index_n_heads != config.num_key_value_heads,
        }
        refuse_features(self.model_config.architecture, features)


class BlockSparseAttention(RowCache):
    """A row is a key and then its value."""

    takes_cache_scales = True

    def __init__(self, dense: Attention, kv_copies: int) -> None:
        shape = dense.num_heads, dense.num_kv_heads, 2 * dense.head_size
        super().__init__(RowSpec(*shape, kv_copies=kv_copies, is_sharded=True))
        self.scale, self.head_size = dense.impl.scale, dense.head_size

    def forward(self, *inputs: torch.Tensor) -> torch.Tensor:
        size, scales = self.head_size, CacheScales(self)
        q, k, v = scales.apply(*(jax_view(each).reshape(len(each), -1, size) for each in inputs))
        self.write(jnp.concatenate([k, v], axis=-1))
        chosen = current_trace.get().chosen_rows.pop()
        attended = self.attend(q, chosen, scale=self.scale, values=range(size, 2 * size))
        return torch_view(scales.restore(attended.values).reshape(len(q), -1))


def _choose_blocks(
    attention: RowSpec, indexer: Any, hidden: torch.Tensor, angles: tuple[torch.Tensor, ...], *_: Any
) -> None:
    """Run in place of the indexer's `forward`, for the KV heads of this tensor shard."""
    trace, keys, size = current_trace.get(), indexer.keys, indexer.head_dim
    q = indexer.q_norm(indexer.q_proj(hidden).view(trace.bucket, -1, size))
    key = indexer.k_norm(indexer.k_proj(hidden).view(trace.bucket, 1, size))
    q, key = jax_view(modeling.apply_rotary_pos_emb(q, key, *(each[0, :, :size] for each in angles)))
    if attention.num_kv_heads < indexer.num_heads:
        first = jax.lax.axis_index(MODEL_AXIS) // attention.kv_copies * attention.num_kv_heads
        q = jax.lax.dynamic_slice_in_dim(q, first, attention.num_kv_heads, axis=1)
    keys.write(key)
    sizes = {
        "top_k": indexer.topk_blocks,
        "block_keys": indexer.block_size,
        "num_local": indexer.local_blocks,
    }
    blocks = trace.platform.select_blocks(q, keys.array, keys.layout, **sizes)
    rows = (blocks[..., None] * indexer.block_size + jnp.arange(indexer.block_size)).reshape(*q.shape[:2], -1)
    trace.chosen_rows.append(jnp.where(rows <= keys.layout.positions[:, None, None], rows, -1))
