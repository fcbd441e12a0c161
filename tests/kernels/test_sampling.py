import dataclasses
import functools
import re

import jax
import numpy as np
import pytest
from scipy import special, stats

from tercet_kernels import sampling
from tercet_kernels.sampling import NO_TOKEN, NOT_FINITE, RowOptions, SeqSlotState, noise
from tercet_kernels.sampling.options import IN_PROMPT, PER_OUTPUT
from tercet_runtime.platforms.cpu import CpuPlatform
from tests.support.sampling_reference import Case, expected_token, integer_draws, processed_logits, threefry

VOCAB = 1003  # Not a whole number of mask words.
ROWS = 250
MAX_ALTERNATIVES = 20

jit = functools.partial(
    jax.jit, static_argnames="tile_rows", compiler_options=dict(CpuPlatform.compiler_options)
)
greedy, full = jit(sampling.sample_greedy), jit(sampling.sample_full)


@jit
def score(logits, token_ids, counts, *, tile_rows):
    unlisted = np.full((len(logits), 4), NO_TOKEN, "i")
    return sampling.score_tokens(
        logits, token_ids, counts, unlisted, max_alternatives=MAX_ALTERNATIVES, tile_rows=tile_rows
    )


any_tiling = pytest.mark.parametrize("tile_rows", [1, None])


