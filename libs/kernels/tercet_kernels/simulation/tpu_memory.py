"""The loads, stores and waits of JAX's TPU interpreter, extended for tokamax's kernels.

JAX's own follow only slices. These kernels also look at a buffer through bitcasts and reshapes, repeat a row
with a stride of zero, and make copies of no bytes. Each slice is checked against the view that it is cut
from, so an access that strays into a neighbouring part of the same buffer is a fault too.
"""

import linecache
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from jax._src import source_info_util
from jax._src.pallas.mosaic.core import AccessAssumptionTransform
from jax._src.pallas.mosaic.interpret import interpret_pallas_call as interpreter
from jax._src.pallas.mosaic.interpret.utils import get_uninitialized_value
from jax._src.state.indexing import NDIndexer
from jax._src.state.types import BitcastTransform, ReshapeTransform
from jax.experimental.pallas import Slice

from tercet_kernels.simulation.numpy_ops import Array, KernelFaultError

_LANES = 128
_HBM = ("any", "hbm")
# tokamax's loads that may be one place out of bounds, where the kernel then discards the value. They give
# poison, so the results would show it if one were used.
_DISCARDED_LOADS = (
    "kv_len = jnp.where(is_valid, kv_lens_ref[s_idx], 0)",  # MLA, for a lane with no sequence.
    "q_start = jnp.where(is_valid, cu_q_lens_ref[s_idx], 0)",
    "tiled_out_ref[last_row],",  # The grouped matmul, for a tile that is full.
)


