"""One HTTP connection: bounds the memory and time that a client can take outside a request."""

import asyncio
import fcntl
import sys
import termios
from contextlib import suppress
from http import HTTPStatus
from typing import Any

import h11
import orjson
from uvicorn.protocols.http.h11_impl import H11Protocol

from tercet_scheduler.errors import Reason, RequestError
from tercet_scheduler.frontend.http.error_responder import ErrorResponder
from tercet_scheduler.frontend.http.errors import HttpError
from tercet_scheduler.frontend.idle_connections import ConnectionTracker, DropCause
from tercet_scheduler.frontend.openai.errors import error_reply
from tercet_scheduler.memory_budget import MemoryBudget, Reservation, Use
from tercet_scheduler.tenant_shares import NO_TENANT

MAX_HEAD_BYTES = 64 * 1024
MAX_HEAD_SECONDS = 60.0

_FREE_BUFFER_BYTES = 4096  # Ordinary headers that come in several packets are never refused.
_LAST_REPLY = (
    b"HTTP/1.1 %d %b\r\ncontent-type: application/json\r\ncontent-length: %d\r\nconnection: close\r\n\r\n%b"
)


class Connection(H11Protocol):
    """Builds on h11, since httptools accepts headers of any size and drops the body of an HTTP/2 upgrade.

    It adds timeouts: uvicorn's only one covers the idle time after a reply, and any byte resets it.
    """

    def __init__(
        self,
        budget: MemoryBudget,
        connections: ConnectionTracker,
        errors: ErrorResponder,
        client_seconds: float,
        **uvicorn: Any,
    ) -> None:
        super().__init__(**uvicorn)
        self._connections = connections
        self._errors = errors
        self._client_seconds = client_seconds
        self._buffered = Reservation(budget, NO_TENANT)
        self._head_timer: asyncio.TimerHandle | None = None
        self._unsent: tuple[int, float] | None = None  # The bytes that wait for the client, and since when.
        connections.note_accepted()  # Here, since `connection_made` comes only after a TLS handshake.

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self.timeout_keep_alive_task = self.loop.call_later(self._client_seconds, self._close_silent)

    def data_received(self, data: bytes) -> None:
        super().data_received(data)
        self._charge_buffer()
        if self.cycle and not self.cycle.response_complete:
            self._stop_head_timer()
        elif self.conn.their_state is h11.IDLE and not self.conn.trailing_data[0]:
            self._wait_idle()  # That was the end of a body that came after its reply.
        elif self._head_timer is None:
            self._head_timer = self.loop.call_later(MAX_HEAD_SECONDS, self._time_out)

    def connection_lost(self, exc: Exception | None) -> None:
        self._stop_head_timer()
        self._unset_keepalive_if_required()
        self._buffered.close()
        super().connection_lost(exc)

    def on_response_complete(self) -> None:
        super().on_response_complete()
        self._charge_buffer()

    def resume_writing(self) -> None:
        self._unsent = None
        super().resume_writing()

    def close_when_idle(self) -> None:
        """Close after any open request. A new connection may send its first, which no client retries."""
        if self.cycle is None:
            self.deadline = 0  # As if it were past --max-connection-age.
        else:
            self.shutdown()

    def drop_if_stalled(self) -> None:
        """Close the connection if the client has read nothing for too long. Call it periodically."""
        if not (num_bytes := self.transport.get_write_buffer_size()):
            self._unsent = None
            return
        num_bytes += self._bytes_in_kernel()
        if self._unsent is None or self._unsent[0] != num_bytes:
            self._unsent = num_bytes, self.loop.time()
        elif self.loop.time() - self._unsent[1] >= self._client_seconds:
            self._connections.drops[DropCause.STALLED_READER] += 1
            self.transport.abort()

    def send_400_response(self, msg: str) -> None:
        cause = f"the request is not valid HTTP/1.1, or its headers are larger than {MAX_HEAD_BYTES} bytes"
        self._refuse(RequestError(Reason.INVALID, cause))

    def _bytes_in_kernel(self) -> int:
        """Measure the kernel's send buffer. It holds megabytes, so a slow reader's progress shows there."""
        with suppress(OSError, ValueError):
            fd = self.transport.get_extra_info("socket").fileno()
            return int.from_bytes(fcntl.ioctl(fd, termios.TIOCOUTQ, bytes(4)), sys.byteorder)
        return 0

    def _charge_buffer(self) -> None:
        """Charge for what the parser has buffered: unfinished headers and pipelined requests."""
        if self.transport.is_closing():
            return
        try:
            self._buffered.hold(Use.HEADERS, max(0, len(self.conn.trailing_data[0]) - _FREE_BUFFER_BYTES))
        except RequestError as error:
            if self.cycle and not self.cycle.response_complete:
                self.transport.abort()
            else:
                self._refuse(error)

    def _close_silent(self) -> None:
        self._connections.drops[DropCause.SILENT] += 1
        self.transport.close()

    def _wait_idle(self) -> None:
        self._stop_head_timer()
        self.timeout_keep_alive_task = self.loop.call_later(
            self.timeout_keep_alive, self.timeout_keep_alive_handler
        )

    def _time_out(self) -> None:
        self._connections.drops[DropCause.SLOW_UPLOAD] += 1
        if self.conn.their_state is h11.IDLE:
            cause = f"the request's headers did not arrive within {MAX_HEAD_SECONDS:g} s"
            self._refuse(RequestError(Reason.TIMED_OUT, cause))
        else:  # What still arrives is the body of a request that has had its reply.
            self.transport.close()

    def _stop_head_timer(self) -> None:
        if self._head_timer:
            self._head_timer.cancel()
            self._head_timer = None

    def _refuse(self, refusal: RequestError) -> None:
        error = HttpError.of(refusal)
        self._errors.record(error)
        status, body = HTTPStatus(error.status), orjson.dumps(error_reply(error))
        self.transport.write(_LAST_REPLY % (status, status.phrase.encode(), len(body), body))
        self.transport.close()
