"""The benchmark against real schedulers with fake workers."""

import pytest

from benchmarks.disaggregation import Traffic, compare_disaggregation
from benchmarks.errors import BenchmarkError
from tests.core.harness import DECODE, PREFILL
from tests.support.fake_cell import fake_cell
from tests.support.fake_worker import bursting

TRAFFIC = Traffic(
    streams=2, stream_output_tokens=100, arrivals=2, arrival_seconds=0.005, arrival_prompt_tokens=100
)
VOCABULARY = range(1000, 2000)


@pytest.fixture(scope="module")
def cells():
    with (
        fake_cell(workers=[{"role": PREFILL}, {"role": DECODE} | bursting()]) as pair,
        fake_cell(workers=[bursting()] * 2) as mixed,
    ):
        for worker in pair.workers + mixed.workers:
            worker.step_seconds = 0.001
        yield pair, mixed


async def test_both_cells_get_the_same_traffic_and_only_long_prompts_are_handed_over(cells):
    pair, mixed = cells
    report = await compare_disaggregation(pair.http_url, mixed.http_url, TRAFFIC, VOCABULARY, rounds=3)
    assert [len(report.figures[name]) for name in ("pair", "mixed")] == [3, 3]
    assert pair.metric("tercet_handovers_total") == 1 + 3 * 2 + 3
    assert [cell.metric("tercet_prompt_tokens_total") for cell in cells] == [1192, 892]


async def test_a_cell_that_hands_nothing_over_is_no_pair(cells):
    _, mixed = cells
    with pytest.raises(BenchmarkError, match="did not hand a long prompt over"):
        await compare_disaggregation(mixed.http_url, mixed.http_url, TRAFFIC, VOCABULARY, rounds=1)
