"""Runs the fronts that a scheduler starts for --api-server-count, each in a child process."""

import asyncio
import logging
import math
import os
from collections import Counter
from collections.abc import Callable, Container, Sequence
from dataclasses import replace

from tercet_cli.cell.child_commands import command_spec
from tercet_cli.cell.child_process import ChildProcess, ProcessSpec, describe_exit
from tercet_cli.cell.supervised_process import RestartPolicy, SupervisedProcess, TooManyRestartsError
from tercet_common.dataclass_flags import Values, flags_of
from tercet_common.errors import StartupError
from tercet_common.settings import FrontSettings

logger = logging.getLogger(__name__)

_POLL_SECONDS = 0.1
# How long a front may be without a link before it is killed. A live one has joined again within a second.
_ABSENCE_SECONDS = 3
_START_SECONDS = 120


class FrontProcesses:
    """Implements the scheduler's `FrontLauncher`, on its event loop."""

    def __init__(self, process_values: Values, policy: RestartPolicy) -> None:
        """`process_values` are the flags that are in no settings, such as --log-format."""
        self._process_values = process_values
        self._policy = policy
        self._fronts: list[SupervisedProcess] = []

    async def start(self, fronts: Sequence[FrontSettings]) -> None:
        for number, settings in enumerate(fronts, 1):
            try:
                self._fronts.append(SupervisedProcess(self._spec(number, settings), self._policy))
            except OSError as error:
                raise StartupError(f"front-{number} could not be started: {error}") from error
        for _ in range(math.ceil(_START_SECONDS / _POLL_SECONDS)):
            for child in self._children:
                if (code := child.poll()) is not None:
                    raise StartupError(f"{child.name} {describe_exit(code)}, so the scheduler cannot start")
            if all(each.is_serving() for each in self._fronts):
                return
            await asyncio.sleep(_POLL_SECONDS)
        raise StartupError(f"the fronts did not start within {_START_SECONDS} s")

    async def keep_running(self, joined_pids: Callable[[], Container[int]]) -> None:
        absences: Counter[int] = Counter()  # In polls, by pid, so a stall of this process counts as one.
        while True:
            for front in list(self._fronts):
                self._restart_if_exited(front)
            joined = joined_pids()
            absences = Counter(
                {each.pid: absences[each.pid] + 1 for each in self._children if each.pid not in joined}
            )
            for front in self._fronts:
                seconds = _ABSENCE_SECONDS if front.is_serving() else _START_SECONDS
                if front.child and absences[front.child.pid] == math.ceil(seconds / _POLL_SECONDS):
                    logger.warning("%s has had no link for %g s, and is killed", front.child.name, seconds)
                    front.child.kill()
            await asyncio.sleep(_POLL_SECONDS)

    def terminate(self) -> None:
        for child in self._children:
            child.terminate()

    async def stop(self, seconds: float) -> None:
        for _ in range(math.ceil(seconds / _POLL_SECONDS)):
            if all(child.poll() is not None for child in self._children):
                break
            await asyncio.sleep(_POLL_SECONDS)
        for front in self._fronts:
            front.close()

    @property
    def _children(self) -> list[ChildProcess]:
        return [each.child for each in self._fronts if each.child]

    def _restart_if_exited(self, front: SupervisedProcess) -> None:
        try:
            front.restart_if_exited()
        except TooManyRestartsError as error:
            self._fronts.remove(front)
            if not self._fronts:
                raise StartupError(f"{error}, so the scheduler has no front and stops") from None
            logger.error("%s; the cell goes on without it", error)

    def _spec(self, number: int, settings: FrontSettings) -> ProcessSpec:
        assert settings.shared_socket_fd is not None
        values = self._process_values | _given(settings.source) | _given(settings)
        return replace(
            command_spec("front", values, os.environ),
            name=f"front-{number}",
            loads_while_listening=False,
            inherited_fds=[settings.shared_socket_fd],
            parent_is_server=True,
        )


def _given(settings: object) -> Values:
    """The inverse of `from_values`."""
    flags = flags_of(type(settings))
    return {key: value for key, flag in flags.items() if (value := getattr(settings, key)) != flag.default}
