"""Calls an accelerator's kernels from a program on the CPU."""

import collections
import contextlib
import functools
from collections.abc import Callable, Hashable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Protocol

import jax
import numpy as np
from jax._src import callback, dispatch
from jax.extend.core import Jaxpr, JaxprEqn, Primitive
from jax.interpreters import mlir
from jax.sharding import AbstractDevice, AbstractMesh

from tercet_kernels.simulation.evaluator import Function, as_function
from tercet_kernels.simulation.numpy_ops import Array, KernelFaultError

PALLAS_CALLS = ("pallas_call", "mpmd_map")  # The second is `pl.kernel`.
_KEPT_KERNELS = 64


class Interpreter(Hashable, Protocol):
    """One kind of chip."""

    @property
    def device(self) -> AbstractDevice:
        """The device that kernels are traced for, from which they choose their tiles."""

    def translate(self, call: JaxprEqn) -> Function:
        """Return a function of NumPy arrays that does what a Pallas call would."""

    def running(self) -> contextlib.AbstractContextManager[None]:
        """The context in which such a function runs."""


class Simulator:
    """Launches kernels as `launcher.on_mesh` does, but on the CPU. Each device runs its own."""

    def __init__(self, interpreter: Interpreter) -> None:
        self._interpreter = interpreter
        self.executed: collections.Counter[str] = collections.Counter()  # Pallas calls, by kernel name.

    def __call__[R](self, kernel: Callable[..., R], *arrays: Any, **options: Any) -> R:
        device = jax.sharding.get_abstract_mesh().abstract_device
        if device and device.platform == self._interpreter.device.platform:
            # The whole program is being traced for the chip, to be lowered.
            return kernel(*arrays, **options)
        shapes = jax.tree.map(lambda each: jax.ShapeDtypeStruct(each.shape, each.dtype), arrays)
        trace = jax.make_jaxpr(functools.partial(kernel, **options), return_shape=True)
        jaxpr, results = self._on_chip(lambda: trace(*shapes))
        flat = _simulated_p.bind(*jax.tree.leaves(arrays), traced=_Traced(self, jaxpr))
        return jax.tree.unflatten(jax.tree.structure(results), flat)

    def prepare(self, jaxpr: Jaxpr) -> Function:
        """Return a function of NumPy arrays that runs the jaxpr, with its Pallas calls interpreted."""
        function = self._on_chip(lambda: as_function(jaxpr, dict.fromkeys(PALLAS_CALLS, self._pallas_call)))
        return np.errstate(all="ignore")(function)  # Kernels compute on poison in lanes that they discard.

    def _pallas_call(self, call: JaxprEqn) -> Function:
        name, program = call.params["name"], _translated(self._interpreter, call)

        def run(*inputs: Array) -> Sequence[Array]:
            with self._interpreter.running():
                self.executed[name] += 1
                try:
                    return program(*inputs)
                except KernelFaultError as fault:
                    raise KernelFaultError(f"In the kernel {name}, {fault}.") from None

        return run

    def _on_chip[R](self, work: Callable[[], R]) -> R:
        """Trace for the chip. A new thread is outside the caller's mesh, whose devices are CPUs."""

        def in_context() -> R:
            with jax.sharding.use_abstract_mesh(
                AbstractMesh((), (), abstract_device=self._interpreter.device)
            ):
                return work()

        with ThreadPoolExecutor(1, "simulator") as thread:
            return thread.submit(in_context).result()


@functools.lru_cache(_KEPT_KERNELS)
def _translated(interpreter: Interpreter, call: JaxprEqn) -> Function:
    """A jitted function's equations are the same objects on each call, so layers and checks share these."""
    return interpreter.translate(call)


class _Traced:
    """A kernel's jaxpr, hidden from JAX, which would take it for a part of the CPU's program."""

    def __init__(self, simulator: Simulator, jaxpr: Jaxpr) -> None:
        self.simulator, self.jaxpr = simulator, jaxpr


def _result_types(*_: Any, traced: _Traced) -> list[jax.core.ShapedArray]:
    return [jax.core.ShapedArray(each.shape, each.dtype) for each in traced.jaxpr.out_avals]


def _lower(context: Any, *operands: Any, traced: _Traced) -> Any:
    """`jax.pure_callback` would copy the operands on XLA's threads, all of which may be inside callbacks."""
    function, results = traced.simulator.prepare(traced.jaxpr), context.avals_out
    sharding = callback._callback_op_sharding(context.module_context.axis_context, None, results)
    return callback.emit_python_callback(
        context, function, None, operands, context.avals_in, results, has_side_effect=False, sharding=sharding
    )[0]


_simulated_p = Primitive("simulated_kernel")
_simulated_p.multiple_results = True
_simulated_p.def_impl(functools.partial(dispatch.apply_primitive, _simulated_p))
_simulated_p.def_abstract_eval(_result_types)
mlir.register_lowering(_simulated_p, _lower, platform="cpu", cacheable=False)
