"""Recurrent state: the scheduler's core drives toy workers, whose pools make it reuse every block."""

import dataclasses
import functools
import random

import grpc
import jax
import numpy as np
import pytest

from tercet_common.errors import StartupError
from tercet_common.parallelism import ONE_DEVICE, Parallelism
from tercet_runtime.compilation_cache.entry import CacheEntry
from tercet_runtime.model import AttentionSpec
from tercet_runtime.state.recurrent import ConvSpec, ScanSpec, Section
from tercet_scheduler.core.sequence import Sequence
from tercet_worker.input_batch import forward_packing
from tercet_worker.kv_transfer.sizes import staging_bytes
from tercet_worker.recurrent_states import RecurrentStates
from tercet_worker.replica import Replica
from tercet_worker.sequences import Row
from tercet_worker.sequences import Sequence as WorkerSequence
from tercet_worker.sizing import choose_capacity, save_interval
from tests.support.core_cell import CoreCell
from tests.support.step_client import StepClient, new_sequence
from tests.support.toy_model import VOCAB_SIZE, ToyPlatform, toy_model, toy_settings
from tests.support.toy_recurrent import BAD_TOKEN, greedy_tokens, recurrent_toy_model
from tests.worker.conftest import serving

HYBRID, ONLY_RECURRENT = "RAR", "RR"  # Over two stages, the hybrid's second has no attention.
TOKENS = np.random.default_rng(0).integers(0, BAD_TOKEN, 120).tolist()
LENGTH, INTERVAL = 60, 8
STATE_BYTES = 2 * 4 * 4 * (2 * (8 + 2) + 8 * 2)  # In transit: two layers of four heads.


@pytest.fixture(scope="module")
def replica_of(tmp_path_factory):
    """Another `copy` of a replica starts warm."""
    folder, build = tmp_path_factory.mktemp("recurrent"), functools.cache(build_replica)
    return lambda kinds, parallelism=ONE_DEVICE, copy=0: build(kinds, parallelism, copy, folder)


def build_replica(kinds, parallelism, copy, cache_folder):
    platform = ToyPlatform().across(jax.devices()[: parallelism.num_devices], parallelism)
    platform.compiler_options = {**platform.compiler_options, "xla_backend_optimization_level": 0}
    platform.doubling_tokens = 64  # So that drafts go on, though many are rejected.
    settings = toy_settings(
        max_num_seqs=3,
        max_num_batched_tokens=16,
        kv_cache_tokens=100 if "A" in kinds else None,
        recurrent_states=10,
        mamba_block_size=INTERVAL,
        max_burst_tokens=7 if parallelism == ONE_DEVICE else 1,
        speculative="ngram",
        num_speculative_tokens=4,
        draft_timeout_ms=9000,
    )
    model, cache = recurrent_toy_model(kinds, platform), CacheEntry(cache_folder).under((kinds, parallelism))
    return Replica(model, platform, settings, weights_fingerprint="w", tokenizer_fingerprint="t", cache=cache)


class Run(CoreCell):
    """Its drafter, if it has one, is right but for a token here and there."""

    def __init__(self, kinds, drafter=None):
        super().__init__([drafter.address] if drafter else ())
        self._kinds, self._expected = kinds, {}
        if drafter:
            drafter.script, drafter.needs_hidden_states = self._draft, False

    def add(self, prompt, length=LENGTH):
        sequence = Sequence(len(self._expected) + 1, prompt, max_tokens=length - len(prompt))
        self._expected[sequence.id] = sequence, greedy_tokens(prompt, length, self._kinds)
        self.cell.add(sequence)
        return sequence

    async def finish(self):
        await self.run()
        for sequence, expected in self._expected.values():
            assert sequence.has_failed or sequence.token_ids.tolist() == expected
        return self.cell.totals

    def _draft(self, told, most):
        right = enumerate(self._expected[told.id][1])
        drafts = [(token + (position % 13 in (3, 10))) % VOCAB_SIZE for position, token in right]
        return drafts[len(told.token_ids) :][:most]


