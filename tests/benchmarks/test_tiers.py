"""The benchmark's conversations and sums, against real schedulers with fake workers."""

import itertools

from benchmarks import tiers
from benchmarks.conversations import ConversationShape, read_words
from benchmarks.server import connect
from benchmarks.workloads import Workload
from tests.support.endpoints import MODEL
from tests.support.fake_cell import fake_cell, text_folder

SHAPE = ConversationShape(
    num_conversations=2, num_turns=3, opening_tokens=60, message_tokens=8, reply_tokens=4
)


async def test_both_cells_get_the_same_growing_prompts_and_a_changed_logprob_fails_the_run(monkeypatch):
    monkeypatch.setattr(tiers, "_SETTLE_SECONDS", 0)
    restarts, words = [], read_words(text_folder(MODEL))
    with fake_cell(enable_prefix_caching=False) as plain, fake_cell() as caching:

        async def restart():
            restarts.append(caching.metric("tercet_generation_tokens_total"))

        for cell in (plain, caching):
            cell.say(" one two three four")
        async with connect(plain.http_url) as first, connect(caching.http_url) as second:
            clocks = itertools.count().__next__, itertools.count(step=1.5).__next__
            cells = list(map(tiers.Cell, ("plain", "caching"), (first, second), clocks))
            turns = await tiers.converse(cells, SHAPE, words, restart)
            costs = {"tiny": await tiers.price(cells, Workload("tiny", 2, 8, 2), range(1000, 2000), rounds=3)}

    assert restarts == [2 * 2 * 4]
    assert [[each[0].prompt_tokens for each in own] for own in turns] == [[68, 80, 92]] * 2
    report = tiers.summarize(SHAPE, turns, costs)
    assert (report.failures, report.figures["same_replies"]) == ([], 6)
    assert report.figures["disk"]["cached_shares"] == [0, 80 / 92]
    assert report.rows[-1] == ["No reuse, tiny: processor time", "", "", "+50.0% ± 0.0%"]

    turns[1][2][0] = turns[1][2][0]._replace(logprobs=(-1e-9,) * 4)
    assert tiers.summarize(SHAPE, turns, costs).failures
