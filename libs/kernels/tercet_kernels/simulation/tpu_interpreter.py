"""One TPU core in JAX's Pallas interpreter, with bounds checks, and with NaN in memory that is unwritten."""

import contextlib
import functools
import threading
from collections.abc import Iterator
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any
from unittest import mock

import jax
import numpy as np
from jax._src.pallas import mpmd, pallas_call
from jax._src.pallas.mosaic.interpret import interpret_pallas_call as interpreter
from jax.experimental.pallas import tpu as pltpu
from jax.extend.core import JaxprEqn
from jax.sharding import AbstractDevice

from tercet_kernels.simulation import tpu_memory
from tercet_kernels.simulation.evaluator import Function, as_function

DEVICE_KINDS = {
    pltpu.ChipVersion.TPU_V5E: "TPU v5 lite",
    pltpu.ChipVersion.TPU_V6E: "TPU v6 lite",
    pltpu.ChipVersion.TPU_7X: "TPU7x",
}

_SETTINGS = pltpu.InterpretParams(uninitialized_memory="nan", dma_execution_mode="on_wait")
_ONE_AT_A_TIME = threading.Lock()  # The interpreter's memory is global, and each device has its own thread.


@dataclass(frozen=True)
class TpuInterpreter:
    """A `simulator.Interpreter`."""

    device_kind: str

    @property
    def device(self) -> AbstractDevice:
        return AbstractDevice(device_kind=self.device_kind, num_cores=1, platform="tpu")

    def translate(self, call: JaxprEqn) -> Function:
        avals: list[Any] = [each.aval for each in call.invars]
        with self.running():
            parameters = (
                as_pallas_call(call, avals) if call.primitive is mpmd.mpmd_map_p else dict(call.params)
            )
            del parameters["interpret"]
            program = functools.partial(
                interpreter.interpret_pallas_call, interpret_params=_SETTINGS, **parameters
            )
            jaxpr = jax.make_jaxpr(program)(*(jax.ShapeDtypeStruct(each.shape, each.dtype) for each in avals))
        return as_function(jaxpr, {})

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        extensions: Any = {**tpu_memory.CALLBACKS, "_get_randomized_grid_coordinates": _in_order}
        with _ONE_AT_A_TIME, mock.patch.multiple(interpreter, **extensions):
            try:
                yield
            finally:
                pltpu.reset_tpu_interpret_mode_state()


def _in_order(grid: tuple[int, ...], *_: Any) -> tuple[Any, ...]:
    """Visit a grid in order, as one core does. JAX would shuffle it with its own random numbers."""
    return (np.zeros(0, np.int32),) * len(grid)


def as_pallas_call(call: JaxprEqn, avals: list[Any]) -> dict[str, Any]:
    """The parameters of the `pallas_call` to which JAX lowers a `pl.kernel` for its interpreter."""
    context: Any = SimpleNamespace(avals_in=avals)
    with mock.patch.object(pallas_call, "_pallas_call_lowering", lambda *_, **parameters: parameters):
        return mpmd._mpmd_map_fallback_lowering(context, *avals, **call.params)