@pytest.mark.slow_after(2)
@pytest.mark.parametrize("with_drafts", [False, True], ids=["bursts", "drafts"])
@pytest.mark.parametrize("kinds", [HYBRID, ONLY_RECURRENT])
async def test_tokens_survive_reused_blocks_prefix_hits_and_preemption(
    replica_of, kinds, with_drafts, drafter
):
    async with Run(kinds, drafter if with_drafts else None) as run:
        await run.join("a", replica_of(kinds))
        batch = [run.add(prompt) for prompt in (TOKENS[:27], TOKENS[:27], TOKENS[60:63], TOKENS[70:100])]
        totals = await run.finish()
        assert batch[1].num_cached_tokens == 24
        assert (totals.preemptions > 0) == ("A" in kinds)

        steps_before, first_turn = totals.steps, run.add(TOKENS[30:35], 43)
        await run.finish()
        assert totals.steps - steps_before < first_turn.num_output_tokens / 2
        second_turn = run.add([*first_turn.token_ids, 1, 2])  # A draft or a burst saved this state.
        between_states = run.add([*first_turn.token_ids[:39], 1, 2])
        await run.finish()
        assert (second_turn.num_cached_tokens, between_states.num_cached_tokens) == (40, 32)
        assert (totals.draft_tokens > totals.accepted_draft_tokens > 0) == with_drafts


@pytest.mark.slow
async def test_a_state_that_is_not_finite_reaches_neither_its_neighbours_nor_its_blocks_next_owners(
    replica_of,
):
    async with Run(ONLY_RECURRENT) as run:
        await run.join("a", replica_of(ONLY_RECURRENT))
        bad = [run.add([*TOKENS[:3], BAD_TOKEN, *TOKENS[:20]], 30) for _ in range(2)]
        good = [run.add(TOKENS[start : start + 20], 30) for start in range(6)]
        await run.finish()
    assert [each.has_failed for each in bad + good] == [True] * 2 + [False] * 6


@pytest.mark.slow
@pytest.mark.parametrize("kinds", [HYBRID, ONLY_RECURRENT])
async def test_a_draining_worker_moves_a_stream_whatever_its_drafts_or_bursts_kept(
    replica_of, kinds, drafter
):
    for with_drafts, length in [(True, length) for length in range(11, 40, 3)] + [(False, 14), (False, 25)]:
        async with Run(kinds, drafter if with_drafts else None) as run:
            await run.join("a", replica_of(kinds))
            sequence = run.add(TOKENS[:10])
            await run.run(until=lambda: len(sequence.token_ids) >= length)  # noqa: B023
            await run.join("b", replica_of(kinds, copy=1))
            run.cell.drain_worker("a")
            totals = await run.finish()
            assert (totals.handovers, totals.failed_transfers) == (1, 0)


async def test_a_nan_fails_its_own_chunk_before_the_blocks_can_be_saved_or_pulled(replica_of):
    """On an accelerator, a scan spreads it to the chunk's earlier tokens, which other prompts may share."""
    async with Run(HYBRID) as run:
        await run.join("a", replica_of(HYBRID))
        bad = run.add([*TOKENS[:10], BAD_TOKEN, *TOKENS[:40]])
        await run.finish()
        assert bad.has_failed
        assert run.cell.workers["a"].num_tokens_computed <= 2 * 16  # The next chunk is in flight.


@pytest.mark.slow
@pytest.mark.parametrize(
    ("source", "target"),
    [
        (Parallelism(shards=2, stages=2), Parallelism(dp_ranks=2)),
        (ONE_DEVICE, Parallelism(shards=2, stages=2)),
    ],
)
async def test_a_hand_over_between_meshes_moves_one_state(replica_of, source, target, drafter):
    async with Run(HYBRID, drafter) as run:
        await run.join("a", replica_of(HYBRID, source), "WORKER_ROLE_PREFILL")
        await run.join("b", replica_of(HYBRID, target), "WORKER_ROLE_DECODE")
        run.add(TOKENS[:37], 48), run.add(TOKENS[60:70], 48)
        totals = await run.finish()
    assert (totals.handovers, totals.accepted_draft_tokens > 0) == (2, True)
    assert run.pulled_bytes == (10 + 3) * 1024 + 2 * STATE_BYTES


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ({"pull": {"block_ids": [0, 1], "group_counts": [0, 2]}}, "at most one recurrent state"),
        ({"pull": {"block_ids": [10], "group_counts": [0, 1]}}, "from 0 to 9"),  # A draft block.
        ({"offer": {"sequence_id": 7, "block_ids": [1], "group_counts": [0, 1]}}, "7 is unknown"),
    ],
)
async def test_a_transfer_has_one_state_of_the_schedulers_pool(replica_of, body, cause):
    async with serving(replica_of(HYBRID)) as worker:
        client = await StepClient.connect_when_free(worker.channel)
        await client.write(**body)
        with pytest.raises(grpc.aio.AioRpcError, match=cause):
            await client.call.read()


