"""The direct path: JAX's transfer library, which has no encryption and no authentication."""

import asyncio
from typing import NamedTuple

import jax
from jax.errors import JaxRuntimeError
from jax.experimental.transfer import TransferConnection, TransferServer

from tercet_worker.device import until_ready
from tercet_worker.errors import TransferError
from tercet_worker.kv_transfer import addresses
from tercet_worker.kv_transfer.servers import RECEIVING_BUFFERS, SENDING_BUFFERS, PerPeer, start_server
from tercet_worker.kv_transfer.staging import Awaited
from tercet_worker.kv_transfer.transport import Parcel

type _Link = tuple[TransferConnection, TransferServer]


class _Held(NamedTuple):
    peer: str
    server: TransferServer
    arrays: list[jax.Array]


class DirectTransport:
    def __init__(self, device: jax.Device, host: str, max_array_bytes: int) -> None:
        self._device = device
        self._max_array_bytes = max_array_bytes
        self._host = host
        self._servers = PerPeer[TransferServer]()  # For offers.
        self._links = PerPeer[_Link]()  # For pulls.
        self._held: dict[int, _Held] = {}  # By key.

    async def start(self) -> None:
        """Only check the address, since each peer's server starts with the first offer to it."""
        addresses.specific_ip(self._host)

    def offer(self, key: int, peer: str, arrays: list[jax.Array]) -> str:
        try:
            server = self._servers.get(peer) or self._servers.add(peer, self._start_server(SENDING_BUFFERS))
            server.await_pull(key, arrays)
        except JaxRuntimeError as error:
            raise TransferError(f"cannot offer blocks on {self._host}: {error}") from None
        self._held[key] = _Held(peer, server, arrays)
        return server.address()

    def end(self, key: int, *, failed: bool) -> None:
        held = self._held.pop(key)
        for array in held.arrays:
            array.delete()  # The server refers to it until it is pulled.
        if failed:
            self._servers.retire(held.peer, held.server)

    async def pull(self, parcel: Parcel, timeout_ms: int, filling: list[Awaited]) -> list[jax.Array]:
        link = await self._link_to(parcel.address)
        try:
            arrays: list[jax.Array] = link[0].pull(parcel.key, parcel.shapes)
            filling += arrays
            await until_ready(arrays)
        except JaxRuntimeError as error:
            self._links.retire(parcel.address, link)
            raise TransferError(f"the pull failed: {error}") from None
        except asyncio.CancelledError:
            self._links.retire(parcel.address, link)
            raise
        return arrays

    def drop_idle(self) -> None:
        self._servers.drop_idle()
        self._links.drop_idle()

    def close(self) -> None:
        self._servers.clear()
        self._links.clear()

    async def _link_to(self, address: str) -> _Link:
        if link := self._links.get(address):
            return link
        reached = await addresses.reach(address, addresses.specific_ip(self._host))
        if link := self._links.get(address):  # Another pull made it meanwhile.
            return link
        try:
            server = self._start_server(RECEIVING_BUFFERS)
            return self._links.add(address, (server.connect(reached), server))
        except JaxRuntimeError as error:
            raise TransferError(f"cannot connect to {reached}: {error}") from None

    def _start_server(self, num_buffers: int) -> TransferServer:
        return start_server(self._device, self._host, num_buffers, self._max_array_bytes)
