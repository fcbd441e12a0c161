import dataclasses

import jax
import pytest

from tercet_common.errors import StartupError
from tercet_common.parallelism import Parallelism
from tercet_platform import Memory, Platform
from tercet_platform.meshes import device_bytes
from tercet_runtime.lora import LoraLayer, LoraTarget
from tercet_runtime.model import ModuleWeights
from tercet_worker.heads.sample.programs import lower_samplers, sampler_bytes, state_shapes
from tercet_worker.kv_cache_sizes import pools_for_streams
from tercet_worker.planning.demand import KVCacheBudget
from tercet_worker.shapes import DeviceShapes
from tercet_worker.sizing import choose_capacity, largest_capacity
from tests.runtime.accelerators import tpu
from tests.support.toy_model import BLOCK_BYTES, ToyPlatform, toy_model, toy_settings, windowed_toy_model


def capacity_in(blocks_of_memory, **settings):
    return choose_capacity(toy_model(), ToyPlatform(blocks_of_memory * BLOCK_BYTES), toy_settings(**settings))


@pytest.mark.parametrize(
    ("blocks_of_memory", "settings", "num_blocks"),
    [
        (40, {}, 20),
        (40, {"gpu_memory_utilization": 0.25}, 10),
        (40, {"kv_cache_tokens": 123}, 30),
        (1000, {"max_num_seqs": 2}, 32),
        (40, {"max_num_seqs": 2, "kv_cache_tokens": 10**12}, 32),
    ],
)
def test_the_pool_follows_memory_or_the_flag_up_to_what_can_be_used(blocks_of_memory, settings, num_blocks):
    assert capacity_in(blocks_of_memory, **settings).num_blocks == num_blocks


@pytest.mark.parametrize(
    ("settings", "blocks"),
    [
        ({}, (36, 4)),  # An eighth, in whole pieces.
        ({"kv_cache_tokens": 64}, (16, 10)),
        ({"kv_staging_tokens": 0}, (40, 0)),
        ({"kv_staging_tokens": 50}, (28, 12)),
        ({"kv_staging_tokens": 120, "kv_cache_tokens": 64}, (16, 30)),
    ],
)
def test_an_accelerator_keeps_room_for_blocks_in_transit(settings, blocks):
    class Accelerator(ToyPlatform):
        staging_share = Platform.staging_share

    capacity = choose_capacity(toy_model(), Accelerator(80 * BLOCK_BYTES), toy_settings(**settings))
    assert (capacity.num_blocks, capacity.staging_blocks) == blocks


@pytest.mark.parametrize(
    ("blocks_of_memory", "settings", "message"),
    [
        (40, {"gpu_memory_utilization": 0.01}, "Too little memory"),
        (40, {"max_num_seqs": 100}, "Lower --max-num-seqs"),
        (40, {"speculative": "ngram", "num_speculative_tokens": 17}, "from 1 to 16"),
        (40, {"kv_staging_tokens": 7}, "must be 0 or at least 8"),
        (40, {"kv_staging_tokens": 0, "role": "decode"}, "A decode worker needs room for KV transfers"),
        (40, {"kv_cache_tokens": 3}, "at least one block, which is 4 tokens"),
        (40, {"kv_cache_tokens": 164}, "enough for 160 tokens"),
    ],
)
def test_what_cannot_be_had_is_refused(blocks_of_memory, settings, message):
    with pytest.raises(StartupError, match=message):
        capacity_in(blocks_of_memory, **settings)


def test_staging_does_not_grow_with_memory_or_the_context(monkeypatch):
    for memory_bytes, context in ((8 << 30, 1 << 15), (64 << 30, 1 << 20)):
        model = dataclasses.replace(toy_model(), max_model_len=context)
        capacity = choose_capacity(model, tpu_with_free(memory_bytes, monkeypatch), toy_settings())
        assert capacity.staging_blocks * capacity.block_size == 8 * capacity.max_num_batched_tokens


def test_block_tables_are_no_wider_than_the_pool_can_fill():
    def capacity(context, pool_tokens):
        model = dataclasses.replace(toy_model(), max_model_len=context)
        return choose_capacity(model, ToyPlatform(1 << 40), toy_settings(kv_cache_tokens=pool_tokens))

    large, small = capacity(1 << 20, 100_000), capacity(1 << 20, 8)
    assert large.blocks_per_sequence == large.num_blocks + 1 == 25_001
    assert small.blocks_per_sequence * small.block_size == 32768
    assert small.piece_sizes == large.piece_sizes
    assert capacity(40_000, 100_000).blocks_per_sequence == 10_000


