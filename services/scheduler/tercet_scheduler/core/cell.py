"""Which replica holds which sequence."""

from collections.abc import Mapping

from tercet_scheduler.core.replica import Capacity, Replica
from tercet_scheduler.core.sequence import Sequence
from tercet_scheduler.core.step import Advance, RowResult
from tercet_scheduler.core.totals import Totals

# A sequence that was running on this many workers as they died may be what kills them.
MAX_WORKERS_LOST = 3


class Cell:
    def __init__(self, *, prefix_caching: bool = True) -> None:
        self.totals = Totals()
        self._prefix_caching = prefix_caching
        self._replicas: dict[str, Replica] = {}
        self._homes: dict[int, str] = {}  # The worker of each sequence that has not ended.

    @property
    def replicas(self) -> Mapping[str, Replica]:
        return self._replicas

    def add_worker(self, worker: str, capacity: Capacity) -> None:
        self._replicas[worker] = Replica(capacity, self.totals, prefix_caching=self._prefix_caching)

    def remove_worker(self, worker: str) -> list[Sequence]:
        """Moves a lost worker's sequences to others, which recompute them. Gives those that had to end."""
        replica = self._replicas.pop(worker)
        for sequence in replica.running():
            sequence.num_workers_lost += 1
        stranded = []
        for sequence in replica.running() + replica.waiting():
            del self._homes[sequence.id]
            if sequence.num_workers_lost < MAX_WORKERS_LOST and self.add(sequence) is not None:
                self.totals.migrations += 1
            else:
                stranded.append(sequence)
        return stranded

    def add(self, sequence: Sequence) -> str | None:
        """Queues a sequence on the least busy worker whose pool can hold it, and names that worker."""
        loads = {
            worker: replica.num_running + replica.num_waiting
            for worker, replica in self._replicas.items()
            if sequence.max_len <= replica.capacity.kv_cache_tokens
        }
        if not loads:
            return None
        worker = self._homes[sequence.id] = min(loads, key=loads.__getitem__)
        self._replicas[worker].add(sequence)
        return worker

    def cancel(self, sequence: Sequence) -> str | None:
        """Ends a sequence, and names the worker that it was on, unless it had already ended."""
        worker = self._homes.pop(sequence.id, None)
        if worker is not None:
            self._replicas[worker].remove(sequence)
        return worker

    def apply(self, worker: str, step_id: int, results: list[RowResult]) -> list[Advance]:
        advances = self._replicas[worker].apply(step_id, results)
        for advance in advances:
            if advance.finished:
                del self._homes[advance.sequence.id]
        return advances
