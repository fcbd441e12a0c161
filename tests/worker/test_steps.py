"""What steps compute, over real gRPC, against the toy model run with no cache."""

import asyncio

import jax
import numpy as np
import pytest
from scipy import special

from tests.support.step_client import new_sequence
from tests.support.toy_model import VOCAB_SIZE, reference_logits
from tests.worker.cases import OPTIONS, PROMPT, expected_output, sequence_with, tokens_of


@pytest.mark.parametrize("options", OPTIONS)
async def test_decoding_feeds_itself_with_two_steps_in_flight(client, options):
    first = await client.step({1: len(PROMPT)}, added=[sequence_with(1, PROMPT, options)])
    assert tokens_of([first, *await client.decode([1], 30)])[1] == expected_output(PROMPT, 31, options)


@pytest.mark.parametrize("options", OPTIONS)
async def test_a_sequence_added_again_goes_on_as_if_undisturbed(client, options):
    expected = expected_output(PROMPT, 20, options)
    await client.send({1: len(PROMPT)}, added=[sequence_with(1, PROMPT, options)])
    again = sequence_with(1, PROMPT + expected[:3], options, epoch=1, num_prompt_tokens=len(PROMPT))
    await client.send({1: len(PROMPT) + 3}, removed=[1], added=[again])
    before, after = await client.result(), await client.result()
    assert (before.epochs, after.epochs) == ([0], [1])
    assert tokens_of([after, *await client.decode([1], 16)])[1] == expected[3:]


async def test_random_traffic_gives_each_sequence_its_own_tokens(client):
    """Chunks, mixed steps, and slots and blocks that are reused while their last step is in flight."""
    rng = np.random.default_rng(0)
    requests, uncomputed, results = {}, {}, []
    for step in range(400):
        removed = [key for key in uncomputed if rng.random() < 0.1 or len(client.blocks[key]) > 14]
        uncomputed = {key: count for key, count in uncomputed.items() if key not in removed}
        added = []
        if not uncomputed or (len(uncomputed) < client.info.max_num_seqs and rng.random() < 0.6):
            requests[step] = (
                rng.integers(VOCAB_SIZE, size=rng.integers(1, 20)).tolist(),
                rng.choice(OPTIONS),
            )
            added.append(sequence_with(step, *requests[step]))
            uncomputed[step] = len(requests[step][0])
        chosen = rng.permutation(list(uncomputed))[: rng.integers(1, 6)].tolist()
        rows = {key: min(uncomputed[key], int(rng.integers(1, 7))) for key in chosen}
        uncomputed |= {key: max(uncomputed[key] - count, 1) for key, count in rows.items()}
        await client.send(rows, added=added, removed=removed)
        if step:
            results.append(await client.result())

    outputs = tokens_of(results)
    assert sum(map(len, outputs.values())) > 400
    for key, tokens in outputs.items():
        assert tokens == expected_output(requests[key][0], len(tokens), requests[key][1])
    assert [result.step_id for result in results] == list(range(1, 400))
    assert results[-1].compilations == client.info.compilations > 0


async def test_the_compilation_count_is_real(client):
    jax.jit(lambda x: x + 1)(np.int32(1))
    result = await client.step({1: 1}, added=[new_sequence(1, [1])])
    assert result.compilations == client.info.compilations + 1


async def test_a_prefix_is_read_from_a_step_still_in_flight(client):
    await client.send({1: len(PROMPT)}, added=[new_sequence(1, PROMPT)])
    prompt = [*PROMPT[:8], 100]
    # Wrong tokens in the prefix show that it is not computed again.
    shared = new_sequence(2, [0] * 8 + [100], num_computed_tokens=8)
    await client.send({2: 1}, added=[shared], prefixes={2: client.blocks[1][:2]})
    results = [await client.result(), await client.result(), *await client.decode([2], 5)]
    assert tokens_of(results)[2] == expected_output(prompt, 6, OPTIONS[0])


async def test_logprobs_are_the_models_own(client):
    added = [
        new_sequence(1, [1]),
        sequence_with(2, PROMPT, OPTIONS[4], logprobs=3),
        new_sequence(3, [2], logprobs=0),
    ]
    result = await client.step({1: 1, 2: len(PROMPT), 3: 1}, added=added)
    with_top, without_top = result.logprobs
    logprobs, token = special.log_softmax(reference_logits(PROMPT)[-1]), result.token_ids[1]
    assert (with_top.sequence_id, with_top.first_position) == (2, len(PROMPT))
    assert with_top.logprobs == pytest.approx([logprobs[token]], abs=1e-3)
    assert with_top.ranks == [1 + (logprobs > logprobs[token]).sum()]
    assert with_top.top_token_ids == np.argsort(-logprobs)[:3].tolist()
    assert with_top.top_logprobs == pytest.approx(np.sort(logprobs)[:-4:-1], abs=1e-3)
    assert (without_top.sequence_id, without_top.ranks, without_top.top_token_ids) == (3, [1], [])


@pytest.mark.parametrize("chunks", [[12], [1, 8, 3], [10, 1, 1]])
async def test_prompt_logprobs_cover_the_prompt_and_not_the_output(client, chunks):
    await client.step({2: 1}, added=[new_sequence(2, [1])])
    added = [new_sequence(1, [*PROMPT, 1, 2], num_prompt_tokens=len(PROMPT), prompt_logprobs=2)]
    logprobs, top_token_ids = [], []
    for chunk in chunks:
        for entry in (await client.step({1: chunk, 2: 1}, added=added)).prompt_logprobs:
            assert (entry.sequence_id, entry.first_position) == (1, len(logprobs) + 1)
            logprobs += entry.logprobs
            top_token_ids += entry.top_token_ids
        added = []
    expected = special.log_softmax(reference_logits(PROMPT[:-1]), axis=-1)
    assert logprobs == pytest.approx(expected[np.arange(len(expected)), PROMPT[1:]], abs=1e-3)
    assert top_token_ids == np.argsort(-expected)[:, :2].ravel().tolist()


@pytest.mark.parametrize("options", OPTIONS[:2])
async def test_each_row_has_its_own_mask(client, options):
    added = [new_sequence(1, PROMPT), *(sequence_with(key, PROMPT[:3], options) for key in (2, 3, 4))]
    step_id = await client.send({1: 2, 2: 3, 3: 3, 4: 3}, added=added, awaits_masks=True)
    await client.send_masks(step_id, {4: [202], 1: [1], 2: [33]})
    assert tokens_of([await client.result()]) == {
        2: [33],
        3: expected_output(PROMPT[:3], 1, options),
        4: [202],
    }


async def test_a_result_goes_out_while_the_next_step_awaits_masks(client):
    await client.send({1: len(PROMPT)}, added=[new_sequence(1, PROMPT)], awaits_masks=True)
    await client.send({1: 1}, awaits_masks=True)
    await client.send_masks(1, {1: [50]})
    assert (await asyncio.wait_for(client.result(), 30)).token_ids == [50]
    await client.send({1: 1})
    await client.send_masks(2, {1: [60]})
    results = [await client.result(), await client.result()]
    assert tokens_of(results)[1] == [60, *expected_output([*PROMPT, 50, 60], 1, OPTIONS[0])]
