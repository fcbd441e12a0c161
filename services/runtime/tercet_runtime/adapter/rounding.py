"""Keeps XLA from fusing a model's products into its sums.

XLA's CPU back end turns `a * b + c * d` into one product and one fused multiply-add. Which product
goes unrounded depends on the loop around it, so a rotary embedding would give a row different bits in
different buckets. No compiler option turns that off. Instead, the operands of each sum pass through
an integer operation that changes nothing, but that the compiler cannot see through.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import torch
import torchax
from torchax.ops import ops_registry

from tercet_runtime.adapter.call import current_call

_aten = torch.ops.aten


def round_before_sums(env: torchax.tensor.Environment) -> None:
    """Takes effect in calls that are batch invariant."""
    for operator in (_aten.add.Tensor, _aten.add.Scalar, _aten.sub.Tensor, _aten.sub.Scalar):
        lowering = ops_registry.all_aten_ops[operator].func
        env.override_op_definition(operator, functools.partial(_sum, env, lowering))


def _sum(
    env: torchax.tensor.Environment, lowering: Callable[..., jax.Array], *operands: Any, **options: Any
) -> torch.Tensor:
    return env.j2t_iso(lowering(*map(_rounded, env.t2j_iso(operands)), **options))


def _rounded(operand: Any) -> Any:
    call = current_call.get(None)
    if not (
        call and call.is_batch_invariant and isinstance(operand, jax.Array) and operand.dtype == "float32"
    ):
        return operand
    zero = jnp.minimum(call.num_rows, 0)
    return (operand.view(jnp.int32) | zero).view(jnp.float32)
