"""The shapes of the arrays that programs take."""

from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import NamedSharding, PartitionSpec
from jax.typing import DTypeLike

from tercet_kernels.sampling import SlotState
from tercet_runtime.model import Model
from tercet_runtime.platforms import Platform
from tercet_serving.protocol import MAX_BIAS_ENTRIES, MAX_STOP_TOKEN_IDS
from tercet_worker.capacity import Capacity
from tercet_worker.transfer import pieces


class DeviceShapes:
    """Each is placed on the platform's mesh."""

    def __init__(self, model: Model, platform: Platform, capacity: Capacity) -> None:
        self._capacity = capacity
        self._sharding = NamedSharding(platform.mesh, PartitionSpec())
        self._cache = platform.cache_shapes(model.attention_layers, capacity.num_blocks, capacity.block_size)

    def array(self, shape: tuple[int, ...], dtype: DTypeLike) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(shape, dtype, sharding=self._sharding)

    def ints(self, *shape: int) -> jax.ShapeDtypeStruct:
        return self.array(shape, jnp.int32)

    def cache(self) -> list[jax.ShapeDtypeStruct]:
        return self._cache

    def piece(self, num_blocks: int) -> list[jax.ShapeDtypeStruct]:
        arrays = jax.eval_shape(pieces.gather, self._cache, self.ints(num_blocks))
        return [self.array(array.shape, array.dtype) for array in arrays]

    def last_tokens(self) -> jax.ShapeDtypeStruct:
        return self.ints(self._capacity.max_num_seqs)

    def logits(self, rows: int) -> jax.ShapeDtypeStruct:
        return self.array((rows, self._capacity.vocab_size), jnp.float32)

    def bitmasks(self, rows: int) -> jax.ShapeDtypeStruct:
        return self.array((rows, self._capacity.mask_words), jnp.uint32)

    def slot_state(self, slots: int | None = None) -> SlotState:
        slots = slots or self._capacity.max_num_seqs
        shapes: tuple[Any, ...] = (
            self.ints(slots, self._capacity.vocab_size),
            self.ints(slots, MAX_BIAS_ENTRIES),
            self.array((slots, MAX_BIAS_ENTRIES), jnp.float32),
            self.ints(slots, MAX_STOP_TOKEN_IDS),
        )
        return SlotState(*shapes)
