"""A trainer's calls, on the real scheduler with fake workers."""

import json

import grpc
import pytest

import tercet
from tercet.v1 import inference_pb2 as pb
from tercet_cli.main import main
from tests.pooling.conftest import MINI_LM
from tests.support.endpoints import wait_until
from tests.support.fake_pooling import pooling
from tests.support.fake_weights import UpdatableWorker
from tests.weight_updates.conftest import ADMIN_KEY, refusal, trainers_cell

FOLDERS = {"first": 1, "second": 2, "third": 3}
CHAT = [{"role": "user", "content": "Hi"}]
API_KEY = {"authorization": "Bearer user"}


@pytest.fixture(scope="module")
def shared():
    with trainers_cell([UpdatableWorker(FOLDERS) for _ in range(2)], api_key=("user",)) as cell:
        yield cell


@pytest.fixture
def cell(shared):
    for worker in shared.workers:
        worker.paused, worker.is_slow, worker.folders = False, False, FOLDERS
    shared.client.resume()
    shared.client.update_weights_from_disk("first")
    return shared


def count(cell, length=1, **options):
    return cell.client.generate([100] * length, max_tokens=3, **options)


def num_open(cell):
    status = cell.status()
    return status.requests_running + status.requests_waiting


def stall(cell, threads, call):
    """Start a request that stays open until the workers are unpaused."""
    for worker in cell.workers:
        worker.paused = True
    before = num_open(cell)
    reply = threads.submit(call)
    wait_until(lambda: num_open(cell) > before)
    return reply


def go_on(cell):
    for worker in cell.workers:
        worker.paused = False


def test_every_api_names_the_new_version(cell):
    reply = cell.http.post("/update_weights_from_disk", json={"model_path": "second", "weight_version": 7})
    assert (
        reply.json().items() >= {"success": True, "num_paused_requests": 0, "weight_version": "7@2"}.items()
    )

    whole = count(cell)
    assert (whole.weight_version, whole.choices[0].token_ids) == ("7@2", [102, 104, 106])
    assert next(cell.client.stream_generate([100], max_tokens=1)).weight_version == "7@2"
    for path, body, field in [
        ("completions", {"prompt": "Hi", "max_tokens": 1}, "system_fingerprint"),
        ("chat/completions", {"messages": CHAT, "max_tokens": 1}, "system_fingerprint"),
        ("messages", {"messages": CHAT, "max_tokens": 1}, "weight_version"),
        ("responses", {"input": "Hi", "max_output_tokens": 1}, "weight_version"),
    ]:
        assert cell.http.post(f"/v1/{path}", json=body).json()[field] == "7@2"
        assert f'"{field}":"7@2"' in cell.http.post(f"/v1/{path}", json=body | {"stream": True}).text
    assert cell.http.get("/weight_info").json() == {"weight_version": "7@2"}
    assert cell.sample("tercet_weights_info", version="7@2") == 1


def test_the_cell_serves_while_loading_and_holds_new_requests_until_open_ones_end(cell, threads, capsys):
    def status_text():
        main(["status", f"--address={cell.grpc_address}", "--api-key=user"])
        return capsys.readouterr().out

    cell.workers[1].is_slow = True
    update = threads.submit(cell.client.update_weights_from_disk, "third")
    wait_until(lambda: cell.workers[0].staged)
    assert count(cell).weight_version == "1"
    assert "weights: 1, and loading new ones" in status_text()

    old = stall(cell, threads, lambda: count(cell, 40))
    cell.workers[1].is_slow = False
    wait_until(lambda: cell.status().weight_update_state == pb.WEIGHT_UPDATE_STATE_WAITING)
    new = threads.submit(count, cell, 40)
    wait_until(lambda: cell.status().requests_held)
    assert "once open replies end (1 held)" in status_text()
    assert cell.sample("tercet_weight_update_state", state="waiting") == 1
    go_on(cell)

    assert (old.result().weight_version, old.result().choices[0].token_ids) == ("1", [101, 102, 103])
    assert (new.result().weight_version, new.result().choices[0].token_ids) == ("3", [103, 106, 109])
    assert (update.result().num_paused_requests, new.result().usage.cached_tokens) == (1, 0)
    assert count(cell, 40).usage.cached_tokens == 32


