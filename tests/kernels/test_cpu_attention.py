"""The native paged attention. Every cache here starts full of NaN."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tercet_kernels import cpu, reference
from tests.support import attention_cases as cases

needs_pairs = pytest.mark.skipif(
    not cpu.multiplies_pairs(), reason="the kernels have no bfloat16 dot products"
)
# A cache's dtype, and the options that go with it.
CACHES = [(np.float16, {}), pytest.param(jnp.bfloat16, {"paired": True}, marks=needs_pairs)]


@pytest.mark.parametrize(
    ("lengths", "heads", "cache_dtype"),
    [
        ([530, 1, 33], (9, 3, 64), np.float16),
        ([270, 16], (2, 2, 80), np.float32),
        ([70, 17], (7, 1, 256), jnp.bfloat16),
        ([300, 5, 2], (4, 2, 6), np.float16),
    ],
)
def test_attention_matches_its_reference(lengths, heads, cache_dtype):
    sequences = cases.random_sequences(lengths, *heads)
    steps = cases.random_steps(sequences, max_chunk=90, seed=0)
    outputs, cache = cases.run_steps(cpu, sequences, steps, 128, cache_dtype)
    expected, _ = cases.run_steps(reference, sequences, steps, 128, cache_dtype)

    np.testing.assert_allclose(np.concatenate(outputs), np.concatenate(expected), atol=3e-5, equal_nan=False)
    assert np.isfinite(cache).sum() == sum(2 * sequence.k.size for sequence in sequences)


@pytest.mark.parametrize("heads", [(9, 3, 64), (1, 1, 8), (5, 1, 96)])
def test_a_tokens_bits_do_not_depend_on_chunks_or_company(heads):
    sequences = cases.random_sequences([540, 258, 20], *heads)
    whole, _ = cases.run_steps(cpu, sequences, [[(0, 0, 540), (1, 0, 258), (2, 0, 20)]], 818, np.float16)
    for max_chunk in (1, 11, 150):
        steps = cases.random_steps(sequences, max_chunk, seed=max_chunk)
        chunked, _ = cases.run_steps(cpu, sequences, steps, 3 * max_chunk, np.float16)
        assert np.concatenate(chunked).tobytes() == np.concatenate(whole).tobytes()


@pytest.mark.parametrize(
    ("heads", "options"),
    [
        ((1, 1, 8), {"window": 3}),
        ((6, 2, 24), {"window": 100, "soft_cap": 1.5}),
        ((18, 9, 8), {"window": 257, "sinks": np.linspace(-3, 9, 18, dtype=np.float32)}),
        ((6, 2, 8), {"alibi_slopes": np.geomspace(0.7, 0.001, 6, dtype=np.float32)}),
    ],
)
def test_windows_soft_caps_sinks_and_alibi_match_the_reference_and_keep_their_bits(heads, options):
    sequences = cases.random_sequences([560, 258, 20], *heads)
    at_once = [[(0, 0, 560), (1, 0, 258), (2, 0, 20)]]
    whole = np.concatenate(cases.run_steps(cpu, sequences, at_once, 838, np.float16, **options)[0])
    for max_chunk in (2, 40):
        steps = cases.random_steps(sequences, max_chunk, seed=max_chunk)
        chunked, _ = cases.run_steps(cpu, sequences, steps, 3 * max_chunk, np.float16, **options)
        assert np.concatenate(chunked).tobytes() == whole.tobytes()
    expected, _ = cases.run_steps(reference, sequences, steps, 120, np.float16, **options)
    np.testing.assert_allclose(whole, np.concatenate(expected), atol=3e-5, equal_nan=False)


@pytest.mark.slow_after(2)
@needs_pairs
@pytest.mark.parametrize(
    ("heads", "options"),
    [
        ((9, 3, 64), {}),
        ((2, 2, 6), {"window": 1}),
        ((5, 1, 80), {"window": 4, "soft_cap": 1.5}),
        ((5, 1, 96), {"window": 37, "soft_cap": 1.5}),  # AMX takes multiples of 32.
        ((2, 2, 32), {"window": 1}),
        ((4, 2, 32), {"window": 300, "alibi_slopes": np.geomspace(0.7, 0.001, 4, dtype=np.float32)}),
        ((4, 2, 128), {"window": 257, "sinks": np.linspace(-3, 9, 4, dtype=np.float32)}),
        ((18, 9, 8), {"window": 257, "sinks": np.linspace(-3, 9, 18, dtype=np.float32)}),
    ],
)
def test_paired_attention_is_within_a_rounding_of_the_reference_and_keeps_its_bits(heads, options):
    sequences = cases.random_sequences([561, 258, 19], *heads)
    for each in sequences:  # So that the softmax weights are all that is rounded on the way.
        factor = np.float32(cases.SCALE) * np.float32(np.log2(np.e))
        each.q[...] = (each.q * factor).astype(jnp.bfloat16).astype(np.float32) / factor

    def run(kernels, steps, bucket, **more):
        return np.concatenate(
            cases.run_steps(kernels, sequences, steps, bucket, jnp.bfloat16, **options, **more)[0]
        )

    whole = run(cpu, [[(0, 0, 561), (1, 0, 258), (2, 0, 19)]], 838, paired=True)
    for max_chunk in (2, 40):
        steps = cases.random_steps(sequences, max_chunk, seed=max_chunk)
        assert run(cpu, steps, 3 * max_chunk, paired=True).tobytes() == whole.tobytes()
    largest_value = max(np.abs(each.v).max() for each in sequences)
    np.testing.assert_allclose(whole, run(reference, steps, 120), atol=2**-9 * largest_value, equal_nan=False)


@pytest.mark.parametrize(("kernels", "heads", "size"), [(cpu, 50, 40), (cpu, 3, 22), (reference, 3, 22)])
def test_latent_attention_is_attention_whose_key_is_also_its_value(kernels, heads, size):
    sequences = [each._replace(v=each.k) for each in cases.random_sequences([290, 270, 3], heads, 1, size)]
    cases.share_prefix(sequences, 0, 1, 256)
    steps = [[(0, 0, 280)], [(1, 256, 269), (2, 0, 3)], [(0, 280, 281), (1, 269, 270)], [(0, 281, 290)]]
    expected, _ = cases.run_steps(cpu, sequences, steps, 280, np.float16)

    attend = jax.jit(functools.partial(kernels.latent_attention, scale=cases.SCALE, latent_dim=16))
    cache = np.full(reference.latent_cache_shape(40, cases.BLOCK_SIZE, 16, size - 16), np.nan, np.float16)
    for chunks in steps:
        q, entries, _, layout = cases.step_inputs(sequences, chunks, 280)
        out, cache = attend(q, entries[:, 0], cache, layout)
        due = np.concatenate([expected[index][start:end, :, :16] for index, start, end in chunks])
        np.testing.assert_allclose(
            out[: len(due)], due, rtol=0, atol=0 if kernels is cpu else 3e-5, equal_nan=False
        )


@pytest.mark.parametrize("heads", [(3, 1, 32), (18, 9, 8)])  # Few tiles, and many.
@pytest.mark.parametrize(("dtype", "options"), CACHES)
def test_a_tokens_bits_do_not_depend_on_who_shares_its_prefix(heads, dtype, options):
    # They part within a span, at its edge, and not at all; some have yet to reach the edge.
    shared = [0, 512, 512, 496, 256, 240, 0, 512]
    sequences = cases.random_sequences([530, 540, 520, 530, 270, 262, 280, 780], *heads)
    for index, num_tokens in enumerate(shared):
        cases.share_prefix(sequences, 0, index, num_tokens)
    ends = [len(sequence.q) for sequence in sequences]
    alone = [[(index, 0, end)] for index, end in enumerate(ends)]
    expected, _ = cases.run_steps(cpu, sequences, alone, 780, dtype, **options)

    done = [end - 24 for end in ends]
    steps = [[(index, 0, start)] for index, start in enumerate(done)]
    rng = np.random.default_rng(0)
    while waiting := [index for index in rng.permutation(len(ends)) if done[index] < ends[index]]:
        steps.append(
            [(each, done[each], min(done[each] + rng.integers(1, 4), ends[each])) for each in waiting]
        )
        for index, _, end in steps[-1]:
            done[index] = end
    outputs, _ = cases.run_steps(cpu, sequences, steps, 780, dtype, **options)
    assert np.isfinite(np.concatenate(outputs)).all()
    assert np.concatenate(outputs).tobytes() == np.concatenate(expected).tobytes()


@pytest.mark.parametrize(("dtype", "options"), [*CACHES, (jnp.float8_e4m3fn, {}), (jnp.float8_e5m2, {})])
@pytest.mark.parametrize(("first", "window"), [(8, 12), (7, 12), (4, 3), (5, 3)])
@pytest.mark.parametrize("head_dim", [16, 32])
def test_a_nan_reaches_only_the_tokens_that_see_it(head_dim, first, window, dtype, options):
    sequences = cases.random_sequences([12], 1, 1, head_dim)
    (clean,), _ = cases.run_steps(cpu, sequences, [[(0, 0, 12)]], 12, dtype, window=window, **options)
    sequences[0].k[first] = sequences[0].v[first] = np.nan
    (output,), _ = cases.run_steps(cpu, sequences, [[(0, 0, 12)]], 12, dtype, window=window, **options)

    sees_it = np.isin(np.arange(12), range(first, first + window))
    assert output[~sees_it].tobytes() == clean[~sees_it].tobytes()
    assert np.isnan(output[sees_it]).all()


@pytest.mark.parametrize("kernels", [cpu, reference])
@pytest.mark.parametrize("dtype", [np.float16, jnp.bfloat16])
def test_the_cache_rounds_to_nearest_even_and_saturates(kernels, dtype):
    # A lone token's output is its value, as the cache stores it.
    sequences = cases.random_sequences([1], 8, 8, 128)
    values = sequences[0].v.reshape(-1)
    values *= np.logspace(-9, 6, values.size)
    values[:8] = [np.inf, -3.4e38, 1 + 2**-11, 1 + 3 * 2**-11, 1 + 2**-8, 1 + 3 * 2**-8, 2**-25, 3 * 2**-25]
    (output,), _ = cases.run_steps(kernels, sequences, [[(0, 0, 1)]], 1, dtype)

    limit = float(jnp.finfo(dtype).max)
    np.testing.assert_array_equal(output.ravel(), values.clip(-limit, limit).astype(dtype).astype(np.float32))


@pytest.mark.parametrize("kernels", [cpu, reference])
@pytest.mark.parametrize("heads", [(9, 3, 64), (2, 2, 38)])
def test_rotary_attention_is_rotation_and_then_attention(kernels, heads):
    sequences = cases.random_sequences([41, 1], *heads)
    unturned, turned, layout = cases.rotary_inputs(sequences, [(1, 0, 1), (0, 0, 41)], 48)
    empty = cases.nan_cache(kernels, sequences, np.float32)
    out, cache = kernels.rotary_attention(*unturned, empty, layout, num_heads=heads[0], scale=cases.SCALE)
    expected, expected_cache = kernels.paged_attention(*turned, empty, layout, scale=cases.SCALE)

    assert np.isfinite(out[:42]).all()
    np.testing.assert_array_equal(out[:42], expected[:42])
    assert np.asarray(cache).tobytes() == np.asarray(expected_cache).tobytes()


@pytest.mark.parametrize(
    ("num_heads", "width", "message"), [(3, 16, "heads do not divide"), (2, 8, "cos and sin do not fit")]
)
def test_a_bad_rotation_is_refused(num_heads, width, message):
    sequences = cases.random_sequences([5], 2, 1, 16)
    (qkv, cos, sin), _, layout = cases.rotary_inputs(sequences, [(0, 0, 5)], 8)
    inputs = qkv, cos[:, :width], sin, cases.nan_cache(cpu, sequences, np.float16), layout
    with pytest.raises(jax.errors.JaxRuntimeError, match=message):
        jax.block_until_ready(cpu.rotary_attention(*inputs, num_heads=num_heads, scale=1))


def test_a_donated_cache_is_updated_in_place():
    sequences = cases.random_sequences([5], 2, 1, 16)
    q, k, v, layout = cases.step_inputs(sequences, [(0, 0, 5)], 8)
    cache = cases.nan_cache(cpu, sequences, np.float16) + 0
    address = cache.unsafe_buffer_pointer()
    _, cache = cases.jitted_attention(cpu)(q, k, v, cache, layout)
    assert cache.unsafe_buffer_pointer() == address


@pytest.mark.parametrize(
    ("field", "value", "message"),
    [
        ("block_tables", [[2, 0], [0, 0]], "block id is 2, outside 0..1"),
        ("block_tables", [[-1, 0], [0, 0]], "block id is -1"),
        ("kv_lens", [33, 0], "kv_lens is 33, outside 5..32"),
        ("kv_lens", [4, 0], "kv_lens is 4"),
        ("query_starts", [0, 9, 9], "query_starts is 9, outside 0..8"),
        ("query_starts", [-1, 4, 4], "query_starts is -1"),
        ("query_starts", [0, 5], "do not fit together"),
        ("num_seqs", 3, "num_seqs is 3"),
    ],
)
def test_a_bad_layout_is_refused(field, value, message):
    sequences = cases.random_sequences([5], 2, 1, 16)
    q, k, v, layout = cases.step_inputs(sequences, [(0, 0, 5)], 8)
    layout = layout._replace(**{field: np.array(value, np.int32)})
    cache = cases.nan_cache(cpu, sequences, np.float16)
    # After a call has succeeded, JAX's faster dispatch reports the same failure as a ValueError.
    with pytest.raises((jax.errors.JaxRuntimeError, ValueError), match=message):
        jax.block_until_ready(cases.jitted_attention(cpu)(q, k, v, cache, layout))


def test_another_block_size_is_refused():
    with pytest.raises(ValueError, match="blocks of 16 tokens, not 32"):
        cpu.cache_shape(4, 32, 1, 64)