class _Access:
    """What a chain of transforms selects of a buffer.

    Each view has an extra last axis, for the buffer's numbers that make up one of the view's. That way a
    bitcast copies nothing.
    """

    def __init__(self, buffer: Array, transforms: Sequence[Any], *, has_padded_rows: bool) -> None:
        self._view, self._dtype = buffer[..., None], buffer.dtype
        self._copies: list[tuple[Array, Array]] = []  # Views that NumPy had to copy, each with its copy.
        self._has_padded_rows = has_padded_rows
        for transform in transforms:
            if isinstance(transform, NDIndexer):
                self._index(transform.indices)
            elif isinstance(transform, ReshapeTransform):
                self._reshape(*transform.shape, self._view.shape[-1])
            elif isinstance(transform, BitcastTransform):
                self._bitcast(np.dtype(transform.dtype))
            elif not isinstance(transform, AccessAssumptionTransform):  # That is a hint to the compiler.
                raise NotImplementedError(f"The simulator cannot view a buffer through {transform}.")

    def read(self) -> Array:
        numbers = np.empty(self._view.shape, self._view.dtype)
        _copy(self._view, numbers)
        return numbers.view(self._dtype)[..., 0][()]

    def write(self, value: Array) -> None:
        if value.shape != self._view.shape[:-1]:
            raise IndexError(f"an array of {value.shape} into a view of {self._view.shape[:-1]}")
        _copy(np.asarray(value)[..., None].view(self._view.dtype), self._view)
        for view, copy in reversed(self._copies):
            view[...] = copy.reshape(view.shape)

    def _index(self, indices: Sequence[Any]) -> None:
        if self._has_padded_rows and len(indices) > 1 and isinstance(last := indices[-1], Slice):
            self._pad_rows(int(last.start) + int(last.size))
        shape = self._view.shape[:-1]
        self._view = self._view[*(_checked_index(*axis, shape) for axis in zip(indices, shape, strict=True))]
        slices = [part for part in indices if isinstance(part, Slice)]
        if any(part.stride == 0 for part in slices):
            sizes = (int(part.size) for part in slices)
            self._view = np.broadcast_to(self._view, (*sizes, self._view.shape[-1]))

    def _pad_rows(self, end: int) -> None:
        """In HBM a row is stored in whole multiples of 128 lanes, and a copy may take in the padding."""
        *leading, width, parts = self._view.shape
        if width < end <= width + -width % _LANES:
            padded = _poison((*leading, end, parts), self._view.dtype)
            padded[..., :width, :] = self._view
            self._copies.append((self._view, padded[..., :width, :]))
            self._view = padded

    def _reshape(self, *shape: int) -> None:
        reshaped = self._view.reshape(shape)
        if not np.may_share_memory(reshaped, self._view):
            self._copies.append((self._view, reshaped))
        self._view = reshaped

    def _bitcast(self, dtype: np.dtype[Any]) -> None:
        """A TPU packs neighbouring rows into a word, where NumPy would pack neighbouring columns."""
        if not (parts := dtype.itemsize // self._view.dtype.itemsize):
            raise NotImplementedError(f"The simulator cannot view a buffer of {self._view.dtype} as {dtype}.")
        *leading, _, width, _ = self._view.shape
        self._view = self._view.swapaxes(-1, -2)
        self._reshape(*leading, -1, parts, width)
        self._view, self._dtype = self._view.swapaxes(-1, -2), dtype


def _copy(source: Array, target: Array) -> None:
    """Copy a part at a time, as integers. NumPy is slow on a short last axis, and on other dtypes."""
    bits = f"u{source.itemsize}"
    for part in range(source.shape[-1]):
        target.view(bits)[..., part] = source.view(bits)[..., part]


def _checked_index(part: Any, size: int, shape: tuple[int, ...]) -> int | slice:
    if not isinstance(part, Slice):
        if not 0 <= (index := int(part)) < size:
            raise IndexError(f"index {index} on an axis of {size}, in a view of {shape}")
        return index
    start, count = int(part.start), int(part.size)
    if count == 0:
        return slice(0, 0)
    stop = start + (count - 1) * part.stride + 1
    if count < 0 or start < 0 or stop > size:
        raise IndexError(f"{start}:{stop} on an axis of {size}, in a view of {shape}")
    return slice(start, stop, part.stride or 1)


def _poison(shape: Sequence[int], dtype: Any) -> Array:
    return np.full(shape, get_uninitialized_value(dtype, "nan"), dtype)


def _buffer(device: Array, core: Array, memory_space: Array, buffer_id: Array) -> tuple[Array, bool]:
    """Return the interpreter's buffer, and whether it is in HBM."""
    space = interpreter.TPU_MEMORY_SPACE_NAMES[int(memory_space)]
    key = space, int(buffer_id), int(device), 0 if space in _HBM else int(core)
    buffer: Any = interpreter._get_shared_memory().mem[key]
    return buffer.content, space in _HBM


def _source_line(source_info: Any) -> tuple[str, str]:
    """Return the place and the text of the kernel's line."""
    if not (frame := source_info and source_info_util.user_frame(source_info.traceback)):
        return "a copy that Pallas makes", ""
    text = linecache.getline(frame.file_name, frame.start_line).strip()
    return f"{Path(frame.file_name).name}:{frame.start_line}", text


def _get(token: Array, *where: Any, source_info: Any = None, **_: Any) -> tuple[Array, Array]:
    (buffer, is_hbm), transforms = _buffer(*where[:4]), where[4]
    try:
        return token, _Access(buffer, transforms, has_padded_rows=is_hbm).read()
    except IndexError as error:
        place, text = _source_line(source_info)
        if text in _DISCARDED_LOADS:
            return token, _poison(transforms[-1].get_indexer_shape(), buffer.dtype)
        raise KernelFaultError(f"a read out of bounds at {place}: {error}") from None


def _store(token: Array, *where: Any, source_info: Any = None, **_: Any) -> Array:
    (buffer, is_hbm), (transforms, value) = _buffer(*where[:4]), where[4:6]
    try:
        _Access(buffer, transforms, has_padded_rows=is_hbm).write(value)
    except IndexError as error:
        raise KernelFaultError(f"a write out of bounds at {_source_line(source_info)[0]}: {error}") from None
    return token


def _swap(token: Array, *arguments: Any, source_info: Any) -> tuple[Array, Array]:
    *where, value, mask = arguments
    try:
        before = _get(token, *where)[1]
    except KernelFaultError:  # It is the write that is at fault, and `_store` says so.
        before = value
    stored = value if mask is None else np.where(mask, value, before)
    return _store(token, *where, stored, source_info=source_info), before


def _dma_wait(
    token: Array, device: Array, core: Array, sem_id: Array, size: Array, source_info: Any
) -> Array:
    """Make copies only now, as JAX does, so that data used too early is stale. JAX's own wait may not end."""
    memory = interpreter._get_shared_memory()
    core_id = memory.get_global_core_id(int(device), int(core))
    semaphore: Any = memory.get_semaphores_and_increment_clock([int(sem_id)], core_id)[0][0]
    while (arrived := semaphore.count_by_core[core_id]) < size:
        if not semaphore.tasks[core_id]:
            place = _source_line(source_info)[0]
            raise KernelFaultError(f"an endless wait at {place}: for {size} bytes, of which {arrived} come")
        semaphore.tasks[core_id].pop()()
    semaphore.count_by_core[core_id] -= size
    return token


def _validate(token: Array, device: Array) -> Array:
    memory = interpreter._get_shared_memory()
    if memory.get_sempahores_with_nonzero_count(int(device)):
        raise KernelFaultError("a semaphore is not zero when the kernel ends")
    # A copy that is never awaited is never made, so it has raised no semaphore and met no bounds check.
    waiting: list[Any] = [task for each in memory.sem.values() for tasks in each.tasks for task in tasks]
    for copy in (task.__self__ for task in waiting):
        if not any(map(_selects_nothing, copy.src_transforms)):
            raise KernelFaultError(f"nothing waits for the copy at {_source_line(copy.source_info)[0]}")
    return token


def _selects_nothing(transform: Any) -> bool:
    return isinstance(transform, NDIndexer) and 0 in transform.get_indexer_shape()


# By their names in JAX's interpreter.
CALLBACKS: dict[str, Callable[..., Any]] = {
    name: interpreter.fail_on_exception(callback)
    for name, callback in (
        ("get", _get),
        ("store", _store),
        ("swap", _swap),
        ("dma_wait", _dma_wait),
        ("_validate", _validate),
    )
}
