"""The two samplers. Both give a row the same token, so a step takes the cheapest that serves its rows.

`logits` is float32 [rows, vocab] and `bitmasks` uint32 [rows, ceil(vocab / 32)], all ones for a
free row. Rows from `num_rows` on are padding, and their tokens are unspecified. A row whose logits have
a NaN, or no finite maximum, gets NOT_FINITE whatever its mask and options.
"""

import jax
import jax.numpy as jnp

from tercet_kernels.sampling import noise
from tercet_kernels.sampling.draft_verification import NOT_FINITE, drafts_before, keep_agreeing
from tercet_kernels.sampling.logits_processors import apply_mask, apply_slot_options
from tercet_kernels.sampling.options import PER_OUTPUT, RowOptions, SeqSlotState
from tercet_kernels.sampling.rows import can_sample, map_tiles, row_argmax
from tercet_kernels.sampling.top_k_top_p import draw_tokens, drawn_from


def sample_greedy(
    logits: jax.Array, bitmasks: jax.Array, num_rows: jax.Array, *, tile_rows: int | None
) -> jax.Array:
    """The likeliest allowed token of each row."""

    def sample_tile(tile: tuple[jax.Array, jax.Array]) -> jax.Array:
        logits, bitmasks = tile
        return jnp.where(can_sample(logits), row_argmax(apply_mask(logits, bitmasks)), NOT_FINITE)

    return map_tiles(sample_tile, (logits, bitmasks), num_rows, tile_rows)


def sample_full(
    logits: jax.Array,
    bitmasks: jax.Array,
    options: RowOptions,
    state: SeqSlotState,
    num_rows: jax.Array,
    *,
    tile_rows: int | None,
    max_drafts: int = 0,
) -> tuple[jax.Array, SeqSlotState]:
    """A token for each row under its own options, and the state with those tokens counted.

    A row that follows a wrong draft gets NO_TOKEN. No sequence has more than `max_drafts` drafts.
    """

    def sample_tile(tile: tuple[jax.Array, jax.Array, RowOptions, jax.Array, noise.NoiseKey]) -> jax.Array:
        logits, bitmasks, options, drafts, key = tile
        processed = apply_slot_options(apply_mask(logits, bitmasks), options, state, drafts)
        return jnp.where(can_sample(logits), draw_tokens(processed, options, key), NOT_FINITE)

    key = noise.noise_key(options.seed_high, options.seed_low, options.choice, options.position)
    drafts = drafts_before(options.draft, max_drafts)
    tokens = map_tiles(sample_tile, (logits, bitmasks, options, drafts, key), num_rows, tile_rows)
    kept = keep_agreeing(tokens, options.draft)
    is_counted = (jnp.arange(len(tokens)) < num_rows) & (kept >= 0) & options.has_penalty
    increments = jnp.where(is_counted, PER_OUTPUT, 0)
    occurrences = state.occurrences.at[options.seq_slot, tokens].add(increments, mode="drop")
    return kept, state._replace(occurrences=occurrences)


def process_logits(
    logits: jax.Array,
    bitmasks: jax.Array,
    options: RowOptions,
    state: SeqSlotState,
    num_rows: jax.Array,
    *,
    tile_rows: int | None,
    max_drafts: int = 0,
    keeps_offset: bool = False,
) -> jax.Array:
    """The logits that `sample_full` draws from, given the same arguments. See `drawn_from`."""

    def process_tile(tile: tuple[jax.Array, jax.Array, RowOptions, jax.Array]) -> jax.Array:
        logits, bitmasks, options, drafts = tile
        processed = apply_slot_options(apply_mask(logits, bitmasks), options, state, drafts)
        return drawn_from(processed, options, keeps_offset=keeps_offset)[:, : logits.shape[1]]

    drafts = drafts_before(options.draft, max_drafts)
    return map_tiles(process_tile, (logits, bitmasks, options, drafts), num_rows, tile_rows)
