"""The command line and environment of each child of `tercet serve`."""

import sys
from collections.abc import Mapping, Sequence

from tercet_cli.cell.child import Launch
from tercet_cli.flags.flag import Values
from tercet_cli.flags.table import VARIABLES, flags_of
from tercet_runtime.tpu_host import worker_environments

# The parent has fetched the model, so every child reads the same revision and none waits for the hub.
_FETCHED = {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_PROGRESS_BARS": "1"}


def worker_launches(values: Values, environ: Mapping[str, str]) -> list[Launch]:
    internal = {"host": "::1" if values.get("host") == "::1" else "127.0.0.1", "grpc_port": 0}
    chips = worker_environments(values.get("workers", 1), environ)
    return [_launch("worker", values | internal, {**environ, **chip}) for chip in chips]


def scheduler_launch(values: Values, environ: Mapping[str, str], worker_addresses: Sequence[str]) -> Launch:
    return _launch("scheduler", values | {"worker_addresses": worker_addresses}, environ)


def _launch(role: str, values: Values, environ: Mapping[str, str]) -> Launch:
    flags = flags_of(role)
    arguments = [
        argument for flag in flags if flag.key in values for argument in flag.arguments(values[flag.key])
    ]
    # The parent has read the flags' variables already, and a child's port is not the cell's.
    environment = {name: value for name, value in environ.items() if name not in VARIABLES}
    # -P keeps files in the working folder from shadowing modules.
    return Launch([sys.executable, "-P", "-m", "tercet_cli", role, *arguments], environment | _FETCHED)
