"""Counts the on-chip memory that a traced step's Pallas kernels hold, against what the chip has."""

from collections.abc import Iterator
from typing import Any

import jax
from jax.experimental.pallas import tpu as pltpu
from jax.extend import core

from tercet_common.errors import StartupError
from tercet_kernels.simulation.simulator import PALLAS_CALLS


def check_kernel_memory(step: core.Jaxpr, chip: pltpu.TpuInfo) -> None:
    """Only buffers that name their memory count, without padding. So what this refuses cannot compile."""
    for call in kernel_calls(step):
        asked = getattr(call.params["compiler_params"], "vmem_limit_bytes", None)
        limits = {
            "vector": (pltpu.VMEM, min(asked or chip.vmem_capacity_bytes, chip.vmem_capacity_bytes)),
            "scalar": (pltpu.SMEM, chip.smem_capacity_bytes),
        }
        (kernel,) = core.jaxprs_in_params(call.params)
        for name, (space, limit) in limits.items():
            if (held := _held_bytes(kernel, space, owns_arguments=True)) > limit:
                raise StartupError(
                    f"the kernel {kernel_name(call)} holds {held:,} bytes "
                    f"of {name} memory, and has {limit:,}. Lower --max-num-seqs or --max-model-len."
                )


def kernel_name(call: core.JaxprEqn) -> str:
    return call.params["name"] or next(core.jaxprs_in_params(call.params)).debug_info.func_name


def kernel_calls(jaxpr: core.Jaxpr) -> Iterator[core.JaxprEqn]:
    for equation in jaxpr.eqns:
        if equation.primitive.name in PALLAS_CALLS:
            yield equation
        else:
            for body in core.jaxprs_in_params(equation.params):
                yield from kernel_calls(body)


def _held_bytes(jaxpr: core.Jaxpr, space: Any, *, owns_arguments: bool) -> int:
    """The most that a kernel's nested scopes hold at once. Loops and branches only borrow their buffers."""
    buffers: list[Any] = [each.aval for each in jaxpr.invars] if owns_arguments else []
    own = [each for each in buffers if each.memory_space == space]
    nested = (
        _held_bytes(body, space, owns_arguments=equation.primitive.name == "run_scoped")
        for equation in jaxpr.eqns
        for body in core.jaxprs_in_params(equation.params)
    )
    return sum(each.size * jax.dtypes.itemsize_bits(each.dtype) // 8 for each in own) + max(nested, default=0)
