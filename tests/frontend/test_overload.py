"""Clients that send too much, or too slowly, or never read, and what becomes of the others meanwhile."""

import contextlib
import gc
import json
import select
import socket
import threading
import tracemalloc

import grpc
import httpx
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc

from tercet.v1 import inference_pb2 as pb
from tercet.v1.inference_pb2_grpc import InferenceServiceStub
from tercet_common.rpc import split_address
from tests.engine.requests import request
from tests.support.endpoints import wait_until
from tests.support.fake_cell import NUM_FRONTS, fake_cell
from tests.support.raw_http import read_reply

MIB = 2**20
MEMORY = "tercet_client_memory_bytes"
REFUSALS = "tercet_overload_refusals_total"
DROPS = "tercet_clients_dropped_total"
# About 8 MB of reply, which is more than a connection's buffers hold.
ECHOES = {"prompt": ["-" * 64_000], "n": 128, "max_tokens": 1, "echo": True}


@pytest.fixture(scope="module")
def tight_cell():
    with fake_cell(max_client_memory=64 * MIB, max_queued_sequences=128) as cell:
        yield cell


@pytest.fixture(scope="module")
def hasty_cell():
    with fake_cell(client_timeout=0.5) as cell:
        yield cell


@pytest.fixture
def tight(tight_cell):
    yield tight_cell
    tight_cell.worker.paused = False
    wait_until(lambda: not tight_cell.sample(MEMORY))


@pytest.fixture
def connect():
    with contextlib.ExitStack() as stack:

        def connect(address, data=b""):
            connection = stack.enter_context(socket.socket())
            connection.settimeout(60)
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 65536)
            connection.connect(split_address(address.removeprefix("http://")))
            connection.sendall(data)
            return connection

        yield connect


def head(length):
    return b"POST /v1/completions HTTP/1.1\r\nhost: a\r\ncontent-length: %d\r\n\r\n" % length


def post(**fields):
    body = json.dumps(fields).encode()
    return head(len(body)) + body


def small_request_status(cell):
    body = {"prompt": "a", "max_tokens": 1}
    return httpx.post(f"{cell.http_url}/v1/completions", json=body, trust_env=False, timeout=60).status_code


def read_to_the_end(connection):
    data = bytearray()
    with contextlib.suppress(ConnectionResetError):
        while chunk := connection.recv(MIB):
            data += chunk
    return data


@contextlib.contextmanager
def silent_call(cell, method="tercet.v1.InferenceService/Generate"):
    """A gRPC call whose request never comes."""
    ended = threading.Event()
    try:
        yield cell.channel.stream_unary(f"/{method}").future(iter(ended.wait, True))
    finally:
        ended.set()


@contextlib.contextmanager
def measured_heap():
    """Yields a function that gives the growth of Python's heap."""
    tracemalloc.start()
    try:
        yield lambda: (gc.collect(), tracemalloc.get_traced_memory()[0])[1]
    finally:
        tracemalloc.stop()


def test_a_stream_that_is_never_read_keeps_its_memory_but_no_place(tight, connect):
    connection = connect(tight.http_url, post(**ECHOES, stream=True))
    connection.recv(1)
    wait_until(lambda: not tight.sample("tercet_queued_sequences"))
    assert tight.sample(MEMORY) > 128 * 64_000
    assert small_request_status(tight) == 200


@pytest.mark.parametrize("stream", [False, True])
def test_an_http_reader_that_stalls_is_dropped(hasty_cell, connect, stream):
    before = hasty_cell.sample(DROPS, cause="stalled_reader")
    connection = connect(hasty_cell.http_url, post(**ECHOES, stream=stream))
    wait_until(lambda: hasty_cell.sample(DROPS, cause="stalled_reader") == before + 1)
    wait_until(lambda: not hasty_cell.sample(MEMORY))
    assert len(read_to_the_end(connection)) < 128 * 64_000


