"""The scheduler and its workers, over real gRPC. A fake worker's token is the last one plus one."""

import grpc
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc

from tests.engine.requests import open_stream, request, tokens
from tests.support.endpoints import wait_until
from tests.support.fake_cell import fake_cell


def healthy(cell):
    reply = health_pb2_grpc.HealthStub(cell.channel).Check(health_pb2.HealthCheckRequest())
    return reply.status == health_pb2.HealthCheckResponse.SERVING


def test_two_steps_are_sent_before_any_is_answered():
    with fake_cell() as cell:
        cell.worker.paused = True
        reply = cell.stub.Generate.future(request())
        wait_until(lambda: len(cell.worker.plans) == 2)
        assert cell.worker.num_answered == 0
        cell.worker.paused = False
        assert tokens([reply.result()]) == list(range(101, 151))
        assert sum(len(plan.added) for plan in cell.worker.plans) == 1


def test_requests_that_are_preempted_again_and_again_all_finish():
    with fake_cell(workers=[{"num_blocks": 8, "max_num_batched_tokens": 7}]) as cell:
        firsts = range(1000, 13_000, 1000)
        options = {"length": 20, "max_tokens": 100, "prompt_logprobs": 1, "logprobs": 1}
        replies = [cell.stub.Generate.future(request(first, **options)) for first in firsts]
        for first, reply in zip(firsts, replies, strict=True):
            (choice,) = reply.result().choices
            assert choice.token_ids == list(range(first + 20, first + 120))
            scored = [entry.top[0].token_id for entry in [*choice.prompt_logprobs[1:], *choice.logprobs]]
            assert scored == list(range(first + 1, first + 120))
        assert cell.metric("tercet_preemptions_total") > len(firsts)
        cell.wait_idle()


def test_a_request_may_be_longer_than_the_pool_of_the_layers_with_a_window():
    with fake_cell(workers=[{"groups": {None: 64, 32: 4}, "max_num_batched_tokens": 16}]) as cell:
        assert cell.metric("tercet_kv_blocks") == 68
        assert tokens([cell.stub.Generate(request(length=900))]) == list(range(1000, 1050))
        with pytest.raises(grpc.RpcError, match="KV pool"):
            cell.stub.Generate(request(length=1100))
        cell.wait_idle()


def test_a_stream_moves_when_its_worker_dies():
    with fake_cell(workers=[{}, {}]) as cell:
        for worker in cell.workers:
            worker.step_seconds = 0.05
        stream, first_tokens = open_stream(cell, max_tokens=500)
        busy, spare = sorted(cell.workers, key=lambda worker: not worker.plans)
        spare.step_seconds = 0
        cell.run(busy.stop())
        assert first_tokens + tokens(stream) == list(range(101, 601))
        assert cell.metric("tercet_migrations_total") == 1


def test_with_no_live_worker_health_says_so_until_one_returns():
    with fake_cell() as cell:
        wait_until(lambda: healthy(cell))
        cell.worker.step_seconds = 0.05
        stream, _ = open_stream(cell, max_tokens=500)
        cell.run(cell.worker.stop())
        for call in (lambda: list(stream), lambda: cell.stub.Generate(request())):
            with pytest.raises(grpc.RpcError) as failure:
                call()
            assert failure.value.code() == grpc.StatusCode.UNAVAILABLE
        wait_until(lambda: not healthy(cell))
        assert not cell.status().ready

        cell.run(cell.worker.start(int(cell.worker.address.rpartition(":")[2])))
        wait_until(lambda: healthy(cell))
        assert tokens([cell.stub.Generate(request(max_tokens=2))]) == [101, 102]


@pytest.mark.slow_after(1)
@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"tokenizer_fingerprint": "other"}, "tokenizer is other"),
        ({"protocol_version": 99}, "protocol version is 99"),
        ({"num_blocks": 0}, "can run nothing"),
    ],
)
def test_a_worker_that_does_not_fit_is_refused_with_the_difference(fields, named):
    with fake_cell(workers=[fields], num_live=0) as cell:
        wait_until(lambda: named in cell.status().workers[0].detail)
        assert not cell.status().ready


@pytest.mark.slow_after(1)
@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"weights_fingerprint": "other"}, "weights fingerprint"),
        ({"encrypts_blocks": True}, "--kv-transfer path"),
        ({"quantization": "fp8"}, "quantization"),
        ({"instruction_set": "avx2"}, "instruction set (TERCET_CPU_ISA, or a GPU's generation)"),
        ({"dtype": "bfloat16"}, "--dtype"),
        ({"cache_groups": [{"block_size_tokens": 16, "dtype": "float16", "layout": "other"}]}, "KV layout"),
        ({"groups": {None: 64, 32: 64}}, "list of attention windows"),
    ],
)
def test_workers_that_differ_never_serve_together(fields, named):
    with fake_cell(workers=[{}, fields], num_live=1) as cell:
        wait_until(lambda: any(f"its {named} is" in worker.detail for worker in cell.status().workers))
        assert cell.metric("tercet_workers_live") == 1


def test_a_refused_worker_does_not_inherit_the_streams_of_the_last_good_one():
    with fake_cell(workers=[{}, {"weights_fingerprint": "other"}], num_live=1, worker_wait_timeout=1) as cell:
        (good,) = [fake for fake, seen in zip(cell.workers, cell.status().workers, strict=True) if seen.live]
        good.step_seconds = 0.05
        stream, _ = open_stream(cell, max_tokens=500)
        cell.run(good.stop())
        with pytest.raises(grpc.RpcError, match="no worker was live within 1 s"):
            list(stream)


@pytest.mark.slow_after(1)
@pytest.mark.parametrize(
    "tamper",
    [
        lambda result: result.token_ids.append(1),
        lambda result: result.token_ids.__setitem__(0, 49152),
        lambda result: result.epochs.__setitem__(0, 9),
        lambda result: setattr(result, "step_id", 9),
        lambda result: result.logprobs.add(logprobs=[0]),
    ],
)
def test_a_worker_that_talks_nonsense_is_dropped_before_it_is_believed(tamper):
    with fake_cell(workers=[{}, {}]) as cell:
        once = iter([tamper])
        for worker in cell.workers:
            worker.tamper = lambda result: next(once, lambda _: None)(result)
        assert tokens([cell.stub.Generate(request(max_tokens=3))]) == [101, 102, 103]
        assert cell.metric("tercet_migrations_total") == 1


def test_stopping_takes_no_new_work_and_lets_streams_finish():
    with fake_cell(shutdown_timeout=30) as cell:
        cell.worker.step_seconds = 0.05
        stream, first_tokens = open_stream(cell, max_tokens=500)
        cell.request_stop()
        wait_until(lambda: not healthy(cell))
        with pytest.raises(grpc.RpcError) as failure:
            cell.stub.Generate(request())
        assert failure.value.code() == grpc.StatusCode.UNAVAILABLE
        cell.worker.step_seconds = 0
        assert first_tokens + tokens(stream) == list(range(101, 601))


def test_a_stream_that_outlasts_the_shutdown_timeout_fails_visibly():
    with fake_cell(shutdown_timeout=0.1) as cell:
        cell.worker.step_seconds = 0.05
        stream, _ = open_stream(cell, max_tokens=5000)
        cell.request_stop()
        with pytest.raises(grpc.RpcError, match="stopped before the request finished"):
            list(stream)
