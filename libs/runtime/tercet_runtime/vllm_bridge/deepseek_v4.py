"""DeepSeek-V4 on transformers' class, with the layers replaced that keep state or that sum along a row.

A token attends to a window of entries, and in most layers also to compressed entries, each of which stands
for several tokens: to all of them, or to those that an indexer chooses. A compressor needs the projections of
its last few tokens. They are cached as a window too, so a rejected draft or a prefix hit needs nothing more.
"""

import functools
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
import numpy as np
import torch
from torchax.interop import jax_view, torch_view
from transformers.models.deepseek_v4 import modeling_deepseek_v4 as modeling
from vllm.model_executor.layers.linear import ColumnParallelLinear
from vllm.model_executor.models.utils import WeightsMapper

from tercet_common.errors import StartupError
from tercet_kernels.moe import SCORINGS, Router
from tercet_kernels.sparse import Attended
from tercet_runtime.state.sparse_index import RowSpec
from tercet_runtime.vllm_bridge import patches
from tercet_runtime.vllm_bridge.errors import refuse_features
from tercet_runtime.vllm_bridge.row_cache import RowCache
from tercet_runtime.vllm_bridge.tensor_parallel import ShardingError
from tercet_runtime.vllm_bridge.trace_context import current_trace
from tercet_runtime.vllm_bridge.transformers_layers import replace_experts, replace_linears
from tercet_runtime.weight_packing import GroupSplit

_ARCHITECTURE = "DeepseekV4ForCausalLM"
_MAPPER = WeightsMapper(
    # transformers saves the last norm as `model.norm`, which its own renamings take for a compressor's.
    orig_to_new_prefix={"kv_norm.": "model.norm."},
    orig_to_new_suffix={".self_attn.sinks": ".self_attn.attn.sinks"},
)


class DeepseekV4OnTransformers(patches.extend_transformers_backend("deepseek_v4")):  # type: ignore[misc]
    def replace_modules(self) -> None:
        config, shards = self.text_config, self.tp_group.world_size
        scoring = config.scoring_func
        refuse_features(_ARCHITECTURE, {f"{scoring} routing": scoring not in SCORINGS})
        if config.o_groups % shards:
            raise ShardingError(_ARCHITECTURE, f"it must divide the {config.o_groups} groups of its heads")
        scale, top_k = config.routed_scaling_factor, config.num_experts_per_tok
        router = Router(top_k=top_k, scoring=scoring, renormalizes=True, scale=scale)
        for index, layer in enumerate(self.model.layers):
            attention = layer.self_attn
            attention.o_a_proj = GroupedLinear(attention.o_a_proj)
            replace_linears(attention, q_b_proj="colwise", o_b_proj="rowwise")
            for part in attention.compressor.modules() if attention.compressor else ():
                replace_linears(part)
            replace_linears(
                layer.mlp.shared_experts, gate_proj="colwise", up_proj="colwise", down_proj="rowwise"
            )
            replace_experts(layer.mlp, f"model.layers.{index}.mlp", router, swiglu_limit=config.swiglu_limit)
        super().replace_modules()

    def create_attention(self, _: object) -> None:
        config = self.text_config
        num_heads = config.num_attention_heads // self.tp_group.world_size
        spec = functools.partial(RowSpec, num_heads, head_groups=config.o_groups)
        compressors = [each for each in self.model.modules() if hasattr(each, "compress_rate")]
        # With one size of window, all such arrays share a block table.
        window = max(
            [config.sliding_window, *(_num_series(each) * each.compress_rate for each in compressors)]
        )
        for each in compressors:
            each.recent = RowCache(
                spec(_num_series(each), 2 * each.head_dim, window=window, holds="activations")
            )
            del each.rotary_emb  # The model's has the same table, which is large.
            if isinstance(each, modeling.DeepseekV4Indexer):
                each.keys = RowCache(spec(1, each.head_dim, tokens_per_row=each.compress_rate, holds="index"))
        for layer in self.model.layers:
            attention = layer.self_attn
            attention.attn = CompressedAttention(attention, spec(1, config.head_dim, window=window))
            if compressor := attention.compressor:
                entries = RowCache(spec(1, config.head_dim, tokens_per_row=compressor.compress_rate))
                attention.attn.compressed = entries
                patches.replace_forward(
                    compressor, functools.partial(_compress_and_choose, self.model, entries)
                )
            for connection in (layer.attn_hc, layer.ffn_hc):
                connection.reads_own_matrix = True
                patches.replace_forward(connection, _connect)
        self.model.hc_head.reads_own_matrix = True
        patches.replace_forward(self.model.hc_head, _collapse)
        self.hf_to_vllm_mapper |= _MAPPER

    def set_aux_hidden_state_layers(self, layers: tuple[int, ...]) -> NoReturn:
        raise StartupError(f"{_ARCHITECTURE} has several hidden states in a layer, and EAGLE3 takes one.")


