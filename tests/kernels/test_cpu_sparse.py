"""The native kernels of sparse attention against the plain ones. `check-platform` holds both to NumPy."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tercet_kernels import sparse as plain
from tercet_kernels.cpu import sparse as native
from tercet_runtime.conformance.pool import BlockPool

LENGTH = 2300  # Past one task of the native kernels, and one pass of the plain ones.


def run(kernel, *arrays, **options):
    return jax.device_get(jax.jit(functools.partial(kernel, **options))(*arrays))


def last_tokens(count, bucket):
    """The layout of a sequence's last tokens, beside a short sequence's first three."""
    pool = BlockPool(16, LENGTH)
    pool.lengths[1] = LENGTH - count
    return pool.append({1: count, 2: 3}, bucket), pool.num_blocks


@pytest.mark.slow_after(1)
@pytest.mark.parametrize(
    ("dtype", "heads", "key_dim", "values"),
    [
        (np.float16, 37, 576, range(512)),
        (jnp.bfloat16, 16, 128, range(128, 256)),
        (jnp.float8_e4m3fn, 3, 21, range(5, 30)),
        (jnp.float8_e5m2, 20, 40, range(40)),
    ],
)
def test_attention_matches_and_a_query_keeps_its_bits_in_any_company(dtype, heads, key_dim, values):
    rng, width = np.random.default_rng(0), max(key_dim, values.stop)
    rows, ids = rng.normal(size=(2400, width)).astype(np.float32), np.arange(2400, dtype=np.int32)
    empty, ids[7] = np.full((150, 16, width), np.nan, dtype), -1
    cache = run(native.write_rows, empty, rows, ids)
    np.testing.assert_array_equal(np.float32(cache), np.float32(run(plain.write_rows, empty, rows, ids)))

    q = rng.normal(size=(4, heads, key_dim)).astype(np.float32)
    chosen = np.stack([rng.permutation(ids)[:2100] for _ in q])
    chosen[1, 49:], chosen[2] = -1, -1
    options = {"scale": key_dim**-0.5, "values": values}
    attended = run(native.sparse_attention, q, cache, chosen, **options)
    for actual, expected in zip(
        attended, run(plain.sparse_attention, q, cache, chosen, **options), strict=True
    ):
        np.testing.assert_allclose(actual, expected, atol=2e-5, equal_nan=False)
    alone = run(native.sparse_attention, q[3:, -2:], cache, chosen[3:], **options)
    assert alone.values.tobytes() == attended.values[3, -2:].tobytes()


@pytest.mark.parametrize("tokens_per_key", [1, pytest.param(4, marks=pytest.mark.slow)])
def test_equal_scores_go_to_the_earliest_key_and_nan_to_the_top(tokens_per_key):
    rng, (layout, num_blocks) = np.random.default_rng(0), last_tokens(9, 16)
    q, weights, keys = (
        rng.integers(-1, 2, shape).astype(np.float32) for shape in [(16, 35, 6), (16, 35), (16, 6)]
    )
    cache = rng.integers(-1, 2, (num_blocks, 16 // tokens_per_key, 6)).astype(np.float16)
    cache[layout.block_tables[0, 100], 1] = np.nan
    weights[4] = -0.0
    inputs, options = (q, weights, keys, cache, layout), {"top_k": 50, "tokens_per_key": tokens_per_key}
    chosen, written = run(native.select_keys, *inputs, **options)
    expected, expected_cache = run(plain.select_keys, *inputs, **options)

    np.testing.assert_array_equal(np.sort(chosen), np.sort(expected))
    np.testing.assert_array_equal(written, expected_cache)
    assert chosen[4].tolist() == [*range(49), 1600 // tokens_per_key + 1]
    assert (np.diff(chosen[:9]) > 0).all()


def test_blocks_match_when_a_tile_of_queries_spans_tokens_and_blocks():
    rng, (layout, num_blocks) = np.random.default_rng(0), last_tokens(70, 80)
    q = rng.integers(-3, 4, (80, 3, 20)).astype(np.float32)
    cache = rng.integers(-3, 4, (num_blocks, 16, 20)).astype(np.float16)
    cache[layout.block_tables[0, LENGTH // 16], LENGTH % 16 :] = np.nan  # Past the last token.
    for num_local in (0, 2):
        options = {"top_k": 5, "block_keys": 56, "num_local": num_local}
        chosen, expected = (run(each.select_blocks, q, cache, layout, **options) for each in (native, plain))
        np.testing.assert_array_equal(np.sort(chosen), np.sort(expected))


@pytest.mark.slow
def test_a_prompt_with_more_scores_than_are_held_at_once_chooses_as_its_tokens_do_alone():
    rng, (layout, num_blocks) = np.random.default_rng(0), last_tokens(LENGTH, LENGTH + 3)
    q, keys = rng.normal(size=(LENGTH + 3, 2, 8)).astype(np.float32), rng.normal(size=(LENGTH + 3, 8))
    select = functools.partial(run, native.select_keys, top_k=7, tokens_per_key=1)
    chosen, cache = select(q, q[:, :, 0], keys, np.full((num_blocks, 16, 8), np.nan, np.float16), layout)
    last, _ = select(q[-8:], q[-8:, :, 0], keys[-8:], cache, last_tokens(5, 8)[0])
    np.testing.assert_array_equal(last, chosen[-8:])


def test_an_id_or_a_block_outside_the_cache_is_refused():
    cache, q = np.zeros((2, 16, 8), np.float32), np.zeros((16, 1, 8), np.float32)
    ids = np.full((16, 1), 32, np.int32)
    for kernel, arrays, options in [
        (native.write_rows, (cache, q[:, 0], ids[:, 0]), {}),
        (native.pool_rows, (cache, ids, np.zeros((1, 4))), {}),
        (native.sparse_attention, (q, cache, ids), {"scale": 1, "values": range(8)}),
        (
            native.select_blocks,
            (q, cache, last_tokens(1, 16)[0]),
            {"top_k": 1, "block_keys": 4, "num_local": 0},
        ),
    ]:
        with pytest.raises(jax.errors.JaxRuntimeError, match=r"a (row|block) id is \d+, outside"):
            run(kernel, *arrays, **options)
