"""The kinds of state that layers keep between steps. Each is a `StateSpec`, in a file of its own."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any, ClassVar, NamedTuple

import jax

from tercet_platform import Platform


class TransferHead(NamedTuple):
    """What one part of a layer's block is like, on any mesh. Layers with equal ones move in one array."""

    head_dim: int  # Set it if the shape may hide it, by padding.
    shape: tuple[int, ...]


class TransferFormat(NamedTuple):
    """How a layer's blocks leave a device and return, in a form that suits any number of tensor shards."""

    axis: int | None = None  # The axis of an unpacked block that counts heads. None if it moves whole.
    unpack: Callable[[jax.Array], jax.Array] = lambda blocks: blocks
    pack: Callable[[jax.Array], jax.Array] = lambda blocks: blocks


@dataclass(frozen=True)
class StateSpec(ABC):
    """Layers with equal specs form one KV cache group. A method's `layer` is the `LayerSpec` of one."""

    kind: ClassVar[str]  # The name by which the scheduler finds its own half.
    # Whether a block is a layer's whole state, which each token overwrites, and not that of a few tokens.
    is_whole_state: ClassVar[bool] = False

    @abstractmethod
    def array_shape(
        self, layer: Any, platform: Platform, num_blocks: int, block_size: int
    ) -> jax.ShapeDtypeStruct:
        """One device's part of a layer's array."""

    @abstractmethod
    def num_allocated_tokens(self, table_length: int, block_size: int) -> int:
        """How many tokens a sequence can compute with a block table of that length."""

    @abstractmethod
    def max_table_length(self, num_tokens: int, block_size: int) -> int:
        """The number of block table entries for a sequence of `num_tokens` tokens."""

    def max_held_blocks(self, num_tokens: int, block_size: int, num_step_tokens: int) -> int:
        """The most blocks that such a sequence holds while it decodes `num_step_tokens` at a time."""
        return self.max_table_length(num_tokens, block_size)

    def max_skipped_blocks(self, num_computed_tokens: int, block_size: int) -> int:
        """How many leading block table entries are never read after that many tokens."""
        return 0

    def num_transfer_heads(self, layer: Any, platform: Platform) -> int:
        """How many equal parts a block of the whole layer moves in. With one, every shard has all of it."""
        return 1

    def transfer_head(self, layer: Any, platform: Platform, block_size: int) -> TransferHead:
        return TransferHead(0, self.array_shape(layer, platform, 1, block_size).shape[1:])

    def transfer_bytes(self, layer: Any, platform: Platform, block_size: int) -> int:
        """The size of one of the whole layer's blocks in transit."""
        own = self.array_shape(layer, platform, 1, block_size)
        num_different = min(platform.meshes.parallelism.shards, self.num_transfer_heads(layer, platform))
        return own.size * jax.dtypes.itemsize_bits(own.dtype) // 8 * num_different

    def transfer_format(self, layer: Any, platform: Platform, block_size: int) -> TransferFormat:
        return TransferFormat()

    @property
    def window_tokens(self) -> int:
        """The attention window, or 0 if there is none."""
        return 0

    @property
    def order(self) -> tuple[int, int, str]:
        """Sorts the groups. The first should need the most blocks, since the others' pools follow its own."""
        return 2, 0, repr(self)


@dataclass(frozen=True)
class LayerSpec(ABC):
    """Describes one array of the cache, which is indexed by block id. A layer has one for each array."""

    stage: int = field(default=0, kw_only=True)

    @property
    @abstractmethod
    def state(self) -> StateSpec: ...


def cache_groups(layers: Iterable[LayerSpec]) -> tuple[StateSpec, ...]:
    """A model's KV cache groups. A layer's group is the index of its state."""
    return tuple(sorted({layer.state for layer in layers}, key=lambda state: state.order))
