"""The file of results. It has a line for each request, in order, and so is also the record of progress."""

import fcntl
import json
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO

from tercet_cli.errors import CommandError
from tercet_cli.run_batch.http_cell import Reply
from tercet_cli.run_batch.input_file import Request


class OutputFile:
    def __init__(self, file: BinaryIO, path: Path) -> None:
        self._file = file
        self._path = path
        self.num_results = 0
        self.num_failures = 0

    def resume(self, requests: Iterator[Request]) -> Request | None:
        """Takes from `requests` those that have results, and returns the first that has none.

        Fails, and changes nothing, if a result is not its request's. Only the last line can have been cut
        short by a kill, and that part of a line is all that is ever removed.
        """
        request, line = next(requests, None), b"\n"
        if not self._path.is_file():  # A pipe or a terminal.
            return request
        with self._path.open("rb") as results:
            for number, line in enumerate(results, 1):
                if not line.strip():
                    continue
                if request is None:
                    raise self._foreign(f"its line {number} is past the input's end")
                if (result := _parse(line)).get("id") == request.id:
                    self._count(result.get("error"))
                    request = next(requests, None)
                elif _is_cut_short(line, request):
                    self._file.truncate(results.tell() - len(line))
                    return request
                else:
                    raise self._foreign(f"its line {number} does not answer line {request.line_number}")
        if not line.endswith(b"\n"):
            self._write(b"\n")
        return request

    def add(self, request: Request, reply: Reply) -> None:
        """A failure has its cause where OpenAI's readers look for it, and where vLLM's do."""
        error = reply.error and {key: reply.error.get(key) for key in ("code", "message")} | {
            "error": reply.error
        }
        head = {"id": request.id, "custom_id": request.custom_id, "error": error}
        response = {"status_code": reply.status, "request_id": reply.request_id or request.id}
        body = reply.body.translate(None, b"\r\n")  # In JSON, these can only be white space.
        self._write(b'%b,"response":%b,"body":%b}}\n' % (_unclosed(head), _unclosed(response), body))
        self._count(error)

    def _foreign(self, cause: str) -> CommandError:
        return CommandError(f"{self._path} is not this input's output: {cause}; choose another --output-file")

    def _count(self, error: object) -> None:
        self.num_results += 1
        self.num_failures += error is not None

    def _write(self, data: bytes) -> None:
        self._file.write(data)
        self._file.flush()


@contextmanager
def open_output(path: Path) -> Iterator[OutputFile]:
    with path.open("ab") as file:
        if path.is_file():
            _lock(file, path)
        yield OutputFile(file, path)
        if path.is_file():
            os.fsync(file.fileno())


def _lock(file: BinaryIO, path: Path) -> None:
    with suppress(OSError):  # Some network file systems have no locks.
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise CommandError(f"another run is writing {path}") from None


def _parse(line: bytes) -> dict[str, Any]:
    """Returns no fields for a line that is not a JSON object."""
    try:
        result = json.loads(line)
    except (ValueError, RecursionError):
        return {}
    return result if isinstance(result, dict) else {}


def _is_cut_short(line: bytes, request: Request) -> bool:
    start = _unclosed({"id": request.id})
    written = line.rstrip(b"\0")  # After a loss of power, a file can end in zeros.
    return not line.endswith(b"\n") and start.startswith(written[: len(start)])


def _unclosed(fields: dict[str, Any]) -> bytes:
    """Returns a JSON object without its last brace."""
    return json.dumps(fields, separators=(",", ":")).encode()[:-1]
