"""A front's link to its scheduler, which it opens again whenever it ends."""

import asyncio
import contextlib
import itertools
import logging
import math
import os
import socket
import time
from collections.abc import Callable, Mapping
from typing import Any, NoReturn

import grpc

from tercet.v1 import front_pb2
from tercet_common.cell_credentials import CellCredentials
from tercet_common.rpc import open_channel
from tercet_scheduler.engine.interface import OnOutput
from tercet_scheduler.engine.request_gate import Changes
from tercet_scheduler.errors import Reason, RequestError
from tercet_scheduler.link.accounts import Accounts
from tercet_scheduler.link.link_end import SERVICE_NAME, LinkEnd, LinkError, Stream
from tercet_scheduler.link.output_messages import decode_error, decode_output, decode_tokens

logger = logging.getLogger(__name__)

_FIRST_REDIAL_SECONDS = 0.1
_LONGEST_REDIAL_SECONDS = 1.0
_HANDSHAKE_SECONDS = 10
_LEAVING_SECONDS = 1
_MAX_DRIFT = 1e-3


def no_scheduler() -> RequestError:
    return RequestError(Reason.UNAVAILABLE, "this front has no link to its scheduler; its log says why")


class SchedulerLink:
    on_output: OnOutput  # Set when the frontend connects.

    def __init__(
        self, address: str, credentials: CellCredentials, identity: Mapping[str, str], accounts: Accounts
    ) -> None:
        self.state = front_pb2.CellState()  # The last that was heard, even once the link has ended.
        self.started = int(time.time())
        self.refusal = ""  # Why the scheduler does not take this front, if it has said so.
        self.changes = Changes()
        self.on_state: list[Callable[[], None]] = []  # Called for a new state, and when the link ends.
        self._address, self._credentials, self._accounts = address, credentials, accounts
        self._hello = front_pb2.FrontHello(identity=identity, host_name=socket.gethostname(), pid=os.getpid())
        self._connection: _Connection | None = None
        self._call_ids = itertools.count(1)

    @property
    def is_joined(self) -> bool:
        return self._connection is not None

    async def call(self, call: front_pb2.SchedulerCall) -> front_pb2.SchedulerReply:
        """Raises the scheduler's RequestError, or UNAVAILABLE with no link. A cancellation is passed on."""
        if (connection := self._connection) is None:
            raise no_scheduler()
        call.call_id = call_id = next(self._call_ids)
        connection.replies[call_id] = future = asyncio.get_running_loop().create_future()
        connection.queue(front_pb2.JoinRequest(calls=[call]))
        connection.flush()
        call.Clear()
        try:
            reply = await future
        except asyncio.CancelledError:
            connection.replies.pop(call_id, None)
            connection.queue(front_pb2.JoinRequest(cancelled_call_ids=[call_id]))
            connection.flush()
            raise
        if reply is None:
            raise no_scheduler()
        if reply.HasField("failure"):
            raise decode_error(reply.failure)
        return reply

    def abort(self, request_id: int) -> None:
        if self._connection:
            self._connection.queue(front_pb2.JoinRequest(aborted_request_ids=[request_id]))
            self._connection.flush()

    async def leave(self) -> None:
        """Send the last counts, and have the scheduler end the link."""
        if connection := self._connection:
            connection.is_leaving = True
            connection.flush()
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_LEAVING_SECONDS):
                    await self.changes.until(lambda: self._connection is not connection)

    def take_state(self, state: front_pb2.CellState) -> None:
        self.state = front_pb2.CellState.FromString(state.SerializeToString())  # Apart from its message.
        self._accounts.set_num_fronts(state.num_fronts)
        self._notify()

    async def keep_joined(self) -> NoReturn:
        delay, last_cause = _FIRST_REDIAL_SECONDS, ""
        while True:
            try:
                await self._join_once()
            except grpc.aio.AioRpcError as error:
                cause = error.details() or error.code().name
                self.refusal = cause if error.code() == grpc.StatusCode.FAILED_PRECONDITION else ""
            except LinkError as error:
                cause = str(error)
            if connection := self._connection:
                self._end(connection, cause)
                delay = _FIRST_REDIAL_SECONDS
            elif cause != last_cause and not self.state.is_closing:
                logger.warning("cannot join the scheduler at %s: %s", self._address, cause)
            last_cause = cause
            self.changes.notify()
            await asyncio.sleep(delay)
            delay = min(2 * delay, _LONGEST_REDIAL_SECONDS)

    async def _join_once(self) -> NoReturn:
        # A new channel looks the name up again, which may now stand for another scheduler.
        async with open_channel(self._address, self._credentials, "scheduler") as channel:
            stream: Any = channel.stream_stream(f"/{SERVICE_NAME}/Join")(metadata=self._credentials.metadata)
            answer = await self._handshake(stream)
            self._connection = _Connection(stream, answer.welcome.timeout_seconds, self, self._accounts)
            self.started, self.refusal = answer.welcome.started, ""
            logger.info("joined the scheduler at %s", self._address)
            self.take_state(answer.state)
            await self._connection.run()
        raise LinkError("it closed the link")

    async def _handshake(self, stream: Stream) -> front_pb2.JoinResponse:
        try:
            async with asyncio.timeout(_HANDSHAKE_SECONDS):
                with contextlib.suppress(
                    grpc.aio.AioRpcError, asyncio.InvalidStateError
                ):  # The read says why.
                    await stream.write(front_pb2.JoinRequest(hello=self._hello).SerializeToString())
                serialized = await stream.read()
        except TimeoutError:
            raise LinkError(f"it did not answer the handshake within {_HANDSHAKE_SECONDS} s") from None
        if not isinstance(serialized, bytes):
            raise LinkError("it closed the link")
        return front_pb2.JoinResponse.FromString(serialized)

    def _end(self, connection: "_Connection", cause: str) -> None:
        if connection.is_leaving:
            logger.info("left the scheduler at %s", self._address)
        else:
            logger.warning("lost the scheduler at %s: %s", self._address, cause)
        self._connection = None
        connection.close()
        self._notify()

    def _notify(self) -> None:
        for listener in self.on_state:
            listener()
        self.changes.notify()


