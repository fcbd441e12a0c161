"""What a case gives the process that measures it."""

from collections.abc import Callable, Mapping
from typing import NamedTuple


class NoGpuError(Exception):
    pass


class NotRunError(Exception):
    """A case that this installation cannot run, which is no fault of a kernel."""


class Run(NamedTuple):
    start: Callable[[], None]  # Queue the work on the card.
    wait: Callable[[], object]
    error: Callable[[], float | None]  # That of the latest output, against float64.
    calls: int = 1  # Of the kernel, in each `start`.


class Trial(NamedTuple):
    device: str
    prepare: Callable[[Mapping[str, int]], Run]  # It takes what differs from the default tiles.
    num_bytes: int = 0
    operations: int = 0