@pytest.mark.parametrize(("windows", "tokens"), [((64, 64), 1 << 20), ((64, None), 32768)])
def test_block_tables_span_the_context_only_if_a_sequence_can_outgrow_the_pool(windows, tokens):
    platform = ToyPlatform(1 << 40)
    model = dataclasses.replace(windowed_toy_model(windows, platform), max_model_len=1 << 20)
    capacity = choose_capacity(model, platform, toy_settings(kv_cache_tokens=1000))
    assert capacity.blocks_per_sequence * capacity.block_size == tokens


def tpu_with_free(num_bytes, monkeypatch):
    platform = tpu()
    monkeypatch.setattr(platform, "memory", lambda _: Memory(num_bytes, num_bytes))
    return platform


@pytest.mark.slow
def test_an_accelerators_pool_leaves_room_for_all_that_the_compiler_gives_the_sampler(monkeypatch):
    model = dataclasses.replace(toy_model(), vocab_size=262144, max_model_len=1 << 20)
    platform = tpu_with_free(8 << 30, monkeypatch)
    capacity = choose_capacity(model, platform, toy_settings(gpu_memory_utilization=1.0))
    shapes = DeviceShapes(model, platform, capacity)
    programs = (lowered.compile() for _, lowered in lower_samplers(shapes, 256))
    scratch = max(program.memory_analysis().temp_size_in_bytes for program in programs)
    needed = scratch + device_bytes(
        [state_shapes(shapes), *[shapes.array((256, 262144), "float32")] * capacity.max_steps_in_flight]
    )
    assert sampler_bytes(capacity, platform) == pytest.approx(needed, rel=0.01)
    pool_bytes = (capacity.num_blocks + capacity.staging_blocks) * capacity.groups[0].block_bytes
    assert 5 << 30 < pool_bytes <= (8 << 30) - sampler_bytes(capacity, platform)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"kv_cache_tokens": 3 << 20}, r"only 1,024\.0 MiB is free"),
        ({"gpu_memory_utilization": 0.5}, r"Sampling takes 2,048\.0 MiB: see --max-num-seqs"),
    ],
)
def test_a_pool_that_would_take_the_samplers_room_is_refused(settings, message, monkeypatch):
    model = dataclasses.replace(toy_model(), vocab_size=262144, max_model_len=1 << 20)
    with pytest.raises(StartupError, match=message):
        choose_capacity(model, tpu_with_free(3 << 30, monkeypatch), toy_settings(**settings))


def test_the_tokens_that_ranks_send_to_each_others_experts_come_out_of_the_pool():
    def num_blocks(by_expert):
        """Two ranks' inputs and results, of 24 tokens and 32 floats, take twelve blocks."""
        parallelism = Parallelism(dp_ranks=2, by_expert=by_expert)
        platform = ToyPlatform(80 * BLOCK_BYTES).across(jax.devices()[:2], parallelism)
        return choose_capacity(
            dataclasses.replace(toy_model(), num_experts=4), platform, toy_settings()
        ).num_blocks

    # Virtual devices share the host's memory, so each has half of it.
    assert (num_blocks(by_expert=False), num_blocks(by_expert=True)) == (20, 8)


def test_slots_for_adapters_come_out_of_the_pool_and_are_blamed_if_they_leave_none():
    whole = ((range(32),),)
    layers = (LoraLayer("head", (LoraTarget("head", 32, 32, whole, whole),)),)
    weights = ModuleWeights({"head": toy_model().weights["head"]}, {})
    model = dataclasses.replace(toy_model(), weights=weights, lora_layers=lambda: layers)

    def capacity_with(max_loras):
        """A slot takes a block and four bytes."""
        settings = toy_settings(enable_lora=True, max_loras=max_loras, max_lora_rank=8)
        return choose_capacity(model, ToyPlatform(40 * BLOCK_BYTES), settings)

    assert capacity_with(5).num_blocks == 14
    with pytest.raises(StartupError, match=r"KV cache: 0\.0 MiB.* slots for adapters .*--max-loras"):
        capacity_with(30)


