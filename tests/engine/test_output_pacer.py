"""Tokens that wait for their turn: in what order they are served, and that waiting changes no reply."""

import asyncio

import pytest

from tercet.v1 import worker_pb2
from tercet_scheduler.engine.interface import EngineRequest, Failure, TokenOutput
from tercet_scheduler.engine.output_pacer import OutputPacer
from tercet_scheduler.engine.prompt_inputs import PromptInputs
from tercet_scheduler.engine.request_tracker import RequestTracker
from tercet_scheduler.errors import Reason, RequestError
from tests.core.harness import Harness
from tests.engine.requests import request
from tests.support.fake_cell import fake_cell


async def test_a_few_streams_wait_for_no_timer():
    served = []
    pacer = OutputPacer(served.append)
    for _ in range(2):
        pacer.add(range(16))
        await asyncio.sleep(0)
    assert served == [*range(16)] * 2


async def test_many_streams_take_turns_and_keep_their_order_from_step_to_step():
    served = asyncio.Queue()
    pacer = OutputPacer(served.put_nowait)
    pacer.add(range(100))
    await asyncio.sleep(0)
    assert served.qsize() == 16
    pacer.add(range(99, -1, -1))
    assert [await served.get() for _ in range(116)] == [*range(100), *range(16)]


@pytest.mark.parametrize(
    ("max_tokens", "expected"), [(4, [[2], [3, 4, 5]]), (9, [[2], [3, 4, 5], "it was stopped"])]
)
async def test_a_first_token_does_not_wait_and_an_ending_or_a_failure_brings_all_before_it(
    max_tokens, expected
):
    core, heard = Harness(), []
    tracker = RequestTracker(core.cell, worker_wait_seconds=0, on_empty=lambda: None)

    def hear(output):
        if isinstance(output, TokenOutput | Failure):
            heard.append(output.error.message if isinstance(output, Failure) else output.token_ids)

    tracker.send = hear
    sampling = worker_pb2.SamplingParams()
    tracker.add(
        EngineRequest(request_id=7, prompt_token_ids=[1], max_tokens=max_tokens, sampling=sampling),
        PromptInputs(),
        None,
        None,
    )
    for _ in range(4):
        core.plan()
        tracker.advance(core.answer(), {}, {})
    tracker.fail_all(RequestError(Reason.UNAVAILABLE, "it was stopped"))
    await asyncio.sleep(0)
    assert heard == expected


def test_a_choice_among_many_has_the_text_stop_and_logprobs_that_it_has_alone():
    with fake_cell() as cell:
        cell.say("One naïve 🧪 test, and then 한국어 and some more words that nobody will read")
        for options in ({}, {"stop": ["국어 a"]}):
            (alone,) = cell.stub.Generate(request(logprobs=1, **options)).choices
            for choice in cell.stub.Generate(request(n=60, logprobs=1, **options)).choices:
                choice.index = 0
                assert choice == alone
        cell.wait_idle()
