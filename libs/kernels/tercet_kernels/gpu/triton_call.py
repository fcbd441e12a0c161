"""The one place where a kernel is handed to Pallas's Triton back end."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax._src.pallas.triton import lowering
from jax.experimental import pallas as pl
from jax.experimental.pallas import triton as plgpu


def triton_call(
    kernel: Callable[..., None], *, name: str, num_warps: int, num_stages: int, **options: Any
) -> Callable[..., Any]:
    """Return `pl.pallas_call` of the kernel. Without a `BlockSpec`, each program sees a whole array."""
    parameters = plgpu.CompilerParams(num_warps=num_warps, num_stages=num_stages)
    return pl.pallas_call(kernel, name=name, compiler_params=parameters, **options)


def _offsets_without_overflow(block_info: lowering.BlockInfo, indexer: Any) -> Any:
    """Have JAX compute 64-bit offsets into any array of over 2^31 elements.

    It takes signed 32-bit ones up to 4 GiB, which overflow from 2 GiB on if an element is one byte, as in an
    FP8 cache. It reads the dtype only to make that choice, so it is shown a wider one.
    """
    array = block_info.full_shape_dtype
    if array.dtype.itemsize == 1:
        block_info = dataclasses.replace(block_info, full_shape_dtype=array.update(dtype=jnp.dtype("int16")))
    return _jax_offsets(block_info, indexer)


_jax_offsets = lowering._compute_offsets_from_indices
lowering._compute_offsets_from_indices = _offsets_without_overflow  # type: ignore[assignment]
