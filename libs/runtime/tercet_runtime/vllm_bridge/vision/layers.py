"""What towers have and language models lack, on the platform's kernels."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import torch
from torchax.interop import jax_view, torch_view
from vllm.model_executor.layers.attention import MMEncoderAttention
from vllm.model_executor.layers.conv import ConvLayerBase
from vllm.model_executor.model_loader.weight_utils import default_weight_loader

from tercet_runtime.vllm_bridge.trace_context import current_trace


class TercetTowerAttention(MMEncoderAttention):  # type: ignore[misc]
    def forward(
        self,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        cu_seqlens: torch.Tensor | None = None,
        **_: Any,
    ) -> torch.Tensor:
        parts = jax_view((query, key, value))
        if query.ndim == 3 and query.shape == key.shape:
            # They are slices of one projection, which XLA copies unless its batch axis goes first.
            parts = jnp.split(jnp.concatenate(parts, axis=2)[0], 3, axis=1)
        q, k, v = (x.reshape(query.shape[1], -1, self.head_size) for x in parts)
        starts = jnp.array([0, len(q)]) if cu_seqlens is None else jax_view(cu_seqlens)
        output = current_trace.get().platform.encoder_attention(q, k, v, starts, scale=self.scale)
        return torch_view(output.reshape(query.shape))


def transformers_attention(
    layer: torch.nn.Module, *inputs: torch.Tensor | None, scaling: float, segments: torch.Tensor, **_: Any
) -> tuple[torch.Tensor, None]:
    """The same for a tower of transformers', whose query, key and value are [1, H, T, D]."""
    q, k, v = (jax_view(x)[0].swapaxes(0, 1) for x in inputs[:3])
    output = current_trace.get().platform.encoder_attention(q, k, v, jax_view(segments), scale=scaling)
    return torch_view(output[None]), None


def patch_embedding(convolution: ConvLayerBase) -> torch.nn.Linear:
    """Return a linear layer that stands for a convolution over patches, so that its weight is a matrix."""
    has_bias, dtype = convolution.bias is not None, convolution.weight.dtype
    layer = torch.nn.Linear(convolution.input_size, convolution.out_channels, has_bias, dtype=dtype)
    layer.requires_grad_(False)
    layer.weight.weight_loader = lambda parameter, tensor: default_weight_loader(parameter, tensor.flatten(1))
    layer.register_forward_pre_hook(lambda _, inputs: _cut_into_patches(inputs[0], convolution.kernel_size))
    layer.register_forward_hook(lambda _, __, output: torch_view(jnp.moveaxis(jax_view(output), -1, 1)))
    return layer


def _cut_into_patches(images: torch.Tensor, patch: tuple[int, ...]) -> torch.Tensor:
    """From [B, C, *sides] to [B, *patches along each side, the values of a patch]."""
    x = jax_view(images)
    counts = [side // size for side, size in zip(x.shape[2:], patch, strict=True)]
    whole = x[..., *(slice(count * size) for count, size in zip(counts, patch, strict=True))]
    split = whole.reshape(*x.shape[:2], *(each for pair in zip(counts, patch, strict=True) for each in pair))
    by_patch = split.transpose(0, *range(2, split.ndim, 2), *range(1, split.ndim, 2))
    return torch_view(by_patch.reshape(len(x), *counts, -1))


class TowerOperators(torch.overrides.TorchFunctionMode):  # type: ignore[misc]
    """A context for tracing a tower, which changes two of torch's functions."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        # A tower moves its input to the device of a weight, which `take_matrices` has left empty on the host.
        if func is torch.Tensor.to and len(args) == 1 and "dtype" not in kwargs:
            return args[0]
        is_product = func in (torch.matmul, torch.Tensor.matmul, torch.Tensor.__matmul__)
        if is_product and current_trace.get().platform.is_batch_invariant:
            return torch_view(_multiply_in_order(*jax_view(args)))
        return func(*args, **kwargs)


@functools.partial(jnp.vectorize, signature="(m,k),(k,n)->(m,n)")
def _multiply_in_order(left: jax.Array, right: jax.Array) -> jax.Array:
    """For a small product with no packed weight. XLA would order its sums by the number of threads."""

    def add(total: jax.Array, pair: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, None]:
        return total + jnp.outer(*pair), None

    return jax.lax.scan(add, jnp.zeros((len(left), right.shape[1]), left.dtype), (left.T, right), unroll=8)[0]
