"""One HTTP connection, which bounds what may arrive before a request reaches the application."""

import asyncio
from http import HTTPStatus

import h11
import orjson
from uvicorn.protocols.http.h11_impl import H11Protocol

from tercet_scheduler.fronts.http.errors import error_reply

MAX_HEAD_BYTES = 64 * 1024
MAX_HEAD_SECONDS = 60.0

_LAST_REPLY = (
    b"HTTP/1.1 %d %b\r\ncontent-type: application/json\r\ncontent-length: %d\r\nconnection: close\r\n\r\n%b"
)


class Connection(H11Protocol):
    """Not httptools: it takes headers of any size, and drops the body of a request that offers HTTP/2.

    uvicorn times only the silence after a reply, and any byte ends that.
    """

    _head_timer: asyncio.TimerHandle | None = None

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._wait_idle()

    def data_received(self, data: bytes) -> None:
        super().data_received(data)
        if self.cycle and not self.cycle.response_complete:
            self._stop_head_timer()
        elif self.conn.their_state is h11.IDLE and not self.conn.trailing_data[0]:
            self._wait_idle()  # That was the end of a body that came after its reply.
        elif self._head_timer is None:
            self._head_timer = self.loop.call_later(MAX_HEAD_SECONDS, self._time_out)

    def connection_lost(self, exc: Exception | None) -> None:
        self._stop_head_timer()
        self._unset_keepalive_if_required()
        super().connection_lost(exc)

    def send_400_response(self, msg: str) -> None:
        cause = f"the request is not valid HTTP/1.1, or its headers are larger than {MAX_HEAD_BYTES} bytes"
        self._refuse(HTTPStatus.BAD_REQUEST, cause)

    def _wait_idle(self) -> None:
        self._stop_head_timer()
        self.timeout_keep_alive_task = self.loop.call_later(
            self.timeout_keep_alive, self.timeout_keep_alive_handler
        )

    def _time_out(self) -> None:
        if self.conn.their_state is h11.IDLE:
            cause = f"the request's headers did not arrive within {MAX_HEAD_SECONDS:g} s"
            self._refuse(HTTPStatus.REQUEST_TIMEOUT, cause)
        else:  # What still arrives is the body of a request that has had its reply.
            self.transport.close()

    def _stop_head_timer(self) -> None:
        if self._head_timer:
            self._head_timer.cancel()
            self._head_timer = None

    def _refuse(self, status: HTTPStatus, cause: str) -> None:
        body = orjson.dumps(error_reply(status.value, cause))
        self.transport.write(_LAST_REPLY % (status, status.phrase.encode(), len(body), body))
        self.transport.close()
