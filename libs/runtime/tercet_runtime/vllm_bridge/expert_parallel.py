"""Expert parallelism: each device of a stage holds whole experts, and tokens travel to them.

vLLM builds a tensor shard with its share of the experts. Dividing that share among data-parallel ranks is
done here, where vLLM would need a process for each rank.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import torch
from vllm.model_executor.layers.fused_moe.routed_experts import RoutedExperts

from tercet_common.parallelism import Parallelism
from tercet_platform.meshes import DATA_AXIS, MODEL_AXIS
from tercet_runtime.vllm_bridge.trace_context import current_trace
from tercet_runtime.weight_sharding import ShardSpec

_PARAMETERS = ("w13_weight", "w13_bias", "w2_weight", "w2_bias")


class ExpertGroup(NamedTuple):
    """The devices that hold one copy of a layer's experts between them, as vLLM's EP group does.

    They are the tensor shards of `num_ranks` consecutive data-parallel ranks, and hold equal runs of experts.
    """

    parallelism: Parallelism
    num_experts: int

    @property
    def num_ranks(self) -> int:
        return self.parallelism.expert_ranks(self.num_experts)

    @property
    def size(self) -> int:
        return self.num_ranks * self.parallelism.shards if self.parallelism.by_expert else 1

    @property
    def experts_each(self) -> int:
        return self.num_experts // self.size

    def shard_spec(self) -> ShardSpec:
        starts = range(0, self.num_experts, self.experts_each)
        ranges = tuple((range(start, start + self.experts_each),) for start in starts)
        return ShardSpec(0, ranges, self.num_ranks)

    def first_own_expert(self) -> jax.Array | int:
        """Inside a program, return the id of this device's first expert."""
        if self.size == 1:
            return 0
        rank, shard = jax.lax.axis_index(DATA_AXIS), jax.lax.axis_index(MODEL_AXIS)
        return (rank % self.num_ranks * self.parallelism.shards + shard) * self.experts_each

    def dispatch[T](self, arrays: T) -> T:
        """Give every rank the rows of all ranks, in turn."""
        return jax.lax.all_gather(arrays, DATA_AXIS, axis_index_groups=self._ranks, tiled=True)

    def combine(self, rows: jax.Array) -> jax.Array:
        """Return this rank's rows, each summed over what the ranks made of it. It undoes `dispatch`."""
        if not current_trace.get().platform.is_batch_invariant:
            return jax.lax.psum_scatter(rows, DATA_AXIS, axis_index_groups=self._ranks, tiled=True)
        # A ring would add a row's parts in an order that depends on the rank that it came from.
        parts = jax.lax.all_to_all(rows, DATA_AXIS, 0, 0, axis_index_groups=self._ranks, tiled=True)
        return functools.reduce(jnp.add, jnp.split(parts, self.num_ranks))

    @property
    def _ranks(self) -> list[list[int]]:
        """The ranks of every group."""
        starts = range(0, self.parallelism.dp_ranks, self.num_ranks)
        return [list(range(start, start + self.num_ranks)) for start in starts]


def find_expert_specs(module: torch.nn.Module, parallelism: Parallelism) -> dict[str, ShardSpec]:
    """Return the spec of each parameter that is divided by expert, by name."""
    groups = {
        name: ExpertGroup(parallelism, layer.global_num_experts)
        for name, layer in module.named_modules()
        if isinstance(layer, RoutedExperts)
    }
    return {
        f"{name}.{parameter}": group.shard_spec()
        for name, group in groups.items()
        if group.size > 1
        for parameter in _PARAMETERS
    }
