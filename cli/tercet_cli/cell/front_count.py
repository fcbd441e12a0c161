"""Settles --api-server-count: how many fronts a scheduler has behind its ports."""

import logging
from collections.abc import Iterator, Mapping
from pathlib import Path

from tercet_cli.cell.device_shares import accelerator_of
from tercet_cli.cell.draft_devices import uses_the_cpu
from tercet_common.dataclass_flags import Values
from tercet_common.settings import SchedulerSettings
from tercet_kernels.cores import cgroup_folders, usable_cores
from tercet_runtime.tpu_host import PCI_DEVICES

logger = logging.getLogger(__name__)

_CORES_PER_FRONT = 4  # The engine, the workers' hosts and the kernel need the rest.
_MOST_BY_DEFAULT = 8  # More than one engine can keep busy.
_PROCESS_BYTES = 512 * 2**20  # The engine or a front, with a large vocabulary and no client.
_LOOPBACK_HOSTS = ("127.", "localhost:", "[::1]:")


def settle_front_count(
    values: Values, environ: Mapping[str, str], pci_devices: Path = PCI_DEVICES, root: Path = Path("/")
) -> Values:
    """Returns the values of `serve` or `scheduler`, with a number of fronts.

    A scheduler must listen before any worker has told it its platform. So it takes workers on its own host to
    have that host's, and never counts as being beside those that are elsewhere.
    """
    if "api_server_count" in values:
        return values
    are_beside = all(each.startswith(_LOOPBACK_HOSTS) for each in values.get("worker_addresses", ()))
    if are_beside and not accelerator_of(values, environ, pci_devices) and uses_the_cpu(values, environ):
        return values | {"api_server_count": 1}
    cores = usable_cores(root)
    count = max(1, min(_MOST_BY_DEFAULT, cores // _CORES_PER_FRONT, *_fronts_that_fit(values, root)))
    if count > 1:
        logger.info(
            "%d fronts will serve clients, for %d cores; --api-server-count changes that", count, cores
        )
    return values | {"api_server_count": count}


def _fronts_that_fit(values: Values, root: Path) -> Iterator[int]:
    """Yields a number for each limit on memory, such as a container's."""
    budgets = ("max_client_memory", "max_stored_responses_memory")
    reserved = _PROCESS_BYTES + sum(values.get(key, getattr(SchedulerSettings, key)) for key in budgets)
    for folder in cgroup_folders(root, "memory"):
        for path in (folder / "memory.max", folder / "memory.limit_in_bytes"):  # Versions 2 and 1.
            if path.exists() and (limit := path.read_text().strip()) != "max":
                yield (int(limit) - reserved) // _PROCESS_BYTES
