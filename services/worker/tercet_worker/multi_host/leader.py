"""The first host's side: it starts the followers, sends them its calls, and exits if one is lost."""

import dataclasses
import functools
import logging
import os
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING, Any

from tercet_common.rpc import join_address, listen
from tercet_common.settings import WorkerSettings
from tercet_worker.loading import LoadDrafter, Loaded, load_part
from tercet_worker.multi_host.follower import Follower
from tercet_worker.multi_host.jax_distributed import JoinInfo, join, leave, shared_environment
from tercet_worker.multi_host.placement_group import reserve_hosts

if TYPE_CHECKING:
    from tercet_worker.capacity import Capacity
    from tercet_worker.device import Device
    from tercet_worker.replica import Replica

logger = logging.getLogger(__name__)

_POLL_SECONDS = 0.5
# Ray's own checks find a dead node sooner. This is for a frozen process, and one that loads holds the GIL.
_SILENCE_SECONDS = 120


@contextmanager
def leading() -> Iterator[Callable[..., "Replica"]]:
    """Yield a `loading.load_replica` for several hosts. The followers are dismissed on exit."""
    with ExitStack() as stack:

        def load_replica(settings: WorkerSettings, load_drafter: LoadDrafter | None = None) -> "Replica":
            followers = _Followers(settings)
            stack.callback(followers.dismiss)
            loaded = load_part(settings, load_drafter)
            from tercet_worker.replica import Replica

            make_device = functools.partial(followers.make_device, loaded)
            return Replica(settings=settings, **loaded._asdict(), make_device=make_device)

        yield load_replica


class _Followers:
    def __init__(self, settings: WorkerSettings) -> None:
        placements = reserve_hosts(settings)
        import ray

        assert settings.master_addr
        with listen(settings.master_addr, 0, "--master-addr") as probe:
            coordinator = join_address(settings.master_addr, probe.getsockname()[1])
        join_info = JoinInfo(coordinator, settings.nnodes, shared_environment())
        keyless = dataclasses.replace(settings, cell_key=None)  # Ray does not encrypt what it carries.
        self._actors: list[Any] = [
            ray.remote(Follower).options(**placement).remote(keyless, join_info, host)
            for host, placement in enumerate(placements, 1)
        ]
        self._all_ready = threading.Event()
        self._is_dismissed = threading.Event()
        self._watcher = threading.Thread(target=self._watch, name="hosts", daemon=True)
        self._watcher.start()
        join(join_info, 0)

    def dismiss(self) -> None:
        for actor in self._actors:
            actor.stop.remote()
        leave()  # A lost host never leaves, and the watcher then ends the process.
        self._is_dismissed.set()
        self._watcher.join()

    def make_device(self, loaded: Loaded, capacity: "Capacity") -> "Device":
        from tercet_worker.device import Device
        from tercet_worker.multi_host.mirroring import CallSender

        self._send(capacity, loaded.fingerprint)
        device = Device(loaded.model, loaded.platform, capacity, loaded.cache)
        self._send("programs", device.program_fingerprints)
        self._all_ready.wait()
        device.mirror = CallSender(self._send)
        return device

    def _send(self, subject: Any, details: Any) -> None:
        """Send a message to every follower. Ray keeps one caller's calls in order."""
        for actor in self._actors:
            actor.send.remote(subject, details)

    def _watch(self) -> None:
        import ray

        while not self._is_dismissed.wait(_POLL_SECONDS):
            calls = [actor.report.remote() for actor in self._actors]
            num_ready = 0
            for host, call in enumerate(calls, 1):
                try:
                    is_ready, failure = ray.get(call, timeout=_SILENCE_SECONDS)
                except ray.exceptions.RayError as error:
                    is_ready, failure = False, f"it is gone ({type(error).__name__})"
                if failure:
                    # This host's next collective would wait for ever, and nothing less than an exit ends it.
                    logger.error(
                        "Host %d of the replica has failed: %s. Exiting, to be restarted.", host, failure
                    )
                    os._exit(1)
                num_ready += is_ready
            if num_ready == len(calls):
                self._all_ready.set()
