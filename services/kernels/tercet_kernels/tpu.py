"""Paged attention on a TPU, by tokamax's batched ragged paged attention."""

from typing import Literal

import jax
import jax.numpy as jnp
import tokamax
from jax.experimental.pallas import tpu as pltpu
from jax.sharding import Mesh, PartitionSpec
from tokamax._src.ops.batched_rpa.kernel.wrapper import get_kv_cache_shape

from tercet_kernels.layout import TokenLayout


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
    mesh: Mesh,
    implementation: Literal["mosaic_tpu", "reference"],
) -> tuple[jax.Array, jax.Array]:
    """`reference.paged_attention`, on a cache of `cache_shape`."""

    def attend(
        q: jax.Array, k: jax.Array, v: jax.Array, cache: jax.Array, layout: TokenLayout
    ) -> tuple[jax.Array, jax.Array]:
        # Where the kernel's three kinds of sequence end: decodes, whole prefills (unused), the rest.
        distribution = jnp.stack([layout.num_decodes, layout.num_decodes, layout.num_seqs])
        return tokamax.ops.batched_ragged_paged_attention(
            q,
            k,
            v,
            cache,
            kv_lens=layout.kv_lens,
            page_indices=layout.block_tables.reshape(-1),
            cu_q_lens=layout.query_starts,
            distribution=distribution,
            sm_scale=scale,
            implementation=implementation,
        )

    # XLA cannot partition a Pallas call, so the kernel runs under shard_map. The mesh also tells it
    # which chip it is for, where tokamax would check the process's default device.
    whole = PartitionSpec()
    with tokamax.config.cross_compile(True):
        if jax.sharding.get_abstract_mesh().manual_axes:  # The whole program already does.
            return attend(q, k, v, cache, layout)
        return jax.shard_map(attend, mesh=mesh, in_specs=whole, out_specs=whole, check_vma=False)(
            q, k, v, cache, layout
        )
