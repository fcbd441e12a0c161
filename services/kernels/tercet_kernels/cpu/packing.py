"""Lays weights out in the order that the native matmul reads them."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np

PANEL_WIDTH = 32  # kPanelWidth in native/kernels.h


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class PackedWeight:
    """A weight [N, K], cut into panels of output columns. The last panel is padded with zeros."""

    panels: jax.Array | np.ndarray  # [ceil(N / PANEL_WIDTH), K, PANEL_WIDTH]
    num_outputs: int = dataclasses.field(metadata={"static": True})


def pack_weight(weight: np.ndarray) -> PackedWeight:
    """Packs a weight [N, K], keeping its dtype. The result is on the host, for the caller to place."""
    if weight.dtype not in (jnp.bfloat16, np.float16, np.float32):
        raise ValueError(f"CPU weights must be bfloat16, float16 or float32, not {weight.dtype}")
    num_outputs, depth = weight.shape
    if padding := -num_outputs % PANEL_WIDTH:
        weight = np.concatenate([weight, np.zeros((padding, depth), weight.dtype)])
    # Columns c and c + 16 of a bfloat16 panel share a 32-bit word, so that a shift and a mask widen them.
    halves = 2 if weight.dtype == jnp.bfloat16 else 1
    columns = weight.reshape(-1, halves, PANEL_WIDTH // halves, depth).transpose(0, 3, 2, 1)
    return PackedWeight(np.ascontiguousarray(columns).reshape(-1, depth, PANEL_WIDTH), num_outputs)