def test_a_grpc_reader_that_stalls_is_dropped_and_the_other_calls_of_its_connection_finish(hasty_cell):
    cell, before = hasty_cell, hasty_cell.sample(DROPS, cause="stalled_reader")
    options = [("grpc.http2.bdp_probe", 0), ("grpc.max_receive_message_length", -1)]
    with grpc.insecure_channel(cell.grpc_address, options) as channel:
        stub, ending = InferenceServiceStub(channel), threading.Event()
        cell.worker.script = lambda sequence: 2 if ending.is_set() else 500
        cell.worker.step_seconds = 0.01
        neighbour = stub.Generate.future(request(max_tokens=8000))
        asked = pb.GenerateRequest(prompts=[{"text": "-" * 64_000}], n=32, max_tokens=8000, echo=True)
        stalled = stub.StreamGenerate(pb.StreamGenerateRequest(request=asked))
        wait_until(lambda: cell.sample(DROPS, cause="stalled_reader") == before + 1)
        assert cell.sample("tercet_queued_sequences") == 1
        assert cell.sample(MEMORY, use="sending") > 64_000  # gRPC still has the message.
        ending.set()
        assert neighbour.result().choices[0].finish_reason == pb.FINISH_REASON_STOP
        wait_until(lambda: not cell.sample(MEMORY))
        with pytest.raises(grpc.RpcError) as caught:
            list(stalled)
    cell.worker.step_seconds = 0
    assert caught.value.code() == grpc.StatusCode.UNAVAILABLE


def test_a_queued_request_keeps_nothing_of_its_body(tight, connect):
    tight.worker.paused = True
    data = post(prompt="a", user="a" * 15_000_000)
    with measured_heap() as growth:
        for count in range(1, 7):  # Together they are larger than the budget.
            connect(tight.http_url, data)
            wait_until(lambda count=count: tight.sample("tercet_queued_sequences") == count)
        assert growth() < 2 * MIB


@pytest.mark.parametrize("front", ["http", "grpc"])
def test_a_queued_prompt_takes_about_four_bytes_a_token_and_is_charged_for_them(tight, connect, front):
    tight.worker.paused = True
    prompts = [list(range(first, first + 8000)) for first in range(1000, 1032)]
    data = post(prompt=prompts, max_tokens=1)
    asked = pb.GenerateRequest(prompts=[{"token_ids": {"ids": ids}} for ids in prompts], max_tokens=1)
    with contextlib.ExitStack() as stack, measured_heap() as growth:
        if front == "http":
            connect(tight.http_url, data)
        else:
            stack.callback(tight.stub.StreamGenerate(pb.StreamGenerateRequest(request=asked)).cancel)
        wait_until(lambda: tight.status().requests_waiting >= 31)
        held = growth() - (asked.ByteSize() if front == "grpc" else 0)  # The client keeps what it sent.
        token_bytes = 4 if NUM_FRONTS == 1 else 8  # A front that is apart keeps a copy for the reply.
        assert token_bytes * 32 * 8000 < held < (token_bytes + 1.5) * 32 * 8000
        assert 0.9 * held < tight.sample(MEMORY) < (token_bytes + 1.5) * 32 * 8000


def test_a_short_prompt_passes_a_backlog_of_long_ones(tight):
    tight.worker.step_seconds = 0.005
    prompts = [{"token_ids": {"ids": [first] * 8000}} for first in range(1000, 1064)]
    backlog = tight.stub.Generate.future(pb.GenerateRequest(prompts=prompts, max_tokens=1))
    wait_until(lambda: tight.status().requests_waiting)
    assert small_request_status(tight) == 200
    assert tight.status().requests_waiting
    backlog.cancel()
    tight.worker.step_seconds = 0


