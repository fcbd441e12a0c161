"""The two attention kernels: one runs tasks, and one merges the spans that tasks have left in scratch.

A row's keys are summed within spans, which begin at fixed positions, and the spans' sums are merged in order.
Those are the same operations whether one task takes all of the spans or each has its own.
"""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import triton as plgpu

from tercet_kernels.gpu import online_softmax
from tercet_kernels.gpu.attention_keys import Keys, KeyTile, PackedKeys, Parts, load_rows, store_rows
from tercet_kernels.gpu.attention_schedule import WHOLE, Merges, Tasks
from tercet_kernels.gpu.attention_tiles import LOOPING_PROGRAMS, Heads, Spans, Tile
from tercet_kernels.gpu.cards import Card
from tercet_kernels.gpu.float8 import widen
from tercet_kernels.gpu.online_softmax import Softmax
from tercet_kernels.gpu.triton_call import triton_call

_LOG2_E = math.log2(math.e)
_MERGED_SUMS = 512  # The sums that one program merges: 16 bytes for each thread.
_SPANS_IN_FLIGHT = 8  # A merge loads this many at once, or it would wait for memory after each.


@dataclass(frozen=True)
class Layer:
    """What is known of a layer's attention before any step."""

    heads: Heads
    card: Card
    scale: float
    soft_cap: float | None = None
    window: int | None = None

    @property
    def spans(self) -> Spans:
        return Spans.of(self.heads, self.window)

    @property
    def score_unit(self) -> float:
        """The factor that `_scores` leaves to the softmax."""
        return self.soft_cap or self.scale


class Queries(NamedTuple):
    q: Any  # [T, H, D]
    first_keys: Any  # [T]; a token sees the positions first_keys:end_keys of its sequence
    end_keys: Any
    sinks: Any = None  # float32 [H]
    alibi_slopes: Any = None  # float32 [H]


class Scratch(NamedTuple):
    """A slot holds the `Softmax` of one token's heads over one span."""

    peaks: Any  # [slots, H]
    totals: Any  # [slots, H]
    weighted: Any  # [slots, H, Dv]


class _Rows(NamedTuple):
    """A tile's rows. Those past its sequence's end are computed, but not stored."""

    tokens: jax.Array
    heads: jax.Array
    is_real: jax.Array


def run_whole(name: str, layer: Layer, tile: Tile, queries: Queries, keys: Keys, tasks: Tasks) -> jax.Array:
    """Run tasks that each take all of their keys, a program for each. Other rows of the output are unset."""
    num_tokens, num_heads, _ = queries.q.shape
    programs = len(tasks.seqs)

    def kernel(queries: Queries, keys: Keys, tasks: Tasks, out: Any) -> None:
        _run_tasks(layer, tile, programs, queries, keys, tasks, out, None)

    out = jax.ShapeDtypeStruct((num_tokens, num_heads, layer.heads.value_columns[-1].end), queries.q.dtype)
    grid = num_heads // layer.heads.group, programs
    return triton_call(kernel, name=name, grid=grid, out_shape=out, **_tuning(tile, keys))(
        queries, keys, tasks
    )


def run_split(
    name: str,
    layer: Layer,
    tile: Tile,
    queries: Queries,
    keys: Keys,
    tasks: Tasks,
    out: jax.Array,
    num_slots: int,
) -> tuple[jax.Array, Scratch | None]:
    """Run tasks, of which those with one span write to scratch and the others to their rows of `out`."""
    num_kv_heads = out.shape[1] // layer.heads.group
    programs = _looping_programs(layer.card, tile.looping_programs, num_kv_heads, len(tasks.seqs))

    def kernel(_: Any, queries: Queries, keys: Keys, tasks: Tasks, out: Any, scratch: Scratch | None) -> None:
        _run_tasks(layer, tile, programs, queries, keys, tasks, out, scratch)

    shapes = out.shape[1:2], out.shape[1:2], out.shape[1:]
    scratch = Scratch(*(jax.ShapeDtypeStruct((num_slots, *shape), jnp.float32) for shape in shapes))
    return triton_call(
        kernel,
        name=name,
        grid=(num_kv_heads, programs),
        out_shape=(jax.ShapeDtypeStruct(out.shape, out.dtype), scratch if num_slots else None),
        input_output_aliases={0: 0},
        **_tuning(tile, keys),
    )(out, queries, keys, tasks)


