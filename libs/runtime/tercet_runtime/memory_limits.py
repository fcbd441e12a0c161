"""How much of the host's memory this process may use, under its control groups' limits. It needs no JAX."""

from collections.abc import Iterator
from pathlib import Path

import psutil

from tercet_kernels.cores import cgroup_folders

# For cgroup versions 2 and 1: the limit's file, the usage's file, and memory.stat's key for page cache.
_MEMORY_FILES = (
    ("memory.max", "memory.current", "inactive_file"),
    ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
)


def total_and_free_bytes(root: Path = Path("/")) -> tuple[int, int]:
    """Return the machine's, or those of the tightest cgroup limit on this process where they are less."""
    machine = psutil.virtual_memory()
    totals, frees = zip((machine.total, machine.available), *_cgroup_limits(root), strict=True)
    return min(totals), min(frees)


def _cgroup_limits(root: Path) -> Iterator[tuple[int, int]]:
    for folder in cgroup_folders(root, "memory"):
        for limit_name, usage_name, reclaimable in _MEMORY_FILES:
            if (folder / limit_name).exists() and (
                limit := (folder / limit_name).read_text().strip()
            ) != "max":
                used = int((folder / usage_name).read_text())
                if (stat_file := folder / "memory.stat").exists():  # Sandboxes such as gVisor have none.
                    used -= int(dict(map(str.split, stat_file.read_text().splitlines())).get(reclaimable, 0))
                yield int(limit), max(0, int(limit) - used)
