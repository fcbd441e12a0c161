"""The TPU's real kernels against the plain references, in cases that `check-platform` leaves out."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax._src import tpu_info
from jax.experimental.pallas import tpu as pltpu

from tercet_kernels import reference, tpu
from tercet_kernels.layout import TokenLayout
from tercet_kernels.quantized import FLOAT4, FLOAT8, INT4, INT8, Quantized
from tercet_kernels.simulation.simulator import Simulator
from tercet_kernels.simulation.tpu_interpreter import TpuInterpreter
from tercet_runtime.conformance.attention import Case, check_case
from tercet_runtime.model import AttentionSpec
from tercet_runtime.platforms.selection import simulate_platform
from tests.support.tpu_chips import DEVICE_KINDS

pytestmark = pytest.mark.slow

HUGE = 3e38  # It is finite, and overflows in the kernel's sums.


def normal(seed, *shape):
    return np.random.default_rng(seed).normal(size=shape).astype(jnp.bfloat16)


def layout_of(rows, num_tokens, num_seqs, table_width):
    """Each row is (cached tokens, new tokens, block ids)."""
    counts = [new for _, new, _ in rows]
    positions = np.concatenate([cached + np.arange(new) for cached, new, _ in rows])
    tables = np.zeros((num_seqs, table_width))
    for table, (*_, blocks) in zip(tables, rows, strict=False):
        table[: len(blocks)] = blocks
    fields = (
        np.pad(positions, (0, num_tokens - len(positions))),
        np.pad(np.cumsum([0, *counts]), (0, num_seqs - len(rows)), mode="edge"),
        np.pad([cached + new for cached, new, _ in rows], (0, num_seqs - len(rows))),
        tables,
        len(rows),
        counts.count(1),
        sum(counts),
    )
    return TokenLayout(*(np.asarray(each, np.int32) for each in fields))


def attention_on(device_kind, kernel=tpu.paged_attention, **options):
    jitted = jax.jit(functools.partial(kernel, **options, launch=Simulator(TpuInterpreter(device_kind))))
    return lambda *inputs: jax.device_get(jitted(*inputs))


def assert_close(actual, expected, tolerance=0.05):
    actual, expected = (np.float32(each).reshape(len(each), -1) for each in (actual, expected))
    errors = np.linalg.norm(actual - expected, axis=1) / np.linalg.norm(expected, axis=1)
    assert (errors < tolerance).all(), errors


def test_a_long_context_reads_its_own_pages_and_writes_no_others():
    block_size, count = 256, 4
    blocks = np.random.default_rng(0).permutation(3 * count).reshape(3, count)
    rows = [(299, 1, blocks[0]), (999, 1, blocks[1]), (760, 12, blocks[2])]
    layout = layout_of(rows, 16, 4, 262144 // block_size)
    q, k, v = normal(1, 16, 32, 128), normal(2, 16, 8, 128), normal(3, 16, 8, 128)
    cache = normal(4, 3 * count, block_size, 8, 2, 128)
    output, written = attention_on(DEVICE_KINDS["TPU_V6E"], scale=0.1)(q, k, v, cache, layout)
    expected, expected_cache = reference.paged_attention(q, k, v, cache, layout, scale=0.1)
    assert_close(output[:14], expected[:14])
    np.testing.assert_array_equal(written, expected_cache)


def eight_prompts():
    """Prompt n has tokens 5n to 5n + 4, and block n. The tests spoil the third token of each even one."""
    return layout_of([(0, 5, [block]) for block in range(8)], 48, 8, 2)


def assert_only_the_spoiled_are_nan(output, clean):
    output, clean = (np.float32(each[:40]).reshape(4, 10, -1) for each in (output, clean))
    np.testing.assert_array_equal(output[:, 5:], clean[:, 5:])
    np.testing.assert_array_equal(output[:, :2], clean[:, :2])
    assert np.isnan(output[:, 2:5]).all()


def test_a_bad_number_stays_in_its_sequence_and_out_of_the_blocks_that_it_leaves():
    attend = attention_on(DEVICE_KINDS["TPU_V5E"], scale=0.1, window=64)
    q, k, v = inputs = normal(1, 48, 4, 128), normal(2, 48, 2, 128), normal(3, 48, 2, 128)
    layout, cache = eight_prompts(), normal(4, 8, 128, 2, 2, 128)
    clean, _ = attend(*inputs, np.full_like(cache, np.nan), layout)  # So it reads no unused slot.
    assert_close(clean[:40], reference.paged_attention(*inputs, cache, layout, scale=0.1, window=64)[0][:40])
    v[2], v[12], k[22], q[32], v[47] = np.nan, np.inf, HUGE, np.nan, np.nan  # The last is padding.
    output, left = attend(*inputs, cache, layout)
    assert_only_the_spoiled_are_nan(output, clean)

    # Block 0 is now behind another sequence's window, but in the tile that the kernel reads for it.
    later = layout_of([(220, 1, [0, 7])], 48, 8, 2)
    expected, _ = reference.paged_attention(*inputs, left, later, scale=0.1, window=64)
    assert_close(attend(*inputs, left, later)[0][:1], expected[:1])


def test_a_step_with_more_tiles_than_the_kernels_own_schedule_holds(monkeypatch):
    """A chip with little memory has tiles of 128 keys, and room for 2,048 of them. This step has 2,176."""
    v5e = pltpu.get_tpu_info_for_chip(pltpu.ChipVersion.TPU_V5E, 1)
    small = dataclasses.replace(v5e, smem_capacity_bytes=33 << 10, vmem_capacity_bytes=256 << 10)
    monkeypatch.setitem(tpu_info.registry, "small", lambda: small)
    rng = np.random.default_rng(0)
    rows = [(128 * 128 - 1, 1, [*rng.integers(17, 40, 127), own]) for own in range(17)]
    layout = layout_of(rows, 32, 32, 128)
    q, k, v = normal(1, 32, 2, 128), normal(2, 32, 1, 128), normal(3, 32, 1, 128)
    cache = normal(4, 40, 128, 1, 2, 128)
    output, _ = attention_on("small", scale=0.3)(q, k, v, cache, layout)
    expected, _ = reference.paged_attention(q, k, v, cache, layout, scale=0.3)
    assert_close(output[:17], expected[:17], 0.1)  # The kernel rounds its sums to bfloat16 after each tile.


def test_a_bad_latent_stays_in_its_sequence_and_out_of_the_blocks_that_it_leaves():
    options = {"scale": 0.1, "latent_dim": 128}
    attend = attention_on(DEVICE_KINDS["TPU_7X"], tpu.latent_attention, **options)
    q, entries, cache = normal(1, 48, 8, 256), normal(2, 48, 256), normal(3, 8, 256, 256)
    layout = eight_prompts()
    clean, _ = attend(q, entries, cache, layout)
    expected, _ = reference.latent_attention(q, entries, cache.swapaxes(1, 2), layout, **options)
    assert_close(clean[:40], expected[:40])
    entries[2], entries[12], entries[22], q[32], entries[47] = np.nan, np.inf, HUGE, np.nan, np.nan
    output, left = attend(q, entries, cache, layout)
    assert_only_the_spoiled_are_nan(output, clean)

    # The blocks' next owners have not reached the spoiled slots, but the kernel reads 128 slots at a time.
    later, entries = layout_of([(1, 1, [block]) for block in (0, 2, 4, 6)], 48, 8, 2), normal(4, 48, 256)
    expected, _ = reference.latent_attention(q, entries, left.swapaxes(1, 2), later, **options)
    assert_close(attend(q, entries, left, later)[0][:4], expected[:4])


def test_a_nan_stays_in_its_row_of_the_grouped_matmul():
    x, stack, sizes = normal(1, 32, 128), reference.pack_stack(normal(2, 3, 128, 128)), np.int32([5, 20, 7])
    x[6] = np.nan
    product = np.asarray(simulate_platform("v6e")[0].grouped_matmul(x, stack, sizes))
    assert np.isnan(np.float32(product[6])).all()
    assert_close(*(np.delete(each, 6, 0) for each in (product, reference.grouped_matmul(x, stack, sizes))))


@pytest.mark.parametrize(
    ("kv_cache_dtype", "case"),
    [
        pytest.param("auto", Case(AttentionSpec(7, 1, 128), has_sinks=True), id="Qwen2.5-7B in 4"),
        pytest.param("fp8", Case(AttentionSpec(9, 3, 64)), id="SmolLM2"),
        pytest.param("fp8", Case(AttentionSpec(4, 4, 96, window=100)), id="Phi-3 in 8"),
        pytest.param("fp8", Case(AttentionSpec(4, 2, 256, window=100), soft_cap=2), id="Gemma 2 in 4"),
        pytest.param(
            "auto", Case(AttentionSpec(8, 1, 64, window=128), has_sinks=True, is_long=True), id="gpt-oss"
        ),
    ],
)
def test_attention_takes_heads_that_need_padding_or_folding(kv_cache_dtype, case):
    check_case(simulate_platform("v5e", kv_cache_dtype=kv_cache_dtype)[0], case)


@pytest.mark.parametrize(("kv_cache_dtype", "head_dim"), [("auto", 64), ("fp8_e4m3", 256)])
def test_tokens_that_see_ahead_read_the_kernels_own_layout(kv_cache_dtype, head_dim):
    case = Case(AttentionSpec(6, 3, head_dim, window=13), sees_ahead=True, unused=np.nan)
    check_case(simulate_platform("v5e", kv_cache_dtype=kv_cache_dtype)[0], case)


def test_mla_at_deepseeks_widths_over_several_tiles():
    layout = layout_of([(2300, 1, range(10)), (1010, 30, range(10, 15))], 32, 4, 16)
    q, entries, cache = normal(1, 32, 16, 576), normal(2, 32, 576), normal(3, 15, 256, 576)
    options = {"scale": 0.07, "latent_dim": 512}

    def as_the_kernels(cache):
        return np.pad(cache, ((0, 0), (0, 0), (0, 64))).swapaxes(1, 2)

    attend = attention_on(DEVICE_KINDS["TPU_7X"], tpu.latent_attention, **options)
    output, written = attend(q, entries, as_the_kernels(cache), layout)
    expected, expected_cache = reference.latent_attention(q, entries, cache, layout, **options)
    assert_close(output[:31], expected[:31], 0.02)
    # It also writes the slots just past a sequence's end, up to a multiple of 128.
    is_same = (written == as_the_kernels(expected_cache)).all(1).ravel()
    assert set(np.flatnonzero(~is_same)) <= {*range(2301, 2304), *range(2560 + 1040, 2560 + 1152)}


@pytest.mark.parametrize("is_latent", [False, True])
def test_a_data_parallel_rank_with_no_rows_writes_nothing(is_latent):
    platform, _ = simulate_platform("v7x")
    layout = jax.tree.map(np.zeros_like, eight_prompts())
    if is_latent:
        q, entries, cache = normal(1, 48, 8, 256), normal(2, 48, 256), normal(3, 8, 256, 256)
        _, written = platform.latent_attention(q, entries, cache, layout, scale=0.1, latent_dim=128)
    else:
        k, cache = normal(2, 48, 1, 128), normal(3, 8, 256, 1, 2, 128)
        _, written = platform.paged_attention(k, k, k, cache, layout, scale=0.1)
    np.testing.assert_array_equal(written, cache)


def test_unpacked_fp8_blocks_have_each_heads_keys_and_values_together():
    """What a hand-over between tensor sizes relies on, in the cache that the kernel itself wrote."""
    platform, _ = simulate_platform("v5e", kv_cache_dtype="fp8")
    k = np.ones((48, 3, 256), jnp.bfloat16) * np.arange(1, 4, dtype=jnp.bfloat16)[:, None]
    cache = np.zeros(platform.cache_shape(8, 128, 3, 256), platform.kv_cache_dtype)
    _, written = platform.paged_attention(k, k, -k, cache, eight_prompts(), scale=0.1)
    by_head = np.float32(platform.unpack_heads(written, 3, 256))[:, :5].reshape(40, 3, -1)
    np.testing.assert_array_equal(np.abs(by_head), np.broadcast_to([[1], [2], [3]], by_head.shape))


@pytest.mark.parametrize(
    ("chip", "depth", "width", "code", "group"),
    [
        pytest.param("v6e", 2880, 720, FLOAT4, 32, id="gpt-oss in 8, up"),
        pytest.param("v7x", 736, 2880, FLOAT4, 32, id="gpt-oss in 4, down"),
        pytest.param("v7x", 7168, 512, FLOAT8, 128, id="DeepSeek-V3 in 8, up"),
        pytest.param("v5e", 256, 7168, FLOAT8, 128, id="DeepSeek-V3 in 8, down"),
        pytest.param("v5e", 96, 2048, INT8, 96, id="Qwen3-30B-A3B in 8, down"),
        pytest.param("v6e", 96, 2048, INT4, 32, id="Qwen3-30B-A3B in 8, down, int4"),
    ],
)
def test_the_grouped_matmul_at_published_experts_shapes(chip, depth, width, code, group):
    platform, simulator = simulate_platform(chip)
    rng = np.random.default_rng(0)
    codes = rng.integers(-4, 5, (2, width, depth), np.int8).astype(np.float32).astype(code)
    stack = Quantized(codes, rng.uniform(0.5, 2, (2, width, depth // group)).astype(jnp.bfloat16))
    x, values = normal(1, 32, depth), stack.values()
    product = platform.grouped_matmul(x, platform.pack_stack(stack), np.int32([9, 20]))
    expected = np.concatenate([np.float32(x[:9]) @ values[0].T, np.float32(x[9:29]) @ values[1].T])
    assert_close(product[:29], expected, 0.01)
    assert simulator.executed.total() == 1
