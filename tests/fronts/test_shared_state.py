"""Limits, adapters, stored responses, metrics, seeds and the trainer's calls are the cell's, at any front."""

import asyncio
import random
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import grpc
import pytest

from benchmarks.cluster import free_ports
from tercet.v1 import front_pb2
from tercet.v1 import inference_pb2 as pb
from tercet_common.rpc import split_address
from tercet_scheduler.errors import RequestError
from tercet_scheduler.frontend import idle_connections
from tercet_scheduler.input_processing.prompts import PromptReader
from tercet_scheduler.link.scheduler_link import SchedulerLink
from tercet_scheduler.local_cell import LocalCell
from tercet_scheduler.memory_budget import MemoryBudget, Reservation, Use
from tercet_scheduler.tenant_shares import NO_TENANT, TenantShares
from tests.engine.requests import request, tokens
from tests.fronts.conftest import VOCAB_SIZE, front_of
from tests.lora.folders import write_adapter
from tests.support.endpoints import wait_until
from tests.support.fake_adapters import lora_limits
from tests.support.fake_cell import cell_of
from tests.support.fake_weights import UpdatableWorker

MIB = 2**20
QUEUE = 8
ADMIN = {"authorization": "Bearer admin"}


@pytest.fixture(scope="module")
def shared(model, tmp_path_factory):
    write_adapter((adapters := tmp_path_factory.mktemp("adapters")) / "one", 1)
    worker = UpdatableWorker({"next": 2, "first": 1}, model, vocab_size=VOCAB_SIZE, lora_limits=lora_limits())
    (port,) = free_ports(1)
    settings = {"max_queued_sequences": QUEUE, "max_client_memory": 32 * MIB, "admin_key": "admin", "seed": 5}
    own = {"front_port": port, "api_server_count": 1, "lora_dir": str(adapters), "front_timeout": 60}
    with (
        cell_of([worker], model=model, **own, **settings) as cell,
        front_of(model, port, **settings) as first,
        front_of(model, port, **settings) as second,
    ):
        yield cell, first, second


@pytest.fixture
def fronts(shared):
    """The scheduler's own front, and two that have joined. A test that leaks anything fails here."""
    yield shared
    cell = shared[0]
    cell.worker.paused = False
    cell.wait_idle()
    wait_until(
        lambda: cell.sample("tercet_client_memory_bytes") == cell.sample("tercet_queued_sequences") == 0
    )


def complete(front, **body):
    return front.http.post(
        "/v1/completions", json={"prompt": [100], "max_tokens": 2, "return_token_ids": True} | body
    )


def test_seeds_follow_the_order_of_arrival_at_the_cell(fronts):
    seeds = [each.stub.Generate(request(max_tokens=1)).seed for each in (*fronts, *fronts)]
    expected = random.Random(5)
    order = [expected.getrandbits(53) for _ in range(1000)]  # Other tests may have drawn some.
    start = order.index(seeds[0])
    assert seeds == order[start : start + 6]


def test_a_burst_at_all_fronts_gets_exactly_the_queues_places(fronts):
    cell = fronts[0]
    before, cell.worker.paused = cell.sample("tercet_overload_refusals_total", cause="queue"), True
    calls = [each.stub.Generate.future(request(), timeout=60) for _ in range(QUEUE) for each in fronts]
    wait_until(lambda: sum(call.done() for call in calls) == 2 * QUEUE)
    assert {call.code() for call in calls if call.done()} == {grpc.StatusCode.RESOURCE_EXHAUSTED}
    assert [each.sample("tercet_queued_sequences") for each in fronts] == [QUEUE] * 3
    assert cell.sample("tercet_overload_refusals_total", cause="queue") == before + 2 * QUEUE
    cell.worker.paused = False
    assert [call.code() for call in calls].count(grpc.StatusCode.OK) == QUEUE


def test_a_queue_that_another_front_has_filled_refuses_a_request_before_it_is_tokenized(fronts):
    cell, first, second = fronts
    unknown_token = request(first=VOCAB_SIZE)  # Only reading the prompt finds that.
    assert second.stub.Generate.future(unknown_token).code() == grpc.StatusCode.INVALID_ARGUMENT
    cell.worker.paused = True
    filling = first.stub.Generate.future(request(n=QUEUE), timeout=60)
    wait_until(lambda: second.status().requests_running)  # The reply also brings the usage.
    codes = {each.stub.Generate.future(unknown_token).code() for each in fronts}
    filling.cancel()
    assert codes == {grpc.StatusCode.RESOURCE_EXHAUSTED}


