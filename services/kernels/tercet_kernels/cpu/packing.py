"""Lays weights out in the order that the native matmul reads them."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np

from tercet_kernels.cpu import library
from tercet_kernels.cpu.arena import Arena

_ARENA = Arena()


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class PackedWeight:
    """A weight [N, K], cut into panels of output columns. The last panel is padded with zeros.

    A panel is two vectors wide, so the packing belongs to the instruction set in use.
    """

    panels: jax.Array | np.ndarray  # [ceil(N / width), K, width], or uint32 with K / 2 if paired
    num_outputs: int = dataclasses.field(metadata={"static": True})

    @property
    def depth(self) -> int:
        return self.panels.shape[1] * (2 if self.panels.dtype == np.uint32 else 1)


def pack_weight(weight: np.ndarray, *, paired: bool = False) -> PackedWeight:
    """Packs a weight [N, K], keeping its values. The result is on the host, for the caller to place.

    With `paired`, a bfloat16 weight of even depth is packed for the processor's bfloat16 dot products,
    if it has them. A matmul with such a weight first rounds its input to bfloat16.
    """
    if weight.dtype not in (jnp.bfloat16, np.float16, np.float32):
        raise ValueError(f"CPU weights must be bfloat16, float16 or float32, not {weight.dtype}")
    if paired and library.multiplies_pairs() and weight.dtype == jnp.bfloat16 and weight.shape[1] % 2 == 0:
        weight = np.ascontiguousarray(weight).view(np.uint32)
    num_outputs, depth = weight.shape
    width = library.panel_width()
    if padding := -num_outputs % width:
        weight = np.concatenate([weight, np.zeros((padding, depth), weight.dtype)])
    # The two vectors of a bfloat16 panel are interleaved, so that a shift and a mask widen them.
    halves = 2 if weight.dtype == jnp.bfloat16 else 1
    columns = weight.reshape(-1, halves, width // halves, depth).transpose(0, 3, 2, 1)
    panels = _ARENA.empty(columns.shape, weight.dtype)
    panels[...] = columns
    return PackedWeight(panels.reshape(-1, depth, width), num_outputs)


def pack_stack(weights: np.ndarray, *, paired: bool = False) -> PackedWeight:
    """Packs weights [G, N, K] one after another, each in whole panels."""
    _, num_outputs, depth = weights.shape
    if padding := -num_outputs % library.panel_width():
        weights = np.pad(weights, ((0, 0), (0, padding), (0, 0)))
    return dataclasses.replace(
        pack_weight(weights.reshape(-1, depth), paired=paired), num_outputs=num_outputs
    )
