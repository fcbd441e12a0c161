"""The scheduler with a prefill and a decode worker, and with workers that fail: fakes, over real gRPC."""

import grpc
import pytest

from tercet.v1 import inference_pb2 as pb
from tests.core.harness import DECODE, PREFILL
from tests.engine.requests import open_stream, request, tokens
from tests.support.endpoints import wait_until
from tests.support.fake_cell import fake_cell
from tests.support.fake_tiers import BLOCK_BYTES

PAIR = [{"role": PREFILL}, {"role": DECODE}]
LONG = {"length": 100, "max_tokens": 20}


def computed(cell):
    return {worker.role: worker.tokens_computed for worker in cell.status().workers}


def busy_and_spare(cell):
    return sorted(cell.workers, key=lambda worker: not worker.plans)


def test_a_pair_gives_one_workers_reply_and_counts_what_moved():
    options = {
        "logprobs": 2,
        "prompt_logprobs": 1,
        "structured_outputs": pb.StructuredOutputs(regex="[a-f]+"),
    }
    with fake_cell() as cell:
        expected = cell.stub.Generate(request(**LONG, **options)).choices
    with fake_cell(workers=PAIR) as cell:
        assert cell.stub.Generate(request(**LONG, **options)).choices == expected
        cell.wait_idle()
        assert computed(cell) == {"prefill": 100, "decode": len(expected[0].token_ids) - 1}
        assert cell.metric("tercet_kv_transfer_bytes_total") == 7 * BLOCK_BYTES
        assert cell.metric("tercet_kv_transfer_seconds_total") > 0
        assert cell.metric("tercet_handovers_total") == 1


@pytest.mark.parametrize("pull_error", ["refused", None])
def test_a_pull_that_fails_or_is_never_answered_is_recomputed(pull_error):
    with fake_cell(workers=PAIR, transfer_timeout=0.05) as cell:
        cell.workers[1].pull_error = pull_error
        assert tokens([cell.stub.Generate(request(**LONG))]) == list(range(200, 220))
        cell.wait_idle()
        assert computed(cell) == {"prefill": 100, "decode": 119}
        assert cell.metric("tercet_kv_transfer_failures_total") == 1


def test_the_first_token_does_not_wait_for_the_pull_and_cancelling_frees_both_sides():
    with fake_cell(workers=PAIR, transfer_timeout=1) as cell:
        cell.workers[1].pull_error = None
        stream, first_tokens = open_stream(cell, **LONG)
        assert first_tokens == [200]
        assert [worker.kv_blocks_used for worker in cell.status().workers] == [7, 7]
        assert cell.metric("tercet_kv_staging_blocks_used") > 0
        stream.cancel()
        cell.wait_idle()
        assert cell.metric("tercet_kv_staging_blocks_used") == 0
        cell.workers[1].staging_blocks_used = 3  # As if it could not free what the pull had.
        wait_until(lambda: cell.metric("tercet_kv_staging_blocks_used") == 3)


@pytest.mark.slow_after(1)
@pytest.mark.parametrize(
    ("silent", "settings", "reason"),
    [
        (True, {"heartbeat_timeout": 1}, "no heartbeat for 1 s"),
        (False, {"step_timeout": 1}, "did not answer step"),
    ],
)
def test_a_stream_moves_off_a_worker_that_freezes_or_hangs(silent, settings, reason, caplog):
    with fake_cell(workers=[{}, {}], **settings) as cell:
        for worker in cell.workers:
            worker.step_seconds = 0.05
        stream, first_tokens = open_stream(cell, max_tokens=500)
        busy, spare = busy_and_spare(cell)
        spare.step_seconds, busy.paused, busy.silent = 0, True, silent
        assert first_tokens + tokens(stream) == list(range(101, 601))
    assert reason in caplog.text


def test_a_draining_worker_is_let_go_once_its_stream_has_moved_with_its_blocks():
    with fake_cell(workers=[{}, {}], heartbeat_timeout=1) as cell:
        for worker in cell.workers:
            worker.step_seconds = 0.05
        stream, first_tokens = open_stream(cell, max_tokens=500)
        busy, spare = busy_and_spare(cell)
        spare.step_seconds, busy.draining = 0, True
        assert first_tokens + tokens(stream) == list(range(101, 601))
        wait_until(lambda: busy.num_streams_closed)
        assert sum(sum(plan.num_tokens) for worker in cell.workers for plan in worker.plans) == 500


def test_requests_wait_for_the_next_worker():
    with fake_cell(worker_wait_timeout=600) as cell:
        cell.worker.step_seconds = 0.05
        stream, first_tokens = open_stream(cell, max_tokens=500)
        cell.run(cell.worker.stop())
        later = cell.stub.Generate.future(request(max_tokens=2))
        wait_until(lambda: cell.metric("tercet_requests_waiting") == 2)
        cell.worker.step_seconds = 0
        cell.run(cell.worker.start(int(cell.worker.address.rpartition(":")[2])))
        assert first_tokens + tokens(stream) == list(range(101, 601))
        assert tokens([later.result()]) == [101, 102]


def test_a_request_that_keeps_killing_its_worker_is_aborted():
    def poison(result):
        if 666 in result.token_ids:
            result.step_id += 1

    with fake_cell(worker_wait_timeout=600) as cell:
        cell.worker.tamper = poison
        neighbour = cell.stub.Generate.future(request(1000, max_tokens=300))
        with pytest.raises(grpc.RpcError, match="3 workers were lost") as failure:
            cell.stub.Generate(request(660))
        assert failure.value.code() == grpc.StatusCode.ABORTED
        assert tokens([neighbour.result()]) == list(range(1001, 1301))


def test_a_worker_is_found_by_name():
    with fake_cell() as cell:
        port = cell.worker.address.rpartition(":")[2]
        with fake_cell(worker_addresses=(f"localhost:{port}",)) as by_name:
            assert [worker.address for worker in by_name.status().workers] == [cell.worker.address]
