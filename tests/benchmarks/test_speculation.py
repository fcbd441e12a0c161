"""The benchmark against real schedulers, whose fake workers count up."""

import json

import pytest

from benchmarks.commands import main
from benchmarks.errors import BenchmarkError
from benchmarks.speculation import compare_speculation
from benchmarks.texts import TEXT_WORKLOADS, TextWorkload
from tests.support.fake_cell import fake_cell
from tests.support.fake_worker import draft_limits

SHORT = TextWorkload("short", streams=1, prompts=("Hello",), max_tokens=8)


def counting(sequence):
    return 1000 + len(sequence.output)


def one_right_and_one_wrong(sequence, most):
    return [counting(sequence), 17][:most]


@pytest.fixture(scope="module")
def cells():
    drafting = {"workers": [{"draft_limits": draft_limits(per_row=2)}], "drafter_addresses": ("unused:1",)}
    with fake_cell() as plain, fake_cell(**drafting) as speculating:
        speculating.worker.drafter = one_right_and_one_wrong
        yield plain, speculating


@pytest.fixture(autouse=True)
def same_answers(cells):
    for cell in cells:
        cell.worker.script, cell.worker.tamper = counting, None


def test_it_reports_what_the_metrics_say_and_meets_no_cached_prefix(cells, tmp_path, capsys):
    plain, speculating = cells
    servers = [f"plain={plain.http_url}", f"fake={speculating.http_url}"]
    main(["speculation", *servers, "--workloads", "copy", "--json", str(tmp_path / "figures.json")])

    figures = json.loads((tmp_path / "figures.json").read_text())["workloads"]["copy"]
    assert [figures["plain"][key] for key in ("ratio_to_plain", "acceptance", "tokens_per_step")] == [
        1,
        None,
        1,
    ]
    assert 0.5 <= figures["fake"]["acceptance"] < 1
    assert 1.9 < figures["fake"]["tokens_per_step"] <= 2
    assert len(figures["fake"]["tokens_per_second"]["rounds"]) == 3
    assert f"{figures['fake']['ratio_to_plain']:.2f}×" in capsys.readouterr().out
    assert [cell.metric("tercet_cached_tokens_total") for cell in cells] == [0, 0]


async def test_one_different_token_fails_the_run(cells):
    plain, speculating = cells
    plain.worker.script = lambda sequence: counting(sequence) + (len(sequence.output) == 7)
    with pytest.raises(BenchmarkError, match="fake and plain gave different tokens for 'Hello'"):
        await compare_speculation({"plain": plain.http_url, "fake": speculating.http_url}, [SHORT], 3)


async def test_the_first_server_must_be_plain(cells):
    with pytest.raises(BenchmarkError, match="must be the plain one"):
        await compare_speculation({"fake": cells[1].http_url}, [SHORT], 3)


async def test_a_compilation_fails_the_run(cells):
    plain, _ = cells
    plain.worker.tamper = lambda result: setattr(result, "compilations", 99)
    with pytest.raises(BenchmarkError, match="moved from 7 to 99"):
        await compare_speculation({"plain": plain.http_url}, [SHORT], 3)


def test_every_stream_has_a_prompt_of_its_own():
    for workload in TEXT_WORKLOADS.values():
        assert len(set(workload.prompts)) == len(workload.prompts) >= workload.streams
