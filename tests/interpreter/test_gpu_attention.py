"""The GPU's attention kernels in the interpreter: their numbers, their bits, and what they read."""

import dataclasses
import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tercet_kernels import reference
from tercet_kernels.gpu import attention, online_softmax
from tercet_kernels.gpu.attention_schedule import WHOLE, split_tasks
from tercet_kernels.gpu.attention_tiles import Spans
from tercet_kernels.gpu.cards import CARDS, Card
from tercet_kernels.layout import TokenLayout
from tercet_kernels.simulation.gpu_interpreter import GpuInterpreter
from tercet_kernels.simulation.simulator import Simulator
from tercet_runtime.conformance import numpy_reference
from tests.support import attention_cases as cases
from tests.support.attention_cases import SCALE, random_sequences, random_steps, run_steps, step_inputs
from tests.support.jax_interpreter import jax_own_interpreter

BF16, E4M3, E5M2 = jnp.bfloat16, jnp.float8_e4m3fn, jnp.float8_e5m2
# With one multiprocessor, each program loops over several tasks.
TINY_CARD = Card("tiny", "NVIDIA L4", 89, 1, 99 * 1024)


class Kernels:
    """What `attention_cases` drives. With a `latent_dim` it is MLA, whose entries are the keys."""

    def __init__(self, dtype=BF16, card=TINY_CARD, latent_dim=None, **settings):
        self.dtype, self.latent_dim, self.interpreter = dtype, latent_dim, GpuInterpreter(card)
        self.simulator = Simulator(self.interpreter)
        self.settings = {"card": card, "launch": self.simulator, **settings}

    def cache_shape(self, num_blocks, block_size, num_kv_heads, head_dim):
        if self.latent_dim:
            return reference.latent_cache_shape(num_blocks, block_size, head_dim, 0)
        return reference.cache_shape(num_blocks, block_size, num_kv_heads, head_dim)

    def paged_attention(self, q, k, v, cache, layout, *, scale, sinks=None, alibi_slopes=None, **options):
        q, k, v = (each.astype(self.dtype) for each in (q, k, v))
        options |= {"scale": scale, **self.settings}
        if self.latent_dim:
            out, cache = attention.latent_attention(
                q, k[:, 0], cache, layout, latent_dim=self.latent_dim, **options
            )
        else:
            out, cache = attention.paged_attention(
                q, k, v, cache, layout, sinks=sinks, alibi_slopes=alibi_slopes, **options
            )
        return jnp.pad(out.astype(jnp.float32), ((0, 0), (0, 0), (0, q.shape[2] - out.shape[2]))), cache


def exact(sequence, kernels, cache_dtype, **options):
    """The output in float64, from the numbers that the cache holds."""
    q, k, v = (each.astype(kernels.dtype) for each in sequence[:3])
    k, v = (each.astype(cache_dtype) for each in (k, v))
    v = k[..., : kernels.latent_dim] if kernels.latent_dim else v
    return numpy_reference.attention(q, k, v, SCALE, **options)


def assert_close(got, expected, dtype):
    limit = {jnp.float32: 2e-5, jnp.float16: 4e-3, BF16: 3e-2}[dtype]
    np.testing.assert_allclose(got[..., : expected.shape[-1]], expected, atol=limit, rtol=0, equal_nan=False)


def prompt_then_decodes(sequences):
    """A chunk, one that follows cached keys beside a new prompt, drafts, and single tokens."""
    long, short = (len(each.q) for each in sequences)
    return [
        [(0, 0, 200)],
        [(1, 0, short - 2), (0, 200, long - 5)],
        [(0, long - 5, long - 1), (1, short - 2, short - 1)],
        [(1, short - 1, short), (0, long - 1, long)],
    ]


