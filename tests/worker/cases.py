"""Requests for the toy model, and the tokens that they must give."""

import itertools
from collections import defaultdict

import numpy as np
import pytest

from tests.support.sampling_reference import Case, expected_token
from tests.support.step_client import new_sequence
from tests.support.toy_model import VOCAB_SIZE, reference_logits

PROMPT = [5, 9, 202, 14, 3, 77, 120, 9, 41, 8]
OPTIONS = [
    {"temperature": 0},
    {"temperature": 0.8, "top_p": 0.9, "seed": 2**64 - 1, "choice": 3},
    {"temperature": 1.5, "top_k": 20, "min_p": 0.05, "seed": 2**40},
    {"temperature": 0, "frequency_penalty": -1.5, "repetition_penalty": 1.5},
    {"temperature": 1, "presence_penalty": 2, "bias": {9: 9, 7: 12, 8: -3}},
    {"temperature": 0, "bias": {1: 100}, "min_tokens": 4, "stop_token_ids": [1, 2]},
]


def expected_output(prompt, count, options):
    output = []
    for _ in range(count):
        output.append(expected_token(Case(reference_logits(prompt + output)[-1], prompt, output, **options)))
    return output


def sequence_with(sequence_id, token_ids, options, **fields):
    sampling = dict(options)
    bias = sampling.pop("bias", {})
    return new_sequence(
        sequence_id, token_ids, bias_token_ids=bias.keys(), bias_values=bias.values(), **sampling, **fields
    )


def tokens_of(results):
    tokens = defaultdict(list)
    for result in results:
        token_ids = iter(result.token_ids)
        for sequence_id, count in zip(result.sequence_ids, result.num_sampled, strict=True):
            if count:
                tokens[sequence_id] += itertools.islice(token_ids, count)
    return tokens


def following(token_ids, num_right=None):
    """A drafter's script that copies `token_ids`, but for one wrong draft after `num_right` right ones."""

    def script(told, most):
        drafts = token_ids[len(told.token_ids) :][:most]
        return [(draft + (place == num_right)) % VOCAB_SIZE for place, draft in enumerate(drafts)]

    return script


async def prefill(client, new):
    """Computes a new sequence in as many steps as it takes, and gives its first token."""
    added, most = [new], client.info.max_num_batched_tokens
    for start in range(0, len(new.token_ids), most):
        result = await client.step({new.sequence_id: min(most, len(new.token_ids) - start)}, added=added)
        added = []
    return result.token_ids[0]


async def hand_over(source, target, sequence_id, peer="peer"):
    """Gives the Pulled, and the target's blocks."""
    offered = await source.offer(sequence_id, peer=peer)
    block_ids = target.take_blocks(len(source.blocks[sequence_id]))
    pulled = await target.pull(offered, block_ids)
    assert not offered.error + pulled.error
    await source.end(offered)
    return pulled, block_ids


async def assert_continues(client, sequence_id, prompt, block_ids):
    """The blocks hold the prompt."""
    new = new_sequence(sequence_id, [*prompt, 1], num_computed_tokens=len(prompt), logprobs=0)
    result = await client.step({sequence_id: 1}, added=[new], prefixes={sequence_id: block_ids})
    logits = reference_logits([*prompt, 1])[-1]
    assert result.token_ids == [logits.argmax()]
    assert result.logprobs[0].logprobs == pytest.approx(
        [logits.max() - np.logaddexp.reduce(logits)], abs=1e-4
    )
