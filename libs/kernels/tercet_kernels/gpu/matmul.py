"""A GPU's matmuls, with the signatures of `reference`. No weight is ever expanded in the card's memory.

How a weight is packed decides who multiplies it: cuBLAS an unquantized matrix, tokamax the experts that its
kernels take, and `matmul_kernel` the rest. tokamax is imported only for experts, since that takes seconds.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from tercet_kernels import reference
from tercet_kernels.gpu import matmul_kernel
from tercet_kernels.gpu.cards import Card
from tercet_kernels.gpu.matmul_kernel import HOPPER, PaddedStack, Tiles
from tercet_kernels.gpu.packed_codes import PANEL, STEP, PackedCodes, look_up, pack_codes, padded
from tercet_kernels.launcher import Launcher
from tercet_kernels.quantized import INT4, INT8, Quantized

_AMPERE = 80
_TOKAMAX_TILE = 64


class IntegerStack(NamedTuple):
    """Experts in the one quantized form that tokamax multiplies without expanding it."""

    codes: Any  # [G, N, K]
    scales: Any  # [G, groups, N]


type PackedStack = PaddedStack | IntegerStack | PackedCodes


def pack_weight(weight: np.ndarray | Quantized) -> np.ndarray | PackedCodes:
    return pack_codes(weight.map(lambda each: each[None])) if isinstance(weight, Quantized) else weight


def pack_stack(weights: np.ndarray | Quantized, card: Card, dtype: DTypeLike) -> PackedStack:
    """Pack weights [G, N, K] for activations of `dtype`."""
    if isinstance(weights, Quantized):
        if _tokamax_takes_codes(weights, card, dtype):
            return IntegerStack(weights.codes, weights.scales.swapaxes(1, 2))
        return pack_codes(weights)
    # Left to itself, tokamax would pad a copy of the stack in each step.
    outputs = _TOKAMAX_TILE if card.compute_capability == HOPPER else PANEL
    multiples = (1, outputs, _TOKAMAX_TILE) if _tokamax_takes_values(card, dtype) else (1, PANEL, STEP)
    return PaddedStack(padded(weights, multiples).swapaxes(1, 2), *weights.shape[1:])


def matmul(
    x: jax.Array,
    packed: jax.Array | PackedCodes,
    num_rows: jax.Array,
    *,
    card: Card,
    launch: Launcher,
    tiles: Tiles | None = None,
) -> jax.Array:
    if not isinstance(packed, PackedCodes):
        # cuBLAS sums in float32 either way. Asked for float32, it would write that, for XLA to round.
        precision = jax.lax.Precision.HIGHEST if x.dtype == jnp.float32 else jax.lax.Precision.DEFAULT
        return jnp.einsum("tk,nk->tn", x, jnp.asarray(packed, x.dtype), precision=precision)
    tiles = tiles or matmul_kernel.choose_tiles(x, packed, card)
    return launch(matmul_kernel.multiply, x, packed, jnp.asarray(num_rows, jnp.int32), tiles=tiles)


def grouped_matmul(
    x: jax.Array,
    packed: PackedStack,
    group_sizes: jax.Array,
    *,
    card: Card,
    launch: Launcher,
    tiles: Tiles | None = None,
) -> jax.Array:
    """An expert with no rows is not read. Rows past the last group's may hold anything."""
    tiles = tiles or grouped_tiles(x, packed, card)
    if not is_for_tokamax(packed, card, x.dtype):
        return launch(matmul_kernel.multiply_groups, x, packed, group_sizes, tiles=tiles)
    from tercet_kernels.gpu import tokamax_experts

    if isinstance(packed, IntegerStack):
        return launch(tokamax_experts.multiply_integers, x, *packed, group_sizes, tiles=tiles)
    assert isinstance(packed, PaddedStack)
    x = jnp.pad(x, ((0, 0), (0, packed.values.shape[1] - packed.depth)))
    product = launch(tokamax_experts.multiply_values, x, packed.values, group_sizes, tiles=tiles, card=card)
    return product[:, : packed.num_outputs]


def grouped_tiles(x: Any, packed: PackedStack, card: Card) -> Tiles:
    """Return the tiles that `grouped_matmul` takes by default."""
    if isinstance(packed, IntegerStack) or is_for_tokamax(packed, card, x.dtype):
        from tercet_kernels.gpu import tokamax_experts

        num_experts = jax.tree.leaves(packed)[0].shape[0]
        return tokamax_experts.choose_tiles(x.shape[0], num_experts, isinstance(packed, IntegerStack), card)
    return matmul_kernel.choose_tiles(x, packed, card)


def matmul_by_head(x: jax.Array, packed: PaddedStack, num_rows: jax.Array) -> jax.Array:
    """The runtime never quantizes these stacks."""
    x = jnp.pad(x, ((0, 0), (0, 0), (0, packed.values.shape[1] - packed.depth)))
    return reference.matmul_by_head(x, packed.values, num_rows)[:, :, : packed.num_outputs]


def embed(packed: jax.Array | PackedCodes, token_ids: jax.Array) -> jax.Array:
    return (
        look_up(packed, token_ids) if isinstance(packed, PackedCodes) else reference.embed(packed, token_ids)
    )


def is_for_tokamax(packed: PackedStack, card: Card, dtype: DTypeLike) -> bool:
    if isinstance(packed, PaddedStack):
        return _tokamax_takes_values(card, dtype)
    return isinstance(packed, IntegerStack)


def _tokamax_takes_values(card: Card, dtype: DTypeLike) -> bool:
    """Its kernel for Blackwell has other limits, and is not used."""
    return _AMPERE <= card.compute_capability <= HOPPER and jnp.dtype(dtype).itemsize == 2


def _tokamax_takes_codes(weights: Quantized, card: Card, dtype: DTypeLike) -> bool:
    """Its kernel works in the scales' dtype, by tiles of 128 by 128 with a scale for each output."""
    return (
        card.compute_capability == HOPPER
        and _tokamax_takes_values(card, dtype)
        and weights.codes.dtype in (INT8, INT4)
        and weights.zeros is None
        and weights.scales.dtype == dtype
        and weights.group_size % STEP == weights.shape[1] % PANEL == 0
    )
