"""Everything that runs on the device. All of it is compiled ahead of time, so a request cannot compile.

Lowering needs only shapes: the model's weights may be abstract, and the device compile-only.
"""

import logging
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any, Literal

import jax
import jax.numpy as jnp
from jax.stages import Compiled, Lowered, Wrapped

from tercet_kernels import sampling
from tercet_kernels.layout import TokenLayout
from tercet_kernels.sampling import RowOptions, SlotState
from tercet_runtime.model import KVCache, Model
from tercet_runtime.platforms import Platform
from tercet_serving.protocol import MAX_LOGPROBS
from tercet_worker import weights
from tercet_worker.capacity import Capacity
from tercet_worker.packing import NO_ROW, ForwardPacking, unpack_options
from tercet_worker.shapes import DeviceShapes
from tercet_worker.transfer import pieces
from tercet_worker.weights import FlatWeights

logger = logging.getLogger(__name__)

type ProgramName = Literal[
    "allocate", "forward", "logits", "greedy", "full", "score", "upload", "gather", "write"
]
# With the token bucket for `forward` and `logits`, 1 for `allocate` and `upload`, the piece size for `gather`
# and `write`, and the sample bucket for the rest.
type ProgramKey = tuple[ProgramName, int]
type Programs = Mapping[ProgramKey, Compiled]

_COMPILER_THREADS = 2


def compile_programs(model: Model, platform: Platform, capacity: Capacity) -> Programs:
    """Compiles in the background while this thread, which holds the GIL, traces the next program."""
    with ThreadPoolExecutor(_COMPILER_THREADS, "compiler") as compilers:
        pending = {}
        for key, lowered in lower_programs(model, platform, capacity):
            pending[key] = compilers.submit(lowered.compile)
            if key[0] == "forward":
                buckets = capacity.token_buckets
                logger.info(
                    "Compiling %d/%d: steps of %d tokens", buckets.index(key[1]) + 1, len(buckets), key[1]
                )
        return {key: compiled.result() for key, compiled in pending.items()}


def lower_programs(
    model: Model, platform: Platform, capacity: Capacity
) -> Iterator[tuple[ProgramKey, Lowered]]:
    """Every program for every bucket, each lowered as it is asked for."""
    shapes = DeviceShapes(model, platform, capacity)
    flat_weights = jax.tree.leaves(model.weights)
    yield ("allocate", 1), platform.lower_zeros((shapes.cache(), shapes.last_tokens(), shapes.slot_state()))
    yield ("upload", 1), _lower_upload(platform, shapes)
    for blocks in capacity.piece_sizes:
        yield from lower_transfer(platform, shapes, blocks)
    lowered_rows = set()
    for tokens in capacity.token_buckets:
        rows = capacity.sample_bucket(tokens)
        packing = ForwardPacking(capacity, tokens)
        inputs = (flat_weights, shapes.cache(), shapes.last_tokens(), shapes.ints(packing.size))
        forward = _jit(platform, partial(_forward, model, packing), donate="cache").lower(*inputs)
        yield ("forward", tokens), forward

        hidden, _ = forward.out_info
        logits, selection = (
            partial(_logits, model),
            (shapes.array(hidden.shape, hidden.dtype), shapes.ints(rows)),
        )
        head_weights = weights.read_by(logits, flat_weights, *selection)
        yield ("logits", tokens), _jit(platform, logits).lower(head_weights, *selection)

        if rows not in lowered_rows:
            lowered_rows.add(rows)
            yield from _lower_samplers(platform, shapes, rows, capacity.max_drafts_per_row)


def lower_transfer(
    platform: Platform, shapes: DeviceShapes, blocks: int
) -> Iterator[tuple[ProgramKey, Lowered]]:
    inputs = shapes.cache(), shapes.ints(blocks)
    yield ("gather", blocks), _jit(platform, pieces.gather).lower(*inputs)
    yield ("write", blocks), _jit(platform, pieces.write, donate="cache").lower(*inputs, shapes.piece(blocks))


