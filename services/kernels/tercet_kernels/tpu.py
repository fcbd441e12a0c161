"""Attention and the grouped matmul on a TPU, by tokamax's kernels."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import tokamax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from jax.sharding import Mesh, PartitionSpec
from tokamax._src.ops.batched_rpa.kernel.wrapper import get_kv_cache_shape, ragged_paged_attention
from tokamax._src.ops.experimental.mla.api import multi_head_latent_attention

from tercet_kernels.layout import TokenLayout
from tercet_kernels.reference import PackedWeight

_LANES = 128  # The kernels take heads, and rows for experts, in whole multiples of this.
_MAX_TILE_ROWS = 1024  # Of the grouped matmul, whose rows must be whole tiles.
_REFERENCE_ATTENTION = functools.partial(
    tokamax.ops.batched_ragged_paged_attention, implementation="reference"
)


def cache_shape(
    num_blocks: int, block_size: int, num_kv_heads: int, head_dim: int, *, chip: pltpu.ChipVersion
) -> tuple[int, ...]:
    """The kernel's bfloat16 layout, which pads each head to a multiple of 128."""
    return get_kv_cache_shape(num_blocks, block_size, num_kv_heads, head_dim, jnp.bfloat16, chip_version=chip)


def paged_attention(
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    cache: jax.Array,
    layout: TokenLayout,
    *,
    scale: float,
    window: int | None = None,
    soft_cap: float | None = None,
    sinks: jax.Array | None = None,
    mesh: Mesh,
    is_emulated: bool,
) -> tuple[jax.Array, jax.Array]:
    """`reference.paged_attention`, on a cache of `cache_shape`."""
    options = {"sm_scale": scale, "sliding_window": window, "soft_cap": soft_cap}
    sinks = None if sinks is None else sinks.astype(jnp.float32)
    # The public call has fixed tiles, which outgrow vector memory with many heads. The wrapper sizes them.
    attend = _REFERENCE_ATTENTION if is_emulated else ragged_paged_attention
    out, cache = _on_device(mesh, attend, q, k, v, cache, *_ragged(layout), sinks, **options)
    return out, cache


def latent_cache_shape(num_blocks: int, block_size: int, latent_dim: int, rotary_dim: int) -> tuple[int, ...]:
    """The kernel's layout, which pads both parts of an entry to a multiple of 128."""
    return num_blocks, sum(size + -size % _LANES for size in (latent_dim, rotary_dim)), block_size


def latent_attention(
    q: jax.Array,
    entries: jax.Array,
    cache: jax.Array,
    layout: TokenLayout,
    *,
    scale: float,
    latent_dim: int,
    mesh: Mesh,
    is_emulated: bool,
) -> tuple[jax.Array, jax.Array]:
    """`reference.latent_attention`, on a cache of `latent_cache_shape`. The kernel needs v7x or later."""
    q_latent, q_rotary = jnp.split(q, [latent_dim], axis=-1)
    inputs = q_latent.swapaxes(0, 1), q_rotary, *jnp.split(entries, [latent_dim], axis=-1), cache
    options = {"sm_scale": scale, "implementation": "xla" if is_emulated else "mosaic_tpu"}
    out, cache = _on_device(mesh, multi_head_latent_attention, *inputs, *_ragged(layout), **options)
    return out.swapaxes(0, 1)[:, :, :latent_dim], cache


def grouped_matmul(
    x: jax.Array, packed: PackedWeight, group_sizes: jax.Array, *, mesh: Mesh, is_emulated: bool
) -> jax.Array:
    """`reference.grouped_matmul`."""
    tile = min(max(pl.next_power_of_2(len(x)), _LANES), _MAX_TILE_ROWS)
    padded = jnp.pad(x, ((0, -len(x) % tile), (0, 0)))
    is_too_narrow = min(packed.matrix.shape[1:]) < _LANES  # As a small expert is, when cut into many shards.
    implementation = "xla" if is_emulated or is_too_narrow else "mosaic_tpu"
    product = _on_device(
        mesh, tokamax.ragged_dot, padded, packed.matrix, group_sizes, implementation=implementation
    )
    return product[: len(x)]


def _ragged(layout: TokenLayout) -> tuple[jax.Array, ...]:
    # Where the kernels' three kinds of sequence end: decodes, whole prefills (unused), the rest.
    distribution = jnp.stack([layout.num_decodes, layout.num_decodes, layout.num_seqs])
    return layout.kv_lens, layout.block_tables.reshape(-1), layout.query_starts, distribution


def _on_device[R](mesh: Mesh, kernel: Callable[..., R], *arrays: Any, **options: Any) -> R:
    """XLA cannot partition a Pallas call, so a kernel runs under shard_map.

    The mesh also tells it which chip it is for, where tokamax would check the process's default device.
    """

    def call(*parts: Any) -> R:
        return kernel(*parts, **options)

    whole = PartitionSpec()
    with tokamax.config.cross_compile(True):
        if jax.sharding.get_abstract_mesh().manual_axes:  # The whole program already does.
            return call(*arrays)
        return jax.shard_map(call, mesh=mesh, in_specs=whole, out_specs=whole, check_vma=False)(*arrays)
