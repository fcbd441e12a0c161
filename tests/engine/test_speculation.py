"""Drafts change nothing in a reply. The fake worker's drafter is right about all but every fifth token."""

import json

import pytest

from tercet.v1 import inference_pb2 as pb
from tercet.v1 import worker_pb2
from tests.support.endpoints import wait_until
from tests.support.fake_cell import EOS, fake_cell
from tests.support.fake_worker import draft_limits

TEXT = '{"name": "naïve 🧪 test", "count": 1234, "tags": ["one", "two", "three"]} and then some more words'
SCHEMA = {
    "type": "object",
    "properties": {"name": {"type": "string"}, "count": {"type": "integer", "maximum": 99}},
    "required": ["name", "count"],
    "additionalProperties": False,
}
NOWHERE = ("127.0.0.1:1",)  # Fake workers draft by themselves, and dial nobody.


@pytest.fixture(scope="module")
def cells():
    with (
        fake_cell() as plain,
        fake_cell(workers=[{"draft_limits": draft_limits()}], drafter_addresses=NOWHERE) as speculating,
    ):
        plain.say(TEXT)
        speculating.say(TEXT)
        guesses = [*plain.tokenizer.encode(TEXT).ids, *[EOS] * 100]
        guesses[4::5] = [1000] * len(guesses[4::5])
        speculating.worker.drafter = lambda sequence, most: guesses[len(sequence.output) :][:most]
        yield plain, speculating


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"max_tokens": 13},
        {"stop": ['t": 12']},
        {"stop": ["two"], "include_stop_str_in_output": True, "n": 3},
        {"structured_outputs": pb.StructuredOutputs(json_object=True)},
        {"structured_outputs": pb.StructuredOutputs(json=json.dumps(SCHEMA)), "n": 2},
    ],
)
def test_a_reply_is_the_same_with_drafts(cells, options):
    plain, speculating = cells
    request = pb.GenerateRequest(
        prompts=[pb.Prompt(text="Hi")], **{"max_tokens": 60, "logprobs": 2} | options
    )
    before = speculating.status()
    assert speculating.stub.Generate(request, timeout=60).choices == plain.stub.Generate(request).choices
    speculating.wait_idle()
    accepted = speculating.metric("tercet_draft_tokens_accepted_total") - before.draft_tokens_accepted
    assert 0 < accepted < speculating.metric("tercet_draft_tokens_total") - before.draft_tokens


def test_a_worker_that_cannot_verify_does_not_join_a_cell_with_drafters():
    with fake_cell(drafter_addresses=NOWHERE, num_live=0) as cell:
        wait_until(lambda: "without --speculative" in cell.status().workers[0].detail)


def test_only_a_worker_with_a_drafter_of_its_own_gets_drafts_in_a_cell_with_no_other():
    own = draft_limits()
    own.has_own_drafter = True
    request = pb.GenerateRequest(prompts=[pb.Prompt(text="Hi")], max_tokens=12, ignore_eos=True)
    fallback = {"draft_limits": draft_limits(), "role": worker_pb2.WORKER_ROLE_PREFILL}
    with fake_cell(workers=[{"draft_limits": own}, fallback]) as cell:
        first, second = cell.workers
        first.drafter = second.drafter = lambda sequence, most: [1000] * most
        assert [each.address for each in cell.status().drafters] == [first.address]
        cell.stub.Generate(request, timeout=60)
        drafted = cell.metric("tercet_draft_tokens_total")
        assert drafted > 0

        cell.run(first.stop())
        wait_until(lambda: not cell.status().drafters)
        cell.stub.Generate(request, timeout=60)
        assert cell.metric("tercet_draft_tokens_total") == drafted
