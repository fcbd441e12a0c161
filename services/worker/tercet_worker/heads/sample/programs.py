"""The programs that turn hidden states into logits, tokens and logprobs. Each rank samples its own rows."""

from collections.abc import Iterator
from functools import partial

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec

from tercet_common.protocol import MAX_BIAS_ENTRIES, MAX_LOGPROB_TOKEN_IDS, MAX_STOP_TOKEN_IDS
from tercet_kernels import sampling
from tercet_kernels.sampling import RowOptions, SeqSlotState
from tercet_platform import Platform
from tercet_platform.meshes import BY_DP_RANK, WHOLE
from tercet_runtime.execution.programs import LoweredProgram, ProgramKey, lower
from tercet_worker.capacity import Capacity
from tercet_worker.heads.sample import buckets
from tercet_worker.heads.sample.burst import lower_burst
from tercet_worker.heads.sample.params import unpack_options
from tercet_worker.heads.sample.shared_ops import count_rows, logits_of, store_last
from tercet_worker.programs.forward import ForwardPass
from tercet_worker.shapes import DeviceShapes

_WORD_BYTES = 4  # The size of a logit, and of a count for penalties.
# The full sampler's temporaries for each logit that it works on at once, by the compiler's analysis.
_SCRATCH_WORDS = 5


def sampler_bytes(capacity: Capacity, platform: Platform) -> int:
    """The most that sampling holds on a device: penalty counts, each step's logits, and its temporaries."""
    rows = capacity.sample_bucket(capacity.token_buckets[-1])
    logit_rows = rows * capacity.max_steps_in_flight + _SCRATCH_WORDS * (platform.sampler_tile_rows or rows)
    logit_rows += rows * capacity.max_steps_in_flight * capacity.logprobs.is_processed
    # Each rank gets the ids and the logprobs of all ranks' alternatives. A few of them take next to nothing.
    width = max(0, capacity.logprobs.max_alternatives - MAX_LOGPROB_TOKEN_IDS)
    score_words = 2 * width * rows * capacity.num_dp_ranks * capacity.max_steps_in_flight
    return _WORD_BYTES * (capacity.vocab_size * (capacity.max_num_seqs + logit_rows) + score_words)


def state_shapes(shapes: DeviceShapes) -> SeqSlotState:
    return _slot_shapes(shapes, shapes.capacity.max_num_seqs, BY_DP_RANK)


def lower_bucket(forward: ForwardPass, tokens: int, hidden: jax.ShapeDtypeStruct) -> Iterator[LoweredProgram]:
    """Lower what a token bucket needs and no smaller bucket has."""
    shapes, platform, capacity = forward.shapes, forward.shapes.platform, forward.shapes.capacity
    rows, smaller = capacity.sample_bucket(tokens), [each for each in capacity.token_buckets if each < tokens]

    def is_finite(hidden: jax.Array) -> jax.Array:
        return platform.meshes.gather_dp_ranks(jnp.isfinite(hidden).all(1).astype(jnp.int32))

    if tokens in buckets.logits_buckets(capacity, tokens):
        yield forward.lower_on_weights(
            ProgramKey("logits", tokens), partial(logits_of, forward), hidden, rows
        )
    if sizes := buckets.smaller_buckets(capacity, tokens):
        yield forward.lower_selection(ProgramKey("select", tokens), hidden, sizes)
    if shapes.checks_chunks:
        yield lower(platform, ProgramKey("check", tokens), is_finite, (hidden,), (BY_DP_RANK, WHOLE))
    if not smaller:
        if capacity.burst_rows:
            yield lower_burst(forward, state_shapes(shapes))
        arguments = state_shapes(shapes), shapes.array((2,), jnp.int32), _slot_shapes(shapes, 1, WHOLE)
        specs = (BY_DP_RANK, WHOLE, WHOLE), BY_DP_RANK
        yield lower(platform, ProgramKey("upload"), partial(_upload, platform), arguments, specs, donate=0)
    if rows not in map(capacity.sample_bucket, smaller):
        yield from lower_samplers(shapes, rows)


