"""Experts by tokamax's grouped matmuls, which are Mosaic GPU kernels.

`tokamax.ragged_dot` picks a kernel by the process's default device. Where that kernel refuses its arguments,
it falls back to XLA, which computes every expert for every row, or it dequantizes the whole stack. So the
kernels are called directly, with tiles that tokamax's own autotuner tries. Nothing is tuned at start-up.
"""

import functools

import jax
import qwix
from jax.experimental import pallas as pl
from tokamax._src.ops.ragged_dot import pallas_mosaic_gpu_kernel_sm80 as ampere
from tokamax._src.ops.ragged_dot import pallas_mosaic_gpu_kernel_sm90 as hopper
from tokamax._src.ops.ragged_dot import pallas_mosaic_gpu_kernel_sm90_quant as hopper_integers
from tokamax._src.ops.ragged_dot.pallas_mosaic_gpu_common import Config, MatmulDimension

from tercet_kernels.gpu.cards import Card
from tercet_kernels.gpu.matmul_kernel import HOPPER, Tiles

_GRID_TILE_WIDTH = 8  # Programs go through so many tiles of rows together, which share a weight in L2.


def choose_tiles(num_rows: int, num_experts: int, is_quantized: bool, card: Card) -> Tiles:
    """These kernels never split the depth, and have their own numbers of warps."""
    share = pl.next_power_of_2(2 * num_rows // num_experts)  # Experts' shares are uneven.
    rows = min(max(share, 16 if is_quantized else 64), 128)
    columns, num_stages = (64, 4) if card.compute_capability == HOPPER else (128, 3)
    return Tiles(rows, columns, splits=1, num_warps=4, num_stages=num_stages)


@functools.partial(jax.jit, static_argnames=("tiles", "card"))  # Layers share one trace.
def multiply_values(
    x: jax.Array, values: jax.Array, group_sizes: jax.Array, *, tiles: Tiles, card: Card
) -> jax.Array:
    """Multiply by 16-bit weights [G, K, N], whose K and N are whole tiles."""
    if card.compute_capability == HOPPER:
        config = _config(tiles, depth=64 if x.shape[1] % 128 else 128)
        return hopper.ragged_dot_kernel(x, values, group_sizes, x.dtype, config)
    # Either tile fits the 99 KiB of an L4, with the buffer for its output.
    config = _config(tiles, depth=64 if tiles.rows <= 64 else 32)
    return ampere.ragged_dot_kernel(x, values, group_sizes, x.dtype, config)


@functools.partial(jax.jit, static_argnames="tiles")
def multiply_integers(
    x: jax.Array, codes: jax.Array, scales: jax.Array, group_sizes: jax.Array, *, tiles: Tiles
) -> jax.Array:
    """Multiply by integers [G, N, K] with scales [G, groups, N], on Hopper."""
    weights = qwix.QArray(codes.mT, scales)  # The kernel transposes them back, and XLA drops both.
    config = _config(tiles, depth=128)
    return hopper_integers.ragged_dot_quantized_kernel(x, weights, group_sizes, x.dtype, config)


def _config(tiles: Tiles, depth: int) -> Config:
    return Config(
        block_m=tiles.rows,
        block_n=tiles.columns,
        block_k=depth,
        num_stages=tiles.num_stages,
        split_k=1,
        persistent=False,  # A persistent grid is sized by the default device.
        grid_minor_dim=MatmulDimension.M,
        grid_tile_width=_GRID_TILE_WIDTH,
    )
