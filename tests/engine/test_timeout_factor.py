"""Both watchdogs give a step its `timeout_factor`, and no later one. The tests turn their clocks by hand."""

import itertools

import pytest

from tercet.v1 import worker_pb2
from tercet_scheduler.core.step import ProtocolError
from tercet_scheduler.engine.watchdog import Watchdog
from tercet_worker.watchdog import Watchdog as WorkerWatchdog


def scheduler_with(*factors):
    """Its ticks are seconds."""
    watchdog = Watchdog(heartbeat_timeout=5, step_timeout=10)
    for step_id, factor in enumerate(factors, 1):
        watchdog.sent(worker_pb2.StepRequest(plan={"step_id": step_id, "timeout_factor": factor}))
    return watchdog


def beat(watchdog, seconds):
    for _ in range(seconds):
        watchdog.heard(worker_pb2.StepResponse(heartbeat={}))
        watchdog.tick()


def test_the_scheduler_waits_for_a_long_step_and_for_the_one_behind_it():
    beat(watchdog := scheduler_with(8, 0), 80)
    with pytest.raises(ProtocolError, match="step 1 within 80 s"):
        watchdog.tick()
    beat(watchdog := scheduler_with(8, 0), 80)
    watchdog.heard(worker_pb2.StepResponse(result={"step_id": 1}))
    beat(watchdog, 10)
    with pytest.raises(ProtocolError, match="step 2 within 10 s"):
        watchdog.tick()


def test_a_long_step_does_not_excuse_silence():
    watchdog = scheduler_with(8)
    for _ in range(5):
        watchdog.tick()
    with pytest.raises(ProtocolError, match="no heartbeat for 5 s"):
        watchdog.tick()


def test_a_worker_waits_for_a_long_step_until_it_or_its_stream_ends(monkeypatch):
    def ticks_allowed():
        with watchdog.watching():
            return next(count for count in itertools.count() if watchdog.tick())

    monkeypatch.setattr(WorkerWatchdog, "_watch", lambda _: None)  # It would end the process.
    watchdog = WorkerWatchdog()
    watchdog.restart(1000)
    watchdog.begin_step(8)
    watchdog.begin_step(0)
    assert ticks_allowed() == 80
    watchdog.end_step()
    assert ticks_allowed() == 10
    watchdog.begin_step(8)
    watchdog.restart(1000)
    assert ticks_allowed() == 10
