"""The ZeroMQ sockets on which batches of events are published and replayed, in vLLM's framing."""

import asyncio
import logging
import socket
from collections import deque
from collections.abc import Callable

import zmq
import zmq.asyncio

from tercet_common.errors import StartupError
from tercet_common.rpc import is_loopback, join_address, split_address
from tercet_common.settings.kv_events import KVEventsConfig

logger = logging.getLogger(__name__)

_END_OF_REPLAY = (b"", (-1).to_bytes(8, signed=True), b"")
_SUBSCRIBE = b"\x01"
_MAX_INCOMING_BYTES = 2048  # Peers send only topics and sequence numbers.
# ZeroMQ limits a queue only in messages. With vLLM's 100,000, a slow subscriber's could take 9 GB.
_MAX_WAITING_BATCHES = 2048
_MAX_REPLAY_BYTES = 64 * 2**20
_REPLAYS_BETWEEN_PAUSES = 128
_STALL_MILLISECONDS = 30_000
_LINGER_MILLISECONDS = 200


class EventSockets:
    """Sending never waits. A subscriber that is too many batches behind misses some, and sees the gap."""

    def __init__(self, config: KVEventsConfig, host: str) -> None:
        self._topic = config.topic.encode()
        self._max_kept = config.buffer_steps if config.replay_endpoint else 0
        self._kept: deque[tuple[int, zmq.Frame]] = deque()
        self._num_kept_bytes = 0
        self._num_sent = 0
        self._context = zmq.asyncio.Context()
        try:
            # To subscribers an XPUB socket is a PUB socket, but it tells its owner when one joins.
            self._live = self._open(zmq.XPUB, min(config.hwm, _MAX_WAITING_BATCHES))
            self._live.setsockopt(zmq.XPUB_VERBOSE, 1)
            _attach(self._live, "endpoint", config.endpoint, host, binds=_is_bound(config.endpoint))
            self._replay = None
            if config.replay_endpoint:
                # ZeroMQ may count up to half of its limit as unread, and a whole replay must still fit.
                self._replay = self._open(zmq.ROUTER, 2 * (config.buffer_steps + 1))
                _attach(self._replay, "replay_endpoint", config.replay_endpoint, host, binds=True)
        except BaseException:
            self._context.destroy(linger=0)
            raise

    async def send(self, payload: bytes) -> None:
        number, self._num_sent = self._num_sent, self._num_sent + 1
        frame = zmq.Frame(payload, copy=True)  # Every queue shares a frame, whereas each would copy bytes.
        self._kept.append((number, frame))
        self._num_kept_bytes += len(payload)
        while len(self._kept) > self._max_kept or self._num_kept_bytes > _MAX_REPLAY_BYTES:
            self._num_kept_bytes -= len(self._kept.popleft()[1])
        await self._live.send_multipart((self._topic, number.to_bytes(8), frame))

    async def watch_subscribers(self, on_joined: Callable[[], None]) -> None:
        while True:
            message = await self._live.recv()
            if message.startswith(_SUBSCRIBE) and self._topic.startswith(message[1:]):
                on_joined()
            await asyncio.sleep(0)  # Receiving does not yield if a message is ready.

    async def serve_replays(self) -> None:
        """Answer each request with the kept batches from its sequence number on, and an end marker."""
        while self._replay is not None:
            match await self._replay.recv_multipart():
                case [peer, b"", start] if len(start) == 8:
                    first = int.from_bytes(start)
                    for number, frame in [each for each in self._kept if each[0] >= first]:
                        await self._replay.send_multipart((peer, b"", self._topic, number.to_bytes(8), frame))
                        if not number % _REPLAYS_BETWEEN_PAUSES:
                            await asyncio.sleep(0)
                    await self._replay.send_multipart((peer, b"", *_END_OF_REPLAY))
                case _:
                    logger.debug("a request for a replay of KV events was not an 8-byte sequence number")
            await asyncio.sleep(0)

    def close(self) -> None:
        self._context.destroy(linger=_LINGER_MILLISECONDS)

    def _open(self, kind: int, max_waiting: int) -> zmq.asyncio.Socket:
        opened = self._context.socket(kind)
        opened.setsockopt(zmq.SNDHWM, max_waiting)
        opened.setsockopt(zmq.MAXMSGSIZE, _MAX_INCOMING_BYTES)
        opened.setsockopt(zmq.TCP_MAXRT, _STALL_MILLISECONDS)  # Frees the queue of a peer that reads nothing.
        opened.setsockopt(zmq.IMMEDIATE, 1)  # Nothing is queued for a peer that is not connected.
        return opened


def _is_bound(endpoint: str) -> bool:
    """vLLM's rule. Any other endpoint is a subscriber's, and is connected to."""
    return "*" in endpoint or "::" in endpoint or endpoint.startswith("ipc://")


def _attach(opened: zmq.asyncio.Socket, key: str, endpoint: str, host: str, *, binds: bool) -> None:
    """Bind or connect. `*` is the scheduler's `host`, so events reach no further than its other ports."""
    try:
        address = _resolved(endpoint, host) if binds else endpoint
        opened.setsockopt(zmq.IPV6, "[" in address)
        (opened.bind if binds else opened.connect)(address)
    except (zmq.ZMQError, OSError, UnicodeError) as error:
        raise StartupError(f"cannot use {endpoint}, the {key} of --kv-events-config: {error}") from error
    address = opened.getsockopt_string(zmq.LAST_ENDPOINT) if binds else address
    logger.info("KV events: the %s %s %s", key, "listens at" if binds else "connects to", address)
    if binds and address.startswith("tcp://") and not is_loopback(split_address(address[len("tcp://") :])[0]):
        logger.warning("whoever can reach %s can read every prompt and reply from the KV events", address)


def _resolved(endpoint: str, own_host: str) -> str:
    """ZeroMQ binds to an IP address, but not to a name."""
    if not endpoint.startswith("tcp://"):
        return endpoint
    host, port = split_address(endpoint.removeprefix("tcp://"))
    found = socket.getaddrinfo(own_host if host == "*" else host, port, type=socket.SOCK_STREAM)
    return f"tcp://{join_address(str(found[0][4][0]), port)}"
