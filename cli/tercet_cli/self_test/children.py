"""The commands that a self-test runs, each in a process of its own so that it frees the devices."""

import contextlib
import itertools
import os
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Self

from tercet_cli.cell.child_commands import command_spec
from tercet_cli.cell.child_process import ChildProcess, describe_exit
from tercet_cli.errors import CommandError
from tercet_common.dataclass_flags import Values

if TYPE_CHECKING:
    import psutil

_POLL_SECONDS = 0.1
_EXIT_SECONDS = 15


class LoggedCommand:
    """A `tercet` command that runs while it is entered, and whose output is kept."""

    def __init__(self, command: str, values: Values, wait_seconds: float) -> None:
        self._spec = command_spec(command, values, os.environ)
        self._wait_seconds = wait_seconds

    def __enter__(self) -> Self:
        self._log = tempfile.NamedTemporaryFile("a", prefix="tercet-", encoding="utf-8")
        self.child = ChildProcess(self._spec, log=self._log)
        return self

    def __exit__(self, *_: object) -> None:
        self.child.terminate()
        with contextlib.suppress(CommandError):
            self._wait(lambda: self.child.poll() is not None, _EXIT_SECONDS)
        self.child.close()
        self._log.close()

    @property
    def output(self) -> str:
        self.child.poll()
        return Path(self._log.name).read_text(encoding="utf-8", errors="replace")

    def wait_for_success(self) -> None:
        self._wait(lambda: self.child.poll() is not None, self._wait_seconds)
        if code := self.child.poll():
            raise CommandError(f"`tercet {self._spec.name}` {describe_exit(code)}")

    def wait_for_addresses(self) -> dict[str, str]:
        """Waits until a cell serves."""
        self._wait(
            lambda: self.child.poll() is not None or "gRPC" in self.child.addresses, self._wait_seconds
        )
        if (code := self.child.poll()) is not None:
            raise CommandError(f"`tercet {self._spec.name}` {describe_exit(code)}")
        return self.child.addresses

    def workers(self) -> set["psutil.Process"]:
        """A cell's workers that are running now."""
        import psutil  # The base install lacks it, and must get as far as naming the missing extra.

        found = set()
        for each in psutil.Process(self.child.pid).children():
            with contextlib.suppress(psutil.NoSuchProcess):
                if ("tercet_cli", "worker") in itertools.pairwise(each.cmdline()):
                    found.add(each)
        return found

    def _wait(self, is_done: Callable[[], bool], seconds: float) -> None:
        deadline = time.monotonic() + seconds
        while not is_done():
            if time.monotonic() > deadline:
                raise CommandError(f"`tercet {self._spec.name}` took over {seconds:g} s; see --step-wait")
            time.sleep(_POLL_SECONDS)
