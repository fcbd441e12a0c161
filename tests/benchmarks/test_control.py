"""The scheduler's own benchmarks, at small sizes. Only their counts are checked."""

import subprocess
import sys

import pytest

from benchmarks.cluster import TERCET, run_cluster
from benchmarks.control import measure_control
from benchmarks.errors import BenchmarkError
from benchmarks.fronts import APART, WHOLE, Crowd, measure_fronts, tercet_in
from benchmarks.scaling import Load, measure_scaling
from tests.support.endpoints import MODEL
from tests.support.fake_cell import text_folder

VOCABULARY = range(100, 1000)


@pytest.mark.slow
async def test_a_sleeping_worker_serves_every_api():
    sleeper = (sys.executable, "-m", "benchmarks.sleeping_worker", MODEL)
    async with run_cluster((*TERCET, "scheduler", MODEL), {"worker": sleeper}) as cluster:
        report = await measure_control(cluster, [4], VOCABULARY, rounds=1, seconds=1)
    names = ["gRPC", "HTTP", "Chat", "Responses", "Messages"]
    assert [row[:2] for row in report.rows] == [[name, "4"] for name in names]
    for (result,) in report.figures.values():
        assert 0 < result["tokens_per_second"] <= 4 * 100 * result["busy_share"] * 1.001


@pytest.mark.slow
async def test_the_engine_and_its_fronts_are_priced_apart():
    sleeper, scheduler = (
        (sys.executable, "-m", "benchmarks.sleeping_worker", MODEL),
        (*TERCET, "scheduler", MODEL),
    )
    schedulers = {WHOLE: (*scheduler, "--api-server-count=1"), APART: (*scheduler, "--api-server-count=2")}
    report = await measure_fronts(
        schedulers, sleeper, Crowd(workers=1, streams=64, seconds=1), VOCABULARY, rounds=1
    )
    (whole,), (apart,) = report.figures["rounds"].values()
    assert whole["fronts_microseconds"] == 0 < apart["fronts_microseconds"]
    assert (
        report.figures["shares"][APART]
        == apart["scheduler_microseconds"] / whole["scheduler_microseconds"]
        > 0
    )


def test_a_baseline_runs_its_own_checkouts_code(tmp_path):
    with pytest.raises(BenchmarkError, match="is not a checkout"):
        tercet_in(tmp_path)
    (package := tmp_path / "cli" / "tercet_cli").mkdir(parents=True)
    (package / "__init__.py").touch()
    (package / "__main__.py").write_text("print('earlier')")
    assert subprocess.check_output(tercet_in(tmp_path), text=True) == "earlier\n"


async def test_each_size_is_scaled_alone():
    report = await measure_scaling(
        text_folder(MODEL), Load(queue=3, streams=2, context=8), VOCABULARY, rounds=1
    )
    assert [row[1:4] for row in report.rows] == [
        ["3", "2", "8"],
        ["30", "2", "8"],
        ["3", "20", "8"],
        ["3", "2", "80"],
    ]
    assert min(report.figures["bytes_per_token"].values()) > 4  # A token's id alone takes that.
