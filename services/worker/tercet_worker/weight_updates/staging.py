"""Holds new weights beside those in use, on every host of a replica, until they are used or dropped."""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TYPE_CHECKING, NamedTuple

from tercet_worker.weight_updates.reading import NewWeights, WeightsError

if TYPE_CHECKING:
    from tercet_worker.device import Device

type ReadWeights = Callable[[str], NewWeights]
type HostAnswer = str | WeightsError  # The fingerprint of what a follower has staged, or why it has not.


class OtherHosts(NamedTuple):
    """The followers of a replica that spans hosts."""

    # Takes the name of a method of `StagedWeights` and its arguments. It keeps order with the device's calls.
    send: Callable[[tuple[str, ...]], None]
    answers: Callable[[], list[HostAnswer]]  # Blocks until each has answered a "stage".


class StagedWeights:
    """Loads run one at a time, on a thread of their own, so that steps go on."""

    def __init__(self, read: ReadWeights, device: "Device", others: OtherHosts | None = None) -> None:
        self._read = read
        self._device = device
        self._others = others or OtherHosts(lambda _: None, list)
        self._thread = ThreadPoolExecutor(1, "weights")
        self._staged: Future[NewWeights] | None = None

    @property
    def fingerprint(self) -> str | None:
        """That of the weights which `switch` would use, if they are ready."""
        staged = self._staged
        return staged.result().fingerprint if staged and staged.done() and not staged.exception() else None

    def stage(self, path: str) -> Future[NewWeights]:
        """Start loading. Any weights that were staged before are dropped first."""
        self.drop()
        self._staged = self._thread.submit(self._read_on_every_host, path)
        return self._staged

    def drop(self) -> None:
        if self._staged:
            self._staged.cancel()
            self._staged = None
            self._thread.submit(self._others.send, ("drop",))  # After any "stage" that the thread sends.

    def switch(self) -> None:
        """Use the staged weights for every later call of the device, and free the old ones."""
        assert self._staged
        staged, self._staged = self._staged.result(), None
        self._others.send(("switch",))
        self._device.replace_weights(staged.by_stage)

    def repeat(self, call: tuple[str, ...], answer: Callable[[HostAnswer], None]) -> None:
        """On a follower, make a call that the leader has sent."""

        def report(load: Future[NewWeights]) -> None:
            try:
                answer(load.result().fingerprint)
            except WeightsError as error:
                answer(error)

        match call:
            case ("stage", path):
                self.stage(path).add_done_callback(report)
            case ("switch",):
                self.switch()
            case _:
                self.drop()

    def _read_on_every_host(self, path: str) -> NewWeights:
        self._others.send(("stage", path))
        try:
            weights = self._read(path)
        finally:
            answers = self._others.answers()
        for host, answer in enumerate(answers, 1):
            if answer != weights.fingerprint:
                del weights  # The error's traceback would keep them.
                cause = answer if isinstance(answer, WeightsError) else "It holds other weights there."
                raise WeightsError(f"On host {host}: {cause}")
        return weights
