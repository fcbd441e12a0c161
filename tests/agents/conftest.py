"""Installs the pinned clients into pytest's cache, where they cannot disturb Tercet's own environment."""

import filecmp
import shutil
import sys

import pytest

from tests.agents.documented import CLIENTS
from tests.agents.sandbox import Sandbox, require_namespaces
from tests.languages.tools import require, run


@pytest.fixture(scope="session")
def python_clients(pytestconfig):
    """The folder of programs of a virtual environment that has the Python clients."""
    folder = pytestconfig.cache.mkdir("python-clients")
    run("uv", "venv", "--quiet", "--allow-existing", "--python", sys.executable, folder)
    run("uv", "pip", "sync", "--quiet", "--python", folder / "bin/python", CLIENTS / "requirements.lock")
    return folder / "bin"


@pytest.fixture(scope="session")
def node_clients(pytestconfig):
    """The folder of a package that depends on the AI SDK and the coding agents."""
    require("node", "npm")
    folder = pytestconfig.cache.mkdir("node-clients")
    for name in ("package.json", "package-lock.json", "ai_sdk.js"):
        shutil.copy(CLIENTS / name, folder)
    lock, installed = folder / "package-lock.json", folder / "node_modules/installed-lock.json"
    if not (installed.exists() and filecmp.cmp(lock, installed, shallow=False)):
        run("npm", "ci", "--ignore-scripts", "--prefer-offline", "--no-audit", "--no-fund", cwd=folder)
        # The one install script that is needed. It links the native program into place.
        run("node", "node_modules/@anthropic-ai/claude-code/install.cjs", cwd=folder)
        shutil.copy(lock, installed)
    return folder


@pytest.fixture
def sandbox_for(tmp_path, python_clients, node_clients):
    """Gives a function that makes a sandbox around a cell, with every client on its PATH."""
    require_namespaces()
    return lambda cell: Sandbox(tmp_path, cell.http_url, [python_clients, node_clients / "node_modules/.bin"])
