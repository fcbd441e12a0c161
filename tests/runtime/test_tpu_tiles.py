"""The TPU's blocks against the tiles and the schedule of its attention kernel, at published shapes."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental.pallas import tpu as pltpu
from tokamax._src.ops.batched_rpa.kernel import tuning
from tokamax._src.ops.batched_rpa.kernel.schedule import RpaSchedule

from tercet_common.parallelism import tensor_parallel_sizes
from tercet_kernels import tpu as tpu_kernels
from tercet_kernels.layout import TokenLayout
from tercet_kernels.tpu_attention import plan_passes
from tercet_runtime.kv_cache import choose_block_size
from tercet_runtime.model import AttentionSpec
from tests.runtime.accelerators import tpu
from tests.support.tpu_chips import DEVICE_KINDS, directly, on_chip

# Query heads, key/value heads, their size, and the window of any layers that have one.
HEADS = {
    "SmolLM2-135M": (9, 3, 64, None),
    "Llama-3.2-1B": (32, 8, 64, None),
    "Llama-3.1-8B, Mistral-7B": (32, 8, 128, 4096),
    "Llama-3.1-70B": (64, 8, 128, None),
    "Llama-3.1-405B": (128, 8, 128, None),
    "Qwen2.5-7B": (28, 4, 128, None),
    "Qwen2.5-14B": (40, 8, 128, None),
    "Qwen3-30B-A3B": (32, 4, 128, None),
    "Qwen3-235B-A22B": (64, 4, 128, None),
    "Phi-3-mini": (32, 32, 96, 2047),
    "gemma-2-9b": (16, 8, 256, 4096),
    "gemma-3-1b": (4, 1, 256, 512),
    "gemma-3-27b": (32, 16, 128, 1024),
    "gpt-oss": (64, 8, 64, 128),
}
CONTEXTS = 2048, 40960, 131072, 262144, 1_010_000
# The cache's dtype, the context, and the tokens and sequences of the largest or smallest default bucket.
SIZES = [
    *(("auto", context, 2048, 256) for context in CONTEXTS),
    ("auto", 262144, 16, 16),
    ("fp8", 262144, 2048, 256),
]

every_chip = pytest.mark.parametrize("chip", DEVICE_KINDS)


def shard_shapes():
    """Each distinct attention layer that a device may have."""
    return {
        AttentionSpec(heads // shards, max(1, kv_heads // shards), size, window=each)
        for heads, kv_heads, size, window in HEADS.values()
        for shards in tensor_parallel_sizes(heads, kv_heads)
        if shards <= 16
        for each in (None, window)
    }


def arguments(platform, layer, block_size, context, num_tokens, num_seqs):
    """The query, the key, the cache and the block tables."""
    cache = platform.cache_shape(8, block_size, layer.num_kv_heads, layer.head_dim)
    return (
        jax.ShapeDtypeStruct((num_tokens, layer.num_heads, layer.head_dim), platform.dtype),
        jax.ShapeDtypeStruct((num_tokens, layer.num_kv_heads, layer.head_dim), platform.dtype),
        jax.ShapeDtypeStruct(cache, platform.kv_cache_dtype),
        jax.ShapeDtypeStruct((num_seqs, -(-context // block_size)), jnp.int32),
    )


def count_tiles(config, counts, context):
    """Walks a step as the kernel's planner does. Each row has so many new tokens, which end its context."""
    total, window = 0, config.model.sliding_window
    for count, rows in zip(*np.unique(counts, return_counts=True), strict=True):
        for first in range(context - count, context, config.bq_sz):
            last = min(first + config.bq_sz, context) - 1
            oldest = max(0, first - window + 1) if window else 0
            total += rows * (last // config.bkv_sz - oldest // config.bkv_sz + 1)
    return total


def steps_written(config, num_tiles):
    """The planner writes a whole chunk each time that one is full, and one more at the end."""
    chunk = RpaSchedule.max_steps_ub(config)
    return (num_tiles // (chunk * config.batch_size) + 1) * chunk


def assert_fits_schedule(config, counts, context):
    room, _ = RpaSchedule.create_shape_dtype(config, config.max_schedule_size_multiplier).tile_meta.shape
    assert steps_written(config, count_tiles(config, counts, context)) <= room, config


@pytest.mark.slow_after(3)
@every_chip
@pytest.mark.parametrize(("kv_cache_dtype", "context", "tokens", "seqs"), SIZES)
def test_every_tile_is_whole_blocks_and_every_step_fits_the_schedule(
    chip, kv_cache_dtype, context, tokens, seqs
):
    platform = tpu(chip, kv_cache_dtype=kv_cache_dtype)
    with on_chip(DEVICE_KINDS[chip]):
        vector_bytes = pltpu.get_tpu_info().vmem_capacity_bytes
        for layer in shard_shapes():
            block_size = choose_block_size(platform, [layer], context, platform.default_max_num_seqs)
            shapes = arguments(platform, layer, block_size, context, tokens, seqs)
            decode, mixed = plan_passes(*shapes, scale=1.0, window=layer.window)
            tuned = tuning.calculate_block_sizes(decode.model, decode.serve, vector_bytes)
            assert (decode.block, mixed.block) == tuned
            assert [tile.bkv_sz % block_size for tile in tuned] == [0, 0], (layer, context)

            assert_fits_schedule(decode, [1] * seqs, context)
            most = min(seqs, tokens // 2)
            one_prompt, drafts = [tokens], [tokens // most] * most
            prompt_among_drafts = [tokens - 2 * (most - 1)] + [2] * (most - 1)
            for counts in (one_prompt, drafts, prompt_among_drafts):
                assert_fits_schedule(mixed, counts, context)


@every_chip
@pytest.mark.parametrize("block_size", [16, 512, 2048])
def test_tiles_are_whole_blocks_of_any_other_size(chip, block_size):
    shapes = arguments(tpu(chip), AttentionSpec(32, 8, 128), block_size, 262144, 16, 16)
    with on_chip(DEVICE_KINDS[chip]):
        assert [config.bkv_sz % block_size for config in plan_passes(*shapes, scale=1.0)] == [0, 0]


def test_blocks_that_the_kernel_cannot_address_are_refused():
    with pytest.raises(ValueError, match="power of two tokens, not 384"):
        plan_passes(*arguments(tpu(), AttentionSpec(32, 8, 128), 384, 4096, 16, 16), scale=1.0)


def test_the_kernel_is_given_the_schedule_that_256_long_streams_need():
    layer, context = AttentionSpec(32, 8, 128), 131072
    q, k, cache, tables = shapes = arguments(tpu("TPU_7X"), layer, 256, context, 256, 256)
    others = (jax.ShapeDtypeStruct(shape, jnp.int32) for shape in ((256,), (257,), (256,), (), (), ()))
    positions, starts, lengths, *counts = others
    attend = functools.partial(tpu_kernels.paged_attention, scale=1.0, launch=directly)
    with on_chip(DEVICE_KINDS["TPU_7X"]):
        traced = jax.make_jaxpr(attend)(
            q, k, k, cache, TokenLayout(positions, starts, lengths, tables, *counts)
        )
        decode, _ = plan_passes(*shapes, scale=1.0)
        needed = steps_written(decode, count_tiles(decode, [1] * 256, context))
        assert needed * decode.batch_size * decode.bkv_sz >= 256 * context  # The steps cover every key.
    (call,) = (each for each in traced.eqns if each.params.get("name") == "ragged_paged_attention")
    planner = next(each for each in call.params["jaxpr"].eqns if each.primitive.name == "pallas_call")
    words_in_step = decode.batch_size * 6  # Of the schedule's first array.
    assert planner.outvars[0].aval.size >= needed * words_in_step
