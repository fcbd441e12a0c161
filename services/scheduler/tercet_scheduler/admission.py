"""What every request must pass before it runs: its model's name, the two bounds on load, and draining."""

import hashlib
from collections.abc import Callable
from functools import partial
from typing import NamedTuple, Protocol

from tercet_common.settings import FrontendSettings
from tercet_scheduler.client_limits import ClientLimits
from tercet_scheduler.engine.interface import EngineClient, ServedModel
from tercet_scheduler.engine.request_gate import Changes
from tercet_scheduler.errors import Reason, RequestError, quoted, shutting_down
from tercet_scheduler.lora.interface import Adapters
from tercet_scheduler.memory_budget import Reservation, Use
from tercet_scheduler.sequence_quota import QueueSlots


class Standing(NamedTuple):
    """The fields of an EngineRequest that say whose it is and when it runs."""

    tenant: int
    priority: int
    is_urgent: bool
    cache_salt: str
    client_salt: str


class RemoteScheduler(Protocol):
    """What a front in a process of its own must ask, since the cell's other fronts have a share in it."""

    async def draw_seed(self) -> int:
        """Return the next of the seeds that --seed decides."""

    async def exchange_usage(self) -> None:
        """Tell the scheduler what this front holds of the limits, and learn what the others hold."""

    async def check_queue(self, tenant: int, num_sequences: int) -> None:
        """Raise a RequestError if the engine has no room for these."""


def _cache_scope(api_key: str) -> str:
    """Name a tenant by its key, not its place in the list: blocks on a disk outlive the list."""
    return hashlib.sha256(b"cache scope\0" + api_key.encode(errors="replace")).hexdigest()


class Admission:
    def __init__(
        self,
        engine: EngineClient,
        adapters: Adapters,
        settings: FrontendSettings,
        limits: ClientLimits,
        scheduler: RemoteScheduler | None,
    ) -> None:
        self.served_model_names = adapters.base_names
        num_tenants = settings.num_tenants
        self._quota = limits.quota
        # The longest allowed text would exceed the budget. Charging half keeps most else out.
        self._max_tokenizing_bytes = limits.budget.shares.max_share // 2
        self._large_change_bytes = limits.budget.large_change_bytes
        self._scheduler = scheduler
        self._engine = engine
        self._adapters = adapters
        self._has_several_tenants = num_tenants > 1
        keys = () if settings.share_prefixes_across_keys else dict.fromkeys(settings.api_key)
        self._cache_scopes = [_cache_scope(key) for key in keys] or [""] * num_tenants  # By tenant.
        self._is_draining = False
        self._num_open = 0
        self._changes = Changes()

    def served_model(self, name: str) -> ServedModel:
        if name and name not in self.served_model_names and name not in self._adapters.names:
            names = ", ".join(map(repr, self.served_model_names))
            names += ", or an adapter that the list of models has" if self._adapters.names else ""
            raise RequestError(
                Reason.NOT_FOUND, f"model {quoted(name)} does not exist here; use {names}", "model"
            )
        return self._engine.served_model()

    def standing(self, tenant: int, priority: int, cache_salt: str) -> Standing:
        """Keep a request from outranking another tenant's default, and from sharing its cached prefixes."""
        is_urgent = priority < 0 and self._has_several_tenants
        salt = f"{self._cache_scopes[tenant]}:{cache_salt}"
        return Standing(tenant, 0 if is_urgent else priority, is_urgent, salt, cache_salt)

    def open(self, tenant: int, num_prompts: int, n: int) -> QueueSlots:
        """Give a request its places in the queue, or raise a RequestError. The caller must `close` it."""
        return self._open(partial(self._quota.take, tenant, num_prompts, n))

    def open_list(self, tenant: int) -> QueueSlots:
        """The same for a list to pool, whose window grows from one place."""
        return self._open(partial(self._quota.take_for_list, tenant))

    async def confirm(self, tenant: int, slots: QueueSlots) -> None:
        """Refuse a request before it is tokenized, if other fronts have filled the queue."""
        if self._scheduler and self._quota.seems_overfull(tenant):
            await self._scheduler.check_queue(tenant, slots.count)

    async def charge(self, reservation: Reservation, use: Use, num_bytes: int) -> None:
        """`reservation.hold`, for memory that other fronts must not take at the same moment.

        A large charge is checked again after the scheduler has heard of it. Of two that race, the later one
        then counts the earlier.
        """
        before = reservation.held(use)
        reservation.hold(use, num_bytes)
        if self._scheduler and num_bytes - before > self._large_change_bytes:
            await self._scheduler.exchange_usage()
            reservation.record(use, before)
            reservation.hold(use, num_bytes)

    async def charge_tokenizing(self, reservation: Reservation, peak_bytes: int) -> None:
        await self.charge(reservation, Use.TOKENIZING, min(peak_bytes, self._max_tokenizing_bytes))

    def close(self, reservation: Reservation) -> None:
        reservation.release(Use.PROMPTS, Use.REPLY)
        self._num_open -= 1
        if not self._num_open:
            self._changes.notify()

    async def until_idle(self) -> None:
        await self._changes.until(lambda: not self._num_open)

    async def drain(self) -> None:
        """Refuse new requests, and return once every open one has closed."""
        self._is_draining = True
        await self.until_idle()

    def _open(self, take_slots: Callable[[], QueueSlots]) -> QueueSlots:
        if self._is_draining:
            raise shutting_down()
        slots = take_slots()
        self._num_open += 1
        return slots