@pytest.mark.parametrize(
    ("folders", "cause"),
    [({}, "cannot use the weights at model_path: It is not a folder"), ({"second": 3}, "different weights")],
)
def test_one_worker_that_fails_or_disagrees_stops_it_for_all(cell, folders, cause):
    failed = cell.sample("tercet_weight_updates_total", outcome="failed")
    cell.workers[1].folders = folders
    reply = cell.http.post("/update_weights_from_disk", json={"model_path": "second"})
    assert (reply.status_code, reply.json()["success"]) == (400, False)
    assert cause in reply.json()["message"]
    wait_until(lambda: not any(worker.staged for worker in cell.workers))
    assert [worker.info.weights_fingerprint for worker in cell.workers] == ["1", "1"]
    assert count(cell).weight_version == "1"
    assert cell.sample("tercet_weight_updates_total", outcome="failed") == failed + 1


def test_a_call_that_gives_up_releases_the_held_requests_and_changes_nothing(cell, threads):
    old = stall(cell, threads, lambda: count(cell))
    metadata = [("authorization", f"Bearer {ADMIN_KEY}")]
    call = cell.stub.UpdateWeightsFromDisk.future(
        pb.UpdateWeightsFromDiskRequest(model_path="second"), metadata=metadata
    )
    wait_until(lambda: cell.status().weight_update_state == pb.WEIGHT_UPDATE_STATE_WAITING)
    held = threads.submit(count, cell)
    wait_until(lambda: cell.status().requests_held)
    call.cancel()
    wait_until(lambda: not cell.status().requests_held)
    go_on(cell)
    assert old.result().weight_version == held.result().weight_version == "1"
    wait_until(lambda: not any(worker.staged for worker in cell.workers))


def test_an_update_can_abort_open_replies(cell, threads):
    old = stall(cell, threads, lambda: count(cell))
    assert cell.client.update_weights_from_disk("second", abort_all_requests=True).weight_version == "2"
    assert (old.result().weight_version, old.result().choices[0].finish_reason) == (
        "1",
        pb.FINISH_REASON_ABORT,
    )
    go_on(cell)
    assert count(cell).choices[0].token_ids == [102, 104, 106]
    cell.wait_idle()


def test_a_stream_is_resumed_only_on_its_own_weights(cell):
    resumed = {"resume_token_ids": [101], "seed": 1}
    assert count(cell, weight_version="other-label@1", **resumed).choices[0].token_ids == [102, 103]
    assert refusal(count, cell, **resumed).field == "weight_version"
    cell.client.update_weights_from_disk("second")
    body = {"prompt": [100], "weight_version": "1", **resumed}
    error = cell.http.post("/v1/completions", json=body).json()["error"]
    assert (error["code"], error["param"]) == ("weights_changed", "weight_version")


def test_a_pause_that_aborts_keeps_what_was_generated_and_refuses_new_requests(cell, threads):
    cell.workers[0].step_seconds = cell.workers[1].step_seconds = 0.01
    body = {"prompt": [100], "max_tokens": 5000, "stream": True, "return_token_ids": True}
    with cell.http.stream("POST", "/v1/completions", json=body) as stream:
        lines = stream.iter_lines()
        chunks = [next(lines)]
        schema = {"json": {"type": "object", "required": ["a"]}}
        formatted = stall(cell, threads, lambda: cell.client.chat(CHAT, structured_outputs=schema))
        message = stall(
            cell, threads, lambda: cell.http.post("/v1/messages", json={"messages": CHAT, "max_tokens": 9})
        )
        assert cell.http.post("/pause").json() == {"status": "paused"}
        *chunks, done = chunks + [line for line in lines if line]
    cell.workers[0].step_seconds = cell.workers[1].step_seconds = 0
    choices = [json.loads(each.removeprefix("data: "))["choices"][0] for each in chunks]
    token_ids = [token_id for choice in choices for token_id in choice["token_ids"]]
    assert token_ids == list(range(101, 101 + max(1, len(token_ids))))
    assert (choices[-1]["finish_reason"], done) == ("abort", "data: [DONE]")
    assert formatted.result().choices[0].finish_reason == pb.FINISH_REASON_ABORT
    assert message.result().status_code == 503

    go_on(cell)
    assert cell.http.get("/is_paused").json() == {"is_paused": True}
    assert cell.http.get("/health").status_code == 200
    assert refusal(count, cell).code == grpc.StatusCode.UNAVAILABLE
    cell.client.update_weights_from_disk("second")
    assert cell.http.post("/v1/completions", json={"prompt": "Hi"}).status_code == 503
    assert cell.http.post("/resume").json() == {"status": "resumed"}
    assert count(cell).weight_version == "2"
    cell.wait_idle()


def test_a_pause_that_waits_answers_after_the_last_reply(cell, threads):
    old = stall(cell, threads, lambda: count(cell, 40))
    pause = threads.submit(cell.http.post, "/pause?mode=wait&clear_cache=false")
    wait_until(lambda: cell.status().paused)
    assert refusal(count, cell).code == grpc.StatusCode.UNAVAILABLE
    assert not pause.done()
    go_on(cell)
    assert (pause.result().status_code, old.result().choices[0].finish_reason) == (
        200,
        pb.FINISH_REASON_LENGTH,
    )
    cell.client.resume()
    assert count(cell, 40).usage.cached_tokens == 32


