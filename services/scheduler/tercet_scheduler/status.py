"""Builds the reply to GetStatus, and decides whether the cell is ready."""

from importlib import metadata

from tercet.v1 import inference_pb2
from tercet_scheduler.core.cell import Cell
from tercet_scheduler.engine.engine import Engine
from tercet_scheduler.engine.worker_registry import WorkerRecord, WorkerRegistry


class CellStatus:
    def __init__(self, cell: Cell, workers: WorkerRegistry, engine: Engine, model: str) -> None:
        self.draining = False
        self._cell = cell
        self._workers = workers
        self._engine = engine
        self._model = model
        self._version = metadata.version("tercet")

    @property
    def ready(self) -> bool:
        return not self.draining and any(
            not scheduler.is_draining for scheduler in self._cell.workers.values()
        )

    def report(self) -> inference_pb2.GetStatusResponse:
        workers = [self._worker_status(record) for record in self._workers]
        return inference_pb2.GetStatusResponse(
            ready=self.ready,
            model=self._model,
            task=self._workers.model.task if self._workers.model else "",
            version=self._version,
            requests_running=sum(worker.requests_running for worker in workers),
            requests_waiting=sum(worker.requests_waiting for worker in workers) + len(self._cell.unassigned),
            workers=workers,
            drafters=[
                inference_pb2.DrafterStatus(address=each.address, live=each.live, detail=each.detail)
                for each in self._workers.drafters
            ],
            draft_tokens=self._cell.totals.draft_tokens,
            draft_tokens_accepted=self._cell.totals.accepted_draft_tokens,
            generation_tokens=self._cell.totals.generated_tokens,
            weight_version=self._engine.weights.current.version,
            weight_update_state=self._engine.weights.state,
            requests_held=self._engine.gate.num_held,
            paused=self._engine.gate.is_paused,
        )

    def _worker_status(self, record: WorkerRecord) -> inference_pb2.WorkerStatus:
        scheduler = self._cell.workers.get(record.address)
        if scheduler is None:
            return inference_pb2.WorkerStatus(address=record.address, detail=record.detail)
        return inference_pb2.WorkerStatus(
            address=record.address,
            live=True,
            detail=record.detail,
            requests_running=scheduler.num_running,
            requests_waiting=scheduler.num_waiting,
            block_size_tokens=scheduler.capacity.block_size,
            kv_blocks_total=sum(each.num_blocks for each in scheduler.capacity.groups)
            * len(scheduler.dp_ranks),
            kv_blocks_used=scheduler.num_blocks_used,
            compilations=record.compilations,
            role=scheduler.capacity.role.value,
            draining=scheduler.is_draining,
            tokens_computed=scheduler.num_tokens_computed,
            data_ranks=[
                inference_pb2.DataRankStatus(
                    requests_running=each.num_running,
                    requests_waiting=each.num_waiting,
                    kv_blocks_used=each.num_blocks_used,
                )
                for each in scheduler.dp_ranks
            ],
            pipeline_stages=scheduler.capacity.num_stages,
            tiers=[
                inference_pb2.TierStatus(
                    name=tier.value,
                    blocks=sum(counts := scheduler.num_blocks_in(tier)),
                    used_bytes=scheduler.capacity.bytes_of(counts),
                    size_bytes=size,
                )
                for tier, size in scheduler.capacity.tier_bytes.items()
            ],
            listing_tiers=scheduler.is_listing,
        )
