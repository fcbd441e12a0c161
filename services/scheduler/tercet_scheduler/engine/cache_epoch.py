"""Makes a reset of the prefix cache outlast the scheduler, as the blocks in workers' tiers do."""

import time

from tercet.v1 import worker_pb2


class CacheEpoch:
    """A number in every block's hash, which rises at each reset. Workers with tiers keep it for the cell.

    It is a time, so that no later scheduler's reset gives the same number. The cell's is the highest known.
    """

    def __init__(self) -> None:
        self.value = 0
        self._was_reset = False
        self._kept: dict[str, int] = {}  # By each worker that has tiers.
        self._untold: set[str] = set()

    @property
    def lagging_workers(self) -> list[str]:
        return [worker for worker, kept in self._kept.items() if kept < self.value]

    def reset(self, above: int = 0) -> None:
        self._was_reset = True
        self._raise_to(max(time.time_ns(), self.value + 1, above + 1))

    def join(self, worker: str, info: worker_pb2.WorkerInfo) -> None:
        if not info.tiers:
            return
        self._kept[worker] = info.cache_epoch
        self._untold.add(worker)
        if info.cache_epoch > self.value:
            if self._was_reset:  # That reset covers this worker's blocks too, whatever the clocks say.
                self.reset(above=info.cache_epoch)
            else:
                self._raise_to(info.cache_epoch)

    def leave(self, worker: str) -> None:
        self._kept.pop(worker, None)
        self._untold.discard(worker)

    def confirm(self, worker: str, kept: int) -> None:
        if worker in self._kept:
            self._kept[worker] = kept

    def take_message(self, worker: str) -> worker_pb2.StepRequest | None:
        if worker not in self._untold:
            return None
        self._untold.remove(worker)
        return worker_pb2.StepRequest(open_tiers=worker_pb2.OpenTiers(cache_epoch=self.value))

    def _raise_to(self, value: int) -> None:
        self.value = value
        self._untold.update(self._kept)
