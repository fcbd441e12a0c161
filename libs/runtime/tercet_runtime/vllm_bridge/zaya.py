"""ZAYA1's compressed convolutional attention (CCA), whose queries, keys and values mix in earlier tokens."""

from typing import Any

import jax
import jax.numpy as jnp
import torch
from torchax.interop import jax_view, torch_view
from vllm.model_executor.layers.attention_layer_base import AttentionLayerBase
from vllm.model_executor.layers.linear import ReplicatedLinear

from tercet_kernels.recurrent import Columns, Conv
from tercet_runtime.state.recurrent import ConvSpec, Section
from tercet_runtime.vllm_bridge import patches
from tercet_runtime.vllm_bridge.fma_barrier import rounded
from tercet_runtime.vllm_bridge.fusion import apply_to_rows
from tercet_runtime.vllm_bridge.linear import TercetLinear
from tercet_runtime.vllm_bridge.recurrent import ConvWeights, RecurrentLayer
from tercet_runtime.vllm_bridge.tensor_parallel import ShardingError
from tercet_runtime.vllm_bridge.trace_context import current_trace

_TINY = 1e-24  # The square of the least length that `torch.nn.functional.normalize` divides by.


def replace_layers(module: torch.nn.Module, architecture: str, num_shards: int) -> None:
    """Put each CCA layer on the platform's kernels. vLLM's is not pluggable."""
    for layer in list(module.modules()):
        if type(layer).__name__ == "ZayaAttention":
            if num_shards > 1:
                raise ShardingError(architecture, "vLLM's class does not divide its attention")
            layer.qkv_proj = _Projection(layer.qkv_proj)
            patches.replace_forward(layer.qk_norm, _normalize_heads)


class _GroupedConv(TercetLinear, ReplicatedLinear):  # type: ignore[misc]
    """A convolution that mixes each head's channels, as a matmul of the head's inputs at all its taps."""

    def __init__(self, num_heads: int, head_dim: int, num_taps: int) -> None:
        super().__init__(head_dim * num_taps, num_heads * head_dim)
        self.weight.data = self.weight.data.view(num_heads, head_dim, -1)

    def weight_loader(self, parameter: torch.nn.Parameter, stored: torch.Tensor) -> None:
        super().weight_loader(parameter, stored.view(parameter.shape))

    def forward(self, taps: jax.Array) -> jax.Array:
        """Take [T, heads, head_dim * taps] to [T, heads, head_dim]."""
        trace = current_trace.get()
        product = trace.platform.matmul_by_head(taps, trace.matrices[self.quant_method.name], trace.num_rows)
        result: jax.Array = product + jax_view(self.bias).reshape(product.shape[1:])
        return result


@AttentionLayerBase.register
class _Projection(RecurrentLayer):
    """Queries and keys pass through a depthwise convolution and a grouped one. Half the values lag a token.

    One call of the kernel gives all that needs earlier tokens. Its inputs are the queries and keys, once for
    each tap of the grouped convolution, and then the values that lag.
    """

    def __init__(self, original: Any) -> None:
        super().__init__()
        for name in ("q_proj", "k_proj", "v_proj_current", "v_proj_delayed"):
            self.add_module(name, getattr(original, name))
        config, head_dim = original.config, original.head_dim
        heads = Section(original.num_q_heads + original.num_kv_heads, head_dim)
        self._num_kv_heads, self._head_dim, self._num_taps = original.num_kv_heads, head_dim, config.cca_time1
        self.conv_qk_depthwise = ConvWeights(ConvSpec(1, config.cca_time0, (heads,)), has_bias=True)
        self.conv_qk_grouped = _GroupedConv(*heads, self._num_taps)
        width = self._num_taps * heads.num_heads * head_dim + self.v_proj_delayed.output_size
        self._kernel_size = max(2, config.cca_time0 + self._num_taps - 1)
        self.state_specs, self.shard_specs = (ConvSpec(1, self._kernel_size, (Section(1, width),)),), {}

    def forward(self, hidden_states: torch.Tensor, output: torch.Tensor) -> None:
        q, k, v, lagging = (
            jax_view(layer(hidden_states))
            for layer in (self.q_proj, self.k_proj, self.v_proj_current, self.v_proj_delayed)
        )
        mixed, lagged = self._mix(jnp.concatenate([q, k], axis=1), lagging)
        # Each query adds the mean of itself and its key, and each key the mean of those over its queries.
        q, k = (x.reshape(len(x), self._num_kv_heads, -1, self._head_dim) for x in (q, k))
        for_q = (q + k) / 2
        for_k = rounded(sum(jnp.unstack(for_q, axis=2), jnp.zeros((), q.dtype)) / q.shape[2])
        means = jnp.concatenate([x.reshape(len(x), -1) for x in (for_q, for_k)], axis=1)
        output.copy_(torch_view(jnp.concatenate([mixed + means, v, lagged], axis=1)))

    def _mix(self, qk: jax.Array, lagging: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Return the convolved queries and keys, and the values of the token before."""
        (weight, bias), size, taps = self.conv_qk_depthwise.arrays(), self._kernel_size, self._num_taps
        assert bias is not None
        shifted = [
            jnp.pad(weight, ((size - len(weight) - lag, lag), (0, 0))) for lag in reversed(range(taps))
        ]
        delay = jnp.zeros((size, lagging.shape[1])).at[-2].set(1)
        # Before the first token the projection's input is zero, so its output is its bias.
        first = self.v_proj_delayed.bias
        first = jnp.zeros_like(lagging[0]) if first is None else jax_view(first)
        conv = Conv(
            jnp.concatenate([*shifted, delay], axis=1), jnp.concatenate([jnp.tile(bias, taps), first])
        )
        inputs = Columns.whole(jnp.concatenate([*[qk] * taps, lagging - first], axis=1))
        out = self.advance(current_trace.get().platform.causal_conv, inputs, conv)
        by_tap, lagged = jnp.split(out, [taps * qk.shape[1]], axis=1)
        by_head = by_tap.reshape(len(qk), taps, -1).mT.reshape(len(qk), -1, self._head_dim * taps)
        return self.conv_qk_grouped(by_head).reshape(qk.shape), lagged


def _normalize_heads(layer: Any, query: torch.Tensor, key: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """A length of sqrt(head_dim) is a root mean square of one. XLA's own sum would vary with the batch."""
    kernel, ones = current_trace.get().platform.rms_norm, jnp.ones(query.shape[-1])
    query, key = (
        apply_to_rows(jax_view(x.float()), lambda rows, num_rows: kernel(rows, ones, _TINY, num_rows))
        for x in (query, key)
    )
    return query, key * layer.temp[:, None]
