"""The cell's status, metrics and stored responses, in the scheduler's process."""

import time
from collections.abc import Mapping

import prometheus_client

from tercet.v1 import front_pb2
from tercet.v1 import inference_pb2 as pb
from tercet_scheduler.frontend.responses.store import ResponseStore
from tercet_scheduler.link.front_registry import FrontRegistry
from tercet_scheduler.metrics import CellMetrics
from tercet_scheduler.status import CellStatus


class LocalCell:
    """Implements `CellClient`, for a front in this process and for the calls of those in others."""

    def __init__(
        self,
        status: CellStatus,
        cell_metrics: CellMetrics,
        registry: prometheus_client.CollectorRegistry,
        store: ResponseStore,
        fronts: FrontRegistry,
    ) -> None:
        self.started = int(time.time())
        self._status = status
        self._cell_metrics = cell_metrics
        self._registry = registry
        self._store = store
        self._fronts = fronts

    @property
    def is_ready(self) -> bool:
        return self._status.ready

    async def status(self) -> pb.GetStatusResponse:
        report = self._status.report()
        report.fronts.extend(self._fronts.describe())
        await self._fronts.settle()
        return report

    async def metrics(self) -> bytes:
        await self._fronts.gather_counts()
        return prometheus_client.generate_latest(self._registry)

    async def totals(self) -> Mapping[str, float]:
        counters = [each for each in self._cell_metrics.collect() if each.type == "counter"]
        return {each.name.removeprefix("tercet_"): sum(s.value for s in each.samples) for each in counters}

    async def use_store(self, call: front_pb2.StoreCall) -> front_pb2.StoreReply:
        return self._store.answer(call)
