"""Sends a batch's requests to a cell's HTTP routes, and waits out overload and restarts."""

import http.client
import json
import random
import socket
import ssl
import threading
import time
from contextlib import suppress
from http import HTTPStatus
from typing import Any, NamedTuple, Self
from urllib.parse import urlsplit

from tercet_cli.errors import CommandError
from tercet_cli.run_batch.settings import RunningCellSettings

_CONNECT_SECONDS = 10
_FIRST_PAUSE_SECONDS = 0.05
_MAX_PAUSE_SECONDS = 1.0
_OUTAGES = (HTTPStatus.BAD_GATEWAY, HTTPStatus.SERVICE_UNAVAILABLE, HTTPStatus.GATEWAY_TIMEOUT)
_ABORTED = b'"finish_reason":"abort"'  # Within a JSON string, these quotes would be escaped.
# A reply may take any time, so it is TCP that notices a host that has vanished.
_KEEPALIVE = (
    (socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1),
    (socket.IPPROTO_TCP, socket.TCP_KEEPINTVL, 10),
    *([(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, 30)] if hasattr(socket, "TCP_KEEPIDLE") else []),
)


class Reply(NamedTuple):
    status: int
    body: bytes  # JSON.
    request_id: str = ""
    error: dict[str, Any] | None = None  # OpenAI's error object, unless the status is 200.

    @classmethod
    def refusal(cls, message: str, status: int = HTTPStatus.BAD_REQUEST) -> Self:
        error = {"message": message, "type": "invalid_request_error", "param": None, "code": None}
        return cls(status, json.dumps({"error": error}).encode(), error=error)


class _Outage(Exception):
    """The cell cannot answer any request just now."""


class HttpCell:
    """Threads may share it, and each keeps a connection. What is no request's own fault is a CommandError."""

    def __init__(self, settings: RunningCellSettings, outage_seconds: float = 60) -> None:
        self._url = urlsplit(settings.url or "")
        self._tls = _tls_context(settings) if self._url.scheme == "https" else None
        self._headers = {"Content-Type": "application/json"}
        if settings.api_key:
            self._headers["Authorization"] = f"Bearer {settings.api_key}"
        self._outage_seconds = outage_seconds
        self._connections: dict[int, http.client.HTTPConnection] = {}  # By thread.
        self._closed = threading.Event()

    def check(self) -> None:
        """Fails at once if the address or the key is wrong."""
        try:
            reply = self._send("GET", "/v1/models", None)
        except _Outage as outage:
            raise CommandError(f"no cell answers at {self._url.geturl()} ({outage}); check --url") from None
        if reply.error and reply.status != HTTPStatus.TOO_MANY_REQUESTS:
            raise CommandError(f"{self._url.geturl()}/v1/models answers with {reply.status}; check --url")

    def post(self, route: str, body: bytes) -> Reply:
        """Tries for as long as the cell is busy, and for `outage_seconds` while it is away."""
        pause, give_up_at = _FIRST_PAUSE_SECONDS, None
        while not self._closed.is_set():
            try:
                if (reply := self._send("POST", route, body)).status != HTTPStatus.TOO_MANY_REQUESTS:
                    return reply
                give_up_at = None
            except _Outage as outage:
                give_up_at = give_up_at or time.monotonic() + self._outage_seconds
                if time.monotonic() >= give_up_at:
                    raise CommandError(
                        f"the cell is unavailable ({outage}); run this again to go on"
                    ) from None
            self._closed.wait(pause * random.uniform(0.5, 1))
            pause = min(2 * pause, _MAX_PAUSE_SECONDS)
        raise CommandError("the run has been stopped")

    def close(self) -> None:
        """Cancels the requests that are open."""
        self._closed.set()
        for connection in list(self._connections.values()):
            if opened := connection.sock:
                with suppress(OSError):
                    opened.shutdown(socket.SHUT_RDWR)

    def _send(self, method: str, route: str, body: bytes | None) -> Reply:
        connection = self._connection()
        try:
            if connection.sock is None:
                self._open(connection)
            with suppress(BrokenPipeError, ConnectionResetError):  # A refusal can come before the body's end.
                connection.request(method, self._url.path + route, body, self._headers)
            response = connection.getresponse()
            content = response.read()
        except (OSError, http.client.HTTPException) as error:
            connection.close()
            raise _Outage(getattr(error, "strerror", None) or repr(error)) from None
        return self._read(response, content)

    def _read(self, response: http.client.HTTPResponse, content: bytes) -> Reply:
        status, request_id = response.status, response.headers.get("x-request-id", "")
        if status == HTTPStatus.UNAUTHORIZED:
            raise CommandError(f"the cell at {self._url.geturl()} needs its --api-key, or TERCET_API_KEY")
        if status == HTTPStatus.OK:
            if response.headers.get_content_type() != "application/json":
                raise CommandError(f"{self._url.geturl()} does not answer with JSON; check --url")
            if _ABORTED in content:
                raise _Outage("a pause or an update of the weights cut a reply short")
            return Reply(status, content, request_id)
        try:
            error = json.loads(content)["error"]
            reply = Reply(status, content, request_id, error | {"message": error["message"]})
        except (ValueError, KeyError, TypeError):  # A proxy has answered.
            reply = Reply.refusal(f"{status} {response.reason}", status)
        if status in _OUTAGES and reply.error:
            raise _Outage(reply.error["message"])
        return reply

    def _connection(self) -> http.client.HTTPConnection:
        if (thread := threading.get_ident()) not in self._connections:
            self._connections[thread] = (
                http.client.HTTPSConnection(self._url.netloc, timeout=_CONNECT_SECONDS, context=self._tls)
                if self._tls
                else http.client.HTTPConnection(self._url.netloc, timeout=_CONNECT_SECONDS)
            )
        return self._connections[thread]

    def _open(self, connection: http.client.HTTPConnection) -> None:
        connection.connect()
        if self._closed.is_set():  # `close` has missed this socket.
            raise ConnectionAbortedError
        connection.sock.settimeout(None)
        for option in _KEEPALIVE:
            connection.sock.setsockopt(*option)


def _tls_context(settings: RunningCellSettings) -> ssl.SSLContext:
    try:
        context = ssl.create_default_context(cafile=settings.ssl_ca_certs)
        if settings.ssl_certfile:
            context.load_cert_chain(settings.ssl_certfile, settings.ssl_keyfile)
    except OSError as error:
        raise CommandError(f"cannot read the files of the --ssl flags: {error}") from None
    return context
