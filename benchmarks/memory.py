"""Resident memory, of a tree of processes."""

import re
from dataclasses import dataclass
from pathlib import Path

import psutil


@dataclass(frozen=True)
class Resident:
    """Sums over processes, so a page that two of them share counts twice, as do peaks that never met."""

    bytes: int
    peak_bytes: int


def read_resident(root_pid: int) -> Resident:
    root = psutil.Process(root_pid)
    # The kernel keeps each process's peak, which sampling would miss.
    statuses = "".join(
        Path(f"/proc/{process.pid}/status").read_text() for process in (root, *root.children(recursive=True))
    )

    def total(name: str) -> int:
        return 1024 * sum(map(int, re.findall(rf"^{name}:\s*(\d+) kB$", statuses, re.MULTILINE)))

    return Resident(total("VmRSS"), total("VmHWM"))
