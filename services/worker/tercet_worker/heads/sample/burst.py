"""Bursts: one program that decodes several tokens for each row, without returning to the host.

A small model's step on a CPU is so short that the Python around it takes a fifth of the time, from the
same cores. A burst pays for that once.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from tercet.v1 import worker_pb2
from tercet_common.errors import StartupError
from tercet_common.protocol import MAX_STOP_TOKEN_IDS
from tercet_common.settings import WorkerSettings
from tercet_kernels.lora import LoraBank
from tercet_kernels.sampling import NO_TOKEN, RowOptions, SeqSlotState, sample_full
from tercet_platform import Platform
from tercet_platform.meshes import WHOLE, device_bytes
from tercet_runtime.execution.programs import LoweredProgram, ProgramKey, lower
from tercet_runtime.model import FlatWeights, KVCache, Model
from tercet_worker.errors import ProtocolError
from tercet_worker.heads import Head
from tercet_worker.heads.sample.inputs import NO_ROW, free_bitmasks, options_input, place_samples, samples_of
from tercet_worker.heads.sample.outputs import keep_tokens
from tercet_worker.heads.sample.params import unpack_options
from tercet_worker.heads.sample.shared_ops import logits_of, store_last, with_filler
from tercet_worker.input_batch import InputBatch, forward_packing
from tercet_worker.programs.forward import ForwardPass, unpack, with_sampled
from tercet_worker.recurrent_states import blocks_in_burst
from tercet_worker.sequences import Step
from tercet_worker.step_output import StepOutput

_MAX_DEFAULT_TOKENS = 8  # Longer bursts gain little, and a new request waits for one.


def choose_burst_tokens(model: Model, platform: Platform, settings: WorkerSettings) -> int:
    """The most tokens for each row of a burst, or 1 if there can be no bursts."""
    if model.head_kind != "sample":
        obstacle = f"for a {model.head_kind!r} head"
    elif not platform.burst_bytes:
        obstacle = f"on platform {platform.name!r}"
    elif platform.meshes.parallelism.num_devices > 1:
        obstacle = "on several devices"
    elif settings.speculative in ("eagle3", "mtp"):  # A draft head needs the hidden states of every token.
        obstacle = f"with --speculative {settings.speculative}"
    else:
        affordable = platform.burst_bytes // device_bytes(model.weights_by_stage[0])
        return settings.max_burst_tokens or max(1, min(affordable, _MAX_DEFAULT_TOKENS))
    if (settings.max_burst_tokens or 1) > 1:
        raise StartupError(f"--max-burst-tokens must be 1 {obstacle}.")
    return 1


class _PendingBurst(NamedTuple):
    step: Step
    tokens: jax.Array

    def finish(self, masks: worker_pb2.Masks | None) -> None:
        """The whole burst is already queued."""

    def collect(self) -> StepOutput:
        samples = np.asarray(self.tokens)[: len(self.step.rows)].tolist()
        return StepOutput(self.step, *keep_tokens(self.step, samples))


def start_burst(head: Head, step: Step, batch: InputBatch) -> _PendingBurst:
    samples = place_samples(samples_of(step.rows, batch), head.capacity.burst_rows, head.capacity)
    end_token_ids = np.full((samples.num_places, MAX_STOP_TOKEN_IDS), NO_TOKEN, np.int32)
    for place, (sequence, *_) in enumerate(samples.each):
        if sequence.logprobs is not None:
            raise ProtocolError(f"sequence {sequence.id}: a burst is only for rows without logprobs")
        end_token_ids[place, : len(sequence.end_token_ids)] = sequence.end_token_ids
    inputs = batch.packed, options_input(samples), end_token_ids, np.array(step.plan.burst_tokens, np.int32)
    tokens, head.last_tokens, head.state = head.device.run_model(
        "burst", batch.token_bucket, (head.last_tokens, head.state), inputs
    )
    return _PendingBurst(step, tokens)


class _Loop(NamedTuple):
    num_done: jax.Array
    has_ended: jax.Array
    latest: jax.Array  # [T]; the tokens to compute
    sampled: jax.Array  # [S, most tokens]
    cache: KVCache
    state: SeqSlotState


def lower_burst(forward: ForwardPass, state: SeqSlotState) -> LoweredProgram:
    """Lower the burst, for one device. A token that it did not sample is NO_TOKEN."""
    shapes, platform, capacity = forward.shapes, forward.shapes.platform, forward.shapes.capacity
    packing, rows = forward_packing(capacity, capacity.token_buckets[0]), capacity.burst_rows

    def burst(
        flat: FlatWeights,
        cache: KVCache,
        carried: tuple[jax.Array, SeqSlotState],
        inputs: tuple[jax.Array, ...],
        banks: list[LoraBank],
    ) -> tuple[tuple[jax.Array, jax.Array, SeqSlotState], KVCache]:
        (last_tokens, state), (packed, packed_options, end_token_ids, num_tokens) = carried, inputs
        token_ids, first, lora_slots = unpack(packing, packed)
        options = unpack_options(packed_options)
        is_row = jnp.arange(packing.token_bucket) < first.num_seqs
        token_indices = jnp.where(is_row[:rows], jnp.arange(rows), NO_ROW)

        def decode(loop: _Loop) -> _Loop:
            moved = loop.num_done * is_row
            layout = first._replace(
                positions=first.positions + moved,
                rotary_positions=first.rotary + moved,
                kv_lens=first.kv_lens + moved[:rows],
            )
            layout = layout._replace(state_blocks=blocks_in_burst(layout, loop.num_done, capacity))
            hidden, cache = forward.hidden_states(flat, loop.cache, loop.latest, layout, lora_slots, banks)
            tokens, state = sample_full(
                logits_of(forward, flat, hidden, token_indices),
                jnp.asarray(free_bitmasks(capacity, rows)),
                options._replace(position=options.position + loop.num_done),
                loop.state,
                first.num_seqs,
                tile_rows=platform.sampler_tile_rows,
            )
            has_ended = (is_row[:rows, None] & (end_token_ids == tokens[:, None])).any()
            latest = jnp.where(is_row, loop.latest.at[:rows].set(with_filler(tokens)), 0)
            sampled = loop.sampled.at[:, loop.num_done].set(tokens)
            return _Loop(loop.num_done + 1, has_ended, latest, sampled, cache, state)

        unsampled = jnp.full((rows, capacity.max_burst_tokens), NO_TOKEN, jnp.int32)
        start = _Loop(
            jnp.int32(0), jnp.bool(False), with_sampled(token_ids, last_tokens), unsampled, cache, state
        )
        end = lax.while_loop(lambda loop: (loop.num_done < num_tokens) & ~loop.has_ended, decode, start)
        last_tokens = store_last(last_tokens, options.seq_slot, options.draft, end.latest[:rows])
        return (end.sampled, last_tokens, end.state), end.cache

    inputs = (
        shapes.sent_rows(packing.size),
        shapes.sent_rows(rows, len(RowOptions._fields)),
        shapes.sent_rows(rows, MAX_STOP_TOKEN_IDS),
        shapes.array((), jnp.int32),
    )
    weights, banks = forward.model.weights_by_stage[0], shapes.bank_layout.shapes(0)
    arguments = weights, shapes.cache(0), (shapes.last_tokens(), state), inputs, banks
    key = ProgramKey("burst", packing.token_bucket, stage=0)
    return lower(platform, key, burst, arguments, (WHOLE, WHOLE), donate=(1, 2))
