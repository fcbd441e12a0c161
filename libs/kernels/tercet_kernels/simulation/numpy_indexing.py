"""XLA's gather and scatter in NumPy. Kernels have neither, but the code that prepares their inputs does."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from jax.lax import GatherScatterMode

type Array = Any


def gather(
    x: Array,
    starts: Array,
    *,
    dimension_numbers: Any,
    slice_sizes: Sequence[int],
    mode: GatherScatterMode,
    fill_value: Any,
    **_: Any,
) -> Array:
    window_axes, *others = dimension_numbers
    places, is_inside = _places(x.shape, starts, slice_sizes, *others)
    found = x[places]
    if mode == GatherScatterMode.FILL_OR_DROP:
        found = np.where(is_inside, found, np.asarray(fill_value, x.dtype))
    return np.moveaxis(found, range(starts.ndim - 1, found.ndim), window_axes)


def scatter(
    combine: np.ufunc | None,
    x: Array,
    starts: Array,
    updates: Array,
    *,
    dimension_numbers: Any,
    mode: GatherScatterMode,
    **_: Any,
) -> Array:
    """Combine the updates with x's values, or with None replace those."""
    window_axes, collapsed, indexed, batched, starts_batched = dimension_numbers
    window = iter(updates.shape[axis] for axis in window_axes)
    sizes = [1 if axis in (*collapsed, *batched) else next(window) for axis in range(x.ndim)]
    places, is_inside = _places(x.shape, starts, sizes, collapsed, indexed, batched, starts_batched)
    updates = np.moveaxis(updates, window_axes, range(starts.ndim - 1, updates.ndim))
    is_kept, result = (
        np.broadcast_to(is_inside | (mode == GatherScatterMode.CLIP), updates.shape),
        np.array(x),
    )
    kept = tuple(each[is_kept] for each in places)
    if combine:
        combine.at(result, kept, updates[is_kept])
    else:
        result[kept] = updates[is_kept]
    return result


def _places(
    shape: Sequence[int],
    starts: Array,
    sizes: Sequence[int],
    collapsed: Sequence[int],
    indexed: Sequence[int],
    batched: Sequence[int],
    starts_batched: Sequence[int],
) -> tuple[tuple[Array, ...], Array]:
    """Return the indices of each window's elements, moved in bounds, and whether the window was there.

    Their axes are those that list the windows, and then a window's own.
    """
    window_axes = [axis for axis in range(len(shape)) if axis not in (*collapsed, *batched)]
    grid = np.indices((*starts.shape[:-1], *(sizes[axis] for axis in window_axes)), sparse=True)
    firsts = {axis: starts[..., part, *[None] * len(window_axes)] for part, axis in enumerate(indexed)}
    firsts |= {axis: grid[own] for axis, own in zip(batched, starts_batched, strict=True)}
    offsets = dict(zip(window_axes, grid[starts.ndim - 1 :], strict=True))
    places, is_inside = [], np.True_
    for axis, (whole, size) in enumerate(zip(shape, sizes, strict=True)):
        first = np.clip(firsts.get(axis, 0), 0, whole - size)
        is_inside = is_inside & (first == firsts.get(axis, 0))
        places.append(first + offsets.get(axis, 0))
    return np.broadcast_arrays(*places, *grid)[: len(shape)], is_inside