def _lower_samplers(
    platform: Platform, shapes: DeviceShapes, rows: int, max_drafts: int
) -> Iterator[tuple[ProgramKey, Lowered]]:
    tile_rows = platform.sampler_tile_rows
    logits, per_row = shapes.logits(rows), shapes.ints(rows)
    common = (logits, shapes.bitmasks(rows), shapes.last_tokens())
    full = _jit(platform, partial(_full, tile_rows, max_drafts), donate="state")
    yield ("full", rows), full.lower(*common, shapes.ints(rows, len(RowOptions._fields)), shapes.slot_state())
    yield ("score", rows), _jit(platform, partial(_score, tile_rows)).lower(logits, per_row, per_row)
    yield ("greedy", rows), _jit(platform, partial(_greedy, tile_rows)).lower(*common, shapes.ints(rows, 2))


def _lower_upload(platform: Platform, shapes: DeviceShapes) -> Lowered:
    return _jit(platform, _upload, donate="state").lower(
        shapes.slot_state(), shapes.ints(), shapes.slot_state(1)
    )


def _jit(platform: Platform, function: Callable[..., Any], donate: str | None = None) -> Wrapped:
    if isinstance(function, partial):  # A profile shows programs by name.
        function.__name__ = function.func.__name__  # type: ignore[attr-defined]
    return jax.jit(function, donate_argnames=donate, compiler_options=dict(platform.compiler_options))


def _forward(
    model: Model,
    packing: ForwardPacking,
    flat: FlatWeights,
    cache: KVCache,
    last_tokens: jax.Array,
    packed: jax.Array,
) -> tuple[jax.Array, KVCache]:
    inputs = packing.split(packed)
    token_ids = jnp.where(
        inputs.token_ids < 0, last_tokens[jnp.maximum(~inputs.token_ids, 0)], inputs.token_ids
    )
    layout = TokenLayout(
        inputs.positions, inputs.query_starts, inputs.kv_lens, inputs.block_tables, *inputs.counts
    )
    return model.forward(weights.restore(flat, model.weights), cache, token_ids, layout)


def _logits(model: Model, flat: FlatWeights, hidden: jax.Array, token_indices: jax.Array) -> jax.Array:
    chosen = hidden[jnp.maximum(token_indices, 0)]
    return model.logits(weights.restore(flat, model.weights), chosen, _count_rows(token_indices))


def _greedy(
    tile_rows: int | None, logits: jax.Array, bitmasks: jax.Array, last_tokens: jax.Array, places: jax.Array
) -> tuple[jax.Array, jax.Array]:
    slots, drafts = places.T
    tokens = sampling.sample_greedy(logits, bitmasks, _count_rows(slots), tile_rows=tile_rows)
    kept = sampling.keep_agreeing(tokens, drafts)
    return kept, _remember(last_tokens, slots, drafts, kept)


def _full(
    tile_rows: int | None,
    max_drafts: int,
    logits: jax.Array,
    bitmasks: jax.Array,
    last_tokens: jax.Array,
    packed_options: jax.Array,
    state: SlotState,
) -> tuple[jax.Array, jax.Array, SlotState]:
    options = unpack_options(packed_options)
    num_rows = _count_rows(options.slot)
    kept, state = sampling.sample_full(
        logits, bitmasks, options, state, num_rows, tile_rows=tile_rows, max_drafts=max_drafts
    )
    return kept, _remember(last_tokens, options.slot, options.draft, kept), state


def _score(
    tile_rows: int | None, logits: jax.Array, token_ids: jax.Array, num_alternatives: jax.Array
) -> sampling.TokenScores:
    return sampling.score_tokens(
        logits, token_ids, num_alternatives, max_alternatives=MAX_LOGPROBS, tile_rows=tile_rows
    )


def _upload(state: SlotState, slot: jax.Array, row: SlotState) -> SlotState:
    return jax.tree.map(
        lambda whole, part: jax.lax.dynamic_update_slice_in_dim(whole, part, slot, 0), state, row
    )


def _count_rows(values: jax.Array) -> jax.Array:
    return (values != NO_ROW).sum()


def _remember(last_tokens: jax.Array, slots: jax.Array, drafts: jax.Array, kept: jax.Array) -> jax.Array:
    slots = jnp.where(sampling.is_last_kept(kept, drafts), slots, NO_ROW)
    return last_tokens.at[slots].set(kept, mode="drop", wrap_negative_indices=False)
