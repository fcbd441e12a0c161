"""Norm layers on the platform's kernels. XLA would choose the order of a row's sum by the batch's size."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import torch
from torchax.interop import jax_view
from vllm.model_executor.layers.layernorm import GemmaRMSNorm, LayerNorm, RMSNorm
from vllm.model_executor.models.transformers.fusers.rms_norm import TPAwareNormMixin

from tercet_runtime.vllm_bridge.collectives import gather_columns, own_columns
from tercet_runtime.vllm_bridge.fusion import Normed, Standardized, apply_to_rows, set_origin
from tercet_runtime.vllm_bridge.trace_context import current_trace

type NormOutput = torch.Tensor | tuple[torch.Tensor, torch.Tensor]  # With a residual, also the sum.


class TercetRMSNorm(RMSNorm):  # type: ignore[misc]
    def forward(self, x: torch.Tensor, residual: torch.Tensor | None = None) -> NormOutput:
        if self.variance_size_override:  # The kernel takes the variance of whole rows only.
            return super().forward(x, residual)
        weight = jax_view(self.weight) if self.has_weight else jnp.ones(x.shape[-1])
        return _rms_norm(x, residual, weight, self.variance_epsilon)


class TercetGemmaRMSNorm(GemmaRMSNorm):  # type: ignore[misc]
    def forward(self, x: torch.Tensor, residual: torch.Tensor | None = None) -> NormOutput:
        return _rms_norm(x, residual, jax_view(self.weight).astype(jnp.float32) + 1, self.variance_epsilon)


class TercetShardedNorm(TPAwareNormMixin):  # type: ignore[misc]
    """A norm that may span the heads of all tensor shards. vLLM's would index the result by its TP rank."""

    def forward(self, x: torch.Tensor, residual: torch.Tensor | None = None) -> NormOutput:
        norm = super(TPAwareNormMixin, self).forward
        if self.tp_size > 1 and x.shape[-1] < len(self.weight):
            return norm_across_shards(norm, x)
        return norm(x, residual)


class TercetLayerNorm(LayerNorm):  # type: ignore[misc]
    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return layer_norm(self, x)


def norm_across_shards(norm: Callable[[torch.Tensor], torch.Tensor], x: torch.Tensor) -> torch.Tensor:
    """Normalize rows of which each tensor shard holds some columns."""
    return own_columns(norm(gather_columns(x)))


def layer_norm(layer: LayerNorm | torch.nn.LayerNorm, x: torch.Tensor) -> torch.Tensor:
    kernel = current_trace.get().platform.layer_norm
    weight = jnp.ones(x.shape[-1]) if layer.weight is None else jax_view(layer.weight)
    bias = jnp.zeros(x.shape[-1]) if layer.bias is None else jax_view(layer.bias)
    out = apply_to_rows(jax_view(x), lambda rows, num_rows: kernel(rows, weight, bias, layer.eps, num_rows))
    return set_origin(out, Standardized())


def _rms_norm(x: torch.Tensor, residual: torch.Tensor | None, weight: jax.Array, eps: float) -> NormOutput:
    kernel = current_trace.get().platform.rms_norm
    total = x if residual is None else residual + x
    out = apply_to_rows(jax_view(total), lambda rows, num_rows: kernel(rows, weight, eps, num_rows))
    set_origin(out, Normed(jax_view(total), (weight, eps)))
    return out if residual is None else (out, total)