def arguments(cases, rows=ROWS):
    """Those of the full sampler. Padding rows hold NaN, and unused entries of the state hold junk."""
    vocab = len(cases[0].logits)
    logits = np.full((rows, vocab), np.nan, np.float32)
    allowed = np.ones((rows, -(-vocab // 32) * 32), bool)
    ones = functools.partial(np.ones, dtype=np.int32)
    state = SeqSlotState(
        np.zeros((rows, vocab), np.int32), ones((rows, 8)), np.full((rows, 8), 99, "f"), ones((rows, 8))
    )
    dtypes = "iiiIIIiiiiffffff"
    options = RowOptions(*(np.zeros(rows, dtype) for dtype in dtypes))
    options.draft[:] = NO_TOKEN
    for row, case in enumerate(cases):
        slot = rows - 1 - row
        logits[row] = case.logits
        if case.allowed is not None:
            allowed[row, np.setdiff1d(np.arange(vocab), case.allowed)] = False
        state.occurrences[slot, case.prompt] = IN_PROMPT
        np.add.at(state.occurrences[slot], case.output, PER_OUTPUT)
        state.bias_token_ids[slot, : len(case.bias)] = sorted(case.bias)
        state.bias_values[slot, : len(case.bias)] = [case.bias[token] for token in sorted(case.bias)]
        state.stop_token_ids[slot, : len(case.stop_token_ids)] = sorted(case.stop_token_ids)
        values = vars(case) | {
            "seq_slot": slot,
            "position": case.position,
            "draft": NO_TOKEN,
            "seed_high": case.seed >> 32,
            "seed_low": case.seed % 2**32,
            "num_biases": len(case.bias),
            "num_stop_ids": len(case.stop_token_ids),
            "first_stop_position": len(case.prompt) + case.min_tokens,
        }
        for name, column in options._asdict().items():
            column[row] = values[name]
    bitmasks = np.packbits(allowed, axis=1, bitorder="little").view("<u4")
    return logits, bitmasks, options, state, np.int32(len(cases))


def sample(cases, tile_rows=1, rows=ROWS):
    batches = [cases[first : first + rows] for first in range(0, len(cases), rows)]
    tokens = [np.asarray(full(*arguments(batch, rows), tile_rows=tile_rows)[0]) for batch in batches]
    return np.concatenate(tokens)[: len(cases)].tolist()


def random_case(rng, names, vocab=VOCAB):
    """Each named option is set, and aims at likely tokens so that it matters."""
    logits = (rng.normal(size=vocab) * rng.choice([0.3, 2, 5]) - rng.choice([0, 30])).astype(np.float32)
    likely = np.argsort(-logits)[:8]
    output = rng.choice(likely, rng.integers(6)).tolist()
    choices = {
        "allowed": rng.choice(vocab, rng.choice([1, 5, 500])).tolist(),
        "bias": {int(token): rng.uniform(-6, 6) for token in rng.choice(likely, 5)},
        "min_tokens": rng.integers(8),
        "repetition_penalty": rng.uniform(0.5, 2),
        "presence_penalty": rng.uniform(-2, 2),
        "frequency_penalty": rng.uniform(-2, 2),
        "temperature": rng.choice([0, 0.1, 0.7, 2]),
        "min_p": rng.choice([0.01, 0.3, 1]),
        "top_k": rng.choice([1, 2, 40, 900]),
        "top_p": rng.choice([0.01, 0.5, 0.9]),
    }
    return Case(
        logits,
        prompt=rng.choice(likely, 3).tolist(),
        output=output,
        seed=int(rng.integers(2**64, dtype=np.uint64)),
        choice=int(rng.integers(4)),
        stop_token_ids=likely[:3].tolist(),
        **{name: choices[name] for name in names},
    )


OPTIONS = [
    *("allowed", "bias", "min_tokens", "repetition_penalty", "presence_penalty", "frequency_penalty"),
    *("temperature", "min_p", "top_k", "top_p"),
]


def mixed_cases(count, vocab=VOCAB):
    rng = np.random.default_rng(1)
    return [random_case(rng, [name for name in OPTIONS if rng.random() < 0.4], vocab) for _ in range(count)]


@any_tiling
@pytest.mark.parametrize("name", OPTIONS)
def test_each_option_matches_the_reference(name, tile_rows):
    rng = np.random.default_rng(0)
    cases = [random_case(rng, [name]) for _ in range(200)]
    expected = [expected_token(case) for case in cases]
    assert sample(cases, tile_rows) == expected
    neutral = {name: getattr(Case(None), name)}
    assert expected != [expected_token(dataclasses.replace(case, **neutral)) for case in cases]


@any_tiling
def test_combined_options_match_the_reference(tile_rows):
    cases = mixed_cases(2000)
    assert sample(cases, tile_rows) == [expected_token(case) for case in cases]


def test_the_reference_matches_transformers():
    import torch
    from transformers.generation import logits_process

    rng = np.random.default_rng(2)
    for _ in range(100):
        case = random_case(rng, ["bias", "min_tokens", "repetition_penalty", "min_p", "top_k", "top_p"])
        case.temperature = 0.7
        processors = logits_process.LogitsProcessorList(
            [
                logits_process.SequenceBiasLogitsProcessor(
                    {(token,): value for token, value in case.bias.items()}
                ),
                logits_process.MinNewTokensLengthLogitsProcessor(
                    len(case.prompt), int(case.min_tokens), case.stop_token_ids
                ),
                logits_process.RepetitionPenaltyLogitsProcessor(case.repetition_penalty),
                logits_process.TemperatureLogitsWarper(case.temperature),
                logits_process.MinPLogitsWarper(case.min_p),
                logits_process.TopKLogitsWarper(int(case.top_k)),
                logits_process.TopPLogitsWarper(case.top_p),
            ]
        )
        theirs = processors(
            torch.tensor([case.prompt + case.output]), torch.tensor(case.logits[None]).double()
        )
        np.testing.assert_allclose(processed_logits(case), theirs[0].numpy(), atol=1e-4)


def test_integer_draws_are_the_documented_function():
    # A known answer from the Random123 library.
    assert threefry((0x13198A2E, 0x03707344), (0x243F6A88, 0x85A308D3)) == (0xC4923A9C, 0x483DF7A0)
    cases = mixed_cases(5)
    options = arguments(cases, rows=5)[2]
    key = noise.noise_key(options.seed_high, options.seed_low, options.choice, options.position)
    np.testing.assert_array_equal(noise.draws(key, VOCAB), [integer_draws(case) for case in cases])


@pytest.mark.parametrize(
    "options", [{}, {"temperature": 0.6}, {"top_p": 0.4}, {"min_p": 0.2}, {"top_k": 30, "top_p": 0.8}]
)
def test_frequencies_follow_the_distribution(options):
    case = Case(np.random.default_rng(3).normal(size=VOCAB).astype(np.float32), **options)
    tokens = sample([dataclasses.replace(case, seed=seed) for seed in range(10_000)])
    counts, expected = (
        np.bincount(tokens, minlength=VOCAB),
        special.softmax(processed_logits(case)) * len(tokens),
    )
    assert not counts[expected == 0].any()
    # Rare tokens share a cell, so that the statistic has its usual distribution.
    cells = np.unique(np.where(expected >= 10, np.arange(VOCAB), expected.argmax()), return_inverse=True)[1]
    assert stats.chisquare(np.bincount(cells, counts), np.bincount(cells, expected)).pvalue > 0.001


@pytest.mark.parametrize("argument", ["seed_high", "seed_low", "choice", "position"])
def test_consecutive_values_draw_independently(argument):
    words = {name: np.full(80_000, 7, np.uint32) for name in ("seed_high", "seed_low", "choice", "position")}
    key = noise.noise_key(**words | {argument: np.arange(80_000, dtype=np.uint32)})
    # Every pair of the 16 tokens is equally likely only if neighbouring ids are independent too.
    pairs = np.asarray(noise.gumbel(key, 16)).argmax(-1).reshape(-1, 2) @ [16, 1]
    assert stats.chisquare(np.bincount(pairs, minlength=256)).pvalue > 0.001


def test_noise_is_gumbel_far_into_its_tail():
    key = noise.noise_key(*np.arange(4 * 100, dtype=np.uint32).reshape(4, -1))
    values = np.asarray(noise.gumbel(key, 49152), np.float64)
    assert stats.kstest(values[0], "gumbel_r").pvalue > 0.001
    assert stats.kstest(values.max(-1) - np.log(49152), "gumbel_r").pvalue > 0.001


EXTREMES = [
    *({"temperature": value} for value in (1e-30, 1e-5, 1e30, np.inf)),
    *({"repetition_penalty": value} for value in (0, 1e-30, 1e30, np.inf)),
    *({"top_p": value} for value in (0, 1e-30, 1 - 1e-7)),
    *({"top_k": value} for value in (1, VOCAB - 1, VOCAB + 1, 2**31 - 1)),
    {"min_p": 1},
    {"min_p": 1e-38},
    {"min_tokens": 100},
    {"bias": {3: -100, 500: 100}},
]


def awkward_logits(rng):
    values = [np.nan, np.inf, -np.inf, 3e38, -3e38, 0.0, -0.0, 1e-40, -1e-40, 1.0]
    return (
        rng.choice(rng.choice(values, rng.integers(1, 4)), VOCAB)
        if rng.random() < 0.7
        else rng.normal(size=VOCAB)
    )


def has_softmax(logits):
    return np.isfinite(np.max(logits, axis=-1))


@any_tiling
def test_extremes_give_an_allowed_token_unless_the_logits_have_no_softmax(tile_rows):
    rng = np.random.default_rng(4)
    cases = []
    for seed in range(2000):
        options = {name: value for extreme in rng.choice(EXTREMES, 3) for name, value in extreme.items()}
        allowed = [[3, 1002], [7], list(range(1, VOCAB, 2)), list(range(VOCAB))][seed % 4]
        cases.append(
            Case(awkward_logits(rng), [3, 7], [1002], allowed, seed, stop_token_ids=[3, 7, 1002], **options)
        )
    for token, case in zip(sample(cases, tile_rows), cases, strict=True):
        assert token in (case.allowed if has_softmax(case.logits) else [NOT_FINITE])


@any_tiling
@pytest.mark.parametrize("bad", [np.nan, -np.nan, np.inf])
@pytest.mark.parametrize("place", [0, 500, VOCAB - 1])
def test_one_bad_logit_fails_its_row_alone_even_if_it_is_masked(tile_rows, bad, place):
    cases = mixed_cases(9)
    expected = [expected_token(case) for case in cases]
    cases[4].logits[place], cases[4].allowed, cases[4].presence_penalty = bad, [7], 1
    logits, bitmasks, options, state, num_rows = inputs = arguments(cases)
    tokens, after = full(*inputs, tile_rows=tile_rows)
    assert tokens[:9].tolist() == [*expected[:4], NOT_FINITE, *expected[5:]]
    np.testing.assert_array_equal(
        after.occurrences[options.seq_slot[4]], state.occurrences[options.seq_slot[4]]
    )
    assert np.flatnonzero(greedy(logits, bitmasks, num_rows, tile_rows=tile_rows)[:9] < 0).tolist() == [4]


@pytest.mark.parametrize(
    "options",
    [
        {"temperature": 1e-30},
        {"top_p": 0},
        {"min_p": 1},
        {"top_k": 1, "temperature": np.inf},
        {"top_p": 1e-9, "temperature": 1e30},
    ],
)
def test_the_narrowest_settings_are_greedy(options):
    logits = np.random.default_rng(5).normal(size=(50, VOCAB)).astype(np.float32)
    assert sample([Case(row, seed=seed, **options) for seed, row in enumerate(logits)]) == list(
        logits.argmax(-1)
    )


def test_equal_logits_are_kept_together():
    logits = np.zeros(VOCAB, np.float32)
    logits[[5, 50, 500]] = 9
    for options in ({"top_k": 2}, {"top_p": 0.01}):
        assert set(sample([Case(logits, seed=seed, **options) for seed in range(50)])) == {5, 50, 500}


def test_min_tokens_yields_to_a_mask_that_allows_only_stop_ids():
    case = Case(np.arange(VOCAB, dtype=np.float32), temperature=0, min_tokens=3, stop_token_ids=[8, 9])
    assert sample([dataclasses.replace(case, allowed=allowed) for allowed in ([8, 9], [2, 8, 9])]) == [9, 2]


def test_sampled_tokens_are_counted_for_real_rows_with_penalties():
    logits = np.arange(VOCAB, dtype=np.float32)
    inputs = arguments([Case(logits, temperature=0), Case(logits, temperature=0, presence_penalty=1)])
    expected = inputs[3].occurrences.copy()
    expected[ROWS - 2, VOCAB - 1] += PER_OUTPUT
    np.testing.assert_array_equal(full(*inputs, tile_rows=1)[1].occurrences, expected)


@any_tiling
def test_drafts_give_the_tokens_and_counts_of_one_step_at_a_time(tile_rows):
    rng = np.random.default_rng(7)
    cases, firsts, drafts, expected = [], [], [], []
    for case in mixed_cases(50):
        first, draft, is_kept = len(cases), NO_TOKEN, True
        for _ in range(rng.integers(1, 6)):
            token = expected_token(case)
            cases.append(case)
            firsts.append(first)
            drafts.append(draft)
            expected.append(token if is_kept else NO_TOKEN)
            draft = token if rng.random() < 0.8 else (token + 1) % VOCAB
            is_kept &= draft == token
            case = dataclasses.replace(case, output=[*case.output, draft])
    logits, bitmasks, options, state, num_rows = arguments(cases)
    options.seq_slot[:num_rows] = options.seq_slot[firsts]  # Whose state has none of the drafts.
    options.draft[:num_rows] = drafts

    verify = jit(functools.partial(sampling.sample_full, max_drafts=4))
    kept, after = verify(logits, bitmasks, options, state, num_rows, tile_rows=tile_rows)

    assert kept[:num_rows].tolist() == expected
    counts = state.occurrences.copy()
    for row, token in enumerate(expected):
        counts[options.seq_slot[row], token] += PER_OUTPUT * (token != NO_TOKEN and options.has_penalty[row])
    np.testing.assert_array_equal(after.occurrences, counts)


@any_tiling
def test_both_samplers_give_a_greedy_row_the_same_token(tile_rows):
    rng = np.random.default_rng(6)
    cases = mixed_cases(ROWS)
    for row in range(0, ROWS, 2):
        logits = awkward_logits(rng) if row % 4 else rng.integers(-50, 1, VOCAB)
        cases[row] = Case(logits, temperature=0, allowed=cases[row].allowed)
    logits, bitmasks, _, _, num_rows = arguments(cases)
    tokens = greedy(logits, bitmasks, num_rows, tile_rows=tile_rows).tolist()
    assert tokens[::2] == sample(cases, tile_rows)[::2]
    assert tokens[::4] == [expected_token(case) for case in cases[::4]]


@any_tiling
def test_scores_match_numpy(tile_rows):
    rng = np.random.default_rng(7)
    logits = (rng.normal(size=(ROWS, VOCAB)) * 4).round(1).astype(np.float32)  # With ties.
    token_ids, counts = rng.integers(VOCAB, size=ROWS, dtype="i"), rng.integers(-1, 21, ROWS, dtype="i")
    scores = jax.device_get(score(logits, token_ids, counts, tile_rows=tile_rows))
    for row in np.flatnonzero(counts >= 0):
        logprobs, count = special.log_softmax(logits[row].astype(np.float64)), counts[row]
        best = np.argsort(-logprobs, kind="stable")[:count]
        assert scores.logprobs[row] == pytest.approx(logprobs[token_ids[row]], abs=1e-5)
        assert scores.ranks[row] == 1 + (logprobs > logprobs[token_ids[row]]).sum()
        assert scores.top_token_ids[row, :count].tolist() == best.tolist()
        assert scores.top_logprobs[row, :count] == pytest.approx(logprobs[best], abs=1e-5)


def test_alternatives_may_be_listed_or_the_whole_vocabulary_and_may_stay_logits():
    logits = (np.random.default_rng(9).normal(size=(3, VOCAB)) * 4).round(1).astype(np.float32)
    listed = np.array([[7, 1002, 0], [NO_TOKEN] * 3, [NO_TOKEN] * 3], "i")
    wide = jit(functools.partial(sampling.score_tokens, max_alternatives=VOCAB, as_logits=True))
    scores = wide(logits, np.array([1, 2, 3], "i"), np.array([0, VOCAB, 30], "i"), listed, tile_rows=1)
    best = np.argsort(-logits, kind="stable")
    assert scores.logprobs.tolist() == logits[[0, 1, 2], [1, 2, 3]].tolist()
    for row, expected in enumerate([listed[0], best[1], best[2, :30]]):
        assert scores.top_token_ids[row, : len(expected)].tolist() == expected.tolist()
        assert scores.top_logprobs[row, : len(expected)].tolist() == logits[row, expected].tolist()


@pytest.mark.parametrize(("tile_rows", "keeps_offset"), [(1, False), (None, True)])
def test_processed_logits_are_those_that_were_sampled_from(tile_rows, keeps_offset):
    cases = mixed_cases(ROWS)
    process = jit(functools.partial(sampling.process_logits, keeps_offset=keeps_offset))
    processed = np.asarray(process(*arguments(cases), tile_rows=tile_rows))
    for case, row, token in zip(cases, processed, sample(cases, tile_rows), strict=True):
        expected = processed_logits(case)
        if case.temperature and not keeps_offset:
            expected -= expected.max()
        np.testing.assert_allclose(row, expected, rtol=1e-5, atol=2e-4)
        assert row[token] > -np.inf


def test_scores_of_awkward_logits_are_finite_unless_they_have_no_softmax():
    rng = np.random.default_rng(8)
    logits = np.array([awkward_logits(rng) for _ in range(ROWS)], np.float32)
    scores = score(logits, np.arange(ROWS, dtype="i"), np.full(ROWS, 20, "i"), tile_rows=1)
    np.testing.assert_array_equal(np.isfinite(scores.logprobs), has_softmax(logits))
    np.testing.assert_array_equal(np.isnan(scores.logprobs), ~has_softmax(logits))
    assert np.isfinite(scores.top_logprobs).all()
    assert all(len(set(row)) == 20 and max(row) < VOCAB for row in scores.top_token_ids.tolist())


def test_a_row_has_the_same_bits_in_any_bucket_and_company():
    cases = mixed_cases(24, vocab=49152)

    def run(batch, rows):
        inputs = arguments(batch, rows)
        tokens, _ = full(*inputs, tile_rows=1)
        outputs = jax.device_get([tokens, *score(inputs[0], tokens, np.full(rows, 20, "i"), tile_rows=1)])
        return [[output[row].tobytes() for output in outputs] for row in range(len(batch))]

    together = run(cases, 24)
    assert [run([case], 1)[0] for case in cases] == together
    assert run(cases[::-1], 64)[::-1] == together


@any_tiling
def test_no_program_sorts(tile_rows):
    logits, bitmasks, options, state, num_rows = arguments(mixed_cases(1))
    for lowered in (
        greedy.lower(logits, bitmasks, num_rows, tile_rows=tile_rows),
        full.lower(logits, bitmasks, options, state, num_rows, tile_rows=tile_rows),
        score.lower(logits, options.seq_slot, options.seq_slot, tile_rows=tile_rows),
    ):
        operations = set(re.findall(r" ([a-z-]+)\(", lowered.compile().as_text()))
        assert "reduce" in operations
        assert not operations & {"sort", "topk", "custom-call"}
