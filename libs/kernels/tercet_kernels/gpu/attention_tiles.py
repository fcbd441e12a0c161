"""The sizes into which attention is cut on a GPU. They follow from the model and the card, never the step."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax.experimental import pallas as pl

from tercet_kernels.gpu.cards import Card

_LEAST = 16  # Tensor cores take no shorter axis.
_TILES_OF_A_DECODE = 4  # Each reads the keys again, so more rows than these fill take a prefill's tile.
# The sums of values that a program holds: 64 registers in each of 8 warps' threads, and as many for a span.
_MOST_SUMS = 64 * 8 * 32
_MOST_BUFFER_BYTES = 40 * 1024  # A tile of keys and values, so that one fits any card beside the queries.
_SPARE_SHARED_BYTES = 16 * 1024  # For what the compiler passes between warps.
_SPANS_PER_DOUBLING = 16
LOOPING_PROGRAMS = 6  # For each multiprocessor, which holds 1, 2 or 3 at once: whole waves in any case.


class Columns(NamedTuple):
    """A part of a head. Triton's arrays are a power of two wide, so the part may overhang `end`."""

    start: int
    width: int
    end: int


def split_columns(start: int, end: int) -> tuple[Columns, ...]:
    """Cover a range with one part or two, so that a head of 80 costs 64 + 16 columns and not 128."""
    width = _width(end - start)
    if width in (_LEAST, end - start):
        return (Columns(start, width, end),) if end > start else ()
    middle = start + width // 2
    return Columns(start, width // 2, middle), Columns(middle, _width(end - middle), end)


def _width(size: int) -> int:
    return max(_LEAST, pl.next_power_of_2(size))


@dataclass(frozen=True)
class Heads:
    """One layer's heads, as the kernels see them."""

    group: int  # The query heads that share a key/value head.
    key_columns: tuple[Columns, ...]
    value_columns: tuple[Columns, ...]
    dtype: jnp.dtype  # The queries'.
    cache_dtype: jnp.dtype
    is_latent: bool = False  # Whether the values are the keys' first columns.

    @property
    def product_dtype(self) -> jnp.dtype:
        """What is multiplied. A card converts FP8 to float16 directly, and to bfloat16 only through that."""
        is_fp8 = self.cache_dtype.itemsize == 1
        return jnp.dtype(jnp.float16) if is_fp8 and self.dtype.itemsize == 2 else self.dtype

    @property
    def itemsize(self) -> int:
        return max(self.dtype.itemsize, self.cache_dtype.itemsize)

    @property
    def key_width(self) -> int:
        return sum(each.width for each in self.key_columns)

    @property
    def value_width(self) -> int:
        return sum(each.width for each in self.value_columns)


class Spans(NamedTuple):
    """Where a sequence's keys are cut. The keys of a span are summed before their sum joins the others'."""

    shortest: int  # A power of two.
    grows: bool  # Whether they lengthen with the position, so that a long context has few.

    @classmethod
    def of(cls, heads: Heads, window: int | None) -> "Spans":
        """A large sum is stored less often. A window would hold too few spans if they grew."""
        return cls(256 if heads.group * heads.value_width <= 4096 else 512, grows=not window)

    def begins_at(self, position: Any) -> Any:
        """Whether a span begins there. It runs inside a kernel too."""
        is_aligned = position & (self.shortest - 1) == 0
        if not self.grows:
            return is_aligned
        # From one power of two to the next, a span begins at each multiple of a sixteenth of the first.
        largest_power_dividing = position & -position
        return is_aligned & (largest_power_dividing * 2 * _SPANS_PER_DOUBLING >= position)

    def bounds(self, context: int) -> np.ndarray:
        """The first position of each span of a context, and then its end."""
        positions = np.arange(0, context, self.shortest)
        return np.append(positions[self.begins_at(positions)], context).astype(np.int32)


@dataclass(frozen=True)
class Tile:
    """What a program takes at a time. A row is one head of one token."""

    rows: int
    keys: int
    num_warps: int
    buffers: int  # Tiles of keys that are loaded ahead, into shared memory.
    looping_programs: int  # For each multiprocessor, in a grid that loops over its tasks.


def prefill_tile(heads: Heads, card: Card) -> Tile:
    """It takes most of a multiprocessor's registers, so a second program there would only wait."""
    return _tile(heads, card, _most_rows(heads), num_warps=8, most_buffers=3, looping_programs=1)


def decode_tile(heads: Heads, card: Card) -> Tile:
    """Take a whole group if it fits, and little shared memory, so that several programs wait at once."""
    rows = min(_width(heads.group), _most_rows(heads))
    num_warps = 4 if 2 * rows * heads.value_width <= _MOST_SUMS else 8
    return _tile(heads, card, rows, num_warps, most_buffers=2, looping_programs=LOOPING_PROGRAMS)


def most_decode_tokens(heads: Heads, tile: Tile) -> int:
    """The most new tokens with which a sequence is taken for a decode, as one that verifies drafts is."""
    return max(1, _TILES_OF_A_DECODE * tile.rows // heads.group)


def most_chunk_tokens(heads: Heads, num_heads: int, tile: Tile, card: Card) -> int:
    """The most new tokens whose tiles, each with all of its keys, would leave half of the card idle."""
    return card.multiprocessors // 2 // (num_heads // heads.group) * tile.rows // heads.group


def _most_rows(heads: Heads) -> int:
    rows = min(128, _MOST_SUMS // pl.next_power_of_2(heads.value_width))
    return max(_LEAST, rows if heads.itemsize == 2 else rows // 4)  # Tensor cores do not take float32.


def _tile(
    heads: Heads, card: Card, rows: int, num_warps: int, most_buffers: int, looping_programs: int
) -> Tile:
    entry_bytes = (heads.key_width + (0 if heads.is_latent else heads.value_width)) * heads.itemsize
    # The softmax is rescaled after each tile of keys, so decodes and prefills must have the same one.
    keys = next((keys for keys in (64, 32) if keys * entry_bytes <= _MOST_BUFFER_BYTES), _LEAST)
    room = card.shared_memory_bytes - _SPARE_SHARED_BYTES - rows * heads.key_width * heads.itemsize
    buffers = room // (keys * entry_bytes)
    if card.compute_capability >= 90 and rows >= 64:  # Such a product reads one more buffer in place.
        buffers -= 1
    return Tile(rows, keys, num_warps, max(1, min(most_buffers, buffers)), looping_programs)
