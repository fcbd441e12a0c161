"""A quantized weight as a GPU holds it, and the arithmetic that turns its bits back into values.

A kernel goes along the depth in steps of 128, each of four slabs of 32. Codes lie in runs of 16 words, of 32
bits each. Word j holds columns 2j and 2j + 1 of several slabs, one in each of its halves. So a shift and a
mask give two neighbouring 16-bit floats in one register, which is how tensor cores take them.
"""

import math
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from tercet_kernels.cores import usable_cores
from tercet_kernels.quantized import ZERO_POINT_STEPS, Quantized

STEP, SLAB = 128, 32
PANEL = 128  # Outputs are padded to a multiple of this, so that no tile needs a mask for them.
_SLABS, _RUN_WORDS = STEP // SLAB, SLAB // 2


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class PackedCodes:
    """Weights [G, N, K], padded with zeros to whole panels and steps. A single matrix has a G of one."""

    words: Any  # int32 [G, runs, N, 16]. A step has one run of 4-bit codes, or two of 8-bit ones.
    scales: Any  # [G, steps, N, scales in a step], or [G, 1, N, 1] if a row has only one
    zeros: Any  # Like `scales`, or None.
    code: np.dtype[Any] = field(metadata={"static": True})
    num_outputs: int = field(metadata={"static": True})
    depth: int = field(metadata={"static": True})

    @property
    def runs_per_step(self) -> int:
        return _runs_per_step(self.code)

    @property
    def has_row_scales(self) -> bool:
        return bool(self.scales.shape[1] == self.scales.shape[3] == 1)


