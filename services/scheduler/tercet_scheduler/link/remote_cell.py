"""The cell's status, metrics, stored responses and adapters, as a front in another process reaches them."""

import asyncio
from collections.abc import Collection, Mapping

from tercet.v1 import front_pb2
from tercet.v1 import inference_pb2 as pb
from tercet_scheduler.link.scheduler_link import SchedulerLink

_READS_AT_ONCE = 2  # A stored response may be large, and is charged to the budget only once it has arrived.
_REPORTS_AT_ONCE = 4  # The scheduler's loop writes each status and scrape, and a flood would hold up steps.


class RemoteCell:
    """Implements `CellClient` and `RemoteScheduler`."""

    def __init__(self, link: SchedulerLink) -> None:
        self.is_draining = False  # This front is, whatever the cell does.
        self._link = link
        self._reads = asyncio.Semaphore(_READS_AT_ONCE)
        self._reports = asyncio.Semaphore(_REPORTS_AT_ONCE)

    @property
    def started(self) -> int:
        return self._link.started

    @property
    def is_ready(self) -> bool:
        return self._link.is_joined and self._link.state.is_ready and not self.is_draining

    async def status(self) -> pb.GetStatusResponse:
        async with self._reports:
            status = (await self._link.call(front_pb2.SchedulerCall(get_status=pb.GetStatusRequest()))).status
        status.ready &= not self.is_draining
        return status

    async def metrics(self) -> bytes:
        async with self._reports:
            return (await self._query(front_pb2.SCHEDULER_QUERY_METRICS)).metrics

    async def totals(self) -> Mapping[str, float]:
        async with self._reports:
            return dict((await self._query(front_pb2.SCHEDULER_QUERY_TOTALS)).totals)

    async def draw_seed(self) -> int:
        return (await self._query(front_pb2.SCHEDULER_QUERY_SEED)).seed

    async def exchange_usage(self) -> None:
        await self._query(front_pb2.SCHEDULER_QUERY_USAGE)

    async def check_queue(self, tenant: int, num_sequences: int) -> None:
        check = front_pb2.CheckQueue(tenant=tenant, num_sequences=num_sequences)
        await self._link.call(front_pb2.SchedulerCall(check_queue=check))

    async def use_store(self, call: front_pb2.StoreCall) -> front_pb2.StoreReply:
        if call.HasField("add"):
            return (await self._link.call(front_pb2.SchedulerCall(use_store=call))).from_store
        async with self._reads:
            return (await self._link.call(front_pb2.SchedulerCall(use_store=call))).from_store

    async def _query(self, query: front_pb2.SchedulerQuery.ValueType) -> front_pb2.SchedulerReply:
        return await self._link.call(front_pb2.SchedulerCall(query=query))


class RemoteAdapters:
    """Implements `Adapters`. The scheduler answers a load or an unload once every front knows of it."""

    def __init__(self, link: SchedulerLink, base_names: tuple[str, ...]) -> None:
        self.base_names = base_names
        self._link = link
        self._adapters: dict[str, front_pb2.CellAdapter] = {}
        link.on_state.append(self._follow_state)

    @property
    def names(self) -> Collection[str]:
        return self._adapters.keys()

    def parent_of(self, name: str) -> str | None:
        return self._adapters[name].parent if name in self._adapters else None

    def describe(self, name: str) -> pb.LoraAdapter:
        return self._adapters[name].description

    async def load(self, request: pb.LoadLoraAdapterRequest) -> pb.LoadLoraAdapterResponse:
        return (await self._link.call(front_pb2.SchedulerCall(load_adapter=request))).loaded_adapter

    async def unload(self, request: pb.UnloadLoraAdapterRequest) -> pb.UnloadLoraAdapterResponse:
        await self._link.call(front_pb2.SchedulerCall(unload_adapter=request))
        return pb.UnloadLoraAdapterResponse()

    def _follow_state(self) -> None:
        self._adapters = {each.description.name: each for each in self._link.state.adapters}
