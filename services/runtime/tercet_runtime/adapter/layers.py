"""Routes a model's layers to the platform's kernels.

What is not routed (residual sums, rotation, most activations) works on one element at a time, and
torchax lowers it to XLA.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch
from torchax.interop import jax_view, torch_view
from vllm.model_executor.layers.activation import SiluAndMul
from vllm.model_executor.layers.attention import Attention
from vllm.model_executor.layers.layernorm import GemmaRMSNorm, LayerNorm, RMSNorm

from tercet_runtime.adapter.call import current_call
from tercet_runtime.model import AttentionSpec
from tercet_runtime.platforms import Kernels


class KernelMatrix:
    """Stands in for the `quant_method` through which a vLLM layer uses its matrix."""

    def __init__(self, kernels: Kernels, name: str, dtype: np.dtype[Any]) -> None:
        self._kernels = kernels
        self._name = name
        self._dtype = dtype

    def apply(
        self, layer: torch.nn.Module, x: torch.Tensor, bias: torch.Tensor | None = None
    ) -> torch.Tensor:
        packed = current_call.get().matrices[self._name]
        product = _by_rows(x, lambda rows, num_rows: self._kernels.matmul(rows, packed, num_rows))
        return product if bias is None else product + bias

    def embedding(self, layer: torch.nn.Module, token_ids: torch.Tensor) -> torch.Tensor:
        rows = self._kernels.embed(current_call.get().matrices[self._name], jax_view(token_ids).reshape(-1))
        return torch_view(rows.astype(self._dtype).reshape(*token_ids.shape, -1))


def route_row_operations(module: torch.nn.Module, kernels: Kernels) -> None:
    """Norms sum along a row, and XLA would pick the order of that sum by the size of the batch."""
    for layer in module.modules():
        if isinstance(layer, RMSNorm | GemmaRMSNorm) and not getattr(layer, "variance_size_override", None):
            layer.forward = functools.partial(_rms_norm, kernels, layer)
        elif type(layer) in (LayerNorm, torch.nn.LayerNorm) and len(layer.normalized_shape) == 1:
            layer.forward = functools.partial(_layer_norm, kernels, layer)
        elif type(layer) is SiluAndMul:
            layer.forward = functools.partial(_by_rows, kernel=kernels.silu_and_mul)


def route_attention(module: torch.nn.Module, kernels: Kernels) -> tuple[AttentionSpec, ...]:
    """Returns the layers' shapes, in the order of the cache."""
    layers = [layer for layer in module.modules() if isinstance(layer, Attention)]
    specs = tuple(AttentionSpec(layer.num_heads, layer.num_kv_heads, layer.head_size) for layer in layers)
    for index, (layer, spec) in enumerate(zip(layers, specs, strict=True)):
        layer.forward = functools.partial(_attention, kernels, index, spec, layer.impl.scale)
        layer._buffers.clear()  # Scales for a quantized cache, which would be idle arguments of every step.
    return specs


def _attention(
    kernels: Kernels,
    index: int,
    spec: AttentionSpec,
    scale: float,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
) -> torch.Tensor:
    call = current_call.get()
    q = jax_view(query).reshape(call.bucket, spec.num_heads, spec.head_dim)
    k, v = (jax_view(x).reshape(call.bucket, spec.num_kv_heads, spec.head_dim) for x in (key, value))
    out, call.cache[index] = kernels.paged_attention(q, k, v, call.cache[index], call.layout, scale=scale)
    return torch_view(out.reshape(call.bucket, -1))


def _rms_norm(
    kernels: Kernels, layer: RMSNorm | GemmaRMSNorm, x: torch.Tensor, residual: torch.Tensor | None = None
) -> torch.Tensor | tuple[torch.Tensor, torch.Tensor]:
    if isinstance(layer, GemmaRMSNorm):
        weight = jax_view(layer.weight).astype(jnp.float32) + 1
    else:
        weight = jax_view(layer.weight) if layer.has_weight else jnp.ones(x.shape[-1])
    total = x if residual is None else x + residual
    out = _by_rows(
        total, lambda rows, num_rows: kernels.rms_norm(rows, weight, layer.variance_epsilon, num_rows)
    )
    return out if residual is None else (out, total)


def _layer_norm(kernels: Kernels, layer: LayerNorm | torch.nn.LayerNorm, x: torch.Tensor) -> torch.Tensor:
    weight = jnp.ones(x.shape[-1]) if layer.weight is None else jax_view(layer.weight)
    bias = jnp.zeros(x.shape[-1]) if layer.bias is None else jax_view(layer.bias)
    return _by_rows(x, lambda rows, num_rows: kernels.layer_norm(rows, weight, bias, layer.eps, num_rows))


def _by_rows(x: torch.Tensor, kernel: Callable[[jax.Array, jax.Array], jax.Array]) -> torch.Tensor:
    """Applies kernel(rows, number of real rows) along the last axis of x."""
    call = current_call.get()
    rows = jax_view(x).reshape(-1, x.shape[-1])
    # With a row for each head, the model may have put heads before tokens, and padding anywhere.
    num_rows = call.num_rows if len(rows) == call.bucket else jnp.int32(len(rows))
    return torch_view(kernel(rows, num_rows).reshape(*x.shape[:-1], -1))
