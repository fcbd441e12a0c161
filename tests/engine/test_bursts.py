"""Bursts change nothing in a reply, and a request that needs the host for each token gets none."""

import pytest

from tercet.v1 import inference_pb2 as pb
from tests.engine.test_speculation import TEXT
from tests.support.fake_cell import fake_cell
from tests.support.fake_worker import bursting


@pytest.fixture(scope="module")
def cells():
    with fake_cell() as plain, fake_cell(workers=[bursting()]) as other:
        plain.say(TEXT)
        other.say(TEXT)
        yield plain, other


@pytest.mark.parametrize(
    ("options", "has_bursts"),
    [
        ({}, True),
        ({"max_tokens": 13, "prompt_logprobs": 1}, True),
        ({"stop": ['t": 12']}, True),
        ({"stop": ["two"], "include_stop_str_in_output": True, "n": 3}, True),
        ({"logprobs": 0}, False),
        ({"structured_outputs": pb.StructuredOutputs(json_object=True)}, False),
    ],
)
def test_a_reply_is_the_same_from_a_worker_that_runs_them(cells, options, has_bursts):
    plain, other = cells
    request = pb.GenerateRequest(prompts=[pb.Prompt(text="Hi")], **{"max_tokens": 60} | options)
    other.worker.plans.clear()
    assert other.stub.Generate(request, timeout=60).choices == plain.stub.Generate(request).choices
    other.wait_idle()
    assert any(plan.burst_tokens for plan in other.worker.plans) == has_bursts
