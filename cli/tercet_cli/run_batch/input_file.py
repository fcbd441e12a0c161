"""Reads the requests of a batch file, and finds the lines that cannot be sent."""

import hashlib
import json
import reprlib
import sqlite3
from collections.abc import Generator
from contextlib import closing
from dataclasses import dataclass
from io import BufferedReader
from typing import Any

import tercet
from tercet_cli.client_commands.request_file import numbered_lines, parse_object

# A file may come from someone else, so it cannot reach the routes that change a cell.
ROUTES = (
    *("/v1/chat/completions", "/v1/completions", "/v1/responses", "/v1/embeddings", "/classify"),
    *("/score", "/v1/score", "/rerank", "/v1/rerank", "/v2/rerank"),
)
_KEYS = ("custom_id", "method", "url", "body")


@dataclass
class Request:
    line_number: int
    # From its text and its place among the requests, so a result shows which line it answers.
    id: str
    custom_id: str | None = None
    route: str = ""
    body: bytes = b""
    problem: str | None = None  # Why it cannot be sent.


class _CustomIds:
    """The line on which each id first came. SQLite keeps them in a temporary file, so memory stays flat."""

    def __init__(self) -> None:
        self._database = sqlite3.connect("")
        self._database.execute("CREATE TABLE ids (digest BLOB PRIMARY KEY, line INTEGER) WITHOUT ROWID")

    def first_line(self, custom_id: str, line_number: int) -> int:
        digest = _digest(custom_id.encode(errors="surrogatepass"))
        if self._database.execute("INSERT OR IGNORE INTO ids VALUES (?, ?)", (digest, line_number)).rowcount:
            return line_number
        return self._database.execute("SELECT line FROM ids WHERE digest = ?", (digest,)).fetchone()[0]

    def close(self) -> None:
        self._database.close()


def read_requests(file: BufferedReader) -> Generator[Request]:
    """Yields one for each line that is not blank."""
    with closing(_CustomIds()) as custom_ids:
        for place, (number, line) in enumerate(numbered_lines(file)):
            request = Request(number, f"batch_req_{_digest(b'%d %b' % (place, line.strip())).hex()}")
            try:
                _fill(request, parse_object(line), custom_ids)
            except tercet.TercetError as error:
                request.problem = error.message
            except (ValueError, RecursionError) as error:
                request.problem = str(error)
            yield request


def _fill(request: Request, fields: dict[str, Any], custom_ids: _CustomIds) -> None:
    """Raises ValueError for a bad line, once it has set any `custom_id` for the error to give."""
    custom_id, method, url, body = map(fields.get, _KEYS)
    _require(isinstance(custom_id, str), "custom_id", custom_id, "a string")
    request.custom_id = str(custom_id)
    if (first := custom_ids.first_line(request.custom_id, request.line_number)) != request.line_number:
        raise ValueError(f"custom_id {reprlib.repr(custom_id)} is already that of line {first}")
    _require(method == "POST", "method", method, '"POST"')
    _require(url in ROUTES, "url", url, f"one of {', '.join(ROUTES)}")
    _require(isinstance(body, dict), "body", body, "a JSON object")
    if fields["body"].get("stream"):
        raise ValueError("body.stream is not supported in a batch")
    request.route, request.body = str(url), json.dumps(body, separators=(",", ":")).encode()


def _require(is_right: bool, key: str, value: Any, expected: str) -> None:
    if not is_right:
        raise ValueError(
            f"{key} is {'missing' if value is None else reprlib.repr(value)}, but must be {expected}"
        )


def _digest(data: bytes) -> bytes:
    return hashlib.blake2b(data, digest_size=16).digest()
