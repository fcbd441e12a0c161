"""Rotary embeddings: tables in place of transformers' layers, and the tags that let attention absorb them.

With tables, as vLLM's own layers have, a step looks its angles up, so they cannot vary with the batch.
"""

import functools
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax.numpy as jnp
import torch
from torchax.interop import jax_view
from vllm.config import ModelConfig
from vllm.model_executor.layers.rotary_embedding import RotaryEmbedding

from tercet_runtime.vllm_bridge.errors import UnsupportedFeatureError
from tercet_runtime.vllm_bridge.fusion import Rotated, set_origin
from tercet_runtime.vllm_bridge.trace_context import current_trace


class TercetRotaryEmbedding(RotaryEmbedding):  # type: ignore[misc]
    def forward_native(
        self, positions: torch.Tensor, query: torch.Tensor, key: torch.Tensor | None = None
    ) -> Any:
        results = super().forward_native(positions, query, key)
        if key is not None and self.is_neox_style and self.rotary_dim == self.head_size:
            halves = jnp.split(jax_view(self.cos_sin_cache)[jax_view(positions)], 2, axis=-1)
            angles = jnp.tile(halves[0], 2), jnp.tile(halves[1], 2)
            for result, x in zip(results, (query, key), strict=True):
                set_origin(result, Rotated(jax_view(x), angles, is_by_token=True))
        return results


class RotaryTable(torch.nn.Module):  # type: ignore[misc]
    """A table of what a transformers rotary embedding returns for every position of the context."""

    def __init__(self, rotary: torch.nn.Module, config: ModelConfig) -> None:
        super().__init__()
        # `rope_type` is by layer type where layers differ.
        rope_types = rotary.rope_type if isinstance(rotary.rope_type, dict) else {"": rotary.rope_type}
        if "dynamic" in rope_types.values():  # Its angles depend on the longest sequence in the batch.
            raise UnsupportedFeatureError(config.architecture, "dynamic RoPE scaling")
        if hasattr(rotary, "mrope_section"):
            raise UnsupportedFeatureError(config.architecture, "M-RoPE in transformers' class")
        like, positions = torch.empty(0, dtype=config.dtype), torch.arange(config.max_model_len)[None]
        for layer_type in rope_types:
            cos, sin = rotary(like, positions, *([layer_type] if layer_type else []))
            self.register_buffer(f"{layer_type}_cos", cos[0])
            self.register_buffer(f"{layer_type}_sin", sin[0])

    def forward(
        self, x: torch.Tensor, position_ids: torch.Tensor, layer_type: str = ""
    ) -> tuple[torch.Tensor, torch.Tensor]:
        cos, sin = getattr(self, f"{layer_type}_cos"), getattr(self, f"{layer_type}_sin")
        return cos[position_ids], sin[position_ids]


def tag_transformers_rotation(rotate: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Call a model's `apply_rotary_pos_emb`, and tag the results if `rotary_attention` computes the same."""
    results = rotate(*args, **kwargs)
    if current_trace.get(None) and len(args) == 4 and not kwargs and _rotates_halves(rotate):
        q, k, cos, sin = jax_view(args)
        angles = cos, sin
        # Some models rotate only part of a head.
        if all(x.ndim == 4 and (len(x), *x.shape[2:]) == cos.shape == sin.shape for x in (q, k)):
            for result, x in zip(results, (q, k), strict=True):
                set_origin(result, Rotated(x, angles, is_by_token=False))
    return results


@functools.cache
def _rotates_halves(rotate: Callable[..., Any]) -> bool:
    """Compare the function with the kernel's formula, on whole numbers that leave no room for rounding."""

    def compare() -> bool:
        q, k, cos, sin = torch.arange(4 * 48.0).square().remainder(251).reshape(4, 1, 2, 3, 8)
        cos, sin = cos[:, 0], sin[:, 0]
        expected = [x * cos + x.roll(4, -1) * sin * torch.tensor([-1] * 4 + [1] * 4) for x in (q, k)]
        return all(torch.equal(*pair) for pair in zip(rotate(q, k, cos, sin), expected, strict=True))

    with ThreadPoolExecutor(1) as thread:  # torchax would trace these tensors on this thread.
        outcome = thread.submit(compare)
    return not outcome.exception() and outcome.result()  # It may take other arguments, or other shapes.
