import os
import re
import shlex
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from tercet_cli import errors
from tests.support.endpoints import wait_until


class StandInCell:
    def __init__(self, folder, habits, shutdown_timeout):
        self._folder = folder
        (folder / "events").touch()
        program = [sys.executable, Path(__file__).with_name("stand_ins.py")]
        with (folder / "out").open("w") as out, (folder / "err").open("w") as err:
            # In a session of its own it is like a terminal's foreground job, which Ctrl-C signals whole.
            self.process = subprocess.Popen(
                [*program, "serve", folder, str(shutdown_timeout), *habits],
                stdout=out,
                stderr=err,
                start_new_session=True,
            )

    def read(self, name):
        return (self._folder / name).read_text()

    def wait_for(self, name, text, count=1):
        wait_until(lambda: self.read(name).count(text) >= count)

    def children(self, role=None):
        children = psutil.Process(self.process.pid).children()
        return [child for child in children if role is None or role in child.cmdline()]

    def endings(self):
        return [event for event in self.read("events").splitlines() if re.search("got|drained", event)]


@pytest.fixture
def start(tmp_path):
    cells = []

    def start(*habits, ready=True, shutdown_timeout=600):
        cells.append(cell := StandInCell(tmp_path, habits, shutdown_timeout))
        if ready:
            cell.wait_for("out", "Try")
        return cell

    yield start
    for cell in cells:
        cell.process.kill()
        cell.process.wait()


def assert_gone(processes):
    def is_gone(process):
        try:
            return process.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    assert processes
    wait_until(lambda: all(map(is_gone, processes)))


def test_it_announces_the_cell_once_every_worker_is_live(start, tmp_path):
    (tmp_path / "loading").touch()
    cell = start("serves", "serves", ready=False)
    cell.wait_for("events", "was asked", 3)
    assert cell.read("out") == ""
    (tmp_path / "loading").unlink()
    cell.wait_for("out", "Try")

    serving, http, grpc, example = cell.read("out").splitlines()
    assert (serving, http) == ("Serving m on abacus", "HTTP: http://127.0.0.1:80")
    assert "scheduler has 127.0.0.1:1 127.0.0.1:2" in cell.read("events")
    assert cell.read("err").count("a library's chatter") == 2
    command = shlex.split(example.removeprefix("Try:"))
    assert command[-2:] == ["--address", grpc.removeprefix("gRPC: ")]
    version = subprocess.check_output([*command[: command.index("generate")], "--version"], env={})
    assert version.startswith(b"tercet ")


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_workers_are_stopped_only_after_the_scheduler_has_drained(start, tmp_path, number):
    (tmp_path / "busy").touch()
    cell = start("serves")
    os.killpg(cell.process.pid, number)
    cell.wait_for("events", "scheduler got")
    with pytest.raises(subprocess.TimeoutExpired):
        cell.process.wait(0.3)
    (tmp_path / "busy").unlink()
    assert cell.process.wait(30) == 0
    assert cell.endings() == ["scheduler got SIGTERM", "scheduler drained", "worker got SIGTERM"]


def test_a_second_signal_hurries(start, tmp_path):
    (tmp_path / "busy").touch()
    cell = start("serves")
    children = cell.children()
    cell.process.send_signal(signal.SIGINT)
    cell.wait_for("events", "scheduler got")
    cell.process.send_signal(signal.SIGINT)
    assert cell.process.wait(30) == 0
    assert_gone(children)


def test_a_scheduler_that_overstays_is_killed(start, tmp_path):
    (tmp_path / "busy").touch()
    cell = start("serves", shutdown_timeout=0)
    children = cell.children()
    cell.process.terminate()
    assert cell.process.wait(60) == 0
    assert cell.endings() == ["scheduler got SIGTERM", "worker got SIGTERM"]
    assert_gone(children)


@pytest.mark.parametrize(("number", "code"), [(signal.SIGTERM, 0), (signal.SIGKILL, -signal.SIGKILL)])
def test_no_child_survives_even_if_stopped_or_importing(start, number, code):
    cell = start("imports", "serves", ready=False)
    cell.wait_for("events", "worker started", 2)
    children = cell.children()
    children[-1].suspend()
    cell.process.send_signal(number)
    assert cell.process.wait(30) == code
    assert_gone(children)


def test_it_goes_on_while_one_worker_lives(start):
    cell = start("serves", "serves")
    children, (first, second) = cell.children(), cell.children("worker")
    first.kill()
    cell.wait_for("err", "going on with 1")
    assert cell.process.poll() is None
    second.kill()
    assert cell.process.wait(30) == errors.FAILED
    assert f"worker[{second.pid}] was ended by signal 9" in cell.read("err").splitlines()[-1]
    assert_gone(children)


def test_a_drafter_is_awaited_and_then_restarted_on_its_port_however_it_fails(start, tmp_path):
    (tmp_path / "head").touch()
    cell = start("serves", "drafter:serves", ready=False)
    cell.wait_for("err", "the drafter is loading")
    assert cell.read("out") == ""
    (tmp_path / "head").unlink()
    cell.wait_for("out", "Try")

    (tmp_path / "broken").touch()
    cell.children("drafter")[0].kill()
    cell.wait_for("err", "exited with code 3")
    (tmp_path / "broken").unlink()
    address = re.search(r"drafters are \[(.+)\]", cell.read("events"))[1]
    cell.wait_for("events", f"drafter serves at {address}", 2)
    assert re.findall(r"another in (\S+) s", cell.read("err"))[:2] == ["0.5", "1"]

    children = cell.children()
    cell.process.terminate()
    assert cell.process.wait(30) == 0
    assert_gone(children)


def test_the_cell_ends_with_its_scheduler(start):
    cell = start("serves", "serves")
    cell.children("scheduler")[0].kill()
    assert cell.process.wait(30) == errors.FAILED
    assert re.search(r"scheduler\[\d+\] was ended by signal 9", cell.read("err"))
    assert cell.endings() == 2 * ["worker got SIGTERM"]


@pytest.mark.parametrize(
    ("habit", "code", "message"),
    [
        ("refuses", errors.CANNOT_START, "too little memory"),
        ("crashes", errors.FAILED, "exited with code 1"),
        ("drafter:refuses", errors.CANNOT_START, "the head does not fit"),
    ],
)
def test_a_child_that_cannot_start_gives_one_message(start, habit, code, message):
    cell = start("imports", habit, ready=False)
    assert cell.process.wait(30) == code
    (line,) = cell.read("err").splitlines()
    assert message in line
