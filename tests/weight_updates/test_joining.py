"""Workers and schedulers that die, restart or come late never let two versions mix."""

import random
import threading

import grpc
import pytest

import tercet
from tercet.v1 import inference_pb2 as pb
from tercet_scheduler.engine.weights import link
from tests.core.harness import DECODE, PREFILL
from tests.support.endpoints import wait_until
from tests.support.fake_weights import UpdatableWorker
from tests.weight_updates.conftest import num_live, refusal, trainers_cell

QUICK = {"heartbeat_timeout": 2.0}


def wait_on(cell, weights):
    """Until every worker is live on these weights."""
    wait_until(
        lambda: (
            all(each.info.weights_fingerprint == weights for each in cell.workers)
            and num_live(cell) == len(cell.workers)
        )
    )


def kept_out(cell, cause):
    return wait_until(
        lambda: [each for each in cell.status().workers if cause in each.detail and not each.live]
    )


def test_a_worker_that_dies_during_an_update_rejoins_on_the_new_weights(threads):
    workers = [UpdatableWorker({"second": 2}) for _ in range(2)]
    with trainers_cell(workers) as cell:
        workers[1].is_slow = True
        update = threads.submit(cell.client.update_weights_from_disk, "second")
        wait_until(lambda: workers[1].num_loads)
        cell.run(workers[1].restart())
        assert update.result().weight_version == "2"
        kept_out(cell, "it is loading the cell's weights")
        assert cell.client.generate([100], n=4, max_tokens=1).timing.workers == [workers[0].address]
        workers[1].is_slow = False
        wait_on(cell, "2")


@pytest.mark.slow
def test_one_that_finds_the_folder_overwritten_is_kept_out_until_the_next_update(caplog):
    folders = {"latest": 2}
    with trainers_cell([UpdatableWorker(folders)], **QUICK) as cell:
        cell.client.update_weights_from_disk("latest", weight_version="a")
        folders["latest"] = 3
        cell.run(cell.worker.restart())
        kept_out(cell, "It has been overwritten, and now holds 3")
        assert "cannot join: it cannot load the cell's weights, a@2, from 'latest'" in caplog.text
        wait_until(lambda: not cell.worker.staged)
        assert not cell.status().ready

        assert "not a folder" in refusal(cell.client.update_weights_from_disk, "missing").message
        assert cell.client.update_weights_from_disk("latest").weight_version == "3"
        assert cell.client.generate([100], max_tokens=1).choices[0].token_ids == [103]


@pytest.mark.slow
def test_one_that_finds_the_folder_deleted_tries_again(monkeypatch):
    monkeypatch.setattr(link, "_RETRY_SECONDS", 0)
    workers = [UpdatableWorker({"second": 2}) for _ in range(2)]
    with trainers_cell(workers, **QUICK) as cell:
        cell.client.update_weights_from_disk("second")
        workers[1].folders = {}
        cell.run(workers[1].restart())
        kept_out(cell, "It is not a folder")
        cell.client.update_weights_from_disk("second")  # It has no say.
        workers[1].folders = workers[0].folders
        wait_on(cell, "2")


@pytest.mark.slow
def test_an_update_fails_if_every_worker_is_lost(threads):
    with trainers_cell([UpdatableWorker({"second": 2})]) as cell:
        cell.worker.is_slow = True
        update = threads.submit(refusal, cell.client.update_weights_from_disk, "second")
        wait_until(lambda: cell.worker.num_loads)
        cell.run(cell.worker.restart())
        assert update.result().code == grpc.StatusCode.UNAVAILABLE
        assert cell.client.generate([100], max_tokens=1).weight_version == "1"


@pytest.mark.slow_after(1)
@pytest.mark.parametrize("folder_stays", [True, False])
def test_a_new_scheduler_moves_to_the_latest_weights_that_any_worker_has(folder_stays, threads):
    folders = {"second": 2}
    stale, updated = workers = [UpdatableWorker(folders) for _ in range(2)]
    with trainers_cell(workers) as cell:
        cell.client.update_weights_from_disk("second", weight_version="a")
        wait_on(cell, "2")
    stale.forget_updates()
    if not folder_stays:
        folders.clear()

    updated.info.protocol_version += 1  # So that it comes second.
    with trainers_cell(workers, num_live=1) as cell:
        stale.paused = True
        old = threads.submit(cell.client.generate, [100], max_tokens=3)
        wait_until(lambda: cell.status().requests_running)
        updated.info.protocol_version -= 1
        wait_until(lambda: cell.status().weight_update_state == pb.WEIGHT_UPDATE_STATE_WAITING)
        new = threads.submit(cell.client.generate, [100], max_tokens=3)
        wait_until(lambda: cell.status().requests_held)
        stale.paused = False
        assert (old.result().weight_version, old.result().choices[0].token_ids) == ("1", [101, 102, 103])
        assert (new.result().weight_version, new.result().choices[0].token_ids) == ("a@2", [102, 104, 106])
        if folder_stays:
            wait_on(cell, "2")
        else:
            assert [each.address for each in kept_out(cell, "It is not a folder")] == [stale.address]


def test_the_python_client_does_not_resume_on_other_weights():
    worker = UpdatableWorker({"second": 2})
    worker.step_seconds = 0.02
    with trainers_cell([worker], shutdown_timeout=0.0) as cell:
        cell.client.update_weights_from_disk("second")
        client = tercet.Client(cell.grpc_address, timeout=60)
        stream = client.stream_generate([100], max_tokens=5000)
        assert next(stream).weight_version == "2"
    worker.forget_updates()
    with client, trainers_cell([worker], grpc_port=int(cell.grpc_address.rpartition(":")[2])):
        assert "the cell's weights are 1" in refusal(list, stream).message


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(2))
def test_under_load_with_random_updates_and_restarts_each_reply_has_one_version(seed, threads):
    folders = {str(weights): weights for weights in range(1, 9)}
    workers = [UpdatableWorker(folders, role=role) for role in (PREFILL, DECODE, DECODE)]
    chance, stop = random.Random(seed), threading.Event()

    def keep_asking():
        versions = set()
        while not stop.is_set():
            reply = cell.client.generate(list(range(61, 101)), max_tokens=10, n=2)
            versions.add(stride := int(reply.weight_version))
            assert all(each.token_ids == [100 + stride * i for i in range(1, 11)] for each in reply.choices)
        return versions

    for worker in workers:
        worker.step_seconds = 0.002
    with trainers_cell(workers, min_handover_tokens=1) as cell:
        clients = [threads.submit(keep_asking) for _ in range(4)]
        try:
            for _ in range(12):
                wait_until(lambda: num_live(cell) > 1)
                update = threads.submit(
                    cell.client.update_weights_from_disk, path := chance.choice(list(folders))
                )
                if chance.random() < 0.5:
                    cell.run(chance.choice(workers).restart())
                assert update.result().weight_version == path
        finally:
            stop.set()
        assert len(set().union(*(each.result() for each in clients))) > 2
        assert cell.metric("tercet_handovers_total") > 0
        wait_on(cell, path)
        cell.wait_idle()
