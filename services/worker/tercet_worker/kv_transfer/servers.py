"""A transfer server for each peer and direction, since a frozen peer stalls all that share its server.

Starting, connecting and dropping one never wait for a peer. It stops once nothing refers to it.
"""

import time
from collections import OrderedDict
from collections.abc import Callable

import jax
from jax.experimental import transfer

from tercet_common.rpc import join_address
from tercet_worker.kv_transfer.addresses import specific_ip

MAX_PEERS = 64  # Each host of a source is one.
# A peer that restarts has a new address, so what was kept for the old one is never asked for again.
IDLE_SECONDS = 30

# Each is a TCP connection, with a thread at either end. Both ends must have the same number.
_CHANNELS = 8
# An array travels in chunks, each through a buffer on the host. A server maps three chunks for each of its
# buffers, so the library's default of 256 MiB would take 6 GiB for every peer.
_MAX_CHUNK_BYTES = 16 << 20
_CHUNK_MULTIPLE = 1 << 20
SENDING_BUFFERS = _CHANNELS
# A chunk that arrives for a failed array never returns its buffer. If that used up the buffers, the
# server's thread and the pull's arrays would leak, so there are as many as a sender can have under way.
RECEIVING_BUFFERS = 2 * SENDING_BUFFERS


def start_server(
    device: jax.Device, host: str, num_buffers: int, max_array_bytes: int
) -> transfer.TransferServer:
    """The server can reach all of this host's devices. No chunk need be larger than the largest array."""
    address = join_address(specific_ip(host), 0)
    return transfer.start_transfer_server(
        device.client,
        address,
        [address] * _CHANNELS,
        max_num_parallel_copies=num_buffers,
        transfer_size=min(_MAX_CHUNK_BYTES, max_array_bytes + -max_array_bytes % _CHUNK_MULTIPLE),
    )


class PerPeer[Value]:
    """Keeps a value for each of the most recent peers. A transfer holds on to its own."""

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock = clock
        self._values: OrderedDict[str, tuple[Value, float]] = OrderedDict()  # With when it was last used.

    def get(self, peer: str) -> Value | None:
        kept = self._values.pop(peer, None)
        return self.add(peer, kept[0]) if kept else None

    def add(self, peer: str, value: Value) -> Value:
        self._values[peer] = value, self._clock()
        if len(self._values) > MAX_PEERS:
            self._values.popitem(last=False)
        return value

    def retire(self, peer: str, value: Value) -> None:
        """Forget a peer's value, so that its next transfer gets a new one."""
        if peer in self._values and self._values[peer][0] is value:
            del self._values[peer]

    def drop_idle(self) -> None:
        oldest = self._clock() - IDLE_SECONDS
        self._values = OrderedDict((peer, kept) for peer, kept in self._values.items() if kept[1] >= oldest)

    def clear(self) -> None:
        self._values.clear()
