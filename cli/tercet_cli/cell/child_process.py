"""One role's process, which cannot outlive the one that started it."""

import contextlib
import logging
import os
import signal
import subprocess
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import IO, Self

from tercet_cli.cell import die_with_parent
from tercet_cli.listen_addresses import parse_address
from tercet_cli.logs import NAME_VARIABLE

logger = logging.getLogger(__name__)

_PORT_FLAGS = {"HTTP": "--port", "gRPC": "--grpc-port"}


@dataclass(frozen=True)
class ProcessSpec:
    """How to start one child."""

    name: str  # In logs.
    command: Sequence[str]
    environment: Mapping[str, str]
    cores: Sequence[int] = ()  # Empty for any.
    # If so, its address does not mean that it is ready, and its health service must be asked.
    loads_while_listening: bool = True
    inherited_fds: Sequence[int] = ()
    # If so, no Python runs between fork and exec. That needs a real fork, which would stall gRPC's threads.
    parent_is_server: bool = False

    def with_ports(self, addresses: Mapping[str, str]) -> Self:
        """Returns a copy that uses the ports of an earlier child. A flag's last value wins."""
        ports = [f"{_PORT_FLAGS[key]}={address.rpartition(':')[2]}" for key, address in addresses.items()]
        return replace(self, command=[*self.command, *ports])


class ChildProcess:
    """A running child. Create it on the main thread: Linux kills it when the thread that forked it ends."""

    def __init__(self, spec: ProcessSpec, log: IO[str] | None = None) -> None:
        """What the child prints goes to `log`, or else to standard error."""
        self._log = log
        self._output, output = os.pipe()
        os.set_blocking(self._output, False)
        prefix = [sys.executable, "-I", "-S", die_with_parent.__file__, str(os.getpid())]
        try:
            self._process = subprocess.Popen(
                [*prefix, *spec.command] if spec.parent_is_server else spec.command,
                env={**spec.environment, NAME_VARIABLE: spec.name},
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=log,
                # A terminal's Ctrl-C then reaches only the parent, which stops the roles in order.
                start_new_session=True,
                pass_fds=spec.inherited_fds,
                preexec_fn=None if spec.parent_is_server else _preexec_function(os.getpid(), spec.cores),
            )
        except OSError:
            os.close(self._output)
            raise
        finally:
            os.close(output)
        self._partial_line = b""
        self.pid = self._process.pid
        self.name = f"{spec.name}[{self.pid}]"
        self.addresses: dict[str, str] = {}  # By protocol, as the child announces them.

    def poll(self) -> int | None:
        """Reads what the child has printed, and returns its exit code once it has ended."""
        code = self._process.poll()
        with contextlib.suppress(BlockingIOError):
            *lines, self._partial_line = (self._partial_line + os.read(self._output, 1 << 16)).split(b"\n")
            for line in lines:
                self._read_line(line.decode(errors="replace"))
        return code

    def terminate(self) -> None:
        self._process.terminate()

    def kill(self) -> None:
        self._process.kill()

    def close(self) -> None:
        """Kills the child, if it still runs, with whatever it has started."""
        if self._process.poll() is None:
            os.killpg(self._process.pid, signal.SIGKILL)
            self._process.wait()
        os.close(self._output)

    def _read_line(self, line: str) -> None:
        if announced := parse_address(line):
            self.addresses.setdefault(*announced)
            if announced[0] == "gRPC":  # The other roles' logs know it by this address.
                logger.info("%s listens at %s", self.name, announced[1])
        else:
            print(line, file=self._log or sys.stderr, flush=True)


def describe_exit(code: int) -> str:
    if code >= 0:
        return f"exited with code {code}"
    hint = ", as the system does when memory runs out" if -code == signal.SIGKILL else ""
    return f"was ended by signal {-code} ({signal.strsignal(-code)}){hint}"


def _preexec_function(parent: int, cores: Sequence[int]) -> Callable[[], None]:
    def prepare() -> None:
        die_with_parent.die_with_parent(parent)
        if cores:
            with contextlib.suppress(OSError):  # The cores have been taken away since, so any will do.
                os.sched_setaffinity(0, cores)

    return prepare
