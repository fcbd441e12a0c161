"""Turns transformers' rotary embeddings into tables, as vLLM's own already are.

A step then looks its angles up. They cost nothing to compute, and cannot vary with the batch.
"""

import torch

from tercet_runtime.adapter.errors import UnsupportedFeatureError


class RotaryTable(torch.nn.Module):  # type: ignore[misc]
    """What a transformers rotary module returns for every position of the context."""

    def __init__(self, rotary: torch.nn.Module, max_model_len: int, dtype: torch.dtype) -> None:
        super().__init__()
        like, positions = torch.empty(0, dtype=dtype), torch.arange(max_model_len)[None]
        for layer_type in _rope_types(rotary):
            cos, sin = rotary(like, positions, *([layer_type] if layer_type else []))
            self.register_buffer(f"{layer_type}_cos", cos[0])
            self.register_buffer(f"{layer_type}_sin", sin[0])

    def forward(
        self, x: torch.Tensor, position_ids: torch.Tensor, layer_type: str = ""
    ) -> tuple[torch.Tensor, torch.Tensor]:
        return getattr(self, f"{layer_type}_cos")[position_ids], getattr(self, f"{layer_type}_sin")[
            position_ids
        ]


def tabulate_rotary_embeddings(
    module: torch.nn.Module, architecture: str, max_model_len: int, dtype: torch.dtype
) -> None:
    for name, layer in list(module.named_modules()):
        if hasattr(layer, "rope_type") and hasattr(layer, "max_seq_len_cached"):
            # Its angles depend on the longest sequence in the batch.
            if "dynamic" in _rope_types(layer).values():
                raise UnsupportedFeatureError(architecture, "dynamic RoPE scaling")
            module.set_submodule(name, RotaryTable(layer, max_model_len, dtype))


def _rope_types(rotary: torch.nn.Module) -> dict[str, str]:
    """By layer type, which is empty where all layers are alike."""
    return rotary.rope_type if isinstance(rotary.rope_type, dict) else {"": rotary.rope_type}
