"""Layers with a window: the scheduler's core drives toy workers, whose pools make it reuse every block."""

import functools

import grpc
import jax
import numpy as np
import pytest

from tercet_common.parallelism import ONE_DEVICE, Parallelism
from tercet_runtime.compilation_cache.entry import CacheEntry
from tercet_scheduler.core.sequence import Sequence
from tercet_worker.replica import Replica
from tests.support.core_cell import CoreCell
from tests.support.step_client import StepClient, new_sequence
from tests.support.toy_model import (
    BLOCK_BYTES,
    VOCAB_SIZE,
    ToyPlatform,
    toy_settings,
    windowed_reference_logits,
    windowed_toy_model,
)
from tests.worker.conftest import serving

HYBRID = (5, None, 5)  # Over two stages, the second has no layer of the first group.
TOKENS = np.random.default_rng(0).integers(0, VOCAB_SIZE, 120).tolist()


@functools.cache
def replica_of(windows, role="both", parallelism=ONE_DEVICE, cache_folder=None):
    platform = ToyPlatform().across(jax.devices()[: parallelism.num_devices], parallelism)
    platform.compiler_options = {**platform.compiler_options, "xla_backend_optimization_level": 0}
    settings = toy_settings(role=role, max_num_seqs=3, max_num_batched_tokens=4, kv_cache_tokens=80)
    model = windowed_toy_model(windows, platform)
    cache = cache_folder and CacheEntry(cache_folder)
    return Replica(model, platform, settings, weights_fingerprint="w", tokenizer_fingerprint="t", cache=cache)


async def generate(replicas, prompts, length):
    """Runs each prompt to so many tokens. Gives the sequences, the cell's totals and the bytes pulled."""
    sequences = [Sequence(key, prompt, max_tokens=length - len(prompt)) for key, prompt in enumerate(prompts)]
    async with CoreCell() as core:
        for name, replica in zip("ab", replicas, strict=False):
            await core.join(name, replica)
        for sequence in sequences:
            core.cell.add(sequence)
        await core.run()
    return sequences, core.cell.totals, core.pulled_bytes


def assert_greedy(sequences, windows, length):
    for sequence in sequences:
        token_ids, first = sequence.token_ids.tolist(), sequence.num_prompt_tokens
        assert len(token_ids) == length
        expected = windowed_reference_logits(token_ids[:-1], windows).argmax(-1)
        assert token_ids[first:] == expected[first - 1 :].tolist()


async def test_tokens_survive_reuse_prefix_hits_and_preemption():
    replica = replica_of(HYBRID, "prefill")
    sequences, totals, _ = await generate([replica], [TOKENS[:41], TOKENS[:42], TOKENS[60:70]], 64)
    assert_greedy(sequences, HYBRID, 64)
    assert totals.preemptions > 0
    assert totals.cached_tokens == 40
    assert replica.description.endswith("80 tokens and 32 tokens for layers with a window of 5")


@pytest.mark.slow
async def test_a_model_of_only_windows_serves_a_context_longer_than_its_pools():
    replica = replica_of((3, 8))
    assert [(pool.num_blocks, *pool.later_num_blocks) for pool in replica.info().block_pools] == [(11, 8)]
    sequences, _, _ = await generate([replica], [TOKENS[:50], TOKENS[60:70], TOKENS[70:]], 64)
    assert_greedy(sequences, (3, 8), 64)


@pytest.mark.slow
@pytest.mark.parametrize("target_stages", [2, 1])
async def test_a_hand_over_between_ranks_and_stages_moves_only_the_window(target_stages, tmp_path_factory):
    folder = tmp_path_factory.getbasetemp() / "windows"
    replicas = [
        replica_of(HYBRID, role, Parallelism(dp_ranks=2, stages=stages), folder)
        for role, stages in (("prefill", 2), ("decode", target_stages))
    ]
    sequences, totals, pulled_bytes = await generate(replicas, [TOKENS[:42], TOKENS[60:102]], 56)
    assert_greedy(sequences, HYBRID, 56)
    assert totals.handovers == 2
    assert pulled_bytes == 2 * (11 + 2 * 2) * BLOCK_BYTES


def plan_with(skipped_blocks=(0, 1), full=(0, 1, 2), windowed=(0, 1)):
    new = new_sequence(1, TOKENS[:9], num_computed_tokens=8)
    new.skipped_blocks.extend(skipped_blocks)
    new_blocks = [{"counts": [len(block_ids)], "block_ids": block_ids} for block_ids in (full, windowed)]
    return {
        "plan": {
            "step_id": 1,
            "added": [new],
            "sequence_ids": [1],
            "num_tokens": [1],
            "new_blocks": new_blocks,
        }
    }


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        (plan_with([0, 2]), "skipped_blocks must be from 0 to 1"),
        (plan_with([1, 1]), "skipped_blocks must be from 0 to 0"),
        (plan_with([0]), "an entry for each cache group"),
        (plan_with(windowed=[0]), "too few blocks"),
        (plan_with(windowed=[0, 8]), "outside the pool of 8"),
        ({"pull": {"block_ids": [0, 1]}}, "group_counts"),
        ({"pull": {"block_ids": [0, 1], "group_counts": [1, 2]}}, "group_counts"),
        ({"pull": {"block_ids": [8, 8], "group_counts": [1, 1]}}, "from 0 to 7"),
        ({"offer": {"block_ids": [1, 1], "group_counts": [0, 2]}}, "distinct"),
    ],
)
async def test_each_group_is_held_to_its_own_pool_and_window(body, cause):
    async with serving(replica_of(HYBRID, "prefill")) as worker:
        client = await StepClient.connect_when_free(worker.channel)
        await client.write(**body)
        with pytest.raises(grpc.aio.AioRpcError, match=cause):
            await client.call.read()
