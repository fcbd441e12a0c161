import os
import signal
import subprocess

import pytest

from tests.support.fake_cell import fake_cell
from tests.support.fake_device import count_up
from tests.support.processes import TERCET


@pytest.fixture(autouse=True)
def children_heed_sigint():
    """A test run that a shell put in the background ignores SIGINT, and its children would too."""
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, previous)


@pytest.fixture(scope="module")
def shared_cell():
    with fake_cell() as cell:
        yield cell


@pytest.fixture
def cell(shared_cell):
    """A scheduler with a fake worker, in place of the real cell."""
    shared_cell.worker.script, shared_cell.worker.step_seconds = count_up, 0
    return shared_cell


@pytest.fixture
def run():
    """Runs the real command to its end."""

    def run(*arguments, stdin="", **environ):
        return subprocess.run(
            [*TERCET, *map(str, arguments)],
            input=stdin,
            capture_output=True,
            text=True,
            env=os.environ | {"HF_HUB_OFFLINE": "1"} | environ,
            timeout=120,
        )

    return run
