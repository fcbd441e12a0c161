"""What both ends of a link do: gather what there is to send, acknowledge, and notice a silent peer."""

import abc
import asyncio
import time
from collections import deque
from typing import Any, NoReturn, Protocol

import grpc

from tercet.v1 import front_pb2

SERVICE_NAME = front_pb2.DESCRIPTOR.services_by_name["FrontService"].full_name
LAZY_SECONDS = 0.05  # How long news that no client waits for may wait for a message to join.

_MAX_UNACKNOWLEDGED = 2
_FULL_MESSAGE_BYTES = 16 * 2**20
_BEATS_PER_TIMEOUT = 5
_MAX_BEAT_SECONDS = 1.0


class LinkError(Exception):
    """The link has ended. The message says why, and calls the other end "it"."""


class Stream(Protocol):
    """Either side of the call, with no serializers."""

    async def read(self) -> Any: ...

    async def write(self, message: bytes) -> None: ...


class LinkEnd[Out: (front_pb2.JoinRequest, front_pb2.JoinResponse)](abc.ABC):
    """Sends few, large messages: gRPC's cost is for each message, and hardly depends on its size.

    gRPC's own flow control would let megabytes of small ones queue up before a busy reader. So a message goes
    only when earlier ones have been acknowledged, and takes all that has gathered in the meantime.
    """

    def __init__(self, stream: Stream, outgoing: type[Out], timeout: float) -> None:
        self._stream = stream
        self._outgoing: type[Out] = outgoing
        self._timeout = timeout
        self._parts: deque[bytes] = deque()  # Serialized messages. Protobuf merges them when they are joined.
        self.num_queued_bytes = 0
        self._num_sent = self._num_acknowledged = 0
        self._num_received = self._num_received_as_told = 0
        self._is_due = self._is_beat_due = False
        self._wakeup = asyncio.Event()
        self._timer: tuple[float, asyncio.TimerHandle] | None = None  # With the time at which it flushes.

    def queue(self, part: Out) -> None:
        """Add to the next message, without making one due."""
        self._parts.append(serialized := part.SerializeToString())
        self.num_queued_bytes += len(serialized)

    def flush(self) -> None:
        """Send a message as soon as the other end can take one."""
        self._is_due = True
        self._wakeup.set()

    def flush_within(self, seconds: float) -> None:
        if seconds <= 0:
            self.flush()
        elif not self._is_due:
            due = time.monotonic() + seconds
            if self._timer is None or due < self._timer[0]:
                self._cancel_timer()
                self._timer = due, asyncio.get_running_loop().call_later(seconds, self.flush)

    async def run(self) -> None:
        """Exchange messages until a LinkError ends the link."""
        try:
            async with asyncio.TaskGroup() as tasks:
                for work in (self._write(), self._read(), self._watch()):
                    tasks.create_task(work)
        except ExceptionGroup as errors:
            raise errors.exceptions[0] from None
        finally:
            self._cancel_timer()

    @abc.abstractmethod
    def _complete(self, message: Out, *, is_beat: bool) -> None:
        """Add what is read only as a message leaves. A beat is the one that is sent each second."""

    @abc.abstractmethod
    async def _receive(self, serialized: bytes) -> front_pb2.LinkHeader:
        """Let a message take effect, and return its header."""

    def _check_health(self) -> None:  # noqa: B027
        """Raise a LinkError to give up on the other end. It is called at each beat."""

    async def _write(self) -> None:
        while True:
            await self._wakeup.wait()
            self._wakeup.clear()
            has_room = self._num_sent - self._num_acknowledged < _MAX_UNACKNOWLEDGED
            if message := self._next_message() if self._is_due and has_room else self._acknowledgement():
                try:
                    await self._stream.write(message)
                except (grpc.aio.BaseError, asyncio.InvalidStateError):
                    return  # The next read says why.
                del message

    def _next_message(self) -> bytes:
        is_beat, self._is_due, self._is_beat_due = self._is_beat_due, False, False
        self._cancel_timer()
        parts: list[bytes] = []
        size = 0
        while self._parts and size < _FULL_MESSAGE_BYTES:
            parts.append(self._parts.popleft())
            size += len(parts[-1])
        self.num_queued_bytes -= size
        self._complete(message := self._outgoing(), is_beat=is_beat)
        if self._parts:
            self.flush()
        if not (parts or is_beat or message.ListFields()):
            return self._acknowledgement()
        self._num_sent += 1
        message.header.number, message.header.sent_at = self._num_sent, time.monotonic()
        message.header.acknowledged = self._num_received_as_told = self._num_received
        return b"".join([*parts, message.SerializeToString()])

    def _acknowledgement(self) -> bytes:
        """A message that only acknowledges, or nothing if there is no need for one."""
        if self._num_received_as_told == self._num_received:
            return b""
        self._num_received_as_told = self._num_received
        header = front_pb2.LinkHeader(acknowledged=self._num_received)
        return self._outgoing(header=header).SerializeToString()

    async def _read(self) -> NoReturn:
        while isinstance(serialized := await self._stream.read(), bytes):
            header = await self._receive(serialized)
            self._num_acknowledged = header.acknowledged
            self._num_received = header.number or self._num_received
            if header.number or self._is_due:
                self._wakeup.set()
            del serialized, header  # Either would keep a large message until the next.
        raise LinkError("it closed the link")

    async def _watch(self) -> NoReturn:
        """Count time in wake-ups, so that a stall of this process is not blamed on the other."""
        seconds, waited = min(self._timeout / _BEATS_PER_TIMEOUT, _MAX_BEAT_SECONDS), 0.0
        while waited < self._timeout:
            self._check_health()
            self._is_beat_due, before = True, self._num_acknowledged
            self.flush()
            await asyncio.sleep(seconds)
            waited = waited + seconds if self._num_acknowledged == before else 0
        raise LinkError(f"it acknowledged nothing for {self._timeout:g} s")

    def _cancel_timer(self) -> None:
        if self._timer:
            self._timer[1].cancel()
            self._timer = None
