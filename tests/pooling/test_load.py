"""Long lists, several clients, the bounds on load, and how a pooling request ends."""

import logging
from concurrent.futures import ThreadPoolExecutor

import grpc
import httpx
import numpy as np
import pytest

import tercet
from tercet.v1 import inference_pb2 as pb
from tests.pooling.conftest import pooling_cell, sent
from tests.support.endpoints import wait_until
from tests.support.fake_pooling import EMBEDDER, bag_of_tokens

LIST = [f"text {number}" for number in range(1500)]
REQUEST = pb.EmbedRequest(prompts=[{"text": text} for text in LIST], options={"request_id": "list"})
RARE = 7592  # "hello"


def pause(cell, *, is_paused=True):
    for worker in cell.workers:
        worker.paused = is_paused


def wait_queued(cell, count):
    wait_until(lambda: (status := cell.status()).requests_running + status.requests_waiting == count)


def test_a_list_longer_than_the_queue_goes_through_a_window_and_over_the_workers(embedder):
    embedder.workers[0].script = embedder.workers[1].script = lambda sequence: sequence.token_ids
    pause(embedder)
    with ThreadPoolExecutor() as pool:
        body = {"input": LIST, "use_activation": False, "dimensions": 4}
        reply = pool.submit(embedder.http.post, "/v1/embeddings", json=body)
        wait_queued(embedder, 1024 // 4)
        pause(embedder, is_paused=False)
        reply = reply.result().json()
    expected = [each.ids[:4] for each in embedder.tokenizer.encode_batch(LIST)]
    assert [(each["index"], each["embedding"]) for each in reply["data"]] == list(enumerate(expected))
    assert len(reply["timing"]["workers"]) == 2
    assert all(sum(len(plan.added) for plan in worker.plans) > len(LIST) / 4 for worker in embedder.workers)


def test_lists_leave_room_for_a_search_which_goes_ahead_of_them(embedder):
    pause(embedder)
    lists, queued = [], 0
    for _ in range(4):
        lists.append(embedder.stub.Embed.future(REQUEST))
        wait_queued(embedder, queued := queued + (1024 - queued) // 4)
    search = embedder.stub.Embed.future(pb.EmbedRequest(prompts=[{"text": "hello"}]))
    wait_queued(embedder, queued + 1)
    pause(embedder, is_paused=False)
    search.result()
    for each in lists:
        each.cancel()
    steps = [
        index
        for worker in embedder.workers
        for index, plan in enumerate(list(worker.plans))
        if any(RARE in new.token_ids for new in plan.added)
    ]
    assert steps in ([1], [2])  # Only those in flight went first. The lists' windows fill five more.


@pytest.mark.parametrize("over", ["grpc", "http"])
def test_a_client_that_leaves_stops_its_list_and_is_logged(embedder, caplog, over):
    caplog.set_level(logging.INFO, "tercet_scheduler")
    pause(embedder)
    if over == "grpc":
        call = embedder.stub.Embed.future(REQUEST)
        wait_queued(embedder, 256)
        call.cancel()
    else:
        with pytest.raises(httpx.ReadTimeout):
            embedder.http.post("/v1/embeddings", json={"input": LIST, "request_id": "list"}, timeout=0.3)
    (line,) = wait_until(lambda: [each.fields for each in caplog.records if each.message == "request"])
    assert (line["request_id"], line["outcome"]) == ("list", "cancelled")
    pause(embedder, is_paused=False)
    embedder.wait_idle()
    assert len(sent(embedder)) <= 256


def test_a_value_that_is_not_finite_or_of_the_wrong_size_fails_only_its_request(embedder):
    for worker in embedder.workers:
        worker.script = lambda sequence: [np.nan] if RARE in sequence.token_ids else bag_of_tokens(sequence)
    other = embedder.stub.Embed.future(REQUEST)
    reply = embedder.http.post("/v1/embeddings", json={"input": ["hello", *LIST]})
    assert (reply.status_code, reply.json()["error"]["code"]) == (500, "aborted")
    assert len(other.result().embeddings) == len(LIST)
    for worker in embedder.workers:
        worker.tamper = lambda result: result.values.update({0: bytes(4)})
    reply = embedder.http.post("/v1/embeddings", json={"input": "a"})
    for worker in embedder.workers:
        worker.tamper = None
    assert reply.status_code == 500


def test_the_log_line_and_the_metrics(embedder, caplog):
    caplog.set_level(logging.INFO, "tercet_scheduler")
    counts = [
        ("tercet_requests_total", {"outcome": "finished"}),
        ("tercet_request_queue_time_seconds_count", {}),
    ]
    before = [embedder.sample(name, **labels) for name, labels in counts]
    parent = f"00-{'1' * 32}-{'2' * 16}-01"
    embedder.http.post("/v1/embeddings", json={"input": ["secret", "a b"]}, headers={"traceparent": parent})
    embedder.http.post("/v1/embeddings", json={"input": "a", "prompt_name": "secret"})
    finished, refused = [each.fields for each in caplog.records if each.message == "request"]
    assert (finished["outcome"], finished["prompt_tokens"], finished["trace_id"]) == ("finished", 7, "1" * 32)
    assert refused["outcome"] == "invalid" and "prompt_name" in refused["cause"]
    assert "secret" not in str([finished, refused])
    assert [embedder.sample(name, **labels) for name, labels in counts] == [before[0] + 1, before[1] + 2]


def test_keys_the_bounds_and_draining():
    settings = {"max_queued_sequences": 8, "max_client_memory": 4 * 2**20, "shutdown_timeout": 30}
    with pooling_cell(EMBEDDER, api_key=("one", "two"), **settings) as cell, ThreadPoolExecutor(8) as pool:
        assert (
            httpx.post(f"{cell.http_url}/v1/embeddings", json={"input": "a"}, trust_env=False).status_code
            == 401
        )
        with pytest.raises(tercet.TercetError, match="split it, or raise --max-client-memory"):
            cell.client.embed(LIST)
        pause(cell)
        accepted = [pool.submit(cell.client.embed, LIST[:20]) for _ in range(7)]
        wait_queued(cell, 7)
        assert cell.http.post("/v1/embeddings", json={"input": "a"}).status_code == 429
        with tercet.Client(cell.grpc_address, api_key="two") as other:
            accepted.append(pool.submit(other.embed, LIST[:20]))
            wait_queued(cell, 8)
            cell.request_stop()
            wait_until(lambda: not cell.status().ready)
            with pytest.raises(tercet.TercetError) as raised:
                cell.client.embed("a")
            assert raised.value.code == grpc.StatusCode.UNAVAILABLE
            pause(cell, is_paused=False)
            assert [len(each.result().embeddings) for each in accepted] == [20] * 8
