"""Means that a model takes outside its norms, as Gemma 3n does, in an order that no batch changes."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import torch
import torchax
from torchax.interop import torch_view
from torchax.ops import ops_registry
from vllm.model_executor.layers.activation import GeluAndMulSparse

from tercet_runtime.vllm_bridge.collectives import gather_columns
from tercet_runtime.vllm_bridge.fma_barrier import rounded
from tercet_runtime.vllm_bridge.trace_context import current_trace


def order_means(env: torchax.tensor.Environment) -> None:
    """Make torchax take a mean over the last axis by `_row_mean`, on a batch-invariant platform."""
    env.override_op_definition(torch.ops.aten.mean.dim, functools.partial(_mean, env))


def _mean(
    env: torchax.tensor.Environment, x: torch.Tensor, dim: Any = None, keepdim: bool = False, **options: Any
) -> Any:
    trace = current_trace.get(None)
    if (
        trace
        and trace.platform.is_batch_invariant
        and dim in ([-1], [x.ndim - 1])
        and not any(options.values())
    ):
        means = _row_mean(env.v2t_iso(x).jax())
        return torch_view(means if keepdim else means[..., 0])
    lowering = ops_registry.all_aten_ops[torch.ops.aten.mean].func
    return env.j2t_iso(lowering(env.t2j_iso(env.v2t_iso(x)), dim, keepdim, **options))


def _row_mean(x: jax.Array) -> jax.Array:
    """Add one half of each row to the other until one number is left. XLA would choose its own order."""
    width = x.shape[-1]
    sums = jnp.pad(x, [*[(0, 0)] * (x.ndim - 1), (0, (1 << (width - 1).bit_length()) - width)])
    while sums.shape[-1] > 1:
        sums = jnp.add(*jnp.split(sums, 2, axis=-1))
    return rounded(sums / width)


class TercetGeluAndMulSparse(GeluAndMulSparse):  # type: ignore[misc]
    """It keeps the gates that stand out from their row. vLLM's would look at one tensor shard's part."""

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        gate, up = x.float().chunk(2, dim=-1)
        row = gather_columns(gate) if current_trace.get().platform.meshes.parallelism.shards > 1 else gate
        mean = row.mean(-1, keepdim=True)
        deviation = ((row - mean) * (row - mean)).mean(-1, keepdim=True).sqrt()
        kept = torch.relu(gate - (mean + deviation * self.std_multiplier))
        return (torch.nn.functional.gelu(kept, approximate=self.approximate) * up).to(x.dtype)
