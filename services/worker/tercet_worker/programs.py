"""Everything that runs on the device. All of it is compiled ahead of time, so a request cannot compile.

Lowering needs only shapes: the model's weights may be abstract, and the device compile-only.
"""

import functools
import logging
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Literal

import jax
import jax.numpy as jnp
from jax.sharding import NamedSharding, PartitionSpec
from jax.stages import Compiled, Lowered
from jax.typing import DTypeLike

from tercet_kernels import sampling
from tercet_kernels.layout import TokenLayout
from tercet_kernels.sampling import RowOptions, SlotState
from tercet_runtime.model import KVCache, Model, Weights
from tercet_runtime.platforms import Platform
from tercet_serving.protocol import MAX_BIAS_ENTRIES, MAX_LOGPROBS, MAX_STOP_TOKEN_IDS
from tercet_worker.capacity import Capacity
from tercet_worker.packing import NO_ROW, ForwardPacking, unpack_options

logger = logging.getLogger(__name__)

type ProgramName = Literal["forward", "logits", "greedy", "full", "score", "upload"]
# With the token bucket for `forward` and `logits`, one row for `upload`, and the row bucket for the rest.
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
    tile_rows = platform.sampler_tile_rows

    def lower(function: Callable[..., Any], *arguments: Any, donate: tuple[str, ...] = ()) -> Lowered:
        options = dict(platform.compiler_options)
        return jax.jit(function, donate_argnames=donate, compiler_options=options).lower(*arguments)

    yield (
        ("upload", 1),
        lower(_upload, shapes.slot_state(), shapes.ints(), shapes.slot_state(1), donate=("state",)),
    )
    lowered_rows = set()
    for tokens in capacity.token_buckets:
        rows = capacity.row_bucket(tokens)
        packing = ForwardPacking(capacity, tokens)
        arguments = (model.weights, shapes.cache(), shapes.last_tokens(), shapes.ints(packing.size))
        forward = lower(functools.partial(_forward, model, packing), *arguments, donate=("cache",))
        yield ("forward", tokens), forward
        hidden = shapes.array(forward.out_info[0].shape, forward.out_info[0].dtype)
        yield (
            ("logits", tokens),
            lower(functools.partial(_logits, model), model.weights, hidden, shapes.ints(rows)),
        )
        if rows in lowered_rows:
            continue
        lowered_rows.add(rows)
        logits, per_row = shapes.logits(rows), shapes.ints(rows)
        common = (logits, shapes.bitmasks(rows), shapes.last_tokens())
        yield ("greedy", rows), lower(functools.partial(_greedy, tile_rows), *common, per_row)
        arguments = (*common, shapes.ints(rows, len(RowOptions._fields)), shapes.slot_state())
        yield ("full", rows), lower(functools.partial(_full, tile_rows), *arguments, donate=("state",))
        yield ("score", rows), lower(functools.partial(_score, tile_rows), logits, per_row, per_row)


class DeviceShapes:
    """The arrays that programs take, as shapes placed on the platform's mesh."""

    def __init__(self, model: Model, platform: Platform, capacity: Capacity) -> None:
        self._capacity = capacity
        self._sharding = NamedSharding(platform.mesh, PartitionSpec())
        self._cache = platform.cache_shapes(model.attention_layers, capacity.num_blocks, capacity.block_size)

    def array(self, shape: tuple[int, ...], dtype: DTypeLike) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(shape, dtype, sharding=self._sharding)

    def ints(self, *shape: int) -> jax.ShapeDtypeStruct:
        return self.array(shape, jnp.int32)

    def cache(self) -> list[jax.ShapeDtypeStruct]:
        return self._cache

    def last_tokens(self) -> jax.ShapeDtypeStruct:
        return self.ints(self._capacity.max_num_seqs)

    def logits(self, rows: int) -> jax.ShapeDtypeStruct:
        return self.array((rows, self._capacity.vocab_size), jnp.float32)

    def bitmasks(self, rows: int) -> jax.ShapeDtypeStruct:
        return self.array((rows, self._capacity.mask_words), jnp.uint32)

    def slot_state(self, slots: int | None = None) -> SlotState:
        slots = slots or self._capacity.max_num_seqs
        shapes: tuple[Any, ...] = (
            self.ints(slots, self._capacity.vocab_size),
            self.ints(slots, MAX_BIAS_ENTRIES),
            self.array((slots, MAX_BIAS_ENTRIES), jnp.float32),
            self.ints(slots, MAX_STOP_TOKEN_IDS),
        )
        return SlotState(*shapes)


def _forward(
    model: Model,
    packing: ForwardPacking,
    weights: Weights,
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
    return model.forward(weights, cache, token_ids, layout)


def _logits(model: Model, weights: Weights, hidden: jax.Array, token_indices: jax.Array) -> jax.Array:
    return model.logits(weights, hidden[jnp.maximum(token_indices, 0)], _count_rows(token_indices))


def _greedy(
    tile_rows: int | None, logits: jax.Array, bitmasks: jax.Array, last_tokens: jax.Array, slots: jax.Array
) -> tuple[jax.Array, jax.Array]:
    tokens = sampling.sample_greedy(logits, bitmasks, _count_rows(slots), tile_rows=tile_rows)
    return tokens, _remember(last_tokens, slots, tokens)


def _full(
    tile_rows: int | None,
    logits: jax.Array,
    bitmasks: jax.Array,
    last_tokens: jax.Array,
    packed_options: jax.Array,
    state: SlotState,
) -> tuple[jax.Array, jax.Array, SlotState]:
    options = unpack_options(packed_options)
    num_rows = _count_rows(options.slot)
    tokens, state = sampling.sample_full(logits, bitmasks, options, state, num_rows, tile_rows=tile_rows)
    return tokens, _remember(last_tokens, options.slot, tokens), state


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


def _remember(last_tokens: jax.Array, slots: jax.Array, tokens: jax.Array) -> jax.Array:
    return last_tokens.at[slots].set(tokens, mode="drop", wrap_negative_indices=False)
