"""Runs the real `tercet` command."""

import re
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path

import psutil

from tests.support.chat_model import chat_model
from tests.support.endpoints import Endpoints, wait_until

START_SECONDS = 500  # Generous: start-up time is the benchmark's business.
TERCET = [sys.executable, "-m", "tercet_cli"]


class Command:
    def __init__(self, process, log):
        self.process = process
        self._log = log

    @property
    def output(self):
        return self._log.read_text()

    def wait_for(self, pattern):
        def found():
            exited = self.process.poll() is not None
            match = re.search(pattern, self.output)
            assert match or not exited, self.output
            return match

        return wait_until(found, START_SECONDS)

    def descendants(self):
        return psutil.Process(self.process.pid).children(recursive=True)

    def role(self, name):
        (child,) = [child for child in self.descendants() if name in child.cmdline()]
        return child


@contextmanager
def tercet(*arguments):
    with tempfile.NamedTemporaryFile() as log:
        process = subprocess.Popen([*TERCET, *arguments], stdout=log, stderr=subprocess.STDOUT)
        try:
            yield Command(process, Path(log.name))
        finally:
            process.kill()
            process.wait()


@contextmanager
def served(*flags, model=None):
    with tercet("serve", model or chat_model(), "--port=0", "--grpc-port=0", *flags) as command:
        address = r"((?:[\d.]+|\[[:\w]+\]):\d+)"
        command.wait_for("Try: ")
        cell = Endpoints(command.wait_for(f"http://{address}")[1], command.wait_for(f"gRPC.*?{address}")[1])
        cell.command = command
        cell.compilations_when_ready = cell.metric("tercet_compilations_total")
        with cell.channel:
            yield cell
