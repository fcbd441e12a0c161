"""Runs a Mosaic GPU kernel, such as tokamax's, in JAX's interpreter, with NaN in memory that is unwritten.

Pipelines are traced in Hopper's form on every card, as the interpreter lacks Ampere's asynchronous copies.
"""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
from jax._src.interpreters import partial_eval
from jax._src.pallas.mosaic.interpret import thread_map
from jax._src.pallas.mosaic_gpu import primitives
from jax._src.pallas.mosaic_gpu.interpret import (
    gpu_callbacks,
    interpret_pallas_call,
    jaxpr_interpret,
    params,
    shared_memory,
)
from jax.extend.core import Jaxpr, JaxprEqn

from tercet_kernels.simulation.evaluator import Function, as_function
from tercet_kernels.simulation.numpy_ops import Array
from tercet_kernels.simulation.tpu_interpreter import as_pallas_call

# tokamax's only inline code here is a memory fence.
_SETTINGS = params.InterpretGPUParams(uninitialized_memory="nan", inline_mgpu="ignore")
_ONE_AT_A_TIME = threading.Lock()  # The interpreter's memory is global.
_jax_arithmetic = jaxpr_interpret.JaxprInterpreter._interpret_arithmetic_primitive


def translate(call: JaxprEqn) -> Function:
    """Return a function of NumPy arrays that does what the call of a `plgpu.kernel` would."""
    avals: list[Any] = [each.aval for each in call.invars]
    with _extended():
        parameters = as_pallas_call(call, avals)
        del parameters["interpret"]
        interpret = functools.partial(
            interpret_pallas_call.interpret_pallas_call, interpret_params=_SETTINGS, **parameters
        )
        jaxpr = jax.make_jaxpr(interpret)(*(jax.ShapeDtypeStruct(each.shape, each.dtype) for each in avals))
    program = as_function(jaxpr, {})

    def run(*operands: Array) -> Sequence[Array]:
        with _extended():
            try:
                return program(*operands)
            finally:
                gpu_callbacks.reset_gpu_interpret_mode_state()

    return run


@contextlib.contextmanager
def _extended() -> Iterator[None]:
    with (
        _ONE_AT_A_TIME,
        mock.patch.object(jaxpr_interpret.JaxprInterpreter, "_interpret_arithmetic_primitive", _arithmetic),
        mock.patch.object(thread_map, "_thread_map_callback", _run_threads),
        mock.patch.object(shared_memory, "_to_int", _to_int),
    ):
        yield


def _to_int(x: Any) -> Any:
    """JAX's refuses NumPy's integers."""
    return x if isinstance(x, jax.core.Tracer) else int(x)


def _arithmetic(interpreter: Any, equation: JaxprEqn, read_inputs: Callable[[], Sequence[Any]]) -> Any:
    """Add the tensor cores' product on Ampere, which JAX's interpreter lacks."""
    if equation.primitive is not primitives.mma_p:
        return _jax_arithmetic(interpreter, equation, read_inputs)
    total, left, right = read_inputs()
    return total + jnp.dot(left, right, preferred_element_type=total.dtype)


@functools.lru_cache(16)
def _thread_program(jaxpr: Jaxpr) -> Function:
    """Its constants are its first arguments."""
    return np.errstate(all="ignore")(as_function(partial_eval.convert_constvars_jaxpr(jaxpr), {}))


def _run_threads(
    jaxpr: Jaxpr,
    token: Array,
    device_id: Any,
    count: Array,
    constants: Any,
    inputs: Any,
    *,
    on_exception: Any,
) -> Array:
    """Run a kernel's warpgroups, or a group's warps, side by side. JAX would compile their program."""
    program = _thread_program(jaxpr)

    def run(thread: int) -> None:
        try:
            program(*constants, np.int32(thread), *jax.tree.leaves(inputs))
        except Exception as error:
            on_exception(error, device_id=device_id, token=token)  # It wakes those that wait for this one.
            raise

    with ThreadPoolExecutor(int(count), "warps") as threads:
        list(threads.map(run, range(int(count))))
    return token