def pack_codes(stack: Quantized) -> PackedCodes:
    """Pack weights [G, N, K] on the host. Every code, scale and zero point is kept exactly."""
    _, num_outputs, depth = stack.shape
    # A step holds whole groups, so a larger or an odd group is held as several with the same scale.
    group_size = math.gcd(stack.group_size, STEP)

    def by_step(values: np.ndarray) -> np.ndarray:
        if stack.group_size == depth:
            return padded(values, (1, PANEL, 1))[:, None]
        per_step = STEP // group_size
        whole = padded(values.repeat(stack.group_size // group_size, -1), (1, PANEL, per_step))
        return np.ascontiguousarray(whole.reshape(*whole.shape[:2], -1, per_step).swapaxes(1, 2))

    zeros = None if stack.zeros is None else by_step(stack.zeros)
    words = _pack_words(stack.codes)
    return PackedCodes(words, by_step(stack.scales), zeros, stack.codes.dtype, num_outputs, depth)


def padded(array: np.ndarray, multiples: Sequence[int]) -> np.ndarray:
    """Pad each axis with zeros to a multiple. An array that needs none is not copied."""
    shape = tuple(size + -size % multiple for size, multiple in zip(array.shape, multiples, strict=True))
    if shape == array.shape:
        return array
    result = np.zeros(shape, array.dtype)
    result[tuple(map(slice, array.shape))] = array
    return result


def _runs_per_step(code: np.dtype[Any]) -> int:
    return jax.dtypes.itemsize_bits(code) * STEP // (32 * _RUN_WORDS)


def _pack_words(codes: np.ndarray) -> np.ndarray:
    (num_stacked, num_outputs, depth), bits = codes.shape, jax.dtypes.itemsize_bits(codes.dtype)
    num_runs, num_panels = -(-depth // STEP) * _runs_per_step(codes.dtype), -(-num_outputs // PANEL)
    halves = np.zeros((num_stacked, num_runs, num_panels * PANEL, SLAB), np.uint16)

    def pack_panel(place: tuple[int, ...]) -> None:
        index, rows = place[0], slice(place[1] * PANEL, (place[1] + 1) * PANEL)
        own = codes[index, rows].view(np.uint8)
        if not own.max():  # A blank weight, which is packed only for its shape, then takes no memory.
            return
        panel = padded(own, (PANEL, STEP)) & (2**bits - 1)
        slabs = panel.reshape(PANEL, num_runs, -1, SLAB).transpose(2, 1, 0, 3).astype(np.uint16, order="C")
        for slab in range(1, len(slabs)):
            slabs[0] |= slabs[slab] << bits * slab
        halves[index, :, rows] = slabs[0]

    with ThreadPoolExecutor(usable_cores(), "packer") as threads:
        list(threads.map(pack_panel, np.ndindex(num_stacked, num_panels)))
    return halves.view(np.int32)


def decode_step(
    runs: Sequence[jax.Array],
    scales: jax.Array | None,
    zeros: jax.Array | None,
    code: np.dtype[Any],
    dtype: np.dtype[Any],
) -> list[jax.Array]:
    """Return a step's slabs [N, 32] in `dtype`, from its runs [N, 16] and its scales and zeros [N, groups].

    It runs inside a kernel too. A code less its zero point is exact in any dtype.
    """
    bits = jax.dtypes.itemsize_bits(code)
    # Four-bit codes arrive too fast to pass through float32, so their scales are rounded to bfloat16.
    # float16 lacks the range for another dtype's scales.
    stays_narrow = bits == 4 and (dtype == jnp.bfloat16 or scales is None or scales.dtype == dtype)
    half = np.dtype(jnp.bfloat16 if bits == 4 and dtype == jnp.bfloat16 else jnp.float16)
    decode = _decode_integers if jnp.issubdtype(code, jnp.integer) else _decode_floats
    slabs = [decode(run, slab, code, half) for run in runs for slab in range(16 // bits)]
    if zeros is not None:
        offsets = _by_slab(zeros.astype(half) * (1 / ZERO_POINT_STEPS))
        slabs = [slab - offset for slab, offset in zip(slabs, offsets, strict=True)]
    if scales is not None:
        product_dtype = dtype if stays_narrow else np.dtype(np.float32)
        factors = _by_slab(scales.astype(product_dtype))
        slabs = [slab.astype(product_dtype) * factor for slab, factor in zip(slabs, factors, strict=True)]
    return [slab.astype(dtype) for slab in slabs]


def look_up(packed: PackedCodes, token_ids: jax.Array) -> jax.Array:
    """Return the first weight's rows for token_ids [T], in float32: [T, K]."""
    words, scales, zeros = (
        None if each is None else jnp.asarray(each)[0, :, token_ids]
        for each in (packed.words, packed.scales, packed.zeros)
    )
    assert words is not None
    words = words.reshape(len(token_ids), -1, packed.runs_per_step, _RUN_WORDS)

    def by_step(values: jax.Array | None) -> jax.Array | None:
        """Each step of each row becomes a row of its own."""
        if values is None:
            return None
        return jnp.broadcast_to(values, (*words.shape[:2], values.shape[2])).reshape(-1, values.shape[2])

    runs = jnp.unstack(words.reshape(-1, *words.shape[2:]), axis=1)
    slabs = decode_step(runs, by_step(scales), by_step(zeros), packed.code, np.dtype(np.float32))
    return jnp.concatenate(slabs, axis=1).reshape(len(token_ids), -1)[:, : packed.depth]


def _decode_integers(run: jax.Array, slab: int, code: np.dtype[Any], half: np.dtype[Any]) -> jax.Array:
    """Put each code in the mantissa of the float whose last place is one, and subtract that float.

    Flipping the code's sign bit makes it unsigned. A card's own conversion from integers is far slower.
    """
    bits = jax.dtypes.itemsize_bits(code)
    origin = 2 ** jnp.finfo(half).nmant + 2 ** (bits - 1)
    pattern = int(np.array(origin, half).view(np.uint16))
    return _as_floats((run >> bits * slab) & _twice(2**bits - 1) ^ _twice(pattern), half) - origin


def _decode_floats(run: jax.Array, slab: int, code: np.dtype[Any], half: np.dtype[Any]) -> jax.Array:
    """Move each code's bits to their places in a wider float, and make up for its larger exponent bias.

    A subnormal code is a subnormal there too, until it is multiplied. A card does not flush it to zero.
    """
    narrow, wide = jnp.finfo(code), jnp.finfo(half)
    bits, extra_exponent_bits = narrow.bits, wide.nexp - narrow.nexp
    at_top = run << 16 - bits * (slab + 1)
    magnitude = (2 ** (bits - 1) - 1) << 16 - bits - extra_exponent_bits
    moved = at_top & _twice(0x8000) | (at_top >> extra_exponent_bits) & _twice(magnitude)
    return _as_floats(moved, half) * 2.0 ** (narrow.minexp - wide.minexp)


def _twice(pattern: int) -> np.int32:
    """The word that has 16 bits in both of its halves."""
    return np.array([pattern, pattern], np.uint16).view(np.int32)[0]


def _as_floats(words: jax.Array, half: np.dtype[Any]) -> jax.Array:
    """Read words [N, 16] as floats [N, 32]. The compiler sees that no bit need move."""
    pairs = jnp.stack([words.astype(jnp.int16), (words >> 16).astype(jnp.int16)], axis=-1)
    return lax.bitcast_convert_type(pairs.reshape(len(words), SLAB), half)


def _by_slab(values: jax.Array) -> list[jax.Array]:
    """Divide the values of a step's groups [N, groups] among its slabs, each to broadcast to [N, 32]."""
    num_rows, num_groups = values.shape
    parts = jnp.split(values, min(num_groups, _SLABS), axis=1) if num_groups > 1 else [values]
    if num_groups > _SLABS:
        shape = num_rows, num_groups // _SLABS, STEP // num_groups
        parts = [jnp.broadcast_to(part[:, :, None], shape).reshape(num_rows, SLAB) for part in parts]
    return [parts[slab * len(parts) // _SLABS] for slab in range(_SLABS)]
