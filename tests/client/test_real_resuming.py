"""With the real sampler, resumed tokens count as output."""

import pytest

import tercet

PENALTIES = {"frequency_penalty": 1.5, "presence_penalty": 1.0, "repetition_penalty": 1.2, "min_tokens": 8}


@pytest.mark.parametrize("options", [PENALTIES, {"structured_outputs": {"regex": "( [a-z]+){20}"}}])
def test_the_rest_has_the_same_tokens_and_logprobs(cell, options):
    options = options | {"seed": 3, "temperature": 1, "max_tokens": 12, "logprobs": 1}
    with tercet.Client(cell.grpc_address, timeout=120) as client:
        (whole,) = client.generate("no no no no", **options).choices
        for count in (1, 7):
            (rest,) = client.generate(
                "no no no no", resume_token_ids=whole.token_ids[:count], **options
            ).choices
            assert list(rest.logprobs) == whole.logprobs[count:] != []
