"""JAX's primitives in NumPy. A kernel that needs another is refused by its name, until it is added here."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

from tercet_kernels.simulation import numpy_indexing

type Array = Any  # An array or a scalar of NumPy's.
type Axes = Sequence[int]


class KernelFaultError(Exception):
    """A kernel did what would hang a chip, or corrupt its results or memory."""


def _is_float(dtype: Any) -> bool:
    return bool(jnp.issubdtype(dtype, jnp.floating))


def _widen(x: Array) -> Array:
    """Sums of narrow floats are taken in float32, as a chip's matrix and vector units take them."""
    return x.astype(np.float32, copy=False) if _is_float(x.dtype) else x


def _divide(x: Array, y: Array) -> Array:
    return (x - np.fmod(x, y)) // y if x.dtype.kind in "iu" else x / y  # Integers round toward zero.


def _shift_right_logical(x: Array, count: Array) -> Array:
    unsigned = f"u{x.dtype.itemsize}"
    return np.right_shift(x.astype(unsigned), count.astype(unsigned)).astype(x.dtype)


def _select(which: Array, *cases: Array) -> Array:
    if not which.shape:
        return cases[int(which)]
    return np.where(which, *cases[::-1]) if which.dtype == bool else np.choose(which, cases)


def _broadcast_in_dim(x: Array, *, shape: Axes, broadcast_dimensions: Axes, **_: Any) -> Array:
    sizes = dict(zip(broadcast_dimensions, x.shape, strict=True))
    return np.broadcast_to(x.reshape([sizes.get(axis, 1) for axis in range(len(shape))]), shape)


def _iota(*, dtype: Any, shape: Axes, dimension: int, **_: Any) -> Array:
    counts = np.arange(shape[dimension]).astype(dtype)
    return _broadcast_in_dim(counts, shape=shape, broadcast_dimensions=[dimension])


def _reshape(x: Array, *, new_sizes: Axes, dimensions: Axes | None, **_: Any) -> Array:
    return (x if dimensions is None else x.transpose(dimensions)).reshape(new_sizes)


def _slice(x: Array, *, start_indices: Axes, limit_indices: Axes, strides: Axes | None) -> Array:
    return x[tuple(map(slice, start_indices, limit_indices, strides or [1] * x.ndim))]


def _dynamic_slice(x: Array, *starts: Array, slice_sizes: Axes) -> Array:
    inside = [
        min(max(int(start), 0), whole - size)
        for start, whole, size in zip(starts, x.shape, slice_sizes, strict=True)
    ]
    return x[tuple(slice(start, start + size) for start, size in zip(inside, slice_sizes, strict=True))]


def _dynamic_update_slice(x: Array, update: Array, *starts: Array) -> Array:
    result = np.array(x)
    _dynamic_slice(result, *starts, slice_sizes=update.shape)[...] = update
    return result


def _pad(x: Array, value: Array, *, padding_config: Sequence[tuple[int, int, int]]) -> Array:
    if any(min(low, high) < 0 for low, high, _ in padding_config):
        raise NotImplementedError(f"The simulator cannot pad by {padding_config}.")
    steps = [between + 1 for *_, between in padding_config]
    if max(steps, default=1) > 1:
        sizes = [max(0, (size - 1) * step + 1) for size, step in zip(x.shape, steps, strict=True)]
        spread = np.full(sizes, value, x.dtype)
        spread[tuple(slice(None, None, step) for step in steps)] = x
        x = spread
    return np.pad(x, [each[:2] for each in padding_config], constant_values=value)


def _dot_general(
    x: Array, y: Array, *, dimension_numbers: Any, preferred_element_type: Any, **_: Any
) -> Array:
    dtype = preferred_element_type or x.dtype
    (x_summed, y_summed), (x_batch, y_batch) = dimension_numbers

    def as_matrices(array: Array, batch: Axes, summed: Axes) -> tuple[Array, list[int]]:
        free = [axis for axis in range(array.ndim) if axis not in (*batch, *summed)]
        sizes = [math.prod(array.shape[axis] for axis in axes) for axes in (batch, free, summed)]
        wide = _widen(array) if _is_float(array.dtype) else array.astype(dtype)
        return wide.transpose(*batch, *free, *summed).reshape(sizes), [array.shape[axis] for axis in free]

    (left, rows), (right, columns) = as_matrices(x, x_batch, x_summed), as_matrices(y, y_batch, y_summed)
    product = left @ right.swapaxes(1, 2)
    return product.reshape(*(x.shape[axis] for axis in x_batch), *rows, *columns).astype(dtype, copy=False)


def _reduce(combine: np.ufunc, x: Array, *, axes: Axes, **_: Any) -> Array:
    return combine.reduce(_widen(x), tuple(axes)).astype(x.dtype)


def _sort(*operands: Array, dimension: int, num_keys: int, **_: Any) -> list[Array]:
    order = np.lexsort(operands[num_keys - 1 :: -1], dimension)
    return [np.take_along_axis(each, order, dimension) for each in operands]