def lower_samplers(shapes: DeviceShapes, rows: int) -> Iterator[LoweredProgram]:
    platform, capacity, per_row = shapes.platform, shapes.capacity, shapes.sent_rows(rows)
    gather, tile_rows = platform.meshes.gather_dp_ranks, platform.sampler_tile_rows
    sample_full = partial(sampling.sample_full, tile_rows=tile_rows, max_drafts=capacity.max_drafts_per_row)

    def full(
        logits: jax.Array, bitmasks: jax.Array, last_tokens: jax.Array, packed: jax.Array, state: SeqSlotState
    ) -> tuple[jax.Array, jax.Array, SeqSlotState]:
        options = unpack_options(packed)
        kept, state = sample_full(logits, bitmasks, options, state, count_rows(options.seq_slot))
        return gather(kept), store_last(last_tokens, options.seq_slot, options.draft, kept), state

    def greedy(
        logits: jax.Array, bitmasks: jax.Array, last_tokens: jax.Array, packed: jax.Array
    ) -> tuple[jax.Array, jax.Array]:
        seq_slots, drafts = packed.T
        tokens = sampling.sample_greedy(logits, bitmasks, count_rows(seq_slots), tile_rows=tile_rows)
        kept = sampling.keep_agreeing(tokens, drafts)
        return gather(kept), store_last(last_tokens, seq_slots, drafts, kept)

    def score(*inputs: jax.Array) -> sampling.TokenScores:
        most, as_logits = capacity.logprobs.max_alternatives, capacity.logprobs.as_logits
        return gather(
            sampling.score_tokens(*inputs, max_alternatives=most, tile_rows=tile_rows, as_logits=as_logits)
        )

    logits = shapes.array((rows, capacity.vocab_size), jnp.float32, BY_DP_RANK)
    bitmasks = shapes.array((capacity.num_dp_ranks * rows, capacity.mask_words), jnp.uint32)
    common = logits, bitmasks, shapes.last_tokens()
    yield lower(
        platform,
        ProgramKey("full", rows),
        full,
        (*common, shapes.sent_rows(rows, len(RowOptions._fields)), state_shapes(shapes)),
        (BY_DP_RANK, (WHOLE, BY_DP_RANK, BY_DP_RANK)),
        donate=4,
    )
    scored = logits, per_row, per_row, shapes.sent_rows(rows, MAX_LOGPROB_TOKEN_IDS)
    yield lower(platform, ProgramKey("score", rows), score, scored, (BY_DP_RANK, WHOLE))
    arguments = *common, shapes.sent_rows(rows, 2)
    yield lower(platform, ProgramKey("greedy", rows), greedy, arguments, (BY_DP_RANK, (WHOLE, BY_DP_RANK)))
    if capacity.logprobs.is_processed:
        yield _lower_process(shapes, rows, logits, bitmasks)


def _lower_process(
    shapes: DeviceShapes, rows: int, logits: jax.ShapeDtypeStruct, bitmasks: jax.ShapeDtypeStruct
) -> LoweredProgram:
    platform, capacity = shapes.platform, shapes.capacity

    def process(logits: jax.Array, bitmasks: jax.Array, packed: jax.Array, state: SeqSlotState) -> jax.Array:
        options = unpack_options(packed)
        return sampling.process_logits(
            logits,
            bitmasks,
            options,
            state,
            count_rows(options.seq_slot),
            tile_rows=platform.sampler_tile_rows,
            max_drafts=capacity.max_drafts_per_row,
            keeps_offset=capacity.logprobs.as_logits,
        )

    arguments = logits, bitmasks, shapes.sent_rows(rows, len(RowOptions._fields)), state_shapes(shapes)
    return lower(platform, ProgramKey("process", rows), process, arguments, (BY_DP_RANK, BY_DP_RANK))


def _slot_shapes(shapes: DeviceShapes, count: int, spec: PartitionSpec) -> SeqSlotState:
    widths = shapes.capacity.vocab_size, MAX_BIAS_ENTRIES, MAX_BIAS_ENTRIES, MAX_STOP_TOKEN_IDS
    pairs = zip(widths, (jnp.int32, jnp.int32, jnp.float32, jnp.int32), strict=True)
    return SeqSlotState._make(shapes.array((count, width), dtype, spec) for width, dtype in pairs)


def _upload(platform: Platform, state: SeqSlotState, place: jax.Array, row: SeqSlotState) -> SeqSlotState:
    dp_rank, slot = place

    def put(whole: jax.Array, part: jax.Array) -> jax.Array:
        part = jnp.where(
            platform.meshes.is_dp_rank(dp_rank), part, jax.lax.dynamic_slice_in_dim(whole, slot, 1)
        )
        return jax.lax.dynamic_update_slice_in_dim(whole, part, slot, 0)

    return jax.tree.map(put, state, row)
