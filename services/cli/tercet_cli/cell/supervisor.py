"""Starts a cell's children in order, watches them, and stops them in the reverse order."""

import logging
import signal
import time
from collections.abc import Callable, Sequence

import tercet
from tercet.v1 import inference_pb2 as pb
from tercet_cli import errors
from tercet_cli.addresses import reachable
from tercet_cli.cell.child import Child, Launch, describe_end
from tercet_cli.cell.drafter import RestartingDrafter

logger = logging.getLogger(__name__)

STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT)

_POLL_SECONDS = 0.1
_REMINDER_SECONDS = 20
# What a role with no request left gets to exit by itself.
_EXIT_SECONDS = 5


class _Stop(Exception):
    """Ends the cell when nothing more needs saying."""

    def __init__(self, exit_code: int) -> None:
        self.exit_code = exit_code


class Supervisor:
    """Runs one cell, on the main thread, and takes over the process's stop signals."""

    def __init__(self, shutdown_timeout: float) -> None:
        self._shutdown_timeout = shutdown_timeout
        self._workers: list[Child] = []
        self._drafter: RestartingDrafter | None = None
        self._scheduler: Child | None = None
        self._ready = False
        self._stop_requests = 0

    def run(
        self,
        workers: Sequence[Launch],
        drafter: Callable[[int], Launch] | None,
        scheduler: Callable[[list[str], list[str]], Launch],
        on_ready: Callable[[dict[str, str], pb.GetStatusResponse], None],
    ) -> int:
        """Gives the exit code.

        `drafter` takes a port, `scheduler` the workers' and drafters' addresses, and `on_ready` its own.
        """
        for number in STOP_SIGNALS:
            signal.signal(number, self._count_stop_request)
        try:
            for launch in workers:
                self._workers.append(Child("worker", launch))
            drafter_addresses = []
            if drafter:
                self._drafter = RestartingDrafter(drafter)
                drafter_addresses.append(self._await_addresses(self._drafter.first)["gRPC"])
            worker_addresses = [self._await_addresses(worker)["gRPC"] for worker in self._workers]
            self._scheduler = Child("scheduler", scheduler(worker_addresses, drafter_addresses))
            addresses = self._await_addresses(self._scheduler)
            status = self._await_live_workers(addresses["gRPC"])
            for address in drafter_addresses:
                self._await_serving(address)
            self._ready = True
            on_ready(addresses, status)
            while True:
                self._watch()
        except _Stop as stop:
            return stop.exit_code
        finally:
            self._shut_down()

    def _count_stop_request(self, *_: object) -> None:
        self._stop_requests += 1

    def _await_addresses(self, child: Child) -> dict[str, str]:
        while "gRPC" not in child.addresses:
            self._watch()
        return child.addresses

    def _await_live_workers(self, address: str) -> pb.GetStatusResponse:
        started = reminded = time.monotonic()
        with tercet.Client(reachable(address), timeout=1) as client:
            while True:
                try:
                    status = client.status()
                except tercet.TercetError:
                    status = pb.GetStatusResponse()
                live = sum(worker.live for worker in status.workers)
                if status.ready and live == len(self._workers):
                    return status
                if (now := time.monotonic()) - reminded > _REMINDER_SECONDS:
                    logger.info(
                        "still starting: %d of %d workers live after %.0f s",
                        live,
                        len(self._workers),
                        now - started,
                    )
                    reminded = now
                self._watch()

    def _await_serving(self, address: str) -> None:
        from tercet_serving.rpc import is_serving  # Needs the extra that `serve` checks for first.

        if not is_serving(address):
            logger.info("still starting: the drafter is loading")
        while not is_serving(address):
            self._watch()

    def _watch(self) -> None:
        """Waits a moment, and raises if the cell must end."""
        time.sleep(_POLL_SECONDS)
        if self._stop_requests:
            raise _Stop(0)
        needed = [*self._workers, *filter(None, [self._scheduler])]
        if self._drafter and self._ready:
            self._drafter.keep_running()
        elif self._drafter:
            needed.append(self._drafter.first)
        for child in needed:
            if (code := child.poll()) is None:
                continue
            if code == errors.CANNOT_START:
                raise _Stop(code)
            if not self._ready or child is self._scheduler or len(self._workers) == 1:
                raise errors.CommandError(f"{child.name} {describe_end(code)}, so the cell has stopped")
            self._workers.remove(child)
            child.close()
            logger.warning("%s %s; going on with %d", child.name, describe_end(code), len(self._workers))

    def _shut_down(self) -> None:
        if self._ready and self._stop_requests:
            logger.info("stopping once open requests have ended; signal again to stop now")
        if self._scheduler:
            self._stop([self._scheduler], self._shutdown_timeout + _EXIT_SECONDS)
        # A worker that is still loading has nothing to save.
        self._stop(self._workers, _EXIT_SECONDS if self._ready else 0)
        if self._drafter:
            self._drafter.close()

    def _stop(self, children: Sequence[Child], seconds: float) -> None:
        for child in children:
            child.terminate()
        deadline = time.monotonic() + seconds
        while self._stop_requests < 2 and time.monotonic() < deadline:
            if all(child.poll() is not None for child in children):
                break
            time.sleep(_POLL_SECONDS)
        for child in children:
            child.close()
