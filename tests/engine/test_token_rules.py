"""Masks from a request's rules give the same tokens however the cell runs it."""

import pytest

from tercet.v1 import inference_pb2 as pb
from tercet.v1 import worker_pb2
from tests.support.endpoints import wait_until
from tests.support.fake_cell import fake_cell
from tests.support.fake_worker import draft_limits

START = 1000  # The fake worker counts up from here, and skips to the next token that a mask allows.
BUDGET = 20


def request(cell, **fields):
    opener = cell.tokenizer.encode("<think>").ids
    return pb.GenerateRequest(
        prompts=[{"token_ids": {"ids": [*[7] * 70, *opener, START]}}],
        allowed_token_ids={"ids": [each for each in range(3000) if each % 7]},
        bad_words=[cell.tokenizer.decode([1004, 1005]), cell.tokenizer.decode([1010])],
        thinking_token_budget=BUDGET,
        temperature=0,
        min_tokens=30,
        max_tokens=40,
        **fields,
    )


def cell_with(**options):
    return fake_cell(reasoning_parser="qwen3", **options)


@pytest.fixture(scope="module")
def expected():
    with cell_with(workers=[{"burst_limits": {"max_rows": 4, "max_tokens": 8}}]) as cell:
        token_ids = cell.stub.Generate(request(cell)).choices[0].token_ids[:]
        assert not any(plan.burst_tokens for plan in cell.worker.plans)
        thought, closer = token_ids[: BUDGET - 1], cell.tokenizer.encode("</think>").ids
        assert (
            thought == [each for each in range(START + 1, 2000) if each % 7 and each not in (1005, 1010)][:19]
        )
        assert token_ids[len(thought) :][: len(closer)] == closer
        for count in (3, BUDGET):  # Within a bad word, and within the closer.
            rest = cell.stub.Generate(request(cell, resume_token_ids=token_ids[:count]))
            assert rest.choices[0].token_ids == token_ids[count:]
        return token_ids


def test_drafts_that_keep_the_rules_or_break_them(expected):
    with cell_with(workers=[{"draft_limits": draft_limits()}], drafter_addresses=["127.0.0.1:1"]) as cell:
        for drafter in (
            lambda sequence, most: [*expected, *expected][len(sequence.output) :][:most],
            lambda sequence, most: [sequence.token_ids[-1] + 1 + ahead for ahead in range(most)],
        ):
            cell.worker.drafter, before = drafter, cell.status().draft_tokens_accepted
            assert cell.stub.Generate(request(cell)).choices[0].token_ids == expected
            assert cell.status().draft_tokens_accepted > before + 10


@pytest.mark.slow
def test_preemption(expected):
    with cell_with(workers=[{"block_pools": [{"num_blocks": 11}]}]) as cell:
        reply = cell.stub.Generate(request(cell, n=4))
    assert reply.timing.preemptions
    assert [choice.token_ids for choice in reply.choices] == [expected] * 4


@pytest.mark.slow
def test_a_hand_over_and_then_the_loss_of_the_worker(expected):
    roles = worker_pb2.WORKER_ROLE_PREFILL, worker_pb2.WORKER_ROLE_DECODE
    with cell_with(workers=[{"role": role} for role in roles]) as cell:
        decoder = cell.workers[1]
        count_up = decoder.script

        def pause_within_the_closer(sequence):
            decoder.paused |= len(sequence.output) == BUDGET - 1
            return count_up(sequence)

        decoder.script = pause_within_the_closer
        reply = cell.stub.Generate.future(request(cell))
        wait_until(lambda: decoder.paused)
        cell.run(decoder.stop())
        assert reply.result().choices[0].token_ids == expected
        assert len(reply.result().timing.workers) > 1
