"""A real router before two cells whose workers only sleep. TERCET_TEST_ROUTER names its program."""

import dataclasses
import os
import sys

import pytest

from benchmarks.cluster import TERCET
from benchmarks.conversations import read_words
from benchmarks.errors import BenchmarkError
from benchmarks.routers import BASELINE, POLICIES, SHAPE, compare_routers
from tests.support.endpoints import MODEL
from tests.support.fake_cell import text_folder

SMALL = dataclasses.replace(SHAPE, num_turns=3, opening_tokens=512, message_tokens=16)


async def compare(router):
    cell = (*TERCET, "scheduler", MODEL), (sys.executable, "-m", "benchmarks.sleeping_worker", MODEL)
    return await compare_routers(router, POLICIES, *cell, SMALL, read_words(text_folder(MODEL)))


@pytest.mark.slow
async def test_policies_that_know_the_caches_find_every_earlier_turn():
    if not (router := os.environ.get("TERCET_TEST_ROUTER")):
        pytest.skip("TERCET_TEST_ROUTER names no program with vllm-router's flags")
    report = await compare([router])
    assert not report.failures
    assert (
        report.figures[BASELINE]["cached_share"]
        < 0.8
        < min(report.figures[each]["cached_share"] for each in POLICIES)
    )


@pytest.mark.slow
async def test_a_router_that_exits_is_reported():
    with pytest.raises(BenchmarkError, match="exit status is 3"):
        await compare([sys.executable, "-c", "raise SystemExit(3)"])
