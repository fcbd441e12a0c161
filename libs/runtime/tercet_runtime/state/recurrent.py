"""Recurrent state: a block is a layer's whole state after some token, whatever the length before it.

A recurrent layer declares a `ConvSpec`, and then a `ScanSpec` if it has a matrix. Each is an entry of the
model's `attention_layers`, with an array of its own. `StateBlocks` tells kernels which blocks to use.
"""

import math
from abc import abstractmethod
from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from tercet_common.kv_cache.block_counts import cdiv
from tercet_platform import Platform
from tercet_runtime.state import LayerSpec, StateSpec, TransferFormat, TransferHead


@dataclass(frozen=True)
class Recurrent(StateSpec):
    """Entry i of a table is the block that takes the state after a token from `i * block_size` on.

    Neighbouring entries are mostly the same block. Where they differ, the earlier is a saved state.
    """

    kind = "recurrent"
    is_whole_state = True

    def array_shape(
        self, layer: "RecurrentSpec", platform: Platform, num_blocks: int, block_size: int
    ) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct((num_blocks, *layer.block_shape), jnp.float32)

    def num_allocated_tokens(self, table_length: int, block_size: int) -> int:
        return table_length * block_size

    def max_table_length(self, num_tokens: int, block_size: int) -> int:
        return cdiv(num_tokens, block_size)

    def max_skipped_blocks(self, num_computed_tokens: int, block_size: int) -> int:
        return max(0, num_computed_tokens - 1) // block_size

    def num_transfer_heads(self, layer: "RecurrentSpec", platform: Platform) -> int:
        return layer.num_heads

    def transfer_head(self, layer: "RecurrentSpec", platform: Platform, block_size: int) -> TransferHead:
        return TransferHead(0, layer.head_shape)

    def transfer_format(self, layer: "RecurrentSpec", platform: Platform, block_size: int) -> TransferFormat:
        return layer.transfer_format()

    def transfer_bytes(self, layer: "RecurrentSpec", platform: Platform, block_size: int) -> int:
        return layer.num_heads * math.prod(layer.head_shape) * jnp.dtype(jnp.float32).itemsize

    @property
    def order(self) -> tuple[int, int, str]:
        return 3, 0, self.kind


@dataclass(frozen=True)
class RecurrentSpec(LayerSpec):
    """One array of a recurrent layer. Its sizes are those of the whole layer, in all tensor shards."""

    num_heads: int  # Tensor shards divide them. Each moves by itself in a KV transfer.

    @property
    def state(self) -> StateSpec:
        return Recurrent()

    @property
    @abstractmethod
    def block_shape(self) -> tuple[int, ...]:
        """One state, as one tensor shard holds it."""

    @property
    @abstractmethod
    def head_shape(self) -> tuple[int, ...]:
        """One head's part of a state, in transit."""

    @abstractmethod
    def transfer_format(self) -> TransferFormat: ...


@dataclass(frozen=True)
class ScanSpec(RecurrentSpec):
    """A matrix for each head: float32 [blocks, a shard's heads, *matrix_shape]."""

    matrix_shape: tuple[int, int]
    num_shards: int = 1

    @property
    def block_shape(self) -> tuple[int, ...]:
        return self.num_heads // self.num_shards, *self.matrix_shape

    @property
    def head_shape(self) -> tuple[int, ...]:
        return self.matrix_shape

    def transfer_format(self) -> TransferFormat:
        return TransferFormat(axis=1)


class Section(NamedTuple):
    """A run of a convolution's channels, such as the keys. Shards that outnumber its heads hold copies."""

    num_heads: int
    head_dim: int


@dataclass(frozen=True)
class ConvSpec(RecurrentSpec):
    """A convolution's last inputs, oldest first: float32 [blocks, kernel_size - 1, a shard's channels].

    A shard's channels are its share of each section in turn. Every section's heads divide `num_heads`.
    """

    kernel_size: int
    sections: tuple[Section, ...]
    num_shards: int = 1

    @property
    def block_shape(self) -> tuple[int, ...]:
        channels = sum(max(1, heads // self.num_shards) * head_dim for heads, head_dim in self.sections)
        return self.kernel_size - 1, channels

    @property
    def head_shape(self) -> tuple[int, ...]:
        return self.kernel_size - 1, 1, sum(section.head_dim for section in self.sections)

    def transfer_format(self) -> TransferFormat:
        """Each head travels with the channels that it reads of every section, though others read them too."""
        channels = self._channels_by_head()
        _, first_places = np.unique(channels, return_index=True)
        return TransferFormat(
            axis=2,
            unpack=lambda blocks: blocks[:, :, channels],
            pack=lambda blocks: blocks.reshape(*blocks.shape[:2], -1)[:, :, first_places],
        )

    def _channels_by_head(self) -> np.ndarray[tuple[int, ...], np.dtype[np.int32]]:
        """For each of a shard's heads, the indices of its channels."""
        num_own, start, by_section = self.num_heads // self.num_shards, 0, []
        for heads, head_dim in self.sections:
            held = max(1, heads // self.num_shards)
            channels = np.arange(start, start + held * head_dim, dtype=np.int32).reshape(held, head_dim)
            by_section.append(channels.repeat(num_own // held, axis=0))
            start += channels.size
        return np.concatenate(by_section, axis=1)
