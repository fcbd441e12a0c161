"""Replicas on several virtual devices, against the same model on one."""

import contextlib
import functools
import math
import weakref
from collections import Counter

import grpc
import numpy as np
import pytest
from scipy.special import log_softmax

from tercet_common.parallelism import ONE_DEVICE, Parallelism
from tercet_kernels.cpu import library
from tercet_runtime import compilation_counter
from tercet_runtime.compilation_cache import models
from tercet_runtime.compilation_cache.entry import CacheEntry
from tercet_runtime.platforms import select_platform
from tercet_scheduler.core.sequence import Sequence
from tercet_worker.device import Device
from tercet_worker.kv_transfer.direct_transport import DirectTransport
from tercet_worker.replica import Replica
from tests.core.harness import DECODE, PREFILL, output
from tests.support.checkpoints import tiny_checkpoint, transformers_logits
from tests.support.core_cell import CoreCell
from tests.support.step_client import StepClient, new_sequence
from tests.support.toy_model import toy_settings
from tests.worker.cases import OPTIONS, sequence_with, tokens_of
from tests.worker.conftest import serving

BUCKET = 24
PROMPTS = [np.random.default_rng(length).integers(0, 300, length).tolist() for length in (21, 9, 14)]
STAGING_TOKENS = 128
LONG_PROMPT = np.random.default_rng(0).integers(0, 300, 10 * STAGING_TOKENS).tolist()
TENSOR_2, TENSOR_4 = Parallelism(shards=2), Parallelism(shards=4)
DATA, PIPELINE = Parallelism(dp_ranks=2), Parallelism(stages=3)
MIXED = Parallelism(dp_ranks=2, stages=2, shards=2)