def merge_spans(
    layer: Layer, scratch: Scratch, merges: Merges, sinks: jax.Array | None, out: jax.Array
) -> jax.Array:
    """Write the rows of `out` whose spans are in scratch."""
    num_heads = out.shape[1]
    at_once = max(1, _MERGED_SUMS // pl.next_power_of_2(layer.heads.value_width))
    head_tiles = pl.cdiv(num_heads, at_once)
    programs = _looping_programs(layer.card, LOOPING_PROGRAMS, head_tiles, len(merges.tokens))

    def kernel(_: Any, scratch: Scratch, merges: Merges, sinks: Any, out: Any) -> None:
        heads = pl.program_id(0) * at_once + jnp.arange(at_once)

        def merge_token(index: jax.Array) -> None:
            merge = Merges(merges.number, *(each[index] for each in merges[1:]))
            softmax = _merge_slots(layer.heads, scratch, merge, jnp.minimum(heads, num_heads - 1))
            _store_output(layer.heads, _Rows(merge.tokens, heads, heads < num_heads), softmax, sinks, out)

        _for_each(merges.number[0], len(merges.tokens), programs, merge_token)

    return triton_call(
        kernel,
        name="attention_merge",
        grid=(head_tiles, programs),
        out_shape=jax.ShapeDtypeStruct(out.shape, out.dtype),
        input_output_aliases={0: 0},
        num_warps=4,
        num_stages=1,
    )(out, scratch, merges, sinks)


def _tuning(tile: Tile, keys: Keys) -> dict[str, int]:
    """Triton divides its stages between a block table and the keys that are found through it."""
    loads_in_turn = 1 if isinstance(keys, PackedKeys) else 2
    return {"num_warps": tile.num_warps, "num_stages": 1 + loads_in_turn * tile.buffers}


def _looping_programs(card: Card, per_multiprocessor: int, first_axis: int, most_items: int) -> int:
    return min(most_items, max(1, per_multiprocessor * card.multiprocessors // first_axis))


def _for_each(count: jax.Array, most_items: int, programs: int, run: Callable[[jax.Array], None]) -> None:
    """Deal the items out along the grid's second axis, from the last, since later tokens see more keys."""
    first = count - 1 - pl.program_id(1)
    if programs == most_items:
        pl.when(first >= 0)(lambda: run(first))
    else:
        turns = lax.div(first + programs, programs)
        lax.fori_loop(0, turns, lambda turn, _: run(first - turn * programs), None)


def _run_tasks(
    layer: Layer,
    tile: Tile,
    programs: int,
    queries: Queries,
    keys: Keys,
    tasks: Tasks,
    out: Any,
    scratch: Scratch | None,
) -> None:
    kv_head, group = pl.program_id(0), layer.heads.group

    def run(index: jax.Array) -> None:
        task = Tasks(tasks.number, *(each[index] for each in tasks[1:]))
        places = task.first_rows + jnp.arange(tile.rows)
        rows = _Rows(lax.div(places, group), kv_head * group + lax.rem(places, group), places < task.end_rows)
        softmax = _attend(layer, tile, queries, keys, task, kv_head, rows)
        store_output = functools.partial(_store_output, layer.heads, rows, softmax, queries.sinks, out)
        if scratch is None:
            store_output()
        else:
            store_span = functools.partial(_store_span, layer.heads, rows, softmax, task.slot_shifts, scratch)
            lax.cond(task.span_ends == WHOLE, store_output, store_span)

    _for_each(tasks.number[0], len(tasks.seqs), programs, run)


def _attend(
    layer: Layer, tile: Tile, queries: Queries, keys: Keys, task: Tasks, kv_head: jax.Array, rows: _Rows
) -> Softmax:
    """Sum a task's keys. One loop takes all of its spans, so that loads run ahead across their ends."""
    heads = layer.heads
    tokens = jnp.minimum(rows.tokens, lax.div(task.end_rows - 1, heads.group))  # Spare rows repeat the last.
    q = [_as_operand(part, heads) for part in load_rows(queries.q, (tokens, rows.heads), heads.key_columns)]
    first_keys, end_keys = queries.first_keys[tokens], queries.end_keys[tokens]
    slopes = None if queries.alibi_slopes is None else queries.alibi_slopes[rows.heads] / layer.score_unit
    first, end = jnp.maximum(first_keys.min(), task.span_starts), jnp.minimum(end_keys.max(), task.span_ends)
    first_common, end_common = first_keys.max(), end_keys.min()  # Every row sees these keys.
    empty = functools.partial(online_softmax.empty, tile.rows, [each.width for each in heads.value_columns])

    def add_tile(index: jax.Array, softmax: Softmax) -> Softmax:
        start = index * tile.keys
        positions = start + jnp.arange(tile.keys)
        found = keys.read(KeyTile(task.seqs, kv_head, start, (first <= positions) & (positions < end)), heads)
        k, v = ([widen(part, heads.product_dtype, layer.card) for part in parts] for parts in found)
        scores = _scores(layer, q, k)
        if slopes is not None:
            scores -= slopes[:, None] * (end_keys[:, None] - 1 - positions).astype(jnp.float32)

        def masked() -> jax.Array:
            is_seen = (first_keys[:, None] <= positions) & (positions < end_keys[:, None])
            return jnp.where(is_seen, scores, -jnp.inf)

        is_common = (first_common <= start) & (start + tile.keys <= end_common)
        seen = lax.cond(is_common, lambda: scores, masked)
        return online_softmax.add_keys(softmax, seen, layer.score_unit * _LOG2_E, v)

    def add_tile_to_span(index: jax.Array, sums: tuple[Softmax, Softmax]) -> tuple[Softmax, Softmax]:
        begins_span = layer.spans.begins_at(index * tile.keys)
        earlier, span = lax.cond(begins_span, lambda: (online_softmax.merge(*sums), empty()), lambda: sums)
        return earlier, add_tile(index, span)

    tiles = lax.div(first, tile.keys), lax.div(end + tile.keys - 1, tile.keys)
    if isinstance(keys, PackedKeys):  # An encoder's keys are never split, so they need no spans.
        return lax.fori_loop(*tiles, add_tile, empty())
    return online_softmax.merge(*lax.fori_loop(*tiles, add_tile_to_span, (empty(), empty())))


def _as_operand(q: jax.Array, heads: Heads) -> jax.Array:
    """Convert queries to the dtype of the products, saturating. `jnp.clip` would lose a NaN on a card."""
    if q.dtype == heads.product_dtype:
        return q
    wide, limit = q.astype(jnp.float32), float(jnp.finfo(heads.product_dtype).max)
    return jnp.where(jnp.isnan(wide), wide, jnp.clip(wide, -limit, limit)).astype(heads.product_dtype)


def _scores(layer: Layer, q: Parts, k: Parts) -> jax.Array:
    parts = (online_softmax.dot(ours, theirs, trans_b=True) for ours, theirs in zip(q, k, strict=True))
    products = functools.reduce(jnp.add, parts)
    return jnp.tanh(products * (layer.scale / layer.soft_cap)) if layer.soft_cap else products


def _store_output(heads: Heads, rows: _Rows, softmax: Softmax, sinks: Any, out: Any) -> None:
    if sinks is not None:
        sinks = plgpu.load(sinks.at[rows.heads], mask=rows.is_real, other=0.0) * _LOG2_E
    parts = online_softmax.finish(softmax, sinks)
    store_rows(out, (rows.tokens, rows.heads), heads.value_columns, parts, rows.is_real)


def _store_span(heads: Heads, rows: _Rows, softmax: Softmax, slot_shift: jax.Array, scratch: Scratch) -> None:
    places = rows.tokens + slot_shift, rows.heads
    plgpu.store(scratch.peaks.at[places], softmax.peak, mask=rows.is_real)
    plgpu.store(scratch.totals.at[places], softmax.total, mask=rows.is_real)
    store_rows(scratch.weighted, places, heads.value_columns, softmax.weighted, rows.is_real)


def _merge_slots(heads: Heads, scratch: Scratch, merge: Merges, own_heads: jax.Array) -> Softmax:
    def load(span: jax.Array) -> Softmax:
        places = merge.first_slots + span * merge.slot_steps, own_heads
        weighted = load_rows(scratch.weighted, places, heads.value_columns)
        return Softmax(scratch.peaks[places], scratch.totals[places], tuple(weighted))

    def add_spans(count: int, index: jax.Array, softmax: Softmax) -> Softmax:
        return functools.reduce(
            online_softmax.merge, [load(index * count + i) for i in range(count)], softmax
        )

    softmax = online_softmax.empty(len(own_heads), [each.width for each in heads.value_columns])
    batches = lax.div(merge.num_spans, _SPANS_IN_FLIGHT)
    softmax = lax.fori_loop(0, batches, functools.partial(add_spans, _SPANS_IN_FLIGHT), softmax)
    return lax.fori_loop(
        batches * _SPANS_IN_FLIGHT, merge.num_spans, functools.partial(add_spans, 1), softmax
    )
