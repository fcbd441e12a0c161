"""The command line and environment of each child of `tercet serve`."""

import sys
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from tercet_cli.cell.child_process import ProcessSpec
from tercet_cli.cell.core_affinity import CoreShare, share_host_cores
from tercet_cli.cell.device_shares import NO_GPU, accelerator_of, share_devices
from tercet_cli.command_settings import ServeSettings
from tercet_cli.commands import COMMANDS, VARIABLES
from tercet_common.dataclass_flags import Values, from_values
from tercet_common.settings import TierSettings
from tercet_runtime.gpu_host import MEMORY_SHARE
from tercet_runtime.tpu_host import PCI_DEVICES

# The parent has fetched the model, so every child reads the same revision and none waits for the hub.
_OFFLINE = {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_PROGRESS_BARS": "1"}
_THREADS_VARIABLE = "TERCET_CPU_THREADS"


def worker_specs(
    values: Values, environ: Mapping[str, str], pci_devices: Path = PCI_DEVICES
) -> list[ProcessSpec]:
    roles = from_values(ServeSettings, values).worker_roles
    # No other worker can join this cell, so there is none to hand over to.
    if roles == ["both"] and not from_values(TierSettings, values).has_kv_tiers:
        values = {"kv_staging_tokens": 0} | values
    shares = share_devices(values, environ, pci_devices)
    devices = shares.worker_environments() if shares else [{} for _ in roles]
    if values.get("draft_devices") != "worker":
        values = {key: value for key, value in values.items() if key != "draft_devices"}
    specs = []
    numbers: Counter[str] = Counter()
    for role, own in zip(roles, devices, strict=True):
        numbers[role] += 1
        spec = command_spec("worker", _behind_scheduler(values) | {"role": role}, {**environ, **own})
        specs.append(replace(spec, name=f"{'worker' if role == 'both' else role}-{numbers[role]}"))
    if len(specs) == 1 or any(devices) or environ.get(_THREADS_VARIABLE):
        return specs
    return list(map(_pin_to_cores, specs, share_host_cores(len(specs))))


def drafter_spec(values: Values, environ: Mapping[str, str], pci_devices: Path = PCI_DEVICES) -> ProcessSpec:
    """Runs it on the CPU, unless --draft-devices is a number."""
    # The pool, platform, dtype and shards are the target's, and n-gram lookup has no model to size.
    withheld = {"kv_cache_tokens", "platform", "dtype", "tensor_parallel_size"}
    if values["speculative"] == "ngram":
        withheld |= {"max_model_len", "max_num_seqs"}
    own = {key: value for key, value in values.items() if key not in withheld}
    if isinstance(devices := values.get("draft_devices"), int):
        shares = share_devices(values, environ, pci_devices)
        assert shares
        if "gpu_memory_utilization" in values:  # A drafter has no such flag.
            environ = {MEMORY_SHARE: str(values["gpu_memory_utilization"]), **environ}
        own |= {"platform": accelerator_of(values, environ, pci_devices), "tensor_parallel_size": devices}
        return command_spec(
            "drafter", _behind_scheduler(own), {**environ, **shares.drafter_environment(devices)}
        )
    return command_spec("drafter", _behind_scheduler(own), {**environ, **NO_GPU, "JAX_PLATFORMS": "cpu"})


def scheduler_spec(
    values: Values,
    environ: Mapping[str, str],
    worker_addresses: Sequence[str],
    drafter_addresses: Sequence[str],
) -> ProcessSpec:
    addresses = {"worker_addresses": worker_addresses, "drafter_addresses": drafter_addresses}
    spec = command_spec("scheduler", values | addresses, {**environ, **NO_GPU})
    return replace(spec, loads_while_listening=False)


def _behind_scheduler(values: Values) -> Values:
    """Puts a child on a free loopback port. The cell's own ports are the scheduler's."""
    own = {key: value for key, value in values.items() if key != "probe_port"}
    return own | {"host": "::1" if values.get("host") == "::1" else "127.0.0.1", "grpc_port": 0}


def _pin_to_cores(spec: ProcessSpec, share: CoreShare) -> ProcessSpec:
    return replace(
        spec, environment={**spec.environment, _THREADS_VARIABLE: str(share.threads)}, cores=share.cores
    )


def command_spec(command: str, values: Values, environ: Mapping[str, str]) -> ProcessSpec:
    """Passes on those of `values` that are settings of the command."""
    flags = COMMANDS[command].flags
    given = [(flags[key], value) for key, value in values.items() if key in flags and flags[key].help]
    arguments = [each for flag, value in given if not flag.secret for each in flag.format_arguments(value)]
    # The parent has read the flags' variables already, and a child's port is not the cell's.
    environment = {name: value for name, value in environ.items() if name not in VARIABLES}
    environment |= {flag.variable: flag.format_variable(value) for flag, value in given if flag.secret}
    # -P keeps files in the working folder from shadowing modules.
    return ProcessSpec(
        command, [sys.executable, "-P", "-m", "tercet_cli", command, *arguments], environment | _OFFLINE
    )
