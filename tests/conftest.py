import collections
import importlib
import logging
import os
import tempfile

import pytest

from tercet_cli import logs
from tercet_common.garbage_collection import tune_gc
from tests.support.chat_model import DEFAULT_MODEL, STAND_IN, uses_stand_in
from tests.support.processes import served
from tests.support.unused_packages import hide_unused_packages

# Set before libtpu or vLLM is imported, here or in a child process: they would otherwise call out.
os.environ.update(
    TPU_SKIP_MDS_QUERY="1",
    JAX_PLATFORMS="cpu",
    VLLM_NO_USAGE_STATS="1",
    DO_NOT_TRACK="1",
    VLLM_HOST_IP="127.0.0.1",
    RAY_USAGE_STATS_ENABLED="0",
)
os.environ["OPENBLAS_NUM_THREADS"] = "1"  # For NumPy. More would spin between the simulator's products.

hide_unused_packages()

# For the tests of parallelism. A variable would reach child processes, which must ask for their own.
importlib.import_module("jax").config.update("jax_num_cpu_devices", 8)

collect_ignore = [
    "emulated",  # It needs a cross-compiler and QEMU.
    "hosts",  # It changes the network, and so runs only in namespaces of its own.
]

# The folders of a group run in one process. Those of the first share a real cell. Those of the second
# share the import of vLLM, and libtpu, which only one process on a host may load.
GROUPS = {
    **dict.fromkeys(("agents", "cell", "client", "languages"), "cell"),
    **dict.fromkeys(("drafter", "interpreter", "runtime", "training", "worker"), "runtime"),
}

_WORKER_USED_STAND_IN = pytest.StashKey[bool]()


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    items.sort(
        key=lambda item: item.path.parent.name not in GROUPS
    )  # Those take longest, so they start first.
    num_cases = collections.Counter()
    for item in items:
        if marker := item.get_closest_marker("slow_after"):
            num_cases[item.function] += 1
            if num_cases[item.function] > marker.args[0]:
                item.add_marker(pytest.mark.slow)
        folder = item.path.parent.name
        if folder != "interpreter" or not item.get_closest_marker("slow"):  # Those go to any free process.
            item.add_marker(pytest.mark.xdist_group(GROUPS.get(folder, folder)))


def pytest_collection_finish():
    tune_gc()


def pytest_configure(config):
    """Every run begins with an empty compilation cache, and leaves the user's alone."""
    tune_gc()
    cache = tempfile.TemporaryDirectory(prefix="tercet-tests-")
    config.add_cleanup(cache.cleanup)
    os.environ["TERCET_COMPILATION_CACHE_DIR"] = cache.name
    state = tempfile.TemporaryDirectory(prefix="tercet-tests-")  # For the keys of cells that tests kill.
    config.add_cleanup(state.cleanup)
    os.environ["XDG_STATE_HOME"] = state.name


def pytest_sessionfinish(session):
    if hasattr(session.config, "workeroutput"):  # Under xdist, another process writes the summary.
        session.config.workeroutput["uses_stand_in"] = uses_stand_in()


@pytest.hookimpl(optionalhook=True)
def pytest_testnodedown(node):
    if getattr(node, "workeroutput", {}).get("uses_stand_in"):
        node.config.stash[_WORKER_USED_STAND_IN] = True


def pytest_terminal_summary(terminalreporter, config):
    if uses_stand_in() or _WORKER_USED_STAND_IN in config.stash:
        warning = f"WARNING: the hub withholds {DEFAULT_MODEL}, so THE TESTS USED A STAND-IN: {STAND_IN}"
        terminalreporter.write_line(warning, yellow=True)


@pytest.fixture(autouse=True)
def log_levels_are_restored():
    """A command that runs in this process turns on INFO, which a later test of the log would see."""
    loggers = [logging.getLogger(f"tercet_{package}") for package in logs._OWN_PACKAGES]
    levels = {logger: logger.level for logger in loggers}
    yield
    for logger, level in levels.items():
        if logger.level != level:
            logger.setLevel(level)


@pytest.fixture(scope="session")
def cell():
    """`tercet serve` with the real model in float32, shared by every test that needs one."""
    with served("--dtype=float32") as cell:
        yield cell
        cell.wait_idle()
        assert cell.metric("tercet_compilations_total") == cell.compilations_when_ready
