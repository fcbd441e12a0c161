import subprocess
import sys

import psutil
import pytest

from benchmarks.errors import BenchmarkError
from benchmarks.memory import Resident, read_resident
from benchmarks.startup import measure_startup, peak_less_pool
from tests.benchmarks import fake_server

MB = 10**6
VOCABULARY = range(100, 1000)


async def test_it_starts_weighs_and_stops_a_server():
    children = set(psutil.Process().children())
    report = await measure_startup([sys.executable, fake_server.__file__], VOCABULARY, 2048, pool_bytes=MB)

    for start in (report.figures["cold"], report.figures["warm"]):
        assert start["peak_bytes_less_pool"] >= start["steady_bytes_less_pool"] > MB
    assert set(psutil.Process().children()) <= children


async def test_a_cell_that_dies_is_reported():
    with pytest.raises(BenchmarkError, match="exited with status 3"):
        await measure_startup([sys.executable, "-c", "raise SystemExit(3)"], VOCABULARY, 2048, pool_bytes=MB)


def test_memory_includes_a_childs_past_peak():
    child = f"kept = b'x' * {50 * MB}; freed = b'y' * {100 * MB}; del freed; print(flush=True); input()"
    command = ["sh", "-c", '"$0" -c "$1"; true', sys.executable, child]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as parent:
        parent.stdout.readline()
        resident = read_resident(parent.pid)
        parent.communicate(b"\n")
    assert 50 * MB < resident.bytes < 100 * MB
    assert 150 * MB < resident.peak_bytes < 200 * MB


def test_pool_is_taken_only_from_a_peak_that_held_it():
    when_ready = Resident(bytes=50, peak_bytes=90)
    assert peak_less_pool(when_ready, Resident(bytes=70, peak_bytes=90), pool_bytes=20) == 90
    assert peak_less_pool(when_ready, Resident(bytes=120, peak_bytes=130), pool_bytes=20) == 110