@pytest.mark.parametrize(
    ("settings", "per_row", "most_samples"),
    [
        ({}, 0, 1),
        ({"speculative": "ngram"}, 7, 8),
        ({"speculative": "eagle3"}, 3, 4),
        ({"speculative": "eagle3", "num_speculative_tokens": 5}, 5, 6),
    ],
)
def test_a_lone_sequence_has_logits_for_all_its_drafts(settings, per_row, most_samples):
    capacity = capacity_in(100, max_num_seqs=1, **settings)
    assert (capacity.max_drafts_per_row, capacity.sample_bucket(24)) == (per_row, most_samples)


@pytest.mark.parametrize(
    ("windows", "blocks_of_memory", "settings", "pools"),
    # A stream's context is 16 blocks, a window of 8 takes 3, and two chunks take 2.
    [
        ((None, 8), 1000, {}, (64, 14)),  # All that four streams can use.
        ((None, 8), 80, {}, (26, 14)),  # Without the window, 20 each.
        ((None, 8), 40, {}, (10, 10)),
        ((None, 8, 8, 8), 144, {}, (36, 12)),  # As many bytes for each group.
        ((None, *[8] * 7), 102, {}, (16, 5)),  # One stream of the whole context. Without the window, 6 each.
        ((None, 8), 1000, {"kv_cache_tokens": 8}, (2, 2)),
        ((None, 8), 1000, {"speculative": "ngram", "num_speculative_tokens": 1}, (64, 18)),
        ((8,), 1000, {}, (14,)),
        ((4, None, 8), 1000, {}, (64, 14, 10)),
    ],
)
def test_a_window_takes_only_what_its_streams_use(windows, blocks_of_memory, settings, pools):
    platform = ToyPlatform(blocks_of_memory * BLOCK_BYTES)
    settings = toy_settings(max_num_batched_tokens=4, **settings)
    assert choose_capacity(windowed_toy_model(windows, platform), platform, settings).blocks_by_group == pools


@pytest.mark.parametrize(
    ("windows", "streams", "context_of_four"),
    [((None, None), 1, 24), ((None, 8), 2, 36), ((8, 8), 7, 100)],
)
def test_a_plan_counts_windows_as_a_worker_does(windows, streams, context_of_four):
    platform = ToyPlatform(100 * BLOCK_BYTES)
    model, settings = windowed_toy_model(windows, platform), toy_settings(max_num_batched_tokens=4)
    largest = largest_capacity(model, platform, settings)
    room = KVCacheBudget(50 * BLOCK_BYTES, tuple(largest.block_bytes), largest)
    assert (room.most_streams(), room.longest_context(4)) == (streams, context_of_four)

    settings = dataclasses.replace(settings, max_num_seqs=streams)
    assert choose_capacity(model, platform, settings).blocks_by_group == pools_for_streams(largest, streams)


def burst_tokens(weights_in_a_burst, devices=1, **settings):
    class Bursting(ToyPlatform):
        burst_bytes = int(weights_in_a_burst * device_bytes(toy_model().weights_by_stage[0]))

    platform = Bursting().across(jax.devices()[:devices], Parallelism(dp_ranks=devices))
    return largest_capacity(toy_model(), platform, toy_settings(**settings)).max_burst_tokens


def test_a_burst_follows_the_size_of_the_weights_or_the_flag():
    assert [burst_tokens(each) for each in (0, 0.5, 1.9, 3.5, 100)] == [1, 1, 1, 3, 8]
    assert [burst_tokens(3, max_burst_tokens=each) for each in (1, 20)] == [1, 20]
    assert burst_tokens(3.5, speculative="ngram") == 3


@pytest.mark.parametrize(
    ("weights_in_a_burst", "options", "cause"),
    [
        (0, {}, "on platform 'toy'"),
        (5, {"devices": 2}, "several devices"),
        (5, {"speculative": "eagle3"}, "--speculative eagle3"),
    ],
)
def test_where_there_can_be_no_bursts_asking_for_them_is_refused(weights_in_a_burst, options, cause):
    assert burst_tokens(weights_in_a_burst, **options) == burst_tokens(0, max_burst_tokens=1) == 1
    with pytest.raises(StartupError, match=f"--max-burst-tokens must be 1 .*{cause}"):
        burst_tokens(weights_in_a_burst, max_burst_tokens=2, **options)
