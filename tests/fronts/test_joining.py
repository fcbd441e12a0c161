"""Who may join a scheduler, and what a front does when its scheduler stops or comes back."""

import logging
import queue
from contextlib import ExitStack

import grpc
import pytest

from benchmarks.cluster import free_ports
from tercet.v1 import front_pb2, front_pb2_grpc
from tercet_common.cell_credentials import CellCredentials
from tercet_common.rpc import is_serving
from tercet_common.settings import ModelSource, SchedulerSettings
from tercet_scheduler.input_processing.text_config import TextConfig
from tercet_scheduler.link.identity import differences, identity_of
from tests.engine.requests import open_stream, request, tokens
from tests.fronts.conftest import front_of, open_cell
from tests.support.certificates import cell_certificates
from tests.support.endpoints import wait_until
from tests.support.fake_cell import text_folder


def identity(model, **settings):
    settings = SchedulerSettings(source=ModelSource(model=model), worker_addresses=(), **settings)
    return identity_of(settings, text_folder(model), TextConfig(text_folder(model), settings))


@pytest.fixture(scope="module")
def cell(model):
    with open_cell(model, cell_key="secret", front_timeout=1) as cell:
        yield cell


@pytest.mark.parametrize(
    ("settings", "difference"),
    [
        ({"max_queued_sequences": 8}, "the front's --max-queued-sequences is 8 and the scheduler's is 4096"),
        ({"api_key": ("private",)}, "the front's --api-key differs from the scheduler's"),
        ({"chat_template": "{{ messages }}"}, "the front's --chat-template "),
        ({"override_generation_config": '{"top_k": 3}'}, "the front's --generation-config differs"),
    ],
)
def test_a_difference_is_named_but_no_secret_is_shown(model, settings, difference):
    ours = identity(model, **settings)
    assert difference in differences(ours, identity(model))
    assert "private" not in str(ours)


def test_a_front_may_listen_and_stop_in_its_own_way_but_not_be_of_another_build(model):
    ours = identity(model)
    assert (
        differences(identity(model, port=1, host="::", shutdown_delay=5, served_model_name=(model,)), ours)
        == ""
    )
    assert (
        differences(ours | {"build": "sha256:0", "--seed": "1"}, ours)
        == "the front's build differs from the scheduler's"
    )


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"cell_key": "secret", "seed": 1}, "the front's --seed is 1"),
        ({"cell_key": "wrong"}, "--cell-key is missing or wrong"),
    ],
)
def test_a_refused_front_is_live_but_serves_nothing_and_its_log_says_why(
    model, cell, caplog, settings, cause
):
    with front_of(model, cell.front_port, joins=False, **settings) as front:
        wait_until(
            lambda: any("cannot join the scheduler" in each and cause in each for each in caplog.messages)
        )
        assert [front.http.get(path).status_code for path in ("/livez", "/health", "/metrics")] == [
            200,
            503,
            503,
        ]
        assert front.stub.Generate.future(request()).code() == grpc.StatusCode.UNAVAILABLE
        assert not (cell.status().fronts or is_serving(front.grpc_address))


@pytest.mark.parametrize(
    ("then", "cause"),
    [
        (None, "it acknowledged nothing for 1 s"),
        ({"calls": [{"add_requests": {"requests": [{"prompt": 9}]}}]}, "malformed"),
    ],
    ids=["silent", "malformed"],
)
def test_a_front_that_breaks_the_protocol_is_dropped_with_all_that_it_held(model, cell, then, cause):
    held = {"max_tokens": 5, "head_kind": "sample"}
    add = {"prompts": [{"token_ids": bytes(4)}], "requests": [held]}
    messages = queue.Queue()
    cell.worker.paused = True
    with grpc.insecure_channel(f"127.0.0.1:{cell.front_port}") as channel:
        join = front_pb2_grpc.FrontServiceStub(channel).Join
        call = join(iter(messages.get, None), metadata=CellCredentials("secret").metadata, timeout=60)
        messages.put(front_pb2.JoinRequest(hello={"identity": identity(model)}))
        before = len(cell.worker.plans)
        messages.put(front_pb2.JoinRequest(calls=[{"add_requests": add}], usage={"sequences": {0: 1}}))
        wait_until(lambda: len(cell.worker.plans) > before)
        if then:
            messages.put(front_pb2.JoinRequest(**then))
        with pytest.raises(grpc.RpcError) as raised:
            list(call)
        messages.put(None)
    assert (raised.value.code(), cause in raised.value.details()) == (grpc.StatusCode.ABORTED, True)
    assert cell.status().requests_running == cell.metric("tercet_queued_sequences") == 0
    cell.worker.paused = False
    cell.wait_idle()


def test_with_certificates_only_a_fronts_will_do(model, tmp_path, caplog):
    folders = cell_certificates(tmp_path)
    with open_cell(model, cell_tls_dir=str(folders / "scheduler"), num_live=0) as cell:
        with front_of(model, cell.front_port, joins=False, cell_tls_dir=str(folders / "worker")):
            wait_until(lambda: any("not for front.tercet.internal" in each for each in caplog.messages))
        with front_of(model, cell.front_port, joins=False, cell_tls_dir=str(folders / "front")):
            wait_until(lambda: cell.status().fronts)


def test_a_front_fails_its_streams_when_dropped_and_joins_again(model, cell):
    cell.worker.step_seconds = 0.05
    with front_of(model, cell.front_port, cell_key="secret") as front:
        stream, _ = open_stream(front, max_tokens=390)
        with front.frozen():
            cell.wait_idle()
        with pytest.raises(grpc.RpcError, match="lost its scheduler") as raised:
            list(stream)
        assert raised.value.code() == grpc.StatusCode.UNAVAILABLE
        cell.worker.step_seconds = 0
        wait_until(lambda: front.stub.Generate.future(request()).code() == grpc.StatusCode.OK)


def test_a_stopping_scheduler_finishes_a_fronts_requests_and_the_next_one_takes_it_on(model, caplog):
    caplog.set_level(logging.INFO, "tercet_scheduler")
    (port,) = free_ports(1)
    with front_of(model, port, joins=False) as front, ExitStack() as running:
        cell = running.enter_context(open_cell(model, front_port=port, shutdown_timeout=600))
        wait_until(lambda: front.is_ready)
        cell.worker.step_seconds = 0.01
        stream, first = open_stream(front, max_tokens=300)
        cell.worker.paused = True
        cell.request_stop()
        wait_until(lambda: "shutting down" in front.http.post("/tokenize", json={"prompt": "a"}).text)
        assert not (front.is_ready or is_serving(front.grpc_address))
        cell.worker.paused, cell.worker.step_seconds = False, 0
        assert first + tokens(stream) == list(range(101, 401))
        running.close()
        assert not [each for each in caplog.messages if "front" in each and "was lost" in each]
        with open_cell(model, front_port=port):
            wait_until(lambda: front.is_ready and is_serving(front.grpc_address))
            assert front.stub.Generate(request(max_tokens=1)).choices[0].token_ids == [101]