class RecordingDevice(Device):
    def run_on_weights(self, key, hidden, token_indices):
        self.latest = super().run_on_weights(key, hidden, token_indices), token_indices
        return self.latest[0]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Its LM head is its embedding, which both ends of a pipeline need."""
    settings = {"num_hidden_layers": 3, "tie_word_embeddings": True, "attention_bias": True, "mlp_bias": True}
    # Each shard's matrices are whole panels of the CPU's kernels, so none is padded.
    sizes = {"vocab_size": 330, "head_dim": 32, "intermediate_size": 128, "max_position_embeddings": 1296}
    return tiny_checkpoint(tmp_path_factory.mktemp("model"), "llama", **settings, **sizes)


@pytest.fixture(scope="module")
def start(folder, tmp_path_factory):
    cache = CacheEntry(tmp_path_factory.mktemp("cache"))

    def start(parallelism):
        """Gives the replica, its device and its model."""
        platform = select_platform(dtype="float32", parallelism=parallelism)
        platform.token_buckets = lambda _: (BUCKET,)
        platform.compiler_options = platform.compiler_options | {"xla_backend_optimization_level": 0}
        model, entry = models.load_model(cache.under(parallelism), folder, platform, load_format="auto")
        made = []

        def make_device(capacity):
            made.append(RecordingDevice(model, platform, capacity, entry))
            return made[0]

        settings = toy_settings(
            max_num_seqs=3, max_num_batched_tokens=BUCKET, kv_staging_tokens=STAGING_TOKENS
        )
        fingerprints = {"weights_fingerprint": "w", "tokenizer_fingerprint": "t"}
        return Replica(model, platform, settings, **fingerprints, make_device=make_device), made[0], model

    return start


@pytest.fixture(scope="module")
def started(start):
    return functools.cache(start)


@contextlib.asynccontextmanager
async def connected(replica):
    async with serving(replica) as worker:
        client = await StepClient.connect_when_free(worker.channel)
        yield client
        await client.close()


async def converse(replica, device):
    """Three sequences with their own options, in chunks. Gives their tokens, logprobs and logits."""
    async with connected(replica) as client:
        num_ranks = len(client.info.block_pools)
        added = [
            sequence_with(
                key,
                prompt,
                OPTIONS[key + 2] | {"logprobs": 2, "prompt_logprobs": 1},
                data_rank=key % num_ranks,
            )
            for key, prompt in enumerate(PROMPTS)
        ]
        # The second is alone on its rank, where there are two, and so uses the block that the first does.
        prefixes = {0: [0], 1: [0 if num_ranks > 1 else 1], 2: [2]}
        client._free_blocks = [block for block in client._free_blocks if block > 2]
        results = [await client.step({0: 10, 1: 4, 2: 10}, added=added, prefixes=prefixes)]
        logits = []
        for rows in [{0: 11, 1: 5, 2: 4}, {0: 1, 1: 1, 2: 1}, {1: 1}, {0: 1, 2: 1}]:
            results.append(await client.step(rows))
            values, token_indices = device.latest
            by_rank = sorted(rows, key=lambda key: key % num_ranks)
            logits += sorted(
                zip(by_rank, np.asarray(values)[token_indices >= 0], strict=True), key=lambda pair: pair[0]
            )
    logprobs = [
        each
        for result in results
        for entry in (*result.logprobs, *result.prompt_logprobs)
        for each in entry.logprobs
    ]
    return tokens_of(results), np.array(logprobs), np.array([row for _, row in logits])


async def test_one_device_matches_transformers(started, folder):
    _, _, logits = await converse(*started(ONE_DEVICE)[:2])
    expected = [transformers_logits(folder, prompt)[-1] for prompt in PROMPTS]
    np.testing.assert_allclose(logits[:3], expected, atol=1e-4, rtol=0)


@pytest.mark.slow_after(1)
@pytest.mark.parametrize("parallelism", [TENSOR_2, TENSOR_4, DATA, PIPELINE, MIXED], ids=str)
async def test_logits_tokens_and_scores_are_those_of_one_device(started, parallelism):
    expected_tokens, *expected = await converse(*started(ONE_DEVICE)[:2])
    replica, device, _ = started(parallelism)
    before = compilation_counter.count()

    tokens, *numbers = await converse(replica, device)

    assert compilation_counter.count() == before
    assert tokens == expected_tokens
    for own, single in zip(numbers, expected, strict=True):
        # Only tensor shards change the order of a sum.
        np.testing.assert_allclose(own, single, atol=1e-4 if parallelism.shards > 1 else 0, rtol=0)


@pytest.mark.slow
async def test_a_warm_start_compiles_nothing_and_gives_the_same_bits(start, started):
    cold = await converse(*started(MIXED)[:2])
    before = compilation_counter.count()
    warm = await converse(*start(MIXED)[:2])
    assert compilation_counter.count() == before
    np.testing.assert_array_equal(warm[2], cold[2])


@pytest.mark.slow_after(1)
@pytest.mark.parametrize(
    ("parallelism", "share"),
    # Four shards hold each of the two key/value heads twice, and the embedding is on two stages.
    [(TENSOR_2, 1 / 2), (TENSOR_4, 2 / 7), (DATA, 1), (PIPELINE, 3 / 7), (MIXED, 5 / 14)],
    ids=str,
)
def test_each_device_holds_only_its_share_of_the_matrices(started, parallelism, share):
    def without_index(packed, num_bytes):
        """A compact weight also says where its panels and pieces are, which does not divide evenly."""
        if not packed.is_compact:
            return num_bytes
        shape = packed.num_outputs, packed.depth
        return num_bytes / library.compact_bytes(*shape) * 2 * math.prod(shape)

    def bytes_by_device(model):
        matrices = [packed for _, packed in sorted(model.weights.matrices.items())]
        held = Counter()
        for own in model.weights_by_stage:
            for packed, array in zip(matrices, own, strict=False):
                for shard in () if array is None else array.addressable_shards:
                    held[shard.device] += without_index(packed, shard.data.nbytes)
        return held

    (whole,) = bytes_by_device(started(ONE_DEVICE)[2]).values()
    held = bytes_by_device(started(parallelism)[2])
    assert len(held) == parallelism.num_devices
    assert max(held.values()) == pytest.approx(share * whole)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("source", "target"),
    [(TENSOR_2, TENSOR_4), (TENSOR_4, DATA), (DATA, TENSOR_2), (MIXED, MIXED), (MIXED, ONE_DEVICE)],
    ids=str,
)
async def test_blocks_move_between_replicas_of_other_shapes(start, started, folder, source, target):
    prompt = PROMPTS[0]
    replica, device, _ = start(target) if source == target else started(target)
    async with connected(started(source)[0]) as first, connected(replica) as second:
        assert first.info.cache_groups == second.info.cache_groups
        from_rank, to_rank = source.dp_ranks - 1, target.dp_ranks - 1
        await first.step({1: len(prompt)}, added=[new_sequence(1, prompt, data_rank=from_rank)])
        here, there = first.info.block_pools[from_rank].placement, second.info.block_pools[to_rank].placement
        offered = await first.offer(1, data_rank=from_rank, peer_placement=there)
        block_ids = second.take_blocks(2)
        pulled = await second.pull(offered, block_ids, data_rank=to_rank, peer_placement=here)
        assert not offered.error + pulled.error
        moved = new_sequence(1, [*prompt, 7], num_computed_tokens=len(prompt), data_rank=to_rank)
        await second.step({1: 1}, added=[moved], prefixes={1: block_ids})
    logits, token_indices = device.latest
    expected = transformers_logits(folder, [*prompt, 7])[-1:]
    np.testing.assert_allclose(np.asarray(logits)[token_indices >= 0], expected, atol=1e-4, rtol=0)


@pytest.fixture
def most_staged(monkeypatch):
    """For sending and receiving, the most bytes that the transport's arrays have taken on each device."""
    most, seen = {"sent": Counter(), "received": Counter()}, {"sent": [], "received": []}
    offer, pull = DirectTransport.offer, DirectTransport.pull

    def note(side, arrays):
        seen[side] += map(weakref.ref, arrays)
        held = Counter()
        for array in (each() for each in seen[side]):
            if array is not None and not array.is_deleted():
                held[array.device] += array.nbytes
        most[side] |= held
        return arrays

    async def pulling(*arguments):
        return note("received", await pull(*arguments))

    monkeypatch.setattr(DirectTransport, "offer", lambda *given: offer(*given[:-1], note("sent", given[-1])))
    monkeypatch.setattr(DirectTransport, "pull", pulling)
    return most


