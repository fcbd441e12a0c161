"""Joins the hosts of a replica into one distributed JAX runtime."""

import os
from collections.abc import Mapping
from typing import NamedTuple

# The hosts must compile the same programs, and sum in the same way.
_SHARED_PREFIXES = (
    *("JAX_", "LIBTPU_INIT_ARGS", "TERCET_CPU_ISA", "TOKAMAX_", "TPU_", "XLA_FLAGS"),
    *("XLA_CLIENT_", "XLA_PYTHON_CLIENT_"),  # They size a GPU's pool, which the first host measures for all.
)
# These say which host a process is, or which of that host's devices it has.
_OWN_VARIABLES = (
    *("TPU_WORKER_ID", "TPU_HOSTNAME_OVERRIDE", "TPU_PROCESS_PORT"),
    *("TPU_VISIBLE_CHIPS", "TPU_VISIBLE_DEVICES", "TPU_VISIBLE_DEVICE_PATHS"),
    *("JAX_CUDA_VISIBLE_DEVICES", "JAX_LOCAL_DEVICE_IDS", "JAX_PARTITION_INDEX"),
)

JOIN_SECONDS = 300


class JoinInfo(NamedTuple):
    coordinator: str
    num_hosts: int
    environment: Mapping[str, str]


def shared_environment() -> dict[str, str]:
    return {name: value for name, value in os.environ.items() if _is_shared(name)}


def join(join_info: JoinInfo, host: int) -> None:
    """Block until all hosts have joined. Call it before importing JAX, which reads its variables then.

    On a TPU, `jax.process_index()` follows the host's place in the slice, and need not equal `host`.
    """
    for name in shared_environment():
        if not name.startswith("TPU_"):  # Those describe the host's own chips, unless the first host differs.
            del os.environ[name]
    os.environ.update(join_info.environment)
    import jax

    jax.config.update("jax_enable_preemption_service", False)  # It would take over SIGTERM.
    # Collectives meet by their program's fingerprint, which would cover each host's own call stack.
    jax.config.update("jax_traceback_in_locations_limit", 0)
    jax.distributed.initialize(
        join_info.coordinator,
        join_info.num_hosts,
        host,
        cluster_detection_method="deactivate",
        initialization_timeout=JOIN_SECONDS,
        coordinator_bind_address=join_info.coordinator,
    )


def leave() -> None:
    """Block until all hosts have left. Otherwise JAX would wait for that as the process exits."""
    import jax

    jax.distributed.shutdown()


def _is_shared(name: str) -> bool:
    return name.startswith(_SHARED_PREFIXES) and name not in _OWN_VARIABLES
