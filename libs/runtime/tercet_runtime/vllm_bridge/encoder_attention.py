"""An encoder's attention: in both directions, within each of a step's inputs."""

import torch
from torchax.interop import jax_view, torch_view
from vllm.model_executor.layers.attention import EncoderOnlyAttention

from tercet_runtime.vllm_bridge.trace_context import current_trace


def encoder_attention(
    layer: EncoderOnlyAttention, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor
) -> torch.Tensor:
    trace, impl = current_trace.get(), layer.impl
    q, k, v = (jax_view(each).reshape(trace.bucket, -1, layer.head_size) for each in (query, key, value))
    starts = trace.layouts[impl.cache_index].query_starts
    output = trace.platform.encoder_attention(q, k, v, starts, scale=impl.scale, **impl.options)
    trace.cache[impl.cache_index] += 0  # Pipeline stages are given the arrays that they write.
    trace.attended.add(impl.cache_index)
    return torch_view(output.reshape(trace.bucket, -1))
