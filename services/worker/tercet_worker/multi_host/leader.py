"""The first host's side: it starts the followers, sends them its calls, and exits if one is lost."""

import dataclasses
import functools
import logging
import os
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import TYPE_CHECKING, Any

from tercet_common.rpc import join_address, listen
from tercet_common.settings import WorkerSettings
from tercet_worker.loading import LoadDrafter, Loaded, load_part
from tercet_worker.multi_host.follower import TRANSFER, WEIGHTS, Follower
from tercet_worker.multi_host.jax_distributed import JoinInfo, join, leave, shared_environment
from tercet_worker.multi_host.placement_group import reserve_hosts
from tercet_worker.weight_updates.staging import HostAnswer, OtherHosts

if TYPE_CHECKING:
    from tercet_worker.capacity import Capacity
    from tercet_worker.device import Device
    from tercet_worker.kv_transfer.endpoint import MakeEndpoint
    from tercet_worker.multi_host.endpoints import FollowerEndpoints
    from tercet_worker.replica import Replica

logger = logging.getLogger(__name__)

_POLL_SECONDS = 0.5
# Ray's own checks find a dead node sooner. This is for a frozen process, and one that loads holds the GIL.
_SILENCE_SECONDS = 120
_ANSWERS = "answers"  # The actors' thread for `next_answer`, which blocks.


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
            make_endpoint = followers.link_endpoints()
            return Replica(
                settings=settings,
                **loaded._asdict(),
                make_device=make_device,
                make_endpoint=make_endpoint,
                other_hosts=followers.link_weights(),
            )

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
        actor_class: Any = ray.remote(concurrency_groups={_ANSWERS: 1, WEIGHTS: 1})(Follower)
        self._actors: list[Any] = [
            actor_class.options(**placement).remote(keyless, join_info, host, bool(settings.cell_key))
            for host, placement in enumerate(placements, 1)
        ]
        self._listeners: list[threading.Thread] = []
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
        for thread in (self._watcher, *self._listeners):
            thread.join()

    def make_device(self, loaded: Loaded, capacity: "Capacity") -> "Device":
        from tercet_worker.device import Device
        from tercet_worker.multi_host.mirroring import CallSender

        self._send(capacity, loaded.fingerprint)
        device = Device(loaded.model, loaded.platform, capacity, loaded.cache)
        self._send("programs", device.program_fingerprints)
        self._all_ready.wait()
        device.mirror = CallSender(self._send)
        return device

    def link_endpoints(self) -> "MakeEndpoint":
        from tercet_worker.multi_host.endpoints import FollowerEndpoints, LeadingEndpoint

        endpoints = FollowerEndpoints(functools.partial(self._send, TRANSFER), len(self._actors))
        for host in range(1, len(self._actors) + 1):
            listener = threading.Thread(
                target=self._listen, args=(host, endpoints), name="answers", daemon=True
            )
            self._listeners.append(listener)
            listener.start()
        return functools.partial(LeadingEndpoint, endpoints)

    def link_weights(self) -> OtherHosts:
        def answers() -> list[HostAnswer]:
            import ray

            calls = [each.next_weights_answer.options(concurrency_group=WEIGHTS) for each in self._actors]
            return list(ray.get([call.remote() for call in calls]))

        return OtherHosts(functools.partial(self._send, WEIGHTS), answers)

    def _listen(self, host: int, endpoints: "FollowerEndpoints") -> None:
        import ray

        next_answer = self._actors[host - 1].next_answer.options(concurrency_group=_ANSWERS)
        with suppress(ray.exceptions.RayActorError):  # The watcher reports a lost host.
            while answer := ray.get(next_answer.remote()):
                endpoints.receive(host, answer)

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
