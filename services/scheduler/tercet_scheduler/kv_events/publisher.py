"""Sends the cache's changes in batches, and all of its contents whenever a subscriber may not know them."""

import asyncio
import time
from collections.abc import Callable

import msgspec

from tercet_common.settings.kv_events import KVEventsConfig
from tercet_scheduler.core.worker_capacity import WorkerCapacity
from tercet_scheduler.engine.engine import Engine
from tercet_scheduler.kv_events.ledger import CacheLedger
from tercet_scheduler.kv_events.messages import AllBlocksCleared, Event, EventBatch
from tercet_scheduler.kv_events.sockets import EventSockets

_BATCH_SECONDS = 0.02
# A snapshot empties every subscriber's index. However often they join, the next waits for both of these.
_SECONDS_BETWEEN_SNAPSHOTS = 1.0
_SNAPSHOT_LENGTHS_BETWEEN_SNAPSHOTS = 4


class EventPublisher:
    """Runs on the engine's event loop, in batches of a few milliseconds, for at most half of the time."""

    def __init__(
        self, config: KVEventsConfig, host: str, capacity_of: Callable[[str], WorkerCapacity]
    ) -> None:
        self.ledger = CacheLedger(capacity_of, reveals_salts=config.reveal_cache_salts)
        self._sockets = EventSockets(config, host)
        self._max_waiting = config.max_queue_size
        self._has_new_subscriber = False

    async def run(self, engine: Engine) -> None:
        """Publish until cancelled."""
        try:
            async with asyncio.TaskGroup() as tasks:
                tasks.create_task(self._sockets.watch_subscribers(self._note_subscriber))
                tasks.create_task(self._sockets.serve_replays())
                await self._publish(engine)
        finally:
            await self._send([AllBlocksCleared()])  # The next scheduler starts with an empty cache.
            self._sockets.close()

    async def _publish(self, engine: Engine) -> None:
        ledger, snapshot_start, snapshot_end = self.ledger, 0.0, 0.0
        while True:
            now = time.monotonic()
            if ledger.is_in_snapshot:
                snapshot_end = now
            is_due = self._has_new_subscriber and now >= _next_snapshot_time(snapshot_start, snapshot_end)
            salt = engine.gate.cache_salt(engine.weights.current, "")  # A reset or new weights change it.
            if salt != ledger.salt or is_due:
                self._has_new_subscriber, snapshot_start, snapshot_end = False, now, now
                await self._send(ledger.start_snapshot(salt))
            if events := ledger.take_events():
                await self._send(events)
            # A step takes several turns of the loop, so a sleep of 0 would put several batches into each.
            is_behind = ledger.num_waiting > self._max_waiting
            await asyncio.sleep(time.monotonic() - now if is_behind else _BATCH_SECONDS)

    async def _send(self, events: list[Event]) -> None:
        await self._sockets.send(msgspec.msgpack.encode(EventBatch(time.time(), events)))

    def _note_subscriber(self) -> None:
        self._has_new_subscriber = True


def _next_snapshot_time(last_start: float, last_end: float) -> float:
    gap = _SNAPSHOT_LENGTHS_BETWEEN_SNAPSHOTS * (last_end - last_start)
    return last_end + max(gap, _SECONDS_BETWEEN_SNAPSHOTS)