class _Connection(LinkEnd[front_pb2.JoinRequest]):
    """The front's end of one call of Join."""

    def __init__(self, stream: Stream, timeout: float, link: SchedulerLink, accounts: Accounts) -> None:
        super().__init__(stream, front_pb2.JoinRequest, timeout)
        self.replies: dict[int, asyncio.Future[front_pb2.SchedulerReply | None]] = {}  # By call id.
        self.is_leaving = False
        self._link, self._accounts = link, accounts
        self._usage = accounts.open_exchange(self.flush_within)
        self._sync_id = 0  # One that has not been answered.
        self._clock_offset = math.inf  # Turns the scheduler's monotonic time into this process's.
        self._last_heard = time.monotonic()

    def close(self) -> None:
        self._accounts.close_exchange(self._usage)
        self._parts.clear()
        for future in self.replies.values():
            if not future.done():
                future.set_result(None)

    def _complete(self, message: front_pb2.JoinRequest, *, is_beat: bool) -> None:
        self._usage.report(message.usage)
        if is_beat or self._sync_id or self.is_leaving:
            self._accounts.take_counts(message.counts)
            message.counts.sync_id, self._sync_id = self._sync_id, 0
        message.is_leaving = self.is_leaving and not self._parts

    async def _receive(self, serialized: bytes) -> front_pb2.LinkHeader:
        message = front_pb2.JoinResponse.FromString(serialized)
        if message.header.number:
            self._set_clock(message.header.sent_at)
        if message.HasField("state"):
            self._link.take_state(message.state)
        if message.HasField("usage"):
            self._usage.receive(message.usage)
        await self._receive_events(message)
        for output in decode_tokens(message.tokens):
            self._link.on_output(output)
        if message.sync_id:
            self._sync_id = message.sync_id
            self.flush()
        return message.header

    def _set_clock(self, sent_at: float) -> None:
        """Go by the message that came fastest, less what two hosts' clocks may have drifted since."""
        now = time.monotonic()
        self._clock_offset = min(now - sent_at, self._clock_offset + _MAX_DRIFT * (now - self._last_heard))
        self._last_heard = now

    async def _receive_events(self, message: front_pb2.JoinResponse) -> None:
        """As in one process, the caller of `add_requests` goes on before its requests have any output."""
        has_woken_caller = False
        for event in message.events:
            if event.HasField("reply"):
                if (future := self.replies.pop(event.reply.call_id, None)) and not future.done():
                    future.set_result(event.reply)
                    has_woken_caller = True
                continue
            if has_woken_caller and not event.HasField("phase"):
                has_woken_caller = False
                await asyncio.sleep(0)
            self._link.on_output(decode_output(event, self._clock_offset))