def test_a_place_that_one_front_has_freed_is_free_at_another_at_once(fronts):
    for front in (*fronts, *fronts):
        assert len(front.stub.Generate(request(n=QUEUE, max_tokens=1)).choices) == QUEUE


def test_uploads_at_one_front_fill_the_memory_of_all(fronts):
    _, first, second = fronts
    with ExitStack() as uploads:
        for _ in range(2):
            upload = uploads.enter_context(socket.create_connection(split_address(first.http_url[7:])))
            head = b"POST /v1/completions HTTP/1.1\r\nhost: localhost\r\ncontent-length: %d\r\n\r\n"
            upload.sendall(head % (12 * MIB) + b" " * 11 * MIB)
        wait_until(lambda: second.sample("tercet_client_memory_bytes", use="bodies") == 22 * MIB)
        wait_until(lambda: complete(second, user="x" * 3 * MIB).status_code == 429)
        assert complete(second).status_code == 200
    wait_until(lambda: complete(second, user="x" * 3 * MIB).status_code == 200)


def test_long_texts_that_reach_two_fronts_at_one_moment_are_not_both_tokenized(fronts, monkeypatch):
    """Each is charged half of the budget, which has room for one."""
    _, first, second = fronts
    both_charged, may_read, readers = threading.Barrier(2, timeout=60), threading.Event(), []
    charge, read_all = Reservation.hold, PromptReader.read_all

    def hold(reservation, use, num_bytes):
        charge(reservation, use, num_bytes)
        if use is Use.TOKENIZING and not hasattr(reservation, "has_raced"):
            reservation.has_raced = True
            both_charged.wait()  # It stops the front's loop, which so tells no one yet.

    def read(reader, *arguments):
        readers.append(reader)
        may_read.wait(60)
        return read_all(reader, *arguments)

    monkeypatch.setattr(Reservation, "hold", hold)
    monkeypatch.setattr(PromptReader, "read_all", read)
    text = pb.GenerateRequest(prompts=[{"text": "a" * 300_000}])
    calls = [each.stub.Generate.future(text, timeout=60) for each in (first, second)]
    wait_until(lambda: len(readers) + sum(call.done() for call in calls) == 2)
    may_read.set()
    assert grpc.StatusCode.RESOURCE_EXHAUSTED in [call.code() for call in calls]
    assert len(readers) <= 1


def test_an_adapter_that_is_unloaded_while_a_seed_is_drawn_is_not_replaced_by_the_base_model(
    fronts, monkeypatch
):
    cell, first, _ = fronts
    cell.stub.LoadLoraAdapter(pb.LoadLoraAdapterRequest(lora_name="tuned", lora_path="one"))

    async def call_after_unloading(link, call, original=SchedulerLink.call):
        if call.query == front_pb2.SCHEDULER_QUERY_SEED:
            await original(link, front_pb2.SchedulerCall(unload_adapter={"lora_name": "tuned"}))
        return await original(link, call)

    monkeypatch.setattr(SchedulerLink, "call", call_after_unloading)
    assert complete(first, model="tuned").status_code == 404


def test_an_adapter_is_known_at_every_front_once_any_has_loaded_it(fronts):
    _, first, second = fronts
    for loader in fronts:
        loader.stub.LoadLoraAdapter(pb.LoadLoraAdapterRequest(lora_name="tuned", lora_path="one"))
        assert [each["id"] for each in second.http.get("/v1/models").json()["data"]][1:] == ["tuned"]
        assert complete(first, model="tuned").status_code == 200
        loader.stub.UnloadLoraAdapter(pb.UnloadLoraAdapterRequest(lora_name="tuned"))
        assert len(first.http.get("/v1/models").json()["data"]) == 1
        assert complete(second, model="tuned").status_code == 404


def test_a_response_is_stored_for_every_front(fronts):
    _, first, second = fronts
    body = {"input": "Hi", "max_output_tokens": 4}
    stored = first.http.post("/v1/responses", json=body).json()
    assert second.http.get(f"/v1/responses/{stored['id']}").json() == stored
    reference = [
        {"role": "user", "content": "Hi"},
        {"id": stored["output"][0]["id"]},
        {"role": "user", "content": "Hi"},
    ]
    continued, referring = (
        second.http.post("/v1/responses", json=body | more).json()["usage"]["input_tokens"]
        for more in ({"previous_response_id": stored["id"]}, {"input": reference})
    )
    assert continued == referring > stored["usage"]["input_tokens"]
    assert second.http.delete(f"/v1/responses/{stored['id']}").status_code == 200
    assert first.http.get(f"/v1/responses/{stored['id']}").status_code == 404


