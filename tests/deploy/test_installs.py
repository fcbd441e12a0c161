"""Installs the last commit as docs/installing.md says, outside the checkout, and uses it from there."""

import os
import re
import shutil
import subprocess
import sys
import tomllib
import zipfile
from contextlib import contextmanager
from pathlib import Path

import pytest

from tests.support.endpoints import MODEL, Endpoints, wait_until
from tests.support.examples import ROOT, aimed_at, examples
from tests.support.fake_cell import fake_cell
from tests.support.processes import Command

pytestmark = pytest.mark.timeout(1800)

UV = Path(sys.executable).with_name("uv")
GIT_URL = f"git+file://localhost{ROOT}"  # Older versions of pip refuse one with no host.
VERSION = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"]


class Installation:
    """A folder with nothing but a new virtual environment, in which nothing of the checkout is seen."""

    def __init__(self, root, *, compiler):
        self.folder = root / "empty"
        self.folder.mkdir()
        self._log = root / "log"
        path = os.defpath
        if not compiler:
            path = root / "bin"
            path.mkdir()
            for program in ("git", "git-upload-pack", "sh", "curl", "uname"):
                (path / program).symlink_to(shutil.which(program))
        hidden = ("PYTHON", "TERCET_", "VIRTUAL_ENV", "CXX")
        self._environment = {name: value for name, value in os.environ.items() if not name.startswith(hidden)}
        self._environment |= {
            "PATH": f"{self.folder}/.venv/bin{os.pathsep}{path}",
            "TERCET_COMPILATION_CACHE_DIR": str(root / "compiled"),
        }
        self.run(sys.executable, "-m", "venv", "--without-pip", ".venv")

    def run(self, *command, **variables):
        environment = self._environment | variables
        result = subprocess.run(command, cwd=self.folder, env=environment, capture_output=True, text=True)
        assert result.returncode == 0, result.stdout + result.stderr
        return result.stdout

    def pip_install(self, requirement):
        """The cache would hand over a wheel that was built with a compiler."""
        self.run(sys.executable, "-m", "pip", "--python=.venv", "install", "--no-cache-dir", requirement)

    def uv_install(self, requirement):
        """Its cache spares 10 GB of downloads and copies."""
        self.run(UV, "pip", "install", "--python=.venv", requirement)

    def megabytes(self):
        files = [file for file in self.folder.glob(".venv/**/*") if file.is_file() and not file.is_symlink()]
        size = sum(file.stat().st_size for file in files) / 1e6
        print(f"{size:.0f} MB")
        return size

    def packages(self):
        return {path.name.partition("-")[0] for path in self.folder.glob(".venv/lib/*/*/*.dist-info")}

    @contextmanager
    def serving(self, command, *flags):
        arguments = ["tercet", command, MODEL, "--port=0", "--grpc-port=0", *flags]
        with self._log.open("w") as log:
            process = subprocess.Popen(
                arguments, cwd=self.folder, env=self._environment, stdout=log, stderr=log
            )
        try:
            started = Command(process, self._log)
            cell = Endpoints(started.wait_for(r"HTTP: http://(\S+)")[1], started.wait_for(r"gRPC: (\S+)")[1])
            wait_until(lambda: cell.status().ready)
            yield cell
            process.terminate()
            assert process.wait(60) == 0
        finally:
            process.kill()

    def check_first_example(self):
        assert self.run("tercet", "--version") == f"tercet {VERSION}\n"
        first = next(each for each in examples() if "tercet generate" in each.text)
        assert first.page == "README.md"
        self.megabytes()
        with self.serving("serve") as cell:
            output = self.run("sh", "-ec", aimed_at(cell, first.text), TERCET_ADDRESS=cell.grpc_address)
        print(output)
        streamed, _, reply = output.partition('{"id"')
        assert re.search(r"(?i)sky|blue|light", streamed)
        assert ("curl" in first.text) == ('"finish_reason"' in reply)


def test_the_client_needs_no_compiler_and_under_50_megabytes(tmp_path):
    installation = Installation(tmp_path, compiler=False)
    installation.pip_install(f"tercet @ {GIT_URL}")
    assert installation.megabytes() < 50
    with fake_cell() as cell:
        cell.say("Hello")
        assert installation.run("tercet", "generate", "Hi", f"--address={cell.grpc_address}") == "Hello\n"


def test_the_scheduler_needs_no_torch_or_jax(tmp_path):
    installation = Installation(tmp_path, compiler=False)
    installation.pip_install(f"tercet[scheduler] @ {GIT_URL}")
    installation.megabytes()
    assert installation.packages() & {"tercet", "torch", "jax", "jaxlib", "vllm"} == {"tercet"}
    with fake_cell(worker_addresses=(), num_live=0) as idle:  # Only its worker is used.
        idle.say("Hello")
        with installation.serving("scheduler", "--worker-addresses", idle.worker.address) as cell:
            assert installation.run("tercet", "generate", "Hi", f"--address={cell.grpc_address}") == "Hello\n"


def test_a_wheel_serves_on_a_host_with_no_compiler(tmp_path):
    subprocess.run(["git", "clone", "--quiet", "--depth=1", ROOT.as_uri(), tmp_path / "clone"], check=True)
    build = [sys.executable, "-m", "pip", "wheel", "--no-deps", "--wheel-dir", tmp_path / "dist", "."]
    subprocess.run(build, cwd=tmp_path / "clone", check=True, capture_output=True)
    shutil.rmtree(tmp_path / "clone")
    (wheel,) = (tmp_path / "dist").iterdir()
    info = zipfile.Path(wheel, f"tercet-{VERSION}.dist-info/")
    assert "License-Expression: Apache-2.0\n" in (info / "METADATA").read_text()
    assert (info / "licenses/LICENSE").read_text() == (ROOT / "LICENSE").read_text()
    installation = Installation(tmp_path, compiler=False)
    installation.uv_install(f"{wheel}[serve]")
    installation.check_first_example()


def test_a_git_url_serves(tmp_path):
    installation = Installation(tmp_path, compiler=True)
    installation.uv_install(f"tercet[serve] @ {GIT_URL}")
    installation.check_first_example()
