"""Fuses neighbouring operations into one kernel call while a model is traced, with no change to the model.

A result is tagged with its origin: the operation and the inputs that made it. A layer that is given such a
result calls a larger kernel on those inputs, and XLA drops the result that is then unused. A matmul absorbs
the RMS norm before it, its bias, and the gate, GELU or residual sum after it. Attention absorbs the rotary
embedding. Any other operation on a result drops its tag, and so prevents the fusion.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import torch
import torchax
from torchax.interop import jax_view, torch_view
from torchax.ops import ops_registry

from tercet_runtime.vllm_bridge.trace_context import current_trace

type RowKernel = Callable[..., jax.Array]  # (rows, number of real rows, **options)


class Normed(NamedTuple):
    x: jax.Array
    norm: tuple[jax.Array, float]  # The RMS norm's weight and eps.


class Multiplied(NamedTuple):
    x: jax.Array
    matmul: RowKernel


class Standardized(NamedTuple):
    """The result of a layer norm."""


class Rotated(NamedTuple):
    x: jax.Array  # A query or key before its rotary embedding.
    angles: tuple[jax.Array, jax.Array]  # cos and sin: each [T, D], or [1, T, D] in transformers' models.
    is_by_token: bool  # Whether tokens come before heads in x. If not, it is [1, H, T, D].


def set_origin(result: torch.Tensor, origin: Normed | Multiplied | Standardized | Rotated) -> torch.Tensor:
    result.tercet_origin = jax_view(result), origin
    return result


def origin_of[Origin](x: Any, kind: type[Origin]) -> Origin | None:
    """Return the origin of x, if it is of this kind and x has not been changed in place since."""
    array, origin = getattr(x, "tercet_origin", (None, None))
    return origin if isinstance(origin, kind) and jax_view(x) is array else None


def copy_with_origin(output: torch.Tensor, result: torch.Tensor) -> None:
    """Fill the tensor that a layer is given for its output, so that a later sum can still fuse."""
    output.copy_(result)
    if origin := origin_of(result, Multiplied):
        set_origin(output, origin)


def apply_to_rows(x: jax.Array, kernel: RowKernel) -> torch.Tensor:
    """Apply a kernel along the last axis of x."""
    trace = current_trace.get()
    rows = x.reshape(-1, x.shape[-1])
    # With a row for each head, the model may have put heads before tokens, and padding anywhere.
    num_rows = trace.num_rows if len(rows) == trace.bucket else jnp.int32(len(rows))
    return torch_view(kernel(rows, num_rows).reshape(*x.shape[:-1], -1))


def override_operators(env: torchax.tensor.Environment) -> None:
    """Make sums and GELU fuse with the matmul before them, and views and transposes keep an origin."""
    env.override_op_definition(torch.ops.aten.add.Tensor, functools.partial(_add, env))
    env.override_op_definition(torch.ops.aten.add_.Tensor, _add_in_place, is_view_op=True)
    env.override_op_definition(torch.ops.aten.gelu.default, functools.partial(_gelu, env))
    env.override_op_definition(torch.ops.aten.view.default, _view)
    env.override_op_definition(torch.ops.aten.transpose.int, _transpose)


def _add(env: torchax.tensor.Environment, left: Any, right: Any, **options: Any) -> torch.Tensor:
    # A product on the left may be the residual, which has other users, unless the right side is: as in BERT.
    terms = (right, left) if origin_of(right, Standardized) is not None else (left, right)
    if not options and (total := _fused_sum(*terms)) is not None:
        return total
    lowering = ops_registry.all_aten_ops[torch.ops.aten.add.Tensor].func
    return env.j2t_iso(lowering(*env.t2j_iso((left, right)), **options))


def _add_in_place(left: torch.Tensor, right: Any, **options: Any) -> torch.Tensor:
    if not options and (total := _fused_sum(right, left)) is not None:
        return left.copy_(total)
    return ops_registry.all_aten_ops[torch.ops.aten.add_].func(left, right, **options)


def _fused_sum(addend: Any, other: Any) -> torch.Tensor | None:
    """Return the sum, if `other` is a product that can absorb it."""
    product = origin_of(other, Multiplied)
    is_tensor = isinstance(addend, torchax.tensor.Tensor)
    if not (product and is_tensor and (addend.shape, addend.dtype) == (other.shape, other.dtype)):
        return None
    rows = jax_view(addend).reshape(-1, addend.shape[-1])
    return apply_to_rows(product.x, functools.partial(product.matmul, addend=rows))


def _gelu(env: torchax.tensor.Environment, x: torch.Tensor, approximate: str = "none") -> torch.Tensor:
    if product := origin_of(x, Multiplied):
        form = "tanh" if approximate == "tanh" else "exact"
        return apply_to_rows(product.x, functools.partial(product.matmul, gelu=form))
    lowering = ops_registry.all_aten_ops[torch.ops.aten.gelu].func
    return env.j2t_iso(lowering(env.t2j_iso(x), approximate=approximate))


def _view(x: torch.Tensor, shape: list[int]) -> torch.Tensor:
    result = torch_view(jax_view(x).reshape(shape))
    origin = origin_of(x, Normed) or origin_of(x, Multiplied)
    if origin and result.shape[-1:] == x.shape[-1:]:
        set_origin(result, origin._replace(x=origin.x.reshape(*result.shape[:-1], -1)))
    elif (rotated := origin_of(x, Rotated)) and rotated.is_by_token:
        set_origin(result, rotated)
    return result


def _transpose(x: torch.Tensor, first: int, second: int) -> torch.Tensor:
    result = torch_view(jax_view(x).swapaxes(first, second) if x.ndim else jax_view(x))
    if (rotated := origin_of(x, Rotated)) and not rotated.is_by_token and {first, second} == {1, 2}:
        set_origin(result, rotated._replace(x=rotated.x.swapaxes(1, 2), is_by_token=True))
    return result
