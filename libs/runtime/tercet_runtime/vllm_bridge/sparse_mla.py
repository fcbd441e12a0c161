"""Sparse MLA, as in DeepSeek-V3.2 and GLM-5: a token attends only to the latents that an indexer chooses.

A layer without an indexer uses the choice of the last layer that has one.
"""

import dataclasses
from typing import Any

import jax
import torch
from torchax.interop import jax_view
from vllm.model_executor.layers.attention import MLAAttention
from vllm.model_executor.layers.mla import MLAModules, MultiHeadLatentAttentionWrapper

from tercet_runtime.state.sparse_index import RowSpec
from tercet_runtime.vllm_bridge import patches
from tercet_runtime.vllm_bridge.mla import absorbed
from tercet_runtime.vllm_bridge.row_cache import RowCache
from tercet_runtime.vllm_bridge.trace_context import current_trace
from tercet_runtime.weight_packing import LatentSplit


class TercetMLAWrapper(MultiHeadLatentAttentionWrapper):  # type: ignore[misc]
    """Builds a sparse layer as a dense one, and then gives it its indexer and its own attention."""

    mla_attn: Any

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        sparse = next(filter(_is_sparse, (*args, *kwargs.values())), None)
        super().__init__(*map(_as_dense, args), **{name: _as_dense(each) for name, each in kwargs.items()})
        if sparse is None:
            return
        self.is_sparse, self.indexer = True, sparse.indexer
        self.mla_attn = SparseLatentAttention(self.mla_attn)
        if sparse.indexer:
            index = RowCache(RowSpec(self.num_heads, 1, sparse.indexer.head_dim, holds="index"))
            patches.adapt_indexer(sparse.indexer, index)
            patches.replace_forward(sparse.indexer, _choose_latents)


def _is_sparse(argument: object) -> bool:
    return isinstance(argument, MLAModules) and argument.is_sparse


def _as_dense(argument: Any) -> Any:
    return dataclasses.replace(argument, is_sparse=False, indexer=None) if _is_sparse(argument) else argument


class SparseLatentAttention(RowCache):
    takes_cache_scales = True

    def __init__(self, dense: MLAAttention) -> None:
        super().__init__(RowSpec(dense.num_heads, 1, dense.head_size, latent_dim=dense.kv_lora_rank))
        self.scale, self.qk_nope_head_dim = dense.scale, dense.qk_nope_head_dim
        self.latent = range(dense.kv_lora_rank)
        self.kv_b_proj = dense.kv_b_proj
        self.kv_b_proj.split = LatentSplit(dense.qk_nope_head_dim, dense.v_head_dim)
        patches.ignore_top_k_events(self)

    def forward(self, *inputs: torch.Tensor, **_: Any) -> torch.Tensor:
        return absorbed(self._attend_to_chosen, self.kv_b_proj.quant_method.name, self, *inputs)

    def _attend_to_chosen(self, q: jax.Array, entries: jax.Array) -> jax.Array:
        self.write(entries[:, None])
        return self.attend(
            q, current_trace.get().chosen_rows[-1], scale=self.scale, values=self.latent
        ).values


def _choose_latents(
    indexer: Any, hidden: torch.Tensor, q_latent: torch.Tensor, positions: torch.Tensor, rotary: Any
) -> None:
    """Run in place of `Indexer.forward`, which rounds to FP8 with a CUDA kernel."""
    q = indexer.wq_b(q_latent)[0].view(len(hidden), indexer.n_head, -1)
    key = indexer.k_norm(indexer.wk(hidden)[0])[:, None]
    sizes = indexer.rope_dim, indexer.head_dim - indexer.rope_dim
    (q_rotary, q_plain), (key_rotary, key_plain) = q.split(sizes, -1), key.split(sizes, -1)
    q_rotary, key_rotary = rotary(positions, q_rotary, key_rotary)
    q, key = torch.cat([q_rotary, q_plain], -1), torch.cat([key_rotary, key_plain], -1)
    weights = indexer.weights_proj(hidden)[0]
    indexer.k_cache.select(jax_view(q), jax_view(weights), jax_view(key)[:, 0], indexer.topk_tokens)