SINKS = np.float32([3, -1, 0.5, 8, 2, -np.inf])
CASES = {
    "every option": ((6, 2, 80), {}, E4M3, {"window": 70, "soft_cap": 4.0, "sinks": SINKS}),
    "MLA": ((5, 1, 80), {"latent_dim": 64}, BF16, {}),
    "a group of 7, heads of 96": ((7, 1, 96), {}, BF16, {}),
    "no groups, heads of 8": ((2, 2, 8), {}, BF16, {"window": 1}),
    "a group wider than a tile": ((71, 1, 16), {"dtype": jnp.float32}, jnp.float32, {"window": 20}),
    "heads of 72 in float16": ((4, 2, 72), {"dtype": jnp.float16}, jnp.float16, {"soft_cap": 2.0}),
    "heads of 256": ((2, 1, 256), {"card": CARDS["h100"]}, E5M2, {}),
    "FP8 on an A100": ((4, 1, 128), {"card": CARDS["a100"]}, E4M3, {}),
    "a cache of another dtype": ((6, 3, 32), {"dtype": jnp.float32}, BF16, {"sinks": SINKS}),
    "DeepSeek's MLA in FP8": ((16, 1, 576), {"latent_dim": 512}, E4M3, {}),
}


@pytest.mark.slow_after(2)
@pytest.mark.parametrize("name", CASES)
def test_outputs_match_float64_and_the_cache_is_the_references(name):
    heads, settings, cache_dtype, options = CASES[name]
    kernels, sequences = Kernels(**settings), random_sequences([290, 41], *heads)
    for sequence in sequences:  # Scores then have about the usual spread, whatever the head's size.
        sequence.q[:] *= 8 / heads[2] ** 0.5
    outputs, cache = run_steps(
        kernels, sequences, prompt_then_decodes(sequences), 208, cache_dtype, **options
    )
    assert np.isnan(cache[0].astype(np.float32)).all()  # Padding points to this block.
    for sequence, output in zip(sequences, outputs, strict=True):
        assert_close(output, exact(sequence, kernels, cache_dtype, **options), kernels.dtype)
        held = cache[sequence.blocks].reshape(-1, *cache.shape[2:]).astype(np.float32)
        entries = sequence.k[:, 0] if kernels.latent_dim else np.stack([sequence.k, sequence.v], axis=2)
        np.testing.assert_array_equal(
            held[: len(entries)], entries.astype(kernels.dtype).astype(cache_dtype).astype(np.float32)
        )
        assert np.isnan(held[len(entries) :]).all()


@pytest.mark.slow
def test_alibi_and_tokens_that_see_ahead_match_the_plain_kernel():
    sequences = random_sequences([300, 90], 4, 2, 32)
    options = {"window": 100, "alibi_slopes": np.float32([0.5, 0.1, 0.02, 0])}
    kernels, results = Kernels(jnp.float32), []
    for each in kernels, reference:
        cache, outputs = cases.nan_cache(each, sequences, np.float32), []
        attend = jax.jit(functools.partial(each.paged_attention, scale=SCALE, **options))
        for chunks in [(0, 0, 250)], [(1, 0, 90), (0, 250, 262)], [(0, 262, 263)]:
            *qkv, layout = step_inputs(sequences, chunks, 256)
            key_ends = np.zeros(256, np.int32)
            if len(chunks) == 2:  # One image crosses tiles of keys, and the other the end of a span.
                key_ends[10:80], key_ends[92:100], key_ends[200:] = 80, 260, 999
            out, cache = attend(*qkv, cache, layout, key_ends=key_ends)
            outputs.append(out[: layout.num_tokens])
        results.append(np.concatenate(outputs))
    assert_close(*results, jnp.float32)


@pytest.mark.slow
def test_values_may_be_narrower_than_keys():
    kernels = Kernels()
    sequences = [each._replace(v=each.v[..., :128]) for each in random_sequences([270, 41], 2, 1, 192)]
    outputs, _ = run_steps(kernels, sequences, prompt_then_decodes(sequences), 208, BF16)
    assert_close(outputs[0], exact(sequences[0], kernels, BF16), BF16)


