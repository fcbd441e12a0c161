"""What carries arrays between two workers' hosts. `direct` and `encrypted` each have one."""

from typing import NamedTuple, Protocol

import jax

from tercet_worker.kv_transfer.staging import Awaited


class Parcel(NamedTuple):
    """The arrays that one host offers one other in a transfer, as the receiver knows them."""

    address: str
    key: int
    shapes: list[jax.ShapeDtypeStruct]  # Each with the device that it should arrive on.


class Transport(Protocol):
    """Holds offered arrays for peers to pull, and pulls theirs. Only `pull` waits for a peer."""

    async def start(self) -> None:
        """Get ready to offer, if it is not ready yet. Raises TransferError."""

    def offer(self, key: int, peer: str, arrays: list[jax.Array]) -> str:
        """Take over `arrays`, and give the address to pull them from. Raises TransferError."""

    def end(self, key: int, *, failed: bool) -> None:
        """Free an offer's arrays. A pull of them now fails."""

    async def pull(self, parcel: Parcel, timeout_ms: int, filling: list[Awaited]) -> list[jax.Array]:
        """Give the arrays once all have arrived, or raise TransferError. It may be cancelled at any time.

        It appends to `filling` any arrays that keep their memory until they are ready, even if it has failed.
        """

    def drop_idle(self) -> None:
        """Free whatever is kept for peers that have not been used lately."""
        return

    def close(self) -> None:
        """Stop listening, and free whatever is kept for peers. Every offer has been ended."""
