"""How one host's tiers tell of their changes."""

import threading
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from tercet.v1 import worker_pb2


class BlockKind(NamedTuple):
    """Blocks of one kind have the same parts on a host, and so the same size."""

    tier_rank: int  # The first of the data-parallel ranks that lie on the same hosts.
    group: int


class Change(NamedTuple):
    tier: worker_pb2.Tier.ValueType
    kind: BlockKind
    hashes: list[bytes]
    removed: bool = False


class Update(NamedTuple):
    """One host's part of a TierReport."""

    changes: Sequence[Change]
    epoch: int
    is_listing: bool


class Journal:
    """Each tier changes its index and records the change under `lock`, so a listener sees them in order.

    The lock is never held while blocks are copied, or during a call to the disk.
    """

    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.listener: Callable[[Update], None] | None = None  # It is called on any thread.
        self.epoch = 0  # No block of an earlier one is left.
        self.is_listing = False

    def record(self, changes: Iterable[Change]) -> None:
        if some := [change for change in changes if change.hashes]:
            self.tell(some)

    def tell(self, changes: Sequence[Change] = ()) -> None:
        """Send an update. With no changes, it only gives the epoch and the state of the listing."""
        if self.listener:
            self.listener(Update(changes, self.epoch, self.is_listing))
