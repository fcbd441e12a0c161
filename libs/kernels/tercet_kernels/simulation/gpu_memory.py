"""A GPU's memory, as a kernel's loads and stores see it. What a card would do silently is a fault here."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax.experimental import pallas as pl

from tercet_kernels.simulation.numpy_ops import Array, KernelFaultError


def poison(dtype: Any) -> Array:
    """What memory holds before it is written: NaN, or an integer that is no valid index."""
    if jnp.issubdtype(dtype, jnp.integer):
        return np.asarray(jnp.iinfo(dtype).max, dtype)
    return np.asarray(np.nan).astype(dtype)


class Buffer:
    """An operand or a result of one Pallas call."""

    def __init__(self, array: Array, is_result: bool) -> None:
        self.shape = array.shape
        self.elements = np.ascontiguousarray(array).reshape(-1)
        self.is_written = np.zeros(array.size, bool) if is_result else None  # An operand is read-only.
        self.bytes_read = 0


@dataclass(frozen=True)
class Block:
    """One program's view of a buffer: the value of a kernel's `Ref`.

    On a card programs, and a program's warps, run in any order. So a kernel may not read its results, nor
    write any element of them twice.
    """

    buffer: Buffer
    starts: Sequence[int]
    sizes: Sequence[int | None]  # None for an axis that the view lacks.

    def load(self, indices: Sequence[Any], mask: Array | None, other: Array | None) -> Array:
        if self.buffer.is_written is not None:
            raise KernelFaultError("a read of a result")
        offsets, mask = self._offsets("read", indices, mask)
        elements = self.buffer.elements
        self.buffer.bytes_read += elements.itemsize * int(offsets.size if mask is None else mask.sum())
        found = elements.take(offsets, mode="clip")
        if mask is None:
            return found
        unread = poison(elements.dtype) if other is None else np.asarray(other).astype(elements.dtype)
        return np.where(mask, found, unread)

    def store(self, indices: Sequence[Any], value: Array, mask: Array | None) -> None:
        if self.buffer.is_written is None:
            raise KernelFaultError("a write to an operand")
        offsets, mask = self._offsets("write", indices, mask)
        value = np.broadcast_to(value, offsets.shape)
        if mask is not None:
            offsets, value = offsets[mask], value[mask]
        if self.buffer.is_written[offsets].any() or np.unique(offsets).size < offsets.size:
            raise KernelFaultError("two writes to one element")
        self.buffer.elements[offsets], self.buffer.is_written[offsets] = value, True

    def _offsets(self, access: str, indices: Sequence[Any], mask: Array | None) -> tuple[Array, Array | None]:
        """Return each element's place in the buffer, and the mask in their shape, or None if all is true."""
        shape, places = self._places(indices)
        whole = self.buffer.shape
        for place, size, extent in zip(places, self.sizes, whole, strict=True):
            if size and extent % size:  # Pallas masks what the last block has past the array's end.
                is_inside = (place < extent) | (place >= extent + -extent % size)
                mask = is_inside if mask is None else mask & is_inside
        mask = None if mask is None or _compact(mask).all() else np.broadcast_to(mask, shape)
        offsets = np.int64(0)
        for axis, (place, extent) in enumerate(zip(places, whole, strict=True)):
            is_outside = (place < 0) | (place >= extent)
            if is_outside.any() and (mask is None or (is_outside & mask).any()):
                raise KernelFaultError(f"a {access} out of bounds on axis {axis} of an array of {whole}")
            offsets = offsets + place * math.prod(whole[axis + 1 :])
        return np.broadcast_to(offsets, shape), mask

    def _places(self, indices: Sequence[Any]) -> tuple[tuple[int, ...], list[Array]]:
        """Return the access's shape, and its indices on each axis of the buffer, which broadcast to that.

        As in Pallas's lowering, the axes of index arrays come first, and then one for each slice.
        """
        slices = [int(index.size) for index in indices if isinstance(index, pl.Slice)]
        leading = max((np.shape(index) for index in indices if not isinstance(index, pl.Slice)), default=())
        given, later_slices, places = iter(indices), len(slices), []
        for start, size in zip(self.starts, self.sizes, strict=True):
            index = 0 if size is None else next(given)
            if isinstance(index, pl.Slice):
                later_slices -= 1
                place = (int(index.start) + index.stride * np.arange(index.size))[:, *[None] * later_slices]
            else:
                place = _compact(index).astype(np.int64)
                place = place[..., *[None] * len(slices)] if place.ndim else place[()]
            places.append(start + place)
        return (*leading, *slices), places


def _compact(x: Any) -> Array:
    """Undo a broadcast, which leaves less to compute."""
    x = np.asarray(x)
    return x[(*(slice(None) if stride else slice(1) for stride in x.strides), ...)]
