"""Runs a client with an empty home folder, in a network namespace where it can reach only the cell.

The cell appears there at its default address, so the settings in the docs work as they are written. Any
other cells are at the next ports.
"""

import contextlib
import os
import socket
import subprocess
import sys
import threading
from pathlib import Path
from urllib.parse import urlsplit

from deploy.network import ISOLATED
from tests.languages.tools import give_up, require
from tests.support.examples import ROOT

_TIMEOUT_SECONDS = 300
_NO_TELEMETRY = {
    "DO_NOT_TRACK": "1",
    "LANGSMITH_TRACING": "false",
    "LITELLM_LOCAL_MODEL_COST_MAP": "True",
    "OPENAI_AGENTS_DISABLE_TRACING": "1",
}


def require_namespaces():
    require("unshare", "ip")
    if error := subprocess.run([*ISOLATED, "true"], capture_output=True, text=True).stderr:
        give_up(f"cannot create namespaces: {error}")


class Sandbox:
    def __init__(self, folder, cell_url, program_folders, other_cell_urls=()):
        self.home = folder / "home"
        self.workspace = folder / "workspace"
        self.home.mkdir()
        self.workspace.mkdir()
        self._cells = [urlsplit(url) for url in (cell_url, *other_cell_urls)]
        # Nothing else is inherited, so no real key or proxy reaches a client.
        self._environment = _NO_TELEMETRY | {
            "HOME": str(self.home),
            "PATH": os.pathsep.join([*map(str, program_folders), os.environ["PATH"]]),
            "PYTHONPATH": str(ROOT),
        }

    def run(self, script):
        """Runs a shell script in the workspace, and returns its standard output."""
        ours, theirs = socket.socketpair()
        launcher = [sys.executable, Path(__file__).with_name("sandbox_launcher.py"), str(theirs.fileno())]
        with theirs:
            process = subprocess.Popen(
                [*ISOLATED, *launcher, str(len(self._cells)), "sh", "-ec", script],
                cwd=self.workspace,
                env=self._environment,
                pass_fds=[theirs.fileno()],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                text=True,
            )
        with process, ours:
            try:
                _, descriptors, _, _ = socket.recv_fds(ours, 1, len(self._cells))
                assert descriptors, process.stderr.read()
                with contextlib.ExitStack() as stack:
                    for descriptor, cell in zip(descriptors, self._cells, strict=True):
                        stack.enter_context(self._forwarding(socket.socket(fileno=descriptor), cell))
                    output, errors = process.communicate(timeout=_TIMEOUT_SECONDS)
            finally:
                process.kill()
        assert process.returncode == 0, output + errors
        return output

    @contextlib.contextmanager
    def _forwarding(self, listener, cell):
        """Passes each connection that the listener accepts to the cell."""

        def accept():
            with contextlib.suppress(OSError):  # The listener was shut down.
                while True:
                    client, _ = listener.accept()
                    threading.Thread(target=self._forward, args=[client, cell], daemon=True).start()

        thread = threading.Thread(target=accept)
        thread.start()
        with listener:
            try:
                yield
            finally:
                listener.shutdown(socket.SHUT_RDWR)
                thread.join()

    def _forward(self, client, url):
        with client, socket.create_connection((url.hostname, url.port)) as cell:
            replies = threading.Thread(target=_copy, args=[cell, client], daemon=True)
            replies.start()
            _copy(client, cell)
            replies.join()


def _copy(source, destination):
    with contextlib.suppress(OSError):
        while data := source.recv(65536):
            destination.sendall(data)
    with contextlib.suppress(OSError):
        destination.shutdown(socket.SHUT_WR)
