"""Sigmoids and softmaxes of narrow rows, such as a gate for each head, with the same bits in any batch.

XLA's CPU back end rounds a few exponentials differently from many. So narrow rows are padded first.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import torch
import torchax
from jax.lax import optimization_barrier as barrier
from torchax.ops import ops_registry

from tercet_runtime.vllm_bridge.trace_context import current_trace

_WIDTH = 64


def widen_narrow_rows(env: torchax.tensor.Environment) -> None:
    """Make torchax pad them, on a batch-invariant platform."""
    for name in ("sigmoid", "_softmax"):
        operator = getattr(torch.ops.aten, name)
        lowering = ops_registry.all_aten_ops[operator].func
        env.override_op_definition(operator.default, functools.partial(_apply, env, lowering))


def _apply(env: torchax.tensor.Environment, lowering: Callable[..., jax.Array], x: Any, *options: Any) -> Any:
    """A softmax's first option is its axis."""
    trace, rows = current_trace.get(None), env.t2j_iso(env.v2t_iso(x))
    is_by_row = rows.ndim > 1 and (not options or options[0] in (-1, rows.ndim - 1))
    if not (trace and trace.platform.is_batch_invariant and is_by_row and rows.shape[-1] < _WIDTH):
        return env.j2t_iso(lowering(rows, *options))
    width = rows.shape[-1]
    padding = [*[(0, 0)] * (rows.ndim - 1), (0, _WIDTH - width)]
    wide = jnp.pad(rows.astype(jnp.float32), padding, constant_values=-jnp.inf)
    return env.j2t_iso(barrier(lowering(barrier(wide), *options))[..., :width].astype(rows.dtype))
