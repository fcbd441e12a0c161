"""The prefix cache beyond one rank's pools: a worker's host memory and disk, and the other workers.

Full blocks are *saved* to the tiers soon after they are computed, so evicting one from the device waits for
nothing. A sequence that finds more of its prefix elsewhere than on its device *restores* that before it runs.
"""

import enum
from typing import TYPE_CHECKING, NamedTuple, Protocol

if TYPE_CHECKING:
    from tercet_scheduler.core.sequence import Sequence


class Tier(enum.Enum):
    DEVICE = "device"
    HOST = "host"
    DISK = "disk"


class Place(NamedTuple):
    worker: str
    dp_rank: int  # For a tier that several ranks share, the first of them.
    tier: Tier


class CacheObserver(Protocol):
    """Hears of every copy of a block: once when it is stored, and once when it is removed.

    A lost worker's copies are all removed. The calls come in the middle of an event, and must change nothing.
    """

    def stored(
        self, place: Place, group: int, block_hash: bytes, sequence: "Sequence | None", index: int
    ) -> None:
        """It is block number `index` of `sequence`, which has its tokens, its parent and its adapter.

        That is known on the device, and in the first tier that a block is saved to. Otherwise it is None.
        """

    def removed(self, place: Place, group: int, block_hash: bytes) -> None: ...
