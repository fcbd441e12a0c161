"""How many fronts a cell gets, and the flags that they are started with."""

import os

import pytest

from tercet_cli.cell.front_count import settle_front_count
from tercet_cli.cell.front_processes import FrontProcesses
from tercet_cli.cell.supervised_process import RestartPolicy
from tercet_cli.errors import UsageError
from tercet_cli.flags.reader import read_values
from tercet_cli.roles import model_source
from tercet_common.dataclass_flags import from_values
from tercet_common.settings import FrontSettings

REMOTE = "scheduler m --worker-addresses worker.example:1"


def read(line, environ=None):
    command, *arguments = line.split() if isinstance(line, str) else line
    return read_values(command, "", arguments, environ or {})


@pytest.mark.parametrize(
    ("line", "cores", "gibibytes", "count"),
    [
        ("serve m", 64, None, 1),
        ("serve m -asc 3", 2, None, 3),
        ("serve m --platform tpu", 7, None, 1),
        ("serve m --platform tpu", 16, None, 4),
        ("serve m --platform gpu --api-server-count auto", 200, None, 8),
        ("scheduler m --worker-addresses 127.0.0.1:1 localhost:2", 64, None, 1),
        (REMOTE, 16, None, 4),
        (REMOTE, 64, 2, 1),
        (REMOTE, 64, 3, 3),
    ],
)
def test_the_default(line, cores, gibibytes, count, tmp_path, monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: range(cores))
    for folder in ("proc/self", "sys/fs/cgroup"):
        (tmp_path / folder).mkdir(parents=True)
    (tmp_path / "proc/self/cgroup").write_text("0::/\n")
    (tmp_path / "sys/fs/cgroup/memory.max").write_text(f"{gibibytes * 2**30 if gibibytes else 'max'}\n")
    values = settle_front_count(read(line), {"JAX_PLATFORMS": "cpu"}, tmp_path, tmp_path)
    assert values["api_server_count"] == count


@pytest.mark.parametrize("line", ["serve m -asc 0", f"{REMOTE} -asc 0", "serve m -asc 65"])
def test_a_count_that_cannot_serve_is_refused(line):
    with pytest.raises(UsageError, match="--api-server-count"):
        read(line)


@pytest.mark.parametrize("credential", ["--cell-key k", "--cell-key-file key", "--cell-tls-dir ."])
def test_a_port_for_fronts_is_never_open_to_everyone(credential):
    line = f"{REMOTE} --front-port 9 --api-key a --admin-key b"
    with pytest.raises(UsageError, match="--front-port needs --cell-key"):
        read(line)
    assert read(f"{line} {credential}")["front_port"] == 9


def test_a_schedulers_own_front_gets_its_settings_and_no_secret_on_the_command_line():
    flags = (
        'front m --revision r --scheduler-address [::1]:1 --shared-socket-fd 9 --allowed-origins ["*"] '
        '--seed 0 --served-model-name a b --limit-mm-per-prompt {"image":2} --max-client-memory 1G '
        '--mm-processor-kwargs {"max_pixels":9} '
        "--no-enable-log-requests --api-key hidden1 hidden2 --cell-key hidden3"
    )
    settings = from_values(FrontSettings, values := read(flags), source=model_source(values))
    spec = FrontProcesses({}, RestartPolicy())._spec(1, settings)
    values = read(spec.command[spec.command.index("front") :], spec.environment)
    assert from_values(FrontSettings, values, source=model_source(values)) == settings
    assert "hidden" not in str(spec.command)
