from tercet.v1 import worker_pb2
from tercet_common.protocol import PROTOCOL_VERSION
from tercet_scheduler.engine.worker_registry import WorkerRegistry


def test_the_count_of_compilations_outlasts_a_warm_restart():
    workers = WorkerRegistry(["drafter"], tokenizer_fingerprint="")
    workers.expect("worker")
    totals = []
    for count in (7, 7, 0, 1):  # Cold, dialled again, warm, and once more with a program to compile.
        info = worker_pb2.WorkerInfo(protocol_version=PROTOCOL_VERSION, cache_groups=[{}], compilations=count)
        workers.join("worker", info, 1)
        workers.record_drafters("worker", [worker_pb2.DrafterState(live=False)])
        workers.record_drafters("worker", [worker_pb2.DrafterState(live=True, compilations=count)])
        totals.append(workers.compilations)
    assert totals == [14, 14, 14, 16]


def test_a_workers_own_drafter_is_reported_apart_from_the_cells():
    workers = WorkerRegistry(["drafter"], tokenizer_fingerprint="")
    workers.expect("worker")
    limits = {"has_own_drafter": True}
    info = worker_pb2.WorkerInfo(protocol_version=PROTOCOL_VERSION, cache_groups=[{}], draft_limits=limits)
    workers.join("worker", info, 1)
    workers.record_drafters("worker", [worker_pb2.DrafterState(live=True)])
    assert [(each.address, each.live) for each in workers.drafters] == [("drafter", False), ("worker", True)]