def _accumulate(combine: np.ufunc, x: Array, *, axis: int, reverse: bool) -> Array:
    flipped = (axis,) if reverse else ()
    return np.flip(combine.accumulate(np.flip(_widen(x), flipped), axis), flipped).astype(x.dtype)


def _bitcast(x: Array, *, ty: Any, dim: int) -> Array:
    """Pallas's bitcast: neighbours along `dim` are the parts of one wider number."""
    if jnp.dtype(ty).itemsize == x.dtype.itemsize:
        return x.view(ty)
    return np.moveaxis(np.ascontiguousarray(np.moveaxis(x, dim, -1)).view(ty), -1, dim)


def _roll(x: Array, shift: Array, *, axis: int, stride: int | None, **_: Any) -> Array:
    if stride is not None:
        raise NotImplementedError("The simulator cannot roll with a stride.")
    return np.roll(x, int(shift), axis)


def _multiple_of(x: Array, *, values: Axes) -> Array:
    """The compiler takes this promise on trust, and picks aligned instructions by it."""
    if np.any(x % np.array(values)):
        raise KernelFaultError(f"{x} is promised to be a multiple of {', '.join(map(str, values))}")
    return x


# These need none of their primitive's parameters.
PLAIN: dict[str, Callable[..., Array]] = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": _divide,
    "rem": np.fmod,
    "neg": np.negative,
    "abs": np.abs,
    "sign": np.sign,
    "max": np.maximum,
    "min": np.minimum,
    "exp": np.exp,
    "exp2": np.exp2,
    "log": np.log,
    "log1p": np.log1p,
    "logistic": lambda x: (1 / (1 + np.exp(-_widen(x)))).astype(x.dtype),
    "sqrt": np.sqrt,
    "rsqrt": lambda x: np.reciprocal(np.sqrt(x)),
    "tanh": np.tanh,
    "reciprocal": np.reciprocal,
    "eq": np.equal,
    "ne": np.not_equal,
    "lt": np.less,
    "le": np.less_equal,
    "le_to": np.less_equal,  # It differs only for floats, on which no kernel uses it.
    "gt": np.greater,
    "ge": np.greater_equal,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "not": np.invert,
    "shift_left": np.left_shift,
    "shift_right_arithmetic": np.right_shift,
    "shift_right_logical": _shift_right_logical,
    "select_n": _select,
    "dynamic_update_slice": _dynamic_update_slice,
    "clamp": lambda least, x, most: np.minimum(np.maximum(x, least), most),
    # Hints of where an array lies.
    "with_memory_space_constraint": lambda x: x,
    "optimization_barrier": lambda *arrays: arrays,
    "remove_memory_space": lambda x: x,
    "splash_unvmap_any": lambda x: x,  # It matters only under `vmap`.
}

# These take its parameters as keywords.
WITH_PARAMETERS: dict[str, Callable[..., Array]] = {
    "convert_element_type": lambda x, *, new_dtype, **_: x.astype(new_dtype),
    "bitcast": _bitcast,
    "bitcast_convert_type": lambda x, *, new_dtype: x.view(new_dtype),  # Between types of one size.
    "broadcast_in_dim": _broadcast_in_dim,
    "broadcast_to": lambda x, *, shape: np.broadcast_to(x, shape),
    "iota": _iota,
    "reshape": _reshape,
    "squeeze": lambda x, *, dimensions: x.squeeze(tuple(dimensions)),
    "transpose": lambda x, *, permutation: x.transpose(permutation),
    "slice": _slice,
    "dynamic_slice": _dynamic_slice,
    "gather": numpy_indexing.gather,
    "scatter": functools.partial(numpy_indexing.scatter, None),
    "scatter-add": functools.partial(numpy_indexing.scatter, np.add),
    "rev": lambda x, *, dimensions: np.flip(x, dimensions),
    "integer_pow": lambda x, *, y: x**y,
    "cumsum": functools.partial(_accumulate, np.add),
    "cummax": functools.partial(_accumulate, np.maximum),
    "split": lambda x, *, sizes, axis: np.split(x, np.cumsum(sizes)[:-1], axis),
    "concatenate": lambda *parts, dimension: np.concatenate(parts, dimension),
    "stack": lambda *parts, axis: np.stack(parts, axis),
    "unstack": lambda x, *, axis: np.unstack(x, axis=axis),
    "tile": lambda x, *, reps: np.tile(x, reps),
    "pad": _pad,
    "roll": _roll,
    "dot_general": _dot_general,
    "reduce_sum": functools.partial(_reduce, np.add),
    "reduce_max": functools.partial(_reduce, np.maximum),
    "reduce_min": functools.partial(_reduce, np.minimum),
    "argmax": lambda x, *, axes, index_dtype: x.argmax(*axes).astype(index_dtype),
    "sort": _sort,
    "reduce_and": functools.partial(_reduce, np.logical_and),
    "reduce_or": functools.partial(_reduce, np.logical_or),
    "multiple_of": _multiple_of,
    "platform_index": lambda *, platforms: np.int32(platforms.index(None)),  # The branch for any platform.
}
