"""Runs a kernel for Pallas's Triton back end in NumPy, one program of its grid after another.

JAX's own interpreter for such kernels moves an access that is out of bounds back in, and gives NaN where a
card's maximum ignores it. This one reports the access, and counts the bytes that are read.
"""

import collections
import contextlib
import functools
import threading
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax import lax
from jax._src import source_info_util
from jax.experimental import pallas as pl
from jax.extend.core import JaxprEqn
from jax.sharding import AbstractDevice

from tercet_kernels.gpu.cards import Card
from tercet_kernels.simulation import mosaic_interpreter
from tercet_kernels.simulation.evaluator import Function, Rules, as_function
from tercet_kernels.simulation.gpu_memory import Block, Buffer, poison
from tercet_kernels.simulation.numpy_ops import Array, KernelFaultError

_TF32_BITS = np.uint32(0xFFFFE000)
# The inline assembly that kernels use, each as a function that returns its results.
_INSTRUCTIONS: dict[str, Function] = {
    "ex2.approx.ftz.f32 $0, $1;": lambda x: [np.exp2(x) * (x >= -126)],
    "fma.rn.f32 $0, $1, $2, $3;": lambda x, y, z: [(x.astype(np.float64) * y + z).astype(np.float32)],
}


class GpuInterpreter:
    """A `simulator.Interpreter`."""

    def __init__(self, card: Card) -> None:
        self.card = card
        self.bytes_read: collections.Counter[tuple[int, ...]] = collections.Counter()  # By the array's shape.
        self._one_at_a_time = threading.Lock()  # Each device has its own thread.
        self._program_ids: tuple[int, ...] = ()

    @property
    def device(self) -> AbstractDevice:
        return self.card.abstract_device

    def running(self) -> contextlib.AbstractContextManager[Any]:
        return self._one_at_a_time

    def translate(self, call: JaxprEqn) -> Function:
        if call.primitive.name != "pallas_call":
            return mosaic_interpreter.translate(call)
        mapping = call.params["grid_mapping"]
        kernel = as_function(call.params["jaxpr"], self._rules(mapping.grid))
        views = [_block_view(each) for each in mapping.block_mappings]

        def run(*operands: Array) -> Sequence[Array]:
            inputs, outputs = _buffers(call, operands)
            buffers = [*inputs, *outputs]
            for ids in np.ndindex(*mapping.grid):
                self._program_ids = ids
                kernel(*(view(buffer, ids) for view, buffer in zip(views, buffers, strict=True)))
            for buffer in set(buffers):
                self.bytes_read[buffer.shape] += buffer.bytes_read
            return [buffer.elements.reshape(buffer.shape) for buffer in outputs]

        return run

    def _rules(self, grid: Sequence[int]) -> Rules:
        return {
            "program_id": lambda equation: lambda: np.int32(self._program_ids[equation.params["axis"]]),
            "num_programs": lambda equation: lambda: np.int32(grid[equation.params["axis"]]),
            **dict.fromkeys(("get", "swap", "masked_load", "masked_swap"), _access),
            "dot_general": _dot,
            "elementwise_inline_asm": lambda equation: _INSTRUCTIONS[equation.params["asm"]],
            # Of a number and NaN, a card takes the number.
            "max": lambda _: np.fmax,
            "min": lambda _: np.fmin,
            "reduce_max": lambda equation: functools.partial(np.fmax.reduce, axis=equation.params["axes"]),
            "reduce_min": lambda equation: functools.partial(np.fmin.reduce, axis=equation.params["axes"]),
        }


def _buffers(call: JaxprEqn, operands: Sequence[Array]) -> tuple[list[Buffer], list[Buffer]]:
    """Return the call's operands and results. A result that aliases an operand is the same buffer."""
    inputs = [Buffer(np.asarray(each), is_result=False) for each in operands]
    sources = {result: operand for operand, result in call.params["input_output_aliases"]}
    outputs = []
    for index, result in enumerate(call.params["out_avals"]):
        if index in sources:
            inputs[sources[index]] = Buffer(np.array(operands[sources[index]]), is_result=True)
            outputs.append(inputs[sources[index]])
        else:
            outputs.append(Buffer(np.full(result.shape, poison(result.dtype)), is_result=True))
    return inputs, outputs


def _block_view(mapping: Any) -> Callable[[Buffer, tuple[int, ...]], Block]:
    """Return what gives a program its block of a buffer, by the buffer's `BlockSpec`."""
    index_map = as_function(mapping.index_map_jaxpr, {})
    sizes = [None if isinstance(each, pl.Squeezed) else each.block_size for each in mapping.block_shape]
    steps = [each.block_size if isinstance(each, pl.Blocked) else 1 for each in mapping.block_shape]

    def view(buffer: Buffer, ids: tuple[int, ...]) -> Block:
        indices = index_map(*map(np.int32, ids))
        return Block(buffer, [int(i) * step for i, step in zip(indices, steps, strict=True)], sizes)

    return view


def _access(equation: JaxprEqn) -> Callable[..., Array]:
    """A load or a store. The value that a store replaces is not modelled, and reads as poison."""
    name, parameters = equation.primitive.name, equation.params
    result: Any = equation.outvars[0].aval
    replaced = np.broadcast_to(poison(result.dtype), result.shape)

    def run(*operands: Any) -> Array:
        mask = other = value = None
        if name == "get":
            block, indexers = operands[0], parameters["tree"].unflatten(operands[1:])
        elif name == "swap":
            block, value, indexers = *operands[:2], parameters["tree"].unflatten(operands[2:])
        elif name == "masked_load":
            block, indexers, mask, other = parameters["args_tree"].unflatten(operands)
        else:
            block, indexers, value, mask = parameters["args_tree"].unflatten(operands)
        (indices,) = [each.indices for each in indexers] or [[pl.Slice(0, size) for size in result.shape]]
        try:
            if value is None:
                return block.load(indices, mask, other)
            block.store(indices, value, mask)
        except KernelFaultError as fault:
            raise KernelFaultError(
                f"{fault}, at {source_info_util.summarize(equation.source_info)}"
            ) from None
        return replaced

    return run


def _dot(equation: JaxprEqn) -> Callable[..., Array]:
    """A product of two matrices. It is summed in float64, so that BLAS's choice of order changes no bit."""
    ((left_axis,), (right_axis,)), _ = equation.params["dimension_numbers"]
    is_exact = any(
        each in (lax.Precision.HIGHEST, lax.DotAlgorithmPreset.F32_F32_F32)
        for each in jax.tree.leaves(equation.params["precision"])
    )
    result: Any = equation.outvars[0].aval

    def operand(x: Array) -> Array:
        if x.dtype == np.float32 and not is_exact:  # Tensor cores drop the last 13 bits.
            x = (x.view(np.uint32) & _TF32_BITS).view(np.float32)
        return x.astype(np.float64)

    def run(left: Array, right: Array) -> Array:
        product = operand(left if left_axis else left.T) @ operand(right.T if right_axis else right)
        return product.astype(result.dtype)

    return run
