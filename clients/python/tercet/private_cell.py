"""A cell that belongs to this process: only it has the key, and the cell does not outlive it.

The cell is a child process, `tercet_cli.cell.private`, so nothing here needs more than the base install.
"""

import dataclasses
import functools
import json
import os
import re
import secrets
import subprocess
import sys
import threading
import weakref
from collections import deque
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import IO, Any, Self

from tercet._clients import Client

# -P keeps files in the working folder from shadowing modules.
_LAUNCHER = (sys.executable, "-P", "-m", "tercet_cli.cell.private")
_BAD_USAGE = 2  # The command line's exit code for a bad flag.
_STOP_SECONDS = 30
_LINES_KEPT = 40
_ERROR_LINE = re.compile(r'^(?:[\d-]+ [\d:]+ \S+|tercet(?: serve)?:) error: (.*)|^(.*"severity": "ERROR".*)')


class CellError(RuntimeError):
    """The cell could not start, or has ended. The message is its own."""


class PrivateCell:
    """Runs `tercet serve` on loopback, until it is closed or collected, or this process ends in any way."""

    def __init__(self, keywords: Mapping[str, Any], arguments: Sequence[str] = ()) -> None:
        """Returns once the cell serves. Flags come as `keywords`, as command-line `arguments`, or both.

        Raises ValueError for a bad flag, and CellError for any other failure.
        """
        self.api_key = secrets.token_urlsafe()
        plain = {name: _as_json(name, value) for name, value in keywords.items() if value is not None}
        order = {"parent": os.getpid(), "api_key": self.api_key, "keywords": plain, "arguments": arguments}
        self._process = process = subprocess.Popen(
            _LAUNCHER,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            encoding="utf-8",
            errors="replace",
            start_new_session=True,  # Ctrl-C in a notebook or a REPL interrupts a call, and keeps the cell.
        )
        self._log: deque[str] = deque(maxlen=_LINES_KEPT)
        self._relay = threading.Thread(target=_relay_log, args=(process.stderr, self._log), daemon=True)
        self._stop = weakref.finalize(self, _stop, process, os.getpid())
        try:
            self._relay.start()
            addresses = self._start(order)
        except BaseException:
            self.close()
            raise
        self.url, self.address = addresses["HTTP"], addresses["gRPC"]

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Returns once the cell's processes have ended, and so have freed their devices."""
        self._stop()

    def connect(self) -> Client:
        self.check_running()
        return Client(self.address, api_key=self.api_key)

    def check_running(self) -> None:
        if not self._stop.alive:
            raise CellError("the cell has been closed")
        if self._process.poll() is not None:
            raise self._failure()

    def _start(self, order: Mapping[str, Any]) -> dict[str, str]:
        """Sends the flags through a pipe, where no other user can read the key. Waits for the addresses."""
        assert self._process.stdin and self._process.stdout
        with suppress(BrokenPipeError):  # It has ended, and its log says why.
            print(json.dumps(order), file=self._process.stdin, flush=True)
        addresses = {}
        for line in self._process.stdout:
            label, _, value = line.strip().partition(": ")
            addresses[label] = value
            if label == "gRPC":
                return addresses
        raise self._failure()

    def _failure(self) -> Exception:
        code = self._process.wait()
        self._relay.join(_STOP_SECONDS)
        log = list(self._log)
        causes = [match[1] or match[2] for line in log if (match := _ERROR_LINE.match(line))]
        message = "\n".join(dict.fromkeys(causes)) or f"the cell ended with code {code}\n{''.join(log)}"
        return ValueError(message) if code == _BAD_USAGE else CellError(message.strip())


@functools.cache
def describe_flags() -> list[dict[str, Any]]:
    """The flags that a private cell takes: each one's key, names, arity, metavar and help."""
    return json.loads(subprocess.run([*_LAUNCHER, "flags"], stdout=subprocess.PIPE, check=True).stdout)


def _as_json(name: str, value: Any) -> Any:
    def plain(item: Any) -> Any:
        if isinstance(item, os.PathLike):
            return os.fspath(item)
        if isinstance(item, set | frozenset):
            return sorted(item)
        if dataclasses.is_dataclass(item) and not isinstance(item, type):
            return {key: each for key, each in dataclasses.asdict(item).items() if each is not None}
        if str(item).startswith("torch."):  # A dtype.
            return str(item).removeprefix("torch.")
        if hasattr(item, "tolist"):  # NumPy's numbers.
            return item.tolist()
        raise ValueError(f"{name} must be plain data, as a flag's value is, not {item!r}")

    return json.loads(json.dumps(value, default=plain))


def _relay_log(pipe: IO[str], kept: deque[str]) -> None:
    """Copies the cell's log to `sys.stderr`, which a notebook shows, and keeps its last lines."""
    with pipe:
        for line in pipe:
            kept.append(line)
            with suppress(OSError, ValueError):  # The cell would block if this stopped reading.
                print(line, end="", file=sys.stderr, flush=True)


def _stop(process: subprocess.Popen[str], owner: int) -> None:
    if os.getpid() != owner:  # A fork of the owner is exiting.
        return
    try:
        process.terminate()
        with suppress(subprocess.TimeoutExpired):
            process.wait(_STOP_SECONDS)
    finally:
        process.kill()  # The kernel then kills its children.
        process.wait()
        for pipe in filter(None, (process.stdin, process.stdout)):
            with suppress(OSError):
                pipe.close()