class GroupedLinear(ColumnParallelLinear):  # type: ignore[misc]
    """Each group of heads has its own rows of the weight. A shard has whole groups."""

    def __init__(self, original: Any) -> None:
        super().__init__(original.in_features, original.out_features, bias=False)
        self.split = GroupSplit(original.out_features // original.n_groups)

    def forward(self, heads: torch.Tensor) -> torch.Tensor:
        trace = current_trace.get()
        groups = jax_view(heads).reshape(trace.bucket, -1, self.input_size)
        packed = trace.matrices[self.quant_method.name]
        return torch_view(trace.platform.matmul_by_head(groups, packed, trace.num_rows)[None])


class CompressedAttention(RowCache):
    """One softmax over the sinks, the window and the chosen compressed entries. An entry is key and value."""

    def __init__(self, attention: Any, spec: RowSpec) -> None:
        super().__init__(spec)
        self.scale, self.window = attention.scaling, attention.sliding_window
        self.sinks, attention.sinks = attention.sinks, None
        self.compressed: RowCache | None = None

    def forward(self, query: torch.Tensor, key: torch.Tensor, _: torch.Tensor) -> torch.Tensor:
        q = jax_view(query).reshape(len(query), -1, self.spec.head_dim)
        self.write(jax_view(key)[:, None])
        sinks = jnp.broadcast_to(jax_view(self.sinks).astype(jnp.float32), q.shape[:2])
        recent = self.layout.positions[:, None, None] + jnp.arange(1 - self.window, 1)
        options: dict[str, Any] = {"scale": self.scale, "values": range(self.spec.head_dim)}
        attended = self.attend(q, recent, Attended(jnp.zeros_like(q), sinks), **options)
        if self.compressed is not None:
            attended = self.compressed.attend(q, current_trace.get().chosen_rows.pop(), attended, **options)
        return torch_view(attended.values[None])


def _compress_and_choose(
    model: Any, entries: RowCache, compressor: Any, hidden: torch.Tensor, q_latent: torch.Tensor, *_: Any
) -> tuple[torch.Tensor, None]:
    """Run in place of a compressor's `forward`. It returns no entries, since attention finds them cached."""
    entries.write(_compress(model, compressor, hidden)[:, None])
    if indexer := getattr(compressor, "indexer", None):
        q = indexer.q_b_proj(q_latent).view(hidden.shape[1], indexer.num_heads, -1)
        rotated = _rotate(model, indexer, q, entries.layout.positions)
        weights = jax_view(indexer.scorer.weights_proj(hidden))[0]
        indexer.keys.select(rotated, weights, _compress(model, indexer, hidden), indexer.index_topk)
    else:
        entries.select_all()
    return torch_view(jnp.zeros((1, 1, 0, compressor.head_dim), jax_view(hidden).dtype)), None


def _num_series(compressor: Any) -> int:
    """With two, an entry also pools the tokens of the entry before it, through projections of their own."""
    return int(compressor.position_bias.shape[1] // compressor.head_dim)


def _compress(model: Any, compressor: Any, hidden: torch.Tensor) -> jax.Array:
    """Return the entry that each token completes, [T, D]. Those of the other tokens mean nothing."""
    recent, rate, size = compressor.recent, compressor.compress_rate, compressor.head_dim
    series, ends = _num_series(compressor), recent.layout.positions + 1
    projections = compressor.kv_proj(hidden), compressor.gate_proj(hidden)
    recent.write(jnp.concatenate([jax_view(each).reshape(-1, series, size) for each in projections], -1))
    pooled_tokens = ends[:, None, None] + jnp.arange(-series * rate, 0).reshape(series, rate)
    ids = recent.ids_of(jnp.where(ends[:, None, None] % rate == 0, pooled_tokens, -1))
    biases = jax_view(compressor.position_bias).reshape(rate, series, size).swapaxes(0, 1).reshape(-1, size)
    pooled = current_trace.get().platform.pool_rows(recent.array, ids.reshape(len(ids), -1), biases)
    entries = compressor.kv_norm(torch_view(pooled))
    return _rotate(model, compressor, entries[:, None], jnp.maximum(ends - rate, 0))[:, 0]


def _rotate(model: Any, compressor: Any, x: torch.Tensor, positions: jax.Array) -> jax.Array:
    """Apply a compressor's rotary embedding to x [T, H, D]."""
    angles = model.rotary_emb(x, position_ids=torch_view(positions), layer_type=compressor.rope_layer_type)
    rotated: jax.Array = jax_view(modeling.apply_rotary_pos_emb(x, *angles))
    return rotated


def _connect(layer: Any, streams: torch.Tensor) -> tuple[torch.Tensor, ...]:
    """Run in place of a hyper-connection's `forward`."""
    count, options = layer.hc_mult, {"eps": layer.hc_eps, "iterations": layer.hc_sinkhorn_iters}
    scales = jax_view(layer.scale)[np.repeat(range(3), [count, count, count * count])]
    collapsed, mixes = _hyper_connection(layer, streams, layer.fn, scales, layer.base, **options)
    _, after, matrix = jnp.split(mixes[None], [count, 2 * count], axis=-1)
    return tuple(map(torch_view, (after, matrix.reshape(1, -1, count, count), collapsed[None])))


def _collapse(head: Any, streams: torch.Tensor) -> torch.Tensor:
    """Run in place of the `forward` that joins the streams after the last layer."""
    scales = jnp.tile(jax_view(head.hc_scale), head.hc_mult)
    collapsed, _ = _hyper_connection(
        head, streams, head.hc_fn, scales, head.hc_base, eps=head.eps, iterations=0
    )
    return torch_view(collapsed[None])


def _hyper_connection(
    layer: Any,
    streams: torch.Tensor,
    weight: torch.Tensor,
    scales: jax.Array,
    biases: torch.Tensor,
    **options: Any,
) -> tuple[jax.Array, jax.Array]:
    trace = current_trace.get()
    inputs = jax_view(streams)[0], jax_view(weight), scales, jax_view(biases), trace.num_rows
    return trace.platform.hyper_connection(*inputs, norm_eps=layer.input_norm.variance_epsilon, **options)