def test_one_scrape_of_any_front_counts_the_requests_of_all(fronts):
    def counts(front):
        finished = front.sample("tercet_requests_total", outcome="finished")
        return finished, front.sample("vllm:time_to_first_token_seconds_count")

    before = counts(fronts[0])
    for front in fronts:
        front.stub.Generate(request(max_tokens=2, n=2))
    assert [counts(each) for each in fronts] == [(before[0] + 3, before[1] + 6)] * 3
    assert fronts[1].sample("tercet_fronts_live") == 1 + len(fronts[2].status().fronts) == 3


def test_a_flood_of_scrapes_waits_at_its_front_and_not_in_the_scheduler(fronts, monkeypatch):
    open_calls, counts = [], []

    async def metrics(cell):
        open_calls.append(cell)
        counts.append(len(open_calls))
        await asyncio.sleep(0.05)
        open_calls.pop()
        return b""

    with monkeypatch.context() as patch, ThreadPoolExecutor(16) as clients:
        patch.setattr(LocalCell, "metrics", metrics)
        assert all(reply.is_success for reply in clients.map(fronts[1].http.get, ["/metrics"] * 16))
    assert len(counts) == 16 and max(counts) <= 4


def test_a_pause_and_new_weights_reach_every_front(fronts):
    cell, first, second = fronts
    cell.worker.paused = True
    open_call = second.stub.Generate.future(request(), timeout=60)
    wait_until(lambda: cell.status().requests_running)
    assert first.http.post("/pause", headers=ADMIN).status_code == 200
    assert open_call.result().choices[0].finish_reason == pb.FINISH_REASON_ABORT
    assert (second.status().paused, complete(second).status_code) == (True, 503)
    cell.worker.paused = False
    assert second.http.post("/resume", headers=ADMIN).status_code == 200
    for path, token_ids in [("next", [102, 104]), ("first", [101, 102])]:
        update = {"model_path": path, "weight_version": path}
        assert first.http.post("/update_weights_from_disk", json=update, headers=ADMIN).json()["success"]
        reply = second.stub.Generate(request(max_tokens=2))
        assert (reply.weight_version.partition("@")[0], reply.choices[0].token_ids) == (path, token_ids)


def test_a_frozen_front_delays_no_other_and_then_gets_its_tokens_in_a_few_messages(fronts):
    cell, first, second = fronts
    cell.worker.paused = True
    stream = first.stub.StreamGenerate(pb.StreamGenerateRequest(request=request(max_tokens=300)), timeout=60)
    wait_until(lambda: cell.status().requests_running)
    with first.frozen():
        cell.worker.paused = False
        assert complete(second).status_code == 200
        cell.wait_idle()
        assert second.sample("tercet_fronts_live") == 3
    messages = list(stream)
    assert tokens(messages) == list(range(101, 401))
    assert len(messages) <= 3  # Two that it had not acknowledged, and the rest.


def test_a_report_replaces_the_last_and_never_returns_to_its_sender():
    shares = TenantShares(100, 2)
    shares.add(0, 5)
    shares.take_report("a", {0: 10, 1: 20})
    shares.take_report("b", {1: 1})
    shares.take_report("a", {1: 30})
    assert (shares.used, shares.used_elsewhere) == (36, 31)
    assert (shares.report_for("a"), shares.report_for("b")) == ({0: 5, 1: 1}, {0: 5, 1: 30})


def test_a_front_takes_only_its_part_of_the_room_for_headers_whatever_it_has_heard():
    budget = MemoryBudget(16 * 4000, 1)
    budget.shares.num_fronts = 4
    Reservation(budget, NO_TENANT).hold(Use.HEADERS, 600)
    budget.shares.take_report("another", {NO_TENANT: 1000})
    Reservation(budget, NO_TENANT).hold(Use.HEADERS, 400)
    with pytest.raises(RequestError, match="no room"):
        Reservation(budget, NO_TENANT).hold(Use.HEADERS, 1)


def test_a_front_closes_idle_connections_sooner_while_others_hold_many():
    with socket.create_server(("127.0.0.1", 0)) as server, ExitStack() as stack:
        for _ in range(40):
            stack.enter_context(socket.create_connection(server.getsockname())).send(b"x")
            stack.enter_context(server.accept()[0])
        most = 2 * idle_connections._count_open_files()
        connections = idle_connections.ConnectionTracker(most)
        connections.ports, connections.open_files.num_fronts = {server.getsockname()[1]}, 2
        connections.make_room()
        assert not any(connections.drops.values())
        connections.open_files.take_report("another", {NO_TENANT: most // 2})
        connections.make_room()
        assert any(connections.drops.values())
