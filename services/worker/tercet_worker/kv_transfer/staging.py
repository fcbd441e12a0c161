"""Bounds the memory of the blocks in transit on one host's devices."""

import asyncio
from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any

import jax

from tercet_worker.device import POLL_SECONDS, is_ready
from tercet_worker.errors import TransferError

type Awaited = jax.Array | Future[Any]  # A future is a thread's copy to or from host memory.


@dataclass(eq=False)
class Reservation:
    peer: str
    num_blocks: int
    # Set on release: what must be ready before its memory is really free.
    awaited: Sequence[Awaited] | None = field(default=None, repr=False)
    is_abandoned: bool = False  # It is a failed pull's, so `awaited` may wait for a frozen peer.


class Staging:
    """Staging outlives streams: the library keeps an abandoned pull's arrays until the peer thaws or dies."""

    def __init__(self, num_blocks: int) -> None:
        self._num_blocks = num_blocks
        self._reservations: set[Reservation] = set()

    @property
    def num_used(self) -> int:
        return self._num_blocks - self._num_free()

    async def wait_to_send(self, num_blocks: int) -> None:
        """Wait for room, or raise TransferError. Steps queue behind an offer, so it waits for no peer."""
        while num_blocks > (free := self._num_free()):
            if not any(each.awaited and not each.is_abandoned for each in self._reservations):
                raise self._no_room(num_blocks, free)
            await asyncio.sleep(POLL_SECONDS)

    async def wait_to_receive(self, peer: str, num_blocks: int) -> None:
        """The same for a pull. A peer must leave as much free as it holds, in case it is frozen."""
        while num_blocks > (free := self._num_free() - self._num_held_by(peer)):
            if all(each.is_abandoned for each in self._reservations):
                raise self._no_room(num_blocks, max(0, free))
            await asyncio.sleep(POLL_SECONDS)

    def reserve(self, peer: str, num_blocks: int) -> Reservation:
        """Take the room that was just waited for."""
        self._reservations.add(reservation := Reservation(peer, num_blocks))
        return reservation

    def release(
        self, reservation: Reservation, awaited: Sequence[Awaited], *, abandoned: bool = False
    ) -> None:
        reservation.awaited, reservation.is_abandoned = awaited, abandoned
        self.sweep()

    def sweep(self) -> None:
        self._reservations = {
            each
            for each in self._reservations
            if each.awaited is None or not all(map(_is_done, each.awaited))
        }

    def _num_free(self) -> int:
        self.sweep()
        return self._num_blocks - sum(each.num_blocks for each in self._reservations)

    def _num_held_by(self, peer: str) -> int:
        return sum(each.num_blocks for each in self._reservations if each.peer == peer)

    def _no_room(self, num_blocks: int, num_free: int) -> TransferError:
        return TransferError(
            f"no staging memory for {num_blocks} blocks: {num_free} of {self._num_blocks} can be had"
        )


def _is_done(awaited: Awaited) -> bool:
    return awaited.done() if isinstance(awaited, Future) else is_ready(awaited)
