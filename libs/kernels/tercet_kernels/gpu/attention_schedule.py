"""Lists a step's work for the attention kernels, in plain JAX. XLA computes it once for all like layers.

A step's rows are its tokens' heads for one key/value head: row r is head r % group of token r // group.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

WHOLE = 2**31 - 1  # The span of a task that takes all of its keys ends here.


class Tasks(NamedTuple):
    """A task is one tile of one sequence's rows, against one span of its keys or all of them."""

    number: jax.Array  # [1]; the entries from here on mean nothing
    seqs: jax.Array
    first_rows: jax.Array
    end_rows: jax.Array  # Those of the whole sequence.
    span_starts: jax.Array
    span_ends: jax.Array
    slot_shifts: jax.Array  # For one span, token t's sums go to the scratch slot t + this.


class Merges(NamedTuple):
    """The tokens whose spans are computed apart. Each has a slot for every span, at even steps."""

    number: jax.Array  # [1]
    tokens: jax.Array
    first_slots: jax.Array
    slot_steps: jax.Array
    num_spans: jax.Array


def whole_tasks(
    starts: jax.Array, is_taken: jax.Array, num_tokens: int, group: int, rows: int, size: int
) -> Tasks:
    """List the tiles of the sequences that `is_taken`, and those of the padding, which is to become zeros.

    `size` is the most sequences that may be taken.
    """
    bounds = jnp.append(starts, num_tokens) * group
    num_tiles = jnp.where(jnp.append(is_taken, True), _ceil_div(jnp.diff(bounds), rows), 0)
    count, seqs, tiles = _enumerate(num_tiles, num_tokens * group // rows + size + 1)
    zeros = jnp.zeros_like(seqs)
    return Tasks(count, seqs, bounds[seqs] + tiles * rows, bounds[seqs + 1], zeros, zeros + WHOLE, zeros)


def split_tasks(
    starts: jax.Array,
    is_taken: jax.Array,
    first_keys: jax.Array,
    end_keys: jax.Array,
    *,
    span_bounds: np.ndarray,
    most_tokens: int,
    num_slots: int,
    group: int,
    rows: int,
) -> tuple[Tasks, Merges]:
    """List a task for each tile and span of the sequences that `is_taken`, which have `most_tokens` in all.

    A sequence that has one span, or for which no scratch slots are left, is taken whole.
    """
    lengths = jnp.where(is_taken, jnp.diff(starts), 0)
    first_spans = (span_bounds[1:] <= first_keys[:, None]).sum(1, dtype=jnp.int32)
    end_spans = (span_bounds[:-1] < end_keys[:, None]).sum(1, dtype=jnp.int32)
    is_split, first_slots = _assign_slots(lengths, end_spans - first_spans, num_slots)
    num_spans = jnp.where(is_split, end_spans - first_spans, 1)
    num_tiles = _ceil_div(lengths * group, rows)

    count, seqs, places = _enumerate(num_tiles * num_spans, (most_tokens + num_slots) * -(-group // rows))
    # The tiles of one span are neighbours, so that they find its keys in the card's cache.
    spans, tiles = jnp.divmod(places, jnp.maximum(num_tiles, 1)[seqs])
    bounds, own_spans = jnp.asarray(span_bounds), first_spans[seqs] + spans
    tasks = Tasks(
        count,
        seqs,
        first_rows=starts[seqs] * group + tiles * rows,
        end_rows=starts[seqs + 1] * group,
        span_starts=jnp.where(is_split[seqs], bounds[own_spans], 0),
        span_ends=jnp.where(is_split[seqs], bounds[own_spans + 1], WHOLE),
        slot_shifts=(first_slots - starts[:-1])[seqs] + spans * lengths[seqs],
    )
    count, seqs, places = _enumerate(jnp.where(is_split, lengths, 0), most_tokens)
    return tasks, Merges(
        count, starts[seqs] + places, first_slots[seqs] + places, lengths[seqs], num_spans[seqs]
    )


def _assign_slots(lengths: jax.Array, num_spans: jax.Array, num_slots: int) -> tuple[jax.Array, jax.Array]:
    """Return which sequences get scratch slots, and the first of each. Those with the most spans go first."""
    needed = lengths * num_spans
    needed = jnp.where((num_spans > 1) & (needed <= num_slots), needed, 0)
    seqs = jnp.arange(len(lengths))
    goes_before = (num_spans > num_spans[:, None]) | (
        (num_spans == num_spans[:, None]) & (seqs < seqs[:, None])
    )
    first_slots = jnp.where(goes_before, needed, 0).sum(1)
    return (needed > 0) & (first_slots + needed <= num_slots), first_slots


def _enumerate(counts: jax.Array, size: int) -> tuple[jax.Array, jax.Array, jax.Array]:
    """List `counts[s]` items for each sequence s. Return their number, and each one's s and place in s."""
    ends, items = jnp.cumsum(counts), jnp.arange(size)
    seqs = (ends[:-1] <= items[:, None]).sum(1, dtype=jnp.int32)
    return ends[-1:], seqs, items - (ends - counts)[seqs]


def _ceil_div(x: jax.Array, y: int) -> jax.Array:
    return (x + y - 1) // y
