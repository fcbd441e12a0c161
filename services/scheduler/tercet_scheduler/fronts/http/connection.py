"""uvicorn's HTTP connection, with a bound on a request's head and errors in OpenAI's shape."""

import orjson
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from tercet_scheduler.fronts.http.errors import error_reply

MAX_HEAD_BYTES = 1024 * 1024

_BAD_REQUEST = (
    b"HTTP/1.1 400 Bad Request\r\n"
    b"content-type: application/json\r\ncontent-length: %d\r\nconnection: close\r\n\r\n%b"
)


class Connection(HttpToolsProtocol):
    """httptools alone would keep a request line or a header of any length."""

    _head_bytes: int | None = None  # None between heads.

    def on_message_begin(self) -> None:
        self._head_bytes = 0
        super().on_message_begin()

    def on_headers_complete(self) -> None:
        self._head_bytes = None
        super().on_headers_complete()

    def data_received(self, data: bytes) -> None:
        super().data_received(data)
        if self._head_bytes is None or self.transport.is_closing():
            return
        self._head_bytes += len(data)
        if self._head_bytes > MAX_HEAD_BYTES:
            self.send_400_response(f"the request line and headers are larger than {MAX_HEAD_BYTES} bytes")

    def send_400_response(self, msg: str) -> None:
        body = orjson.dumps(error_reply(400, msg))
        self.transport.write(_BAD_REQUEST % (len(body), body))
        self.transport.close()