def test_uploads_that_fill_the_budget_keep_out_large_requests_but_not_small_ones(tight, connect):
    before = tight.sample(REFUSALS, cause="memory_for_bodies")
    for _ in range(3):
        connect(tight.http_url, head(16 * MIB) + bytes(15 * MIB))
    wait_until(lambda: tight.sample(MEMORY, use="bodies") == 45 * MIB)

    assert read_reply(connect(tight.http_url, post(prompt="a", user="a" * 4 * MIB))).status_code == 429
    large = tight.stub.Generate.future(pb.GenerateRequest(prompts=[{"text": "a" * 4 * MIB}]))
    assert large.code() == grpc.StatusCode.RESOURCE_EXHAUSTED
    with silent_call(tight) as call:
        assert call.code() == grpc.StatusCode.RESOURCE_EXHAUSTED
    assert tight.sample(REFUSALS, cause="memory_for_bodies") == before + 3

    small = post(prompt="a", max_tokens=1, user="a" * 2400)
    connection = connect(tight.http_url, small[:1400])
    wait_until(lambda: tight.sample(MEMORY, use="bodies") > 45 * MIB)
    connection.sendall(small[1400:])
    assert read_reply(connection).status_code == 200
    assert tight.stub.Generate(request(max_tokens=1)).choices


def test_silent_grpc_calls_keep_out_no_large_request(tight, connect):
    with contextlib.ExitStack() as stack:
        calls = [stack.enter_context(silent_call(tight)) for _ in range(8)]
        wait_until(lambda: sum(call.done() for call in calls) == 7)
        assert tight.sample(MEMORY, use="bodies") == 16 * MIB
        large = post(prompt="a", max_tokens=1, user="a" * 15 * MIB)
        assert read_reply(connect(tight.http_url, large)).status_code == 200
        large = tight.stub.Generate.future(pb.GenerateRequest(request_id="a" * MIB))
        assert large.code() == grpc.StatusCode.INVALID_ARGUMENT  # It was read.


def test_a_full_queue_shows_in_the_metrics(tight, connect):
    tight.worker.paused = True
    before = tight.sample(REFUSALS, cause="queue")
    connect(tight.http_url, post(prompt="a", n=128))
    wait_until(
        lambda: tight.sample("tercet_queued_sequences") == tight.sample("tercet_queued_sequences_limit")
    )
    assert small_request_status(tight) == 429
    assert tight.sample(REFUSALS, cause="queue") == before + 1


def test_unfinished_headers_take_only_a_small_part_of_the_budget(tight, connect):
    connections = [connect(tight.http_url, b"GET /livez HTTP/1.1\r\nx: " + b"a" * 60_000) for _ in range(90)]
    wait_until(lambda: tight.sample(REFUSALS, cause="memory_for_headers") >= 10)
    assert 3 * MIB / NUM_FRONTS < tight.sample(MEMORY) <= 4 * MIB
    assert select.select(connections, [], [], 30)[0][0].recv(12) == b"HTTP/1.1 429"
    assert small_request_status(tight) == 200


def test_an_upload_has_one_deadline_however_steadily_it_trickles(hasty_cell, connect):
    before = hasty_cell.sample(DROPS, cause="slow_upload")
    with silent_call(hasty_cell) as call:
        connection = connect(hasty_cell.http_url, head(1000))
        for _ in range(999):
            if select.select([connection], [], [], 0.05)[0]:
                break
            connection.sendall(b" ")
        else:
            pytest.fail("each byte won more time")
        assert read_reply(connection).status_code == 408
        assert call.code() == grpc.StatusCode.DEADLINE_EXCEEDED
    assert hasty_cell.sample(DROPS, cause="slow_upload") == before + 2


def test_health_needs_no_key_but_its_uploads_are_bounded_too(hasty_cell):
    health = health_pb2_grpc.HealthStub(hasty_cell.channel)
    with silent_call(hasty_cell, "grpc.health.v1.Health/Check") as call:
        watch = health.Watch(health_pb2.HealthCheckRequest())
        assert next(watch).status == health_pb2.HealthCheckResponse.SERVING
        assert call.code() == grpc.StatusCode.DEADLINE_EXCEEDED
    watch.cancel()
    large = health.Check.future(health_pb2.HealthCheckRequest(service="a" * MIB))
    assert large.code() == grpc.StatusCode.INVALID_ARGUMENT


def test_a_silent_connection_is_closed_on_both_fronts(hasty_cell, connect):
    over_http, over_grpc = connect(hasty_cell.http_url), connect(hasty_cell.grpc_address)
    assert read_to_the_end(over_http) == b""
    read_to_the_end(over_grpc)  # It would time out on a connection that stays open.
    assert hasty_cell.sample(DROPS, cause="silent") >= 1
