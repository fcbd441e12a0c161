"""Reads a JSON Lines file of requests."""

import codecs
import json
from collections.abc import Iterator
from io import BufferedReader, TextIOWrapper
from typing import Any, cast

import grpc

import tercet

MAX_LINE_BYTES = 32 << 20

_KEYS = {"prompt", "messages", *tercet.ChatOptions.__optional_keys__}
# Bytes that cannot be decoded come out as one that is not UTF-8, and so spoil only their own line.
_KEEP_INVALID = "tercet.keep_invalid"
codecs.register_error(_KEEP_INVALID, lambda error: ("\udcff", cast(UnicodeDecodeError, error).end))


def numbered_lines(file: BufferedReader) -> Iterator[tuple[int, bytes]]:
    """Yields the lines that are not blank, in UTF-8. One that is too long is cut, and is still too long."""
    text = TextIOWrapper(file, json.detect_encoding(file.peek(4)), _KEEP_INVALID)
    number = 0
    try:
        while line := text.readline(MAX_LINE_BYTES + 1):
            number += 1
            rest = line
            while rest and not rest.endswith("\n"):
                rest = text.readline(1 << 20)
            # Files that were joined have a byte order mark where each began.
            if len(line) > MAX_LINE_BYTES or (line := line.removeprefix("\ufeff")).strip():
                yield number, line.encode(errors="surrogateescape")
    finally:
        if not file.closed:
            text.detach()  # Or it would close the file.


def count_requests(file: BufferedReader) -> int | None:
    """Returns None for a pipe, which can be read only once."""
    if not file.seekable():
        return None
    total = sum(1 for _ in numbered_lines(file))
    file.seek(0)
    return total


def parse_object(line: bytes) -> dict[str, Any]:
    if len(line) > MAX_LINE_BYTES:
        raise _invalid(f"the line is longer than {MAX_LINE_BYTES >> 20} MiB")
    try:
        request = json.loads(line.decode())
    except UnicodeDecodeError:
        raise _invalid("the line is not UTF-8 or UTF-16; save the file as UTF-8") from None
    except json.JSONDecodeError as error:
        cause = f"{error.msg.removesuffix(' at')} at column {error.pos + 1}"
        raise _invalid(f"the line must be one whole JSON object ({cause})") from None
    except (RecursionError, ValueError):
        raise _invalid("the line is nested too deeply, or has a number that is too long") from None
    if not isinstance(request, dict):
        raise _invalid("the line must be a JSON object")
    return request


def parse_request(line: bytes) -> dict[str, Any]:
    """Returns the keywords for `Client.generate` or, if there are messages, `Client.chat`."""
    request = {key: value for key, value in parse_object(line).items() if value is not None}
    if unknown := [key for key in request if key not in _KEYS]:
        raise _invalid(f"not supported: {', '.join(unknown)}", unknown[0])
    if ("prompt" in request) == ("messages" in request):
        raise _invalid("the line must have either prompt or messages")
    return request


def _invalid(message: str, field: str = "") -> tercet.TercetError:
    return tercet.TercetError(grpc.StatusCode.INVALID_ARGUMENT, message, field)