@pytest.mark.slow_after(1)
@pytest.mark.parametrize(
    ("heads", "settings", "cache_dtype", "options"),
    [
        ((3, 1, 16), {"dtype": jnp.float32}, jnp.float32, {"sinks": SINKS[:3]}),
        ((8, 2, 80), {}, E4M3, {"window": 300, "soft_cap": 5.0}),
        ((4, 1, 48), {"dtype": jnp.float32, "latent_dim": 32}, jnp.float32, {}),
    ],
)
def test_a_row_has_the_same_bits_in_any_batch_bucket_and_chunking(heads, settings, cache_dtype, options):
    sequences = random_sequences([560, 270, 35], *heads)
    alone = [[(index, 0, len(each.q))] for index, each in enumerate(sequences)]
    expected, _ = run_steps(Kernels(**settings), sequences, alone, 560, cache_dtype, **options)
    # The second has scratch for only some of a step's decodes.
    for seed, scratch in enumerate([{}, {"scratch_bytes": 4 * heads[0] * (heads[2] + 2) * 4}]):
        kernels, steps = Kernels(**settings, **scratch), random_steps(sequences, 40, seed)
        steps += [[(0, end - 1, end), (1, 269, 270)] for end in (256, 257, 513, 560)]
        if "window" not in options:  # Tokens are computed again, as decodes.
            steps += [[(0, 510, 514)]]
        outputs, _ = run_steps(kernels, sequences, steps, 128, cache_dtype, **options)
        for got, due in zip(outputs, expected, strict=True):
            assert np.isfinite(due).all()
            np.testing.assert_array_equal(got, due)


@pytest.mark.slow_after(1)
@pytest.mark.parametrize(("latent_dim", "card", "cache_dtype"), [(None, "a100", E4M3), (32, "h100", BF16)])
def test_a_nan_reaches_only_the_tokens_that_see_it(latent_dim, card, cache_dtype):
    kernels = Kernels(card=CARDS[card], latent_dim=latent_dim)
    sequences = random_sequences([290, 41], 4, 1, 48)
    steps = prompt_then_decodes(sequences)
    clean, _ = run_steps(kernels, sequences, steps, 208, cache_dtype)
    assert all(np.isfinite(each).all() for each in clean)
    for spoiled in sequences[0].k, sequences[0].v if latent_dim is None else sequences[0].k[..., 32:]:
        kept, spoiled[100, 0, 3] = spoiled[100, 0, 3], np.nan
        outputs, _ = run_steps(kernels, sequences, steps, 208, cache_dtype)
        spoiled[100, 0, 3] = kept
        np.testing.assert_array_equal(outputs[0][:100], clean[0][:100])
        assert np.isnan(outputs[0][100:, :, :32]).all()
        np.testing.assert_array_equal(outputs[1], clean[1])