async def test_emptying_the_prefix_cache(cell):
    async with tercet.AsyncClient(cell.grpc_address, api_key=ADMIN_KEY) as client:

        async def over_http():
            assert cell.http.post("/reset_prefix_cache").json() == {"success": True}

        async def by_a_pause():
            await client.pause("wait")
            await client.resume()

        for empty in (over_http, by_a_pause, client.reset_prefix_cache):
            count(cell, 40)
            assert count(cell, 40).usage.cached_tokens == 32
            await empty()
            assert count(cell, 40).usage.cached_tokens == 0
        assert (await client.update_weights_from_disk("third", weight_version=5)).weight_version == "5@3"


@pytest.mark.parametrize(
    ("path", "body", "status", "cause"),
    [
        ("/pause?mode=keep", None, 400, "mode is 'keep', but only abort and wait"),
        ("/pause?clear_cache=maybe", None, 400, "clear_cache must be"),
        ("/update_weights", {"update_info": {}}, 400, "call POST /update_weights_from_disk"),
        ("/update_weights_from_disk", {}, 400, "model_path"),
        ("/update_weights_from_disk", {"model_path": "a\0"}, 400, "must name a folder"),
        ("/update_weights_from_disk", {"model_path": "../x"}, 403, "cannot use the weights"),
        ("/update_weights_from_disk", {"model_path": "second", "weight_version": "a@b"}, 400, "64 letters"),
        ("/update_weights_from_disk", {"model_path": "second", "flush_cache": False}, 400, "flush_cache"),
    ],
)
def test_bad_calls_are_refused_by_name(cell, path, body, status, cause):
    reply = cell.http.post(path, json=body)
    assert reply.status_code == status
    assert cause in reply.text
    assert count(cell).weight_version == "1"


def test_an_api_key_is_not_enough(cell):
    for path in ("/update_weights_from_disk", "/pause", "/resume", "/reset_prefix_cache"):
        assert cell.http.post(path, json={"model_path": "second"}, headers=API_KEY).status_code == 403
    for path in ("/is_paused", "/weight_info"):
        assert cell.http.get(path, headers=API_KEY).status_code == 403
    with tercet.Client(cell.grpc_address, api_key="user") as client:
        calls = client.pause, client.resume, client.reset_prefix_cache
        for call in (*calls, lambda: client.update_weights_from_disk("second")):
            assert refusal(call).code == grpc.StatusCode.PERMISSION_DENIED
        assert client.generate([100], max_tokens=1).weight_version == "1"


@pytest.mark.slow_after(1)
@pytest.mark.parametrize(
    ("fields", "settings", "flag"),
    [({}, {"admin_key": None}, "--admin-key"), ({"takes_new_weights": False}, {}, "--weights-dir")],
)
def test_updates_are_off_without_either_flag(fields, settings, flag):
    with trainers_cell([UpdatableWorker(FOLDERS, **fields)], **settings) as cell:
        error = refusal(cell.client.update_weights_from_disk, "second")
        assert error.code == grpc.StatusCode.PERMISSION_DENIED
        assert flag in error.message


@pytest.mark.slow
def test_a_list_to_pool_that_an_update_falls_within_is_all_of_the_new_weights(threads):
    worker = UpdatableWorker(FOLDERS, MINI_LM, **pooling(max_model_len=32, vocab_size=30522))
    worker.script = lambda sequence: [int(worker.info.weights_fingerprint), len(sequence.token_ids)]
    body = {"input": ["a " * (1 + index % 9) for index in range(30)]}
    with trainers_cell([worker], model=MINI_LM, max_queued_sequences=8) as cell:
        during = stall(cell, threads, lambda: cell.http.post("/v1/embeddings", json=body).json())
        update = threads.submit(cell.client.update_weights_from_disk, "second")
        wait_until(lambda: cell.status().weight_update_state == pb.WEIGHT_UPDATE_STATE_WAITING)
        go_on(cell)
        update.result()
        later = cell.http.post("/v1/embeddings", json=body).json()
        assert later["system_fingerprint"] == "2"
        for field in ("system_fingerprint", "data", "usage"):
            assert during.result()[field] == later[field]
        assert cell.sample("vllm:request_prefill_time_seconds_sum") > 0
        pinned = cell.http.post("/v1/embeddings", json=body | {"weight_version": "1"})
        assert pinned.json()["error"]["param"] == "weight_version"
