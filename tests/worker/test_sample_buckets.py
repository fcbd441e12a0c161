"""A step pays for the rows that it samples, whatever its number of tokens."""

import dataclasses

import jax
import numpy as np
import pytest
from scipy.special import log_softmax

from tercet_common.parallelism import Parallelism
from tercet_runtime.platforms import select_platform
from tercet_worker.heads.sample.buckets import logits_buckets, smaller_buckets
from tercet_worker.replica import Replica
from tercet_worker.sizing import largest_capacity
from tests.runtime.accelerators import tpu
from tests.support.haste import unoptimized
from tests.support.step_client import StepClient
from tests.support.toy_model import (
    ToyPlatform,
    reference_logits,
    toy_model,
    toy_model_with_hidden_states,
    toy_settings,
)
from tests.worker.cases import OPTIONS, PROMPT, expected_output, sequence_with, tokens_of
from tests.worker.conftest import serving


def replica_of(model, num_ranks):
    """Its steps have 2, 4 or 24 tokens, and up to three sequences on each rank."""
    platform = unoptimized(ToyPlatform()).across(jax.devices()[:num_ranks], Parallelism(dp_ranks=num_ranks))
    platform.token_buckets = lambda _: (2, 4, 24)
    weights = {name: platform.meshes.place(np.asarray(each)) for name, each in model.weights.items()}
    model = dataclasses.replace(model, weights=weights)
    return Replica(
        model, platform, toy_settings(max_num_seqs=3), weights_fingerprint="w", tokenizer_fingerprint="t"
    )


@pytest.mark.slow_after(1)
@pytest.mark.parametrize(
    ("make_model", "num_ranks"), [(toy_model, 1), (toy_model, 2), (toy_model_with_hidden_states, 2)]
)
async def test_a_large_step_samples_in_the_smallest_bucket_that_holds_its_rows(
    make_model, num_ranks, monkeypatch
):
    replica, computed = replica_of(make_model(), num_ranks), []
    run = replica._device.run_on_weights
    monkeypatch.setattr(
        replica._device, "run_on_weights", lambda *given: computed.append(run(*given)) or computed[-1]
    )
    async with serving(replica) as worker:
        client, removed = await StepClient.connect(worker.channel), []
        for count, rows in [(1, 2), (2, 2), (3, 3)]:
            prompts = {10 * count + index: PROMPT[index : index + 7] for index in range(count)}
            added = [
                sequence_with(key, prompt, OPTIONS[1], prompt_logprobs=0, data_rank=num_ranks - 1)
                for key, prompt in prompts.items()
            ]
            result = await client.step(dict.fromkeys(prompts, 7), added=added, removed=removed)
            assert len(computed[-1]) == num_ranks * rows
            tokens, removed = tokens_of([result, *await client.decode(list(prompts), 1)]), list(prompts)
            for (key, prompt), scored in zip(prompts.items(), result.prompt_logprobs, strict=True):
                assert tokens[key] == expected_output(prompt, 2, OPTIONS[1])
                expected = log_softmax(reference_logits(prompt), axis=1)[np.arange(6), prompt[1:]]
                np.testing.assert_allclose(scored.logprobs, expected, atol=1e-4)


def test_a_tpu_compiles_the_lm_head_once_for_each_number_of_rows():
    capacity = largest_capacity(toy_model(), tpu(), toy_settings())
    assert logits_buckets(capacity, 2048) == smaller_buckets(capacity, 512) == [16, 32, 64, 128, 256]
    assert (logits_buckets(capacity, 32), smaller_buckets(capacity, 32)) == ([16, 32], [16])


def test_the_cpu_where_padding_is_free_never_moves_rows():
    capacity = largest_capacity(toy_model(), select_platform(), toy_settings())
    for tokens in capacity.token_buckets:
        assert (logits_buckets(capacity, tokens), smaller_buckets(capacity, tokens)) == ([tokens], [])
