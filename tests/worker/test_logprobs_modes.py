"""--logprobs-mode, --max-logprobs and logprob_token_ids, on the toy model."""

import numpy as np
import pytest
from scipy.special import log_softmax

from tests.support.sampling_reference import Case, processed_logits
from tests.support.step_client import StepClient
from tests.support.toy_model import (
    VOCAB_SIZE,
    reference_logits,
    toy_model_with_hidden_states,
    toy_replica,
    toy_settings,
)
from tests.worker.cases import OPTIONS, PROMPT, expected_output, following, sequence_with, tokens_of
from tests.worker.conftest import serving
from tests.worker.test_draft_verification import logprobs_of


@pytest.fixture(scope="module")
def processing():
    settings = toy_settings(
        speculative="eagle3",
        num_speculative_tokens=4,
        draft_timeout_ms=1500,
        max_num_seqs=2,
        max_num_batched_tokens=16,
        logprobs_mode="processed_logprobs",
        max_logprobs=-1,
    )
    return toy_replica(settings, toy_model_with_hidden_states())


async def test_processed_logprobs_are_the_sampled_distribution_with_drafts_or_without(processing, drafter):
    async with serving(processing) as worker:
        client = await StepClient.connect(worker.channel, [drafter.address])
        assert (client.info.logprobs_mode, client.info.max_logprobs) == ("processed_logprobs", VOCAB_SIZE)
        await client.wait_for_drafter()

        async def run(key, options, num_steps, **changes):
            added = [sequence_with(key, PROMPT, options, drafter=0, logprobs=VOCAB_SIZE, prompt_logprobs=0)]
            first = await client.step({key: len(PROMPT)}, added=added, removed=list(client.blocks))
            return [first, *await client.decode([key], num_steps, **changes)]

        raw = log_softmax(reference_logits(PROMPT), axis=-1)[range(len(PROMPT) - 1), PROMPT[1:]]
        for options in OPTIONS:
            output = expected_output(PROMPT, 12, options)
            drafter.script = following(PROMPT + output, 2)
            plain, drafted = await run(1, options, 6), await run(2, options, 2, max_drafts={2: 3})
            assert tokens_of(plain)[1] == tokens_of(drafted)[2] == output[:7]
            assert logprobs_of(drafted) == logprobs_of(plain)
            assert plain[0].prompt_logprobs[0].logprobs == pytest.approx(raw, abs=1e-4)
            for count, result in enumerate(plain):
                case = Case(reference_logits(PROMPT + output[:count])[-1], PROMPT, output[:count], **options)
                expected, (entry,) = log_softmax(processed_logits(case)), result.logprobs
                assert sorted(entry.top_token_ids) == list(range(VOCAB_SIZE))
                assert entry.logprobs == pytest.approx([expected[output[count]]], abs=1e-4)
                np.testing.assert_allclose(entry.top_logprobs, expected[entry.top_token_ids], atol=2e-4)


async def test_a_mask_is_part_of_the_processed_distribution(processing):
    async with serving(processing) as worker:
        client = await StepClient.connect(worker.channel)
        added = [sequence_with(1, PROMPT, {"temperature": 2}, logprobs=3, logprob_token_ids=[8, 4, 3])]
        await client.send_masks(
            await client.send({1: len(PROMPT)}, added=added, awaits_masks=True), {1: [3, 8]}
        )
        (entry,) = (await client.result()).logprobs
    of_8, of_3 = log_softmax(reference_logits(PROMPT)[-1, [8, 3]] / 2)
    assert entry.top_logprobs == pytest.approx([of_8, -np.inf, of_3], abs=1e-4)


async def test_listed_tokens_are_one_rows_alternatives_and_not_anothers(client):
    listed = list(range(VOCAB_SIZE - 1, VOCAB_SIZE - 31, -1))  # More than --max-logprobs.
    added = [
        sequence_with(1, PROMPT[:5], {}, logprobs=2),
        sequence_with(2, PROMPT[:5], {}, logprobs=len(listed), logprob_token_ids=listed),
    ]
    likeliest, own = (await client.step({1: 5, 2: 5}, added=added)).logprobs
    expected = log_softmax(reference_logits(PROMPT[:5])[-1])
    assert likeliest.top_token_ids == np.argsort(-expected)[:2].tolist()
    assert own.top_token_ids == listed
    assert own.top_logprobs == pytest.approx(expected[listed], abs=1e-4)
