"""The cell as operators see it: the status call and the metrics."""

import time
from collections.abc import Iterable, Iterator
from importlib import metadata

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from tercet.v1 import inference_pb2
from tercet_scheduler.core.capacity import Role
from tercet_scheduler.core.cell import Cell
from tercet_scheduler.core.sequence import Sequence
from tercet_scheduler.engine.roster import Member, Roster


def _adapter_names(sequences: Iterable[Sequence]) -> str:
    return ",".join(sorted({sequence.adapter.name for sequence in sequences if sequence.adapter}))


class Monitor(Collector):
    """Reads the core's state on demand, so that counting costs the step loop nothing."""

    def __init__(self, cell: Cell, roster: Roster, model: str) -> None:
        self.draining = False
        self._cell = cell
        self._roster = roster
        self._model = model
        self._version = metadata.version("tercet")

    @property
    def ready(self) -> bool:
        return not self.draining and any(not replica.is_draining for replica in self._cell.replicas.values())

    def status(self) -> inference_pb2.GetStatusResponse:
        workers = [self._worker_status(member) for member in self._roster]
        return inference_pb2.GetStatusResponse(
            ready=self.ready,
            model=self._model,
            version=self._version,
            requests_running=sum(worker.requests_running for worker in workers),
            requests_waiting=sum(worker.requests_waiting for worker in workers) + len(self._cell.homeless),
            workers=workers,
            drafters=[
                inference_pb2.DrafterStatus(address=each.address, live=each.live, detail=each.detail)
                for each in self._roster.drafters
            ],
            draft_tokens=self._cell.totals.draft_tokens,
            draft_tokens_accepted=self._cell.totals.accepted_draft_tokens,
        )

    def collect(self) -> Iterator[Metric]:
        status, totals = self.status(), self._cell.totals
        workers = status.workers
        gauges: list[tuple[str, str, float]] = [
            ("requests_running", "Sequences placed on a worker.", status.requests_running),
            ("requests_waiting", "Sequences in the queue.", status.requests_waiting),
            ("workers_live", "Workers with an open step stream.", sum(w.live for w in workers)),
            ("kv_blocks", "KV blocks of the live workers.", sum(w.kv_blocks_total for w in workers)),
            (
                "kv_blocks_used",
                "KV blocks that sequences or transfers hold.",
                sum(w.kv_blocks_used for w in workers),
            ),
        ]
        counters = [
            ("steps", "Steps that workers have answered.", totals.steps),
            ("prompt_tokens", "Prompt tokens of admitted sequences.", totals.prompt_tokens),
            ("cached_tokens", "Prompt tokens that the prefix cache supplied.", totals.cached_tokens),
            ("generation_tokens", "Tokens sampled and kept.", totals.generated_tokens),
            ("draft_tokens", "Drafts that workers verified.", totals.draft_tokens),
            (
                "draft_tokens_accepted",
                "Drafts that were the target's own token.",
                totals.accepted_draft_tokens,
            ),
            ("preemptions", "Sequences sent back to the queue for want of blocks.", totals.preemptions),
            ("migrations", "Sequences moved off a lost or draining worker.", totals.migrations),
            ("handovers", "Sequences that changed worker and kept their KV blocks.", totals.handovers),
            ("kv_transfer_bytes", "KV blocks that workers pulled from each other.", totals.transferred_bytes),
            ("kv_transfer_seconds", "Time from asking for a pull until its answer.", totals.transfer_seconds),
            ("kv_transfer_failures", "Hand-overs that failed, or lost a worker.", totals.failed_transfers),
            ("compilations", "Programs that workers and drafters compiled.", self._roster.compilations),
        ]
        for name, meaning, value in gauges:
            yield GaugeMetricFamily(f"tercet_{name}", meaning, value)
        for name, meaning, value in counters:
            yield CounterMetricFamily(f"tercet_{name}", meaning, value)
        if self._roster.model and self._roster.model.lora_limits:
            yield self._lora_requests_info()

    def _lora_requests_info(self) -> Metric:
        """In the form of vLLM's, which Kubernetes' inference gateway reads. Its value is the time."""
        replicas = self._cell.replicas.values()
        decoders = [each for each in replicas if each.capacity.role is not Role.PREFILL] or replicas
        waiting = [sequence for each in replicas for sequence in each.waiting()]
        labels = {
            "max_lora": str(sum(each.capacity.num_adapter_slots for each in decoders)),
            "running_lora_adapters": _adapter_names(
                sequence for each in replicas for sequence in each.placed()
            ),
            "waiting_lora_adapters": _adapter_names([*waiting, *self._cell.homeless.values()]),
        }
        gauge = GaugeMetricFamily(
            "tercet_lora_requests_info", "Adapters in use, and room for them.", labels=list(labels)
        )
        gauge.add_metric(list(labels.values()), time.time())
        return gauge

    def _worker_status(self, member: Member) -> inference_pb2.WorkerStatus:
        replica = self._cell.replicas.get(member.address)
        if replica is None:
            return inference_pb2.WorkerStatus(address=member.address, detail=member.detail)
        return inference_pb2.WorkerStatus(
            address=member.address,
            live=True,
            detail=member.detail,
            requests_running=replica.num_running,
            requests_waiting=replica.num_waiting,
            block_size_tokens=replica.capacity.block_size,
            kv_blocks_total=sum(each.num_blocks for each in replica.capacity.groups)
            * len(replica.data_ranks),
            kv_blocks_used=replica.num_blocks_used,
            compilations=member.compilations,
            role=replica.capacity.role.value,
            draining=replica.is_draining,
            tokens_computed=replica.num_tokens_computed,
            data_ranks=[
                inference_pb2.DataRankStatus(
                    requests_running=each.num_running,
                    requests_waiting=each.num_waiting,
                    kv_blocks_used=each.num_blocks_used,
                )
                for each in replica.data_ranks
            ],
            pipeline_stages=replica.capacity.num_stages,
        )
