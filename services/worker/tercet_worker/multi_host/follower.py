"""The Ray actor on each host but the first. It loads its part of the model and repeats the leader's calls."""

import logging
import os
import queue
import threading
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from tercet_common.cell_credentials import CellCredentials
from tercet_common.errors import StartupError
from tercet_common.settings import WorkerSettings
from tercet_worker.loading import load_part
from tercet_worker.multi_host.jax_distributed import JoinInfo, join, leave
from tercet_worker.weight_updates.staging import HostAnswer, StagedWeights

if TYPE_CHECKING:
    from tercet_worker.device import Device
    from tercet_worker.kv_tiers.tiers import Tiers
    from tercet_worker.kv_transfer.endpoint import Endpoint
    from tercet_worker.multi_host.endpoints import Answer

logger = logging.getLogger(__name__)

TRANSFER = "transfer"  # The subject of a message that holds an `EndpointCall`.
WEIGHTS = "weights"  # That of a message for `StagedWeights.repeat`.
_KEY_VARIABLE = "TERCET_CELL_KEY"


class Follower:
    """The work is on a thread of its own, so that the actor answers while a step or a compilation runs."""

    def __init__(self, settings: WorkerSettings, join_info: JoinInfo, host: int, has_cell_key: bool) -> None:
        self._has_cell_key = has_cell_key
        self._answers: queue.SimpleQueue[Answer | None] = queue.SimpleQueue()
        self._weights_answers: queue.SimpleQueue[HostAnswer] = queue.SimpleQueue()
        # The first host waits for each step's collectives, so its steps in flight bound this.
        self._messages: queue.SimpleQueue[tuple[Any, Any]] = queue.SimpleQueue()
        self._tiers: Tiers | None = None
        self._is_ready = False
        self._failure: str | None = None
        threading.Thread(target=self._run, args=(settings, join_info, host), daemon=True).start()

    def send(self, subject: Any, details: Any) -> None:
        """Take a message: the capacity and fingerprint, the programs' fingerprints, and then calls."""
        self._messages.put((subject, details))

    def next_answer(self) -> "Answer | None":
        """Block until the transfer endpoint has an answer. None means that the follower has stopped."""
        return self._answers.get()

    def next_weights_answer(self) -> HostAnswer:
        """Block until this host has staged the new weights that it was sent, or has failed to."""
        return self._weights_answers.get()

    def stop(self) -> None:
        if self._tiers:
            self._tiers.close()
        self._answers.put(None)
        leave()

    def report(self) -> tuple[bool, str | None]:
        """Return whether the follower is ready, and why it has failed if it has."""
        return self._is_ready, self._failure

    def _run(self, settings: WorkerSettings, join_info: JoinInfo, host: int) -> None:
        try:
            join(join_info, host)
            loaded = load_part(settings)
            from tercet_worker.device import Device
            from tercet_worker.multi_host.endpoints import EndpointReceiver
            from tercet_worker.multi_host.mirroring import CallReceiver

            capacity, fingerprint = self._messages.get()
            if loaded.fingerprint != fingerprint:
                raise StartupError(
                    "its weights, its processor, or its build of Tercet differ from the first host's"
                )
            device = Device(loaded.model, loaded.platform, capacity, loaded.cache)
            if self._messages.get() != ("programs", device.program_fingerprints):
                raise StartupError("it compiled other programs than the first host, so they would never meet")
            make_endpoint = self._endpoint_maker(device, settings, loaded.build_fingerprint)
            transfer = EndpointReceiver(make_endpoint, self._answers.put)
            weights = StagedWeights(loaded.read_weights, device) if loaded.read_weights else None
            self._is_ready = True
            repeat = CallReceiver(device)
            while True:
                subject, details = self._messages.get()
                if subject == TRANSFER:
                    transfer(details)
                elif subject == WEIGHTS and weights:
                    weights.repeat(details, self._weights_answers.put)
                else:
                    repeat(subject, details)
        except StartupError as error:
            self._failure = str(error)
        except Exception as error:
            logger.exception("Host %d failed", host)
            self._failure = f"{type(error).__name__}: {error}"

    def _endpoint_maker(
        self, device: "Device", settings: WorkerSettings, build_fingerprint: str
    ) -> Callable[[], "Endpoint"]:
        """This host offers its blocks at the address of its Ray node."""
        import ray

        from tercet_worker.kv_tiers.fingerprint import fingerprint_blocks
        from tercet_worker.kv_tiers.tiers import open_tiers
        from tercet_worker.kv_transfer.block_copier import BlockCopier
        from tercet_worker.kv_transfer.endpoint import Endpoint, encrypts_blocks, open_transport
        from tercet_worker.kv_transfer.staging import Staging

        copier, staging = BlockCopier(device), Staging(device.capacity.staging_blocks)
        self._tiers = tiers = open_tiers(copier, settings, fingerprint_blocks(build_fingerprint, device))
        encrypts = device.capacity.staging_blocks and encrypts_blocks(settings)
        credentials = own_credentials(settings, self._has_cell_key) if encrypts else None
        address = ray.util.get_node_ip_address()
        return lambda: Endpoint(copier, open_transport(copier, address, credentials), staging, tiers)


def own_credentials(settings: WorkerSettings, has_cell_key: bool) -> CellCredentials:
    """Read a follower's credentials on its own host, since Ray would carry the leader's in the clear."""
    remedy = "Each host needs it to encrypt its KV blocks, unless the worker has --kv-transfer direct"
    key = os.environ.get(_KEY_VARIABLE) if has_cell_key else None
    if has_cell_key and not key:
        raise StartupError(f"its Ray node was started without {_KEY_VARIABLE}. {remedy}")
    try:
        return CellCredentials.read(key, settings.cell_tls_dir)
    except StartupError as error:
        raise StartupError(f"it cannot read --cell-tls-dir ({error}). {remedy}") from error
