"""The fronts that have joined the scheduler, and what all of them must be told."""

import asyncio
import contextlib
from collections.abc import Iterator
from dataclasses import dataclass

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from tercet.v1 import front_pb2
from tercet.v1 import inference_pb2 as pb
from tercet_scheduler.engine.request_gate import Changes
from tercet_scheduler.engine.worker_registry import WorkerRegistry
from tercet_scheduler.link.accounts import Accounts
from tercet_scheduler.link.front_session import FrontSession
from tercet_scheduler.link.output_messages import encode_model
from tercet_scheduler.lora.registry import AdapterRegistry
from tercet_scheduler.status import CellStatus

_PATIENCE_SECONDS = 0.5  # How long a frozen front can delay a scrape or a status.


@dataclass(frozen=True, eq=False)
class JoinedFront:
    session: FrontSession
    host_name: str
    pid: int
    is_own: bool  # The scheduler started it.


class FrontRegistry(Collector):
    def __init__(
        self,
        status: CellStatus,
        workers: WorkerRegistry,
        adapters: AdapterRegistry,
        accounts: Accounts,
        *,
        has_front_in_process: bool,
    ) -> None:
        self.changes = Changes()
        self.is_closing = False
        self._status, self._workers, self._adapters, self._accounts = status, workers, adapters, accounts
        self._num_in_process = int(has_front_in_process)
        self._joined: list[JoinedFront] = []
        self._num_lost = 0
        self._state = front_pb2.CellState()  # As last published.
        self._last_sync_id = self._state_sync_id = 0

    @property
    def own_pids(self) -> set[int]:
        return {each.pid for each in self._joined if each.is_own}

    def add(self, front: JoinedFront) -> front_pb2.CellState:
        """Register a front, and return the state with which it starts."""
        self._joined.append(front)
        self.publish()
        front.session.sync(self._last_sync_id)
        return self._state

    def remove(self, front: JoinedFront) -> None:
        self._joined.remove(front)
        self._num_lost += not front.session.is_leaving
        front.session.close()
        self.publish()
        self.changes.notify()

    def publish(self) -> None:
        """Tell every front of the cell's state, if that has changed."""
        self._accounts.set_num_fronts(self._num_fronts)
        if self._joined and (state := self._current_state()) != self._state:
            self._state = state
            self._state_sync_id = self._sync(state)

    async def publish_and_wait(self) -> None:
        """Return once every front knows the cell's state or has been lost."""
        self.publish()
        await self._until_synced(self._state_sync_id, None)

    async def settle(self) -> None:
        """Give the fronts a moment to learn of the last change, so that what one has said holds at all."""
        await self._until_synced(self._state_sync_id, _PATIENCE_SECONDS)

    async def gather_counts(self) -> None:
        """Bring the metrics up to date. A front that does not answer counts as it last did."""
        await self._until_synced(self._sync(None), _PATIENCE_SECONDS)

    async def close(self) -> None:
        """Have every front refuse new requests, and return once all have finished theirs and left."""
        self.is_closing = True
        self.publish()
        await self.changes.until(lambda: not self._joined)

    def describe(self) -> list[pb.FrontStatus]:
        return [
            pb.FrontStatus(host_name=each.host_name, pid=each.pid, sequences=each.session.num_sequences)
            for each in self._joined
        ]

    def collect(self) -> Iterator[Metric]:
        yield GaugeMetricFamily("tercet_fronts_live", "Fronts, with any in the scheduler.", self._num_fronts)
        yield CounterMetricFamily("tercet_fronts_lost", "Fronts that died or fell silent.", self._num_lost)

    @property
    def _num_fronts(self) -> int:
        return self._num_in_process + len(self._joined)

    def _current_state(self) -> front_pb2.CellState:
        model, adapters = self._workers.model, self._adapters
        return front_pb2.CellState(
            is_ready=self._status.ready,
            is_draining=self._status.draining,
            is_closing=self.is_closing,
            num_fronts=self._num_fronts,
            model=encode_model(model) if model else None,
            adapters=[
                front_pb2.CellAdapter(
                    description=adapters.describe(name), parent=adapters.parent_of(name) or ""
                )
                for name in adapters.names
            ],
        )

    def _sync(self, state: front_pb2.CellState | None) -> int:
        self._last_sync_id += 1
        for each in self._joined:
            each.session.sync(self._last_sync_id, state)
        return self._last_sync_id

    async def _until_synced(self, sync_id: int, seconds: float | None) -> None:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                await self.changes.until(
                    lambda: all(each.session.synced_id >= sync_id for each in self._joined)
                )