def test_draft_blocks_serve_one_row_at_a_time_and_all_come_back():
    rng, sizes = random.Random(0), {"max_num_seqs": 3, "max_num_batched_tokens": 16, "recurrent_states": 10}
    capacity = capacity_for(attention=False, speculative="ngram", num_speculative_tokens=4, **sizes)
    states, packing = RecurrentStates(capacity, 0), forward_packing(capacity, 16)
    sequences = [WorkerSequence(new_sequence(key, [1]), key) for key in range(3)]
    contents, num_limited = (
        {key: (key, 1) for key in range(3)},
        0,
    )  # By block: its owner and position.
    lengths = dict.fromkeys(sequences, 1)
    for _ in range(300):
        running = rng.sample(sequences, rng.randint(1, 3))
        counts = states.limit_drafts(running, wanted := [rng.randint(0, 4) for _ in running])
        num_limited += counts != wanted
        rows = [
            Row(each, lengths[each], lengths[each] + 1, (np.full(99, each.id),), True, count, [0] * count)
            for each, count in zip(running, counts, strict=True)
        ]
        states.fill(inputs := packing.split(np.zeros(packing.size, np.int32)), rows)
        writes = iter(inputs.state_writes)
        for row, read in zip(rows, inputs.state_reads, strict=False):
            assert contents[read] == (row.sequence.id, row.start)
            contents |= {next(writes): (row.sequence.id, row.end + index) for index in range(row.num_tokens)}
        states.record(rows, kept := [[0] * rng.randint(1, row.num_tokens) for row in rows])
        lengths |= {row.sequence: row.start + len(own) for row, own in zip(rows, kept, strict=True)}
    for sequence in sequences:
        states.remove(sequence)
    assert (num_limited > 50, states.limit_drafts(sequences, [4, 4, 4])) == (True, [4, 1, 0])


def capacity_for(memory_bytes=8 << 30, *, attention=True, context=32768, **settings):
    """With the layers of Qwen3.5's smallest model."""
    recurrent = ConvSpec(16, 4, (Section(16, 128),) * 3), ScanSpec(16, (128, 128))
    layers = (recurrent * 3 + (AttentionSpec(8, 2, 256),) * attention) * 6
    model = dataclasses.replace(toy_model(), attention_layers=layers, max_model_len=context)
    platform = ToyPlatform(memory_bytes)
    platform.block_size = 16
    settings = {"max_num_seqs": 64, "max_num_batched_tokens": 512, "gpu_memory_utilization": 1} | settings
    return choose_capacity(model, platform, toy_settings(**settings))


def test_states_get_as_much_memory_as_keys_and_values_or_what_their_sequences_can_use():
    capacity = capacity_for(4 << 30)
    of_attention, of_states = np.multiply(capacity.array_blocks, capacity.block_bytes)
    assert 0.95 < of_states / of_attention <= 1
    assert 0.95 < (of_attention + of_states) / (4 << 30) <= 1
    assert capacity_for(max_num_seqs=4).blocks_by_group[1] == 4 * 4 + 2
    assert capacity_for(recurrent_states=7).blocks_by_group[1] == 7


def test_the_memory_for_states_does_not_grow_with_the_context():
    pools = {capacity_for(attention=False, context=context).array_blocks for context in (1024, 1 << 20)}
    assert pools == {(4 * 64 + 2,)}


@pytest.mark.parametrize("attention", [True, False])
def test_drafts_take_at_most_a_third_of_the_memory_for_states(attention):
    capacity = capacity_for(1 << 30, attention=attention, speculative="ngram")
    assert capacity.array_blocks[-1] == capacity.blocks_by_group[-1] * 3 // 2
    assert np.dot(capacity.array_blocks, capacity.block_bytes) <= 1 << 30


def test_staging_has_room_for_two_states_and_not_for_one_in_every_block():
    capacity = capacity_for()
    kv_block, state = capacity.block_bytes
    expected = 8 * 512 // 16 * kv_block + 2 * state
    assert staging_bytes(capacity, capacity.block_bytes) == pytest.approx(expected, rel=0.03)


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"recurrent_states": 1000}, "1000 states need .* Lower --recurrent-states"),
        ({"recurrent_states": 1000, "attention": False}, "1000 states need"),
        ({"kv_staging_tokens": 128}, "--kv-staging-tokens is 128, but must be 0 or at least 832"),
        ({"memory_bytes": 40 << 20}, "Too little memory .* see --recurrent-states"),
    ],
)
def test_sizes_that_cannot_work_are_refused(settings, cause):
    with pytest.raises(StartupError, match=cause):
        capacity_for(**settings)


def test_the_interval_is_whole_blocks():
    assert [save_interval(size, toy_settings()) for size in (16, 48, 256)] == [64, 96, 256]
    with pytest.raises(
        StartupError, match="--mamba-block-size is 40, but must be a multiple of the block size"
    ):
        save_interval(16, toy_settings(mamba_block_size=40))
