"""The short forms of `python -m benchmarks chaos` and `soak`, with real processes and the toy model."""

import pytest

from benchmarks.chaos import CHECKED, LAP, Load, run_chaos
from benchmarks.front_faults import SCHEDULER_FLAGS
from benchmarks.replies import RequestShape
from benchmarks.resuming_client import RESENT, RESUMED
from benchmarks.soak import MAX_QUEUED_SEQUENCES, Schedule, run_soak
from benchmarks.soak_clients import ANSWERED, OVERLOADED
from benchmarks.tier_faults import tier_flags
from tercet_worker.kv_tiers.block_format import PAGE_BYTES
from tests.support.toy_cluster import toy_cluster
from tests.support.toy_model import BLOCK_SIZE

pytestmark = pytest.mark.slow

SHAPE = RequestShape(prompt_lengths=range(70, 200), output_tokens=40, logprobs=False)
VOCABULARY = range(1000, 2000)
TOKEN_BYTES = PAGE_BYTES // BLOCK_SIZE  # A block takes a whole page in a tier.


async def test_faults_of_each_process_and_the_disk_and_then_overload_change_no_reply_and_leak_nothing(
    tmp_path,
):
    flags = [
        *SCHEDULER_FLAGS,
        "--heartbeat-timeout=2",
        "--front-timeout=3",
        "--transfer-timeout=1",
        f"--max-queued-sequences={MAX_QUEUED_SEQUENCES}",
        "--disable-log-requests",
    ]
    async with toy_cluster(
        *flags, of_worker=lambda role: tier_flags(tmp_path / role, TOKEN_BYTES)
    ) as cluster:
        report = await run_chaos(cluster, tmp_path, Load(SHAPE, freeze_seconds=3), LAP, VOCABULARY, seed=0)
        assert not report.failures
        assert report.figures[CHECKED] >= LAP

        # Capacity is measured for one second, in which another test may take most of the processors.
        schedule = Schedule(seconds=6, fault_seconds=4, warm_up_seconds=2, load=8)
        report = await run_soak(cluster, tmp_path, SHAPE, schedule, VOCABULARY, seed=0)
        # It is too short to warm a process up, or to be sure of a restore from each tier.
        outcomes = report.figures["outcomes"]
        assert outcomes[ANSWERED] and outcomes[OVERLOADED] and outcomes[RESUMED] + outcomes[RESENT]
        assert outcomes["Fronts replaced"] == outcomes["Workers restarted"] == 1
        assert outcomes["Hand-overs"]
        assert report.figures["growth"].keys() >= {*cluster.members, "front 1", "front 2"}
