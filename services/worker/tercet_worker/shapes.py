"""The shapes of the arrays that programs take."""

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec
from jax.typing import DTypeLike

from tercet_platform import Platform
from tercet_platform.meshes import BY_DP_RANK, WHOLE
from tercet_runtime.kv_cache import layer_cache_shape
from tercet_runtime.model import Model
from tercet_runtime.state import LayerSpec
from tercet_worker.capacity import Capacity
from tercet_worker.lora.banks import BankLayout


class DeviceShapes:
    """Sizes are for one data-parallel rank. What the host sends has all ranks' rows, on every device."""

    def __init__(self, model: Model, platform: Platform, capacity: Capacity) -> None:
        self.bank_layout = BankLayout(model, platform.meshes, capacity.lora)
        self.model = model
        self.platform = platform
        self.capacity = capacity

    @property
    def checks_chunks(self) -> bool:
        """Whether a chunk of a prompt must be checked for NaN at once, and not by the logits at its end.

        A cache may hide a NaN from later chunks. And a scan by matrix products spreads one to the chunk's
        earlier tokens, whose blocks would be saved and pulled under the hashes of a sound prefix.
        """
        may_spread_back = bool(self.capacity.whole_state_groups) and not self.platform.is_batch_invariant
        return may_spread_back or not self.platform.caches_nan

    def array(
        self, shape: tuple[int, ...], dtype: DTypeLike, spec: PartitionSpec = WHOLE, stage: int = -1
    ) -> jax.ShapeDtypeStruct:
        return self.platform.meshes.describe(jax.ShapeDtypeStruct(shape, dtype), spec, stage)

    def sent_rows(self, rows: int, *row: int, stage: int = -1) -> jax.ShapeDtypeStruct:
        return self.array((self.capacity.num_dp_ranks * rows, *row), jnp.int32, stage=stage)

    def layers(self, stage: int) -> list[LayerSpec]:
        return [layer for layer in self.model.attention_layers if layer.stage == stage]

    def cache(self, stage: int) -> list[jax.ShapeDtypeStruct]:
        capacity, pools = self.capacity, self.capacity.array_blocks
        return [
            layer_cache_shape(self.platform, layer, pools[capacity.group_of(layer)], capacity.block_size)
            for layer in self.layers(stage)
        ]

    def layers_by_group(self, stage: int) -> dict[int, list[int]]:
        """For each KV cache group that a stage has, the indices of its layers in the stage's cache."""
        places: dict[int, list[int]] = {}
        for place, layer in enumerate(self.layers(stage)):
            places.setdefault(self.capacity.group_of(layer), []).append(place)
        return places

    def last_tokens(self) -> jax.ShapeDtypeStruct:
        return self.array((self.capacity.max_num_seqs,), jnp.int32, BY_DP_RANK)