@contextlib.asynccontextmanager
async def with_long_prompt(started, **parallelisms):
    """Gives a cell that has yet to run, and its one sequence. A worker named "source" prefills."""
    async with CoreCell(temperature=1, seed=5, logprobs=0) as core:
        for name, parallelism in parallelisms.items():
            await core.join(name, started(parallelism)[0], PREFILL if name == "source" else DECODE)
        core.cell.add(sequence := Sequence(1, LONG_PROMPT, max_tokens=8, needs_host_per_token=True))
        yield core, sequence


async def undisturbed(started, **parallelisms):
    async with with_long_prompt(started, **parallelisms) as (core, sequence):
        await core.run()
    return output(sequence), core.logprobs[1]


UNEQUAL = [
    (TENSOR_2, ONE_DEVICE),
    (TENSOR_4, TENSOR_2),
    (TENSOR_2, TENSOR_4),
    (PIPELINE, MIXED),
    (MIXED, PIPELINE),
]


@pytest.mark.slow_after(1)
@pytest.mark.parametrize(("source", "target"), UNEQUAL, ids=str)
async def test_a_prompt_of_ten_times_the_staging_area_is_handed_over(
    started, folder, most_staged, source, target
):
    async with with_long_prompt(started, source=source, target=target) as (core, sequence):
        before = compilation_counter.count()
        await core.run(until=lambda: output(sequence))
        during_prefill = core.pulled_bytes
        await core.run()
        assert compilation_counter.count() == before

    computed = {name: worker.num_tokens_computed for name, worker in core.cell.workers.items()}
    assert computed == {"source": len(LONG_PROMPT), "target": 7}
    tokens = output(sequence)
    expected = log_softmax(transformers_logits(folder, LONG_PROMPT + tokens)[-9:-1], axis=1)
    np.testing.assert_allclose(core.logprobs[1], expected[np.arange(8), tokens], atol=1e-4, rtol=0)

    token_bytes = 3 * 2 * 2 * 32 * 4  # Layers, heads, keys and values, their size, float32.
    assert core.pulled_bytes == len(LONG_PROMPT) * token_bytes
    assert 0 < core.pulled_bytes - during_prefill <= BUCKET * token_bytes

    for side, parallelism in (("sent", source), ("received", target)):
        own_heads, own_layers = max(1, 2 // parallelism.shards), math.ceil(3 / parallelism.stages)
        assert len(most_staged[side]) == parallelism.stages * 2 // own_heads
        assert (
            max(most_staged[side].values()) <= STAGING_TOKENS * token_bytes * own_heads / 2 * own_layers / 3
        )


@pytest.mark.slow
@pytest.mark.parametrize(("source", "target"), [(TENSOR_4, TENSOR_2), (PIPELINE, MIXED)], ids=str)
@pytest.mark.parametrize("dying", ["source", "target"])
async def test_a_death_in_mid_transfer_changes_no_token(started, source, target, dying):
    """Bits differ between meshes, so each run is compared with one in which the same meshes do the work."""
    working = {"target": target} if dying == "source" else {"source": source, "target": target}
    expected = await undisturbed(started, **working)
    async with with_long_prompt(started, source=source, target=target) as (core, sequence):
        await core.run(until=lambda: core.pulled_bytes > 1 << 19 and core.is_transferring)
        assert not output(sequence)
        core.kill(dying)
        if dying == "target":
            await core.join("spare", started(target)[0], DECODE)
        await core.run()
    assert (output(sequence), core.logprobs[1]) == expected
    assert (core.cell.totals.failed_transfers, core.cell.totals.handovers) == (1, dying == "target")


@pytest.mark.slow
async def test_a_pipeline_takes_a_step_for_each_stage_and_one_more(started):
    async with connected(started(PIPELINE)[0]) as client:
        assert (client.info.pipeline_stages, client.info.max_steps_in_flight) == (3, 4)
        await client.send({0: 10}, added=[new_sequence(0, PROMPTS[0])])
        await client.send({0: 11})
        for key in (1, 2):
            await client.send({key: len(PROMPTS[key])}, added=[new_sequence(key, PROMPTS[key])])
        tokens = tokens_of([await client.result() for _ in range(4)])
    async with connected(started(ONE_DEVICE)[0]) as client:
        for key, prompt in enumerate(PROMPTS):
            alone = await client.step({key: len(prompt)}, added=[new_sequence(key, prompt)])
            assert alone.token_ids == tokens[key]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("ranks", "lengths", "message"),
    [([0, 2], [1, 1], "data_rank must be from 0 to 1"), ([1, 1], [21, 9], "past max_num_batched_tokens")],
)
async def test_a_plan_is_held_to_each_ranks_limits(started, ranks, lengths, message):
    async with connected(started(DATA)[0]) as client:
        added = [new_sequence(key, PROMPTS[key], data_rank=rank) for key, rank in enumerate(ranks)]
        with pytest.raises(grpc.aio.AioRpcError, match=message):
            await client.step(dict(enumerate(lengths)), added=added)
