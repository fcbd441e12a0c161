"""Requests for the toy model, and the tokens that they must give."""

import itertools
from collections import defaultdict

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