def random_step(kv_lens, new_tokens, *, block_size, width, bucket, heads=(8, 2, 32)):
    """A step over a cache of random numbers. Sequences have blocks of their own, in no order."""
    rng, counts = np.random.default_rng(0), [-(-each // block_size) for each in kv_lens]
    tables, blocks = np.zeros((len(kv_lens), width), np.int32), iter(rng.permutation(sum(counts)))
    for table, count in zip(tables, counts, strict=True):
        table[:count] = list(itertools.islice(blocks, count))
    positions = np.concatenate([np.arange(end - n, end) for end, n in zip(kv_lens, new_tokens, strict=True)])
    layout = TokenLayout(
        np.pad(positions, (0, bucket - len(positions))).astype(np.int32),
        np.cumsum([0, *new_tokens], dtype=np.int32),
        np.int32(kv_lens),
        tables,
        *np.int32([len(kv_lens), 0, len(positions)]),
    )
    shapes = [(bucket, count, heads[2]) for count in (heads[0], heads[1], heads[1])]
    shapes.append(reference.cache_shape(sum(counts), block_size, *heads[1:]))
    return *(rng.standard_normal(shape, np.float32).astype(BF16) for shape in shapes), layout


@pytest.mark.slow_after(1)
@pytest.mark.parametrize(
    ("block_size", "width", "window"),
    [(64, 2048, None), (16, 8192, 300), (48, 60, None), (256, 10, 64)],
)
def test_decodes_read_each_key_that_they_see_once_and_no_other(block_size, width, window):
    kernels, kv_lens = Kernels(card=CARDS["h100"]), [2500, 1, 256, 700]
    *inputs, cache, layout = random_step(kv_lens, [1] * 4, block_size=block_size, width=width, bucket=16)
    out, _ = jax.jit(functools.partial(kernels.paged_attention, scale=SCALE, window=window))(
        *inputs, cache, layout
    )
    expected, _ = jax.jit(functools.partial(reference.paged_attention, scale=SCALE, window=window))(
        *inputs, cache, layout
    )
    assert_close(np.asarray(out), np.asarray(expected, np.float32), BF16)  # With zeros for the padding.
    seen = sum(min(each, window or each) for each in kv_lens)
    assert kernels.interpreter.bytes_read[cache.shape] == seen * cache[0, 0].nbytes
    assert kernels.interpreter.bytes_read[layout.block_tables.shape] <= seen * 2 * 4


@pytest.mark.slow_after(1)
@pytest.mark.parametrize("window", [None, 100])
def test_a_prompt_reads_its_keys_once_for_each_tile_of_128_rows(window):
    kernels = Kernels()
    *inputs, cache, layout = random_step([700], [100], block_size=64, width=2048, bucket=128)
    jax.block_until_ready(kernels.paged_attention(*inputs, cache, layout, scale=SCALE, window=window))
    firsts = range(600, 700, 128 // 4)
    seen = sum(min(first + 32, 700) - (first + 1 - window if window else 0) for first in firsts)
    assert kernels.interpreter.bytes_read[cache.shape] == seen * cache[0, 0].nbytes


@pytest.mark.slow
def test_numbers_too_large_for_an_fp8_cache_saturate():
    q, k, v, cache, layout = random_step([40], [40], block_size=64, width=1, bucket=48)
    q[7, 0, 0], k[3, 0, 0], v[3, 0] = 1e6, 1e4, -np.inf
    out, cache = Kernels().paged_attention(q, k, v, cache.astype(E4M3), layout, scale=SCALE)
    assert cache[0, 3, 0, 0, 0] == 448
    np.testing.assert_allclose(out[7, 0], -448, rtol=2**-7)
    assert np.isfinite(out).all()


def test_a_lone_key_has_all_of_the_weight_however_large_its_score():
    q, k, v, cache, layout = random_step([1] * 16, [1] * 16, block_size=64, width=1, bucket=16)
    out, _ = Kernels(jnp.float32).paged_attention(q * 2**16, k, v, cache, layout, scale=SCALE)
    np.testing.assert_allclose(out, v.repeat(4, axis=1).astype(np.float32), rtol=1e-6)


def test_spans_lengthen_with_the_position_unless_there_is_a_window():
    lengths = np.diff(Spans(256, grows=True).bounds(131072)).tolist()
    assert lengths == [256] * 32 + [512] * 16 + [1024] * 16 + [2048] * 16 + [4096] * 16
    assert np.diff(Spans(256, grows=False).bounds(20000)).tolist() == [256] * 78 + [32]


@pytest.mark.slow_after(1)
@pytest.mark.parametrize(("length", "window", "num_spans"), [(20000, 2500, 11), (9230, None, 35)])
def test_a_short_chunk_after_a_long_prefix_is_split_and_keeps_its_bits(length, window, num_spans):
    """Its first tokens end in one span, and its last in the next."""
    *qkv, cache, layout = random_step(
        [length, 30], [40, 20], block_size=64, width=320, bucket=64, heads=(4, 1, 16)
    )
    options = {"scale": SCALE, "window": window}
    on_h100, on_tiny_card = Kernels(jnp.float32, CARDS["h100"]), Kernels(jnp.float32)
    split, written = on_h100.paged_attention(*qkv, cache, layout, **options)
    whole, _ = on_tiny_card.paged_attention(*qkv, cache, layout, **options)  # One tile fills that card.
    assert np.isfinite(split).all()
    np.testing.assert_array_equal(split, whole)
    merged = sum(count for shape, count in on_h100.interpreter.bytes_read.items() if shape[1:] == (4,))
    assert merged == 40 * num_spans * 2 * 32 * 4  # A peak and a total, for a program's 32 heads.

    last = layout._replace(
        positions=layout.positions[39:55], query_starts=np.int32([0, 1, 1]), num_tokens=np.int32(1)
    )
    decoded, _ = on_tiny_card.paged_attention(*(each[39:55] for each in qkv), written, last, **options)
    np.testing.assert_array_equal(decoded[0], whole[39])


def test_scratch_goes_to_the_longest_sequences_and_each_of_their_spans_is_a_task():
    spans, starts = jnp.int32([3, 512, 1, 700, 80, 20]), jnp.arange(7)
    limits = {"span_bounds": np.arange(701), "most_tokens": 6, "num_slots": 600, "group": 4, "rows": 16}
    tasks, merges = jax.jit(functools.partial(split_tasks, **limits))(starts, spans > 0, 0 * spans, spans)
    seqs, span_ends, shifts = (
        np.asarray(each)[: tasks.number[0]] for each in (tasks.seqs, tasks.span_ends, tasks.slot_shifts)
    )
    assert np.bincount(seqs).tolist() == [1, 512, 1, 1, 80, 1]
    assert merges.tokens[: merges.number[0]].tolist() == [1, 4]
    assert (seqs + shifts)[span_ends != WHOLE].tolist() == list(range(592))


def test_a_block_past_the_cache_is_a_fault():
    *inputs, cache, layout = random_step([700], [100], block_size=64, width=2048, bucket=128)
    layout.block_tables[0, 3] = len(cache)
    with pytest.raises(Exception, match="In the kernel attention_prefill, a read out of bounds on axis 0"):
        jax.block_until_ready(Kernels().paged_attention(*inputs, cache, layout, scale=SCALE))


def attend_paged(q, k, v, cache, layout, **how):
    return attention.paged_attention(q, k, v, cache, layout, scale=SCALE, **how)[0]


def attend_to_latents(q, k, v, cache, layout, **how):
    return attention.latent_attention(
        q, k[:, 0], cache[:, :, 0, 0], layout, scale=SCALE, latent_dim=16, **how
    )[0]


def attend_within_segments(q, k, v, cache, layout, **how):
    return attention.encoder_attention(q, k, v, layout.query_starts, scale=SCALE, window=20, **how)


@pytest.mark.slow
@pytest.mark.parametrize("attend", [attend_paged, attend_to_latents, attend_within_segments])
def test_jax_own_interpreter_agrees(attend, monkeypatch):
    """The step has a decode with many spans, a prompt, a decode with one, and a chunk after a long prefix."""
    inputs = random_step([2200, 300, 9, 2100], [2, 40, 1, 18], block_size=16, width=140, bucket=64)
    card = dataclasses.replace(TINY_CARD, multiprocessors=4)
    ours = attend(*inputs, card=card, launch=Kernels(card=card).simulator)
    monkeypatch.setattr(online_softmax, "exp2", jnp.exp2)  # It runs no assembly.
    monkeypatch.setattr(online_softmax, "multiply_add", lambda x, y, z: x * y + z)
    with jax_own_interpreter() as (launch, names):
        theirs = attend(*inputs, card=card, launch=launch)
    assert len(names) == (1 if attend is attend_within_segments else 5)
    np.testing.assert_allclose(np.float32(ours), np.float32(theirs), atol=2**-8, rtol=2**-7, equal_nan=False)


@pytest.mark.slow_after(1)
@pytest.mark.parametrize(("heads", "window"), [((6, 2, 72), None), ((2, 2, 64), 65)])
def test_an_encoders_segments_are_right_and_have_the_same_bits_anywhere(heads, window):
    segments = random_sequences([5, 0, 300, 1, 70], *heads)
    segments[4].v[:] = np.nan
    options = {"scale": SCALE, "window": window, "card": TINY_CARD, "launch": Kernels().simulator}
    attend = jax.jit(functools.partial(attention.encoder_attention, **options))

    def run(order):
        starts = np.cumsum([0, *(len(segments[index].q) for index in order)], dtype=np.int32)
        inputs = [np.concatenate([segments[index][part] for index in order]) for part in range(3)]
        padded = (np.pad(each, ((0, 8), (0, 0), (0, 0)), constant_values=np.nan) for each in inputs)
        *outputs, padding = np.split(
            np.asarray(attend(*(each.astype(BF16) for each in padded), starts), np.float32), starts[1:]
        )
        assert not padding.any()
        return dict(zip(order, outputs, strict=True))

    first, second = run([0, 1, 2, 3, 4]), run([4, 2, 3, 1, 0])
    assert np.isnan(first[4]).all()
    for index in 0, 2, 3:
        q, k, v = (each.astype(BF16) for each in segments[index][:3])
        assert_close(first[index], numpy_reference.attention(q, k, v, SCALE, window, is_causal=False), BF16)
        np.testing.assert_array_equal(first[index], second[index])
