"""Prometheus metrics that are read from the cell's state at each scrape, at no cost to the step loop."""

import time
from collections.abc import Callable, Iterable, Iterator

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from tercet.v1 import inference_pb2 as pb
from tercet_scheduler.core.cell import Cell
from tercet_scheduler.core.sequence import Sequence
from tercet_scheduler.core.worker_capacity import Role
from tercet_scheduler.engine.request_gate import RequestGate
from tercet_scheduler.engine.weights.updates import WeightUpdates
from tercet_scheduler.engine.worker_registry import WorkerRegistry
from tercet_scheduler.tier_metrics import tier_metrics

_WORKER_GAUGES: dict[str, tuple[str, Callable[[pb.WorkerStatus], float]]] = {
    "requests_running": ("Sequences placed on the worker.", lambda worker: worker.requests_running),
    "requests_waiting": ("Sequences in the worker's queue.", lambda worker: worker.requests_waiting),
    "kv_cache_usage_ratio": ("The share of its KV blocks in use.", lambda worker: _usage([worker])),
    "draining": ("1 once it has been told to stop.", lambda worker: worker.draining),
}


class CellMetrics(Collector):
    def __init__(
        self, cell: Cell, workers: WorkerRegistry, status: Callable[[], pb.GetStatusResponse]
    ) -> None:
        self._cell = cell
        self._workers = workers
        self._status = status

    def collect(self) -> Iterator[Metric]:
        status, totals = self._status(), self._cell.totals
        workers = [each for each in status.workers if each.live]
        blocks = sum(each.kv_blocks_total for each in workers)
        blocks_used = sum(each.kv_blocks_used for each in workers)
        hit_ratio = totals.cached_tokens / max(1, totals.prompt_tokens)
        accepted = totals.accepted_draft_tokens
        gauges: list[tuple[str, str, float]] = [
            ("requests_running", "Sequences placed on a worker.", status.requests_running),
            ("requests_waiting", "Sequences in the queue.", status.requests_waiting),
            ("workers_live", "Workers with an open step stream.", len(workers)),
            ("kv_blocks", "KV blocks of the live workers.", blocks),
            ("kv_blocks_used", "KV blocks that sequences or transfers hold.", blocks_used),
            ("kv_staging_blocks_used", "Staging room that transfers hold.", self._staging_blocks_used()),
            ("kv_cache_usage_ratio", "The share of the KV blocks in use.", _usage(workers)),
            ("prefix_cache_hit_ratio", "The share of prompt tokens so far that were cached.", hit_ratio),
        ]
        counters = [
            ("steps", "Steps that workers have answered.", totals.steps),
            ("prompt_tokens", "Prompt tokens of admitted sequences.", totals.prompt_tokens),
            ("cached_tokens", "Prompt tokens that the prefix cache supplied.", totals.cached_tokens),
            ("generation_tokens", "Tokens sampled and kept.", totals.generated_tokens),
            ("draft_tokens", "Drafts that workers verified.", totals.draft_tokens),
            ("draft_tokens_accepted", "Drafts that were the target's own token.", accepted),
            ("image_views_encoded", "Images, tiles and crops that a tower encoded.", totals.encoded_views),
            ("encoder_cache_hits", "Those that the encoder cache supplied.", totals.encoder_cache_hits),
            ("preemptions", "Sequences sent back to the queue for want of blocks.", totals.preemptions),
            ("migrations", "Sequences moved off a lost or draining worker.", totals.migrations),
            ("handovers", "Sequences that changed worker and kept their KV blocks.", totals.handovers),
            ("kv_transfer_bytes", "KV blocks that workers pulled from each other.", totals.transferred_bytes),
            ("kv_transfer_seconds", "Time from asking for a pull until its answer.", totals.transfer_seconds),
            ("kv_transfer_failures", "Hand-overs that failed, or lost a worker.", totals.failed_transfers),
            ("compilations", "Programs that workers and drafters compiled.", self._workers.compilations),
        ]
        for name, meaning, value in gauges:
            yield GaugeMetricFamily(f"tercet_{name}", meaning, value)
        for name, meaning, value in counters:
            yield CounterMetricFamily(f"tercet_{name}", meaning, value)
        for name, (meaning, read) in _WORKER_GAUGES.items():
            gauge = GaugeMetricFamily(f"tercet_worker_{name}", meaning, labels=("worker", "role"))
            for worker in workers:
                gauge.add_metric((worker.address, worker.role), read(worker))
            yield gauge
        yield from tier_metrics(self._cell, workers)
        if workers:  # vLLM's cache gauge, from which the gateway sizes its model of the prefix cache.
            labels = {"block_size": str(workers[0].block_size_tokens), "num_gpu_blocks": str(blocks)}
            yield _info("cache_config", "The size of the KV cache.", labels)
        if self._workers.model and self._workers.model.lora_limits:
            yield self._lora_requests_info()

    def _staging_blocks_used(self) -> int:
        """The core sets room aside before a worker takes it, and a worker may keep it after a failure."""
        return sum(
            max(self._cell.num_staged_blocks(each.address), each.staging_blocks_used)
            for each in self._workers
            if each.address in self._cell.workers
        )

    def _lora_requests_info(self) -> Metric:
        """Build vLLM's LoRA gauge, which Kubernetes' inference gateway reads. Its value is the time."""
        schedulers = self._cell.workers.values()
        decoders = [each for each in schedulers if each.capacity.role is not Role.PREFILL] or schedulers
        running = [sequence for each in schedulers for sequence in each.admitted()]
        waiting = [sequence for each in schedulers for sequence in each.waiting()]
        labels = {
            "max_lora": str(sum(each.capacity.num_lora_slots for each in decoders)),
            "running_lora_adapters": _adapter_names(running),
            "waiting_lora_adapters": _adapter_names([*waiting, *self._cell.unassigned.values()]),
        }
        return _info("lora_requests", "Adapters in use, and room for them.", labels, time.time())


class WeightMetrics(Collector):
    def __init__(self, updates: WeightUpdates, gate: RequestGate) -> None:
        self._updates = updates
        self._gate = gate

    def collect(self) -> Iterator[Metric]:
        updates, gate = self._updates, self._gate
        yield _info("weights", "The version that new requests get.", {"version": updates.current.version})
        states = GaugeMetricFamily("tercet_weight_update_state", "1 for the present state.", labels=["state"])
        for name, state in pb.WeightUpdateState.items()[1:]:
            states.add_metric([name.rpartition("_")[2].lower()], state == updates.state)
        yield states
        ended = CounterMetricFamily("tercet_weight_updates", "Updates that have ended.", labels=["outcome"])
        ended.add_metric(["succeeded"], updates.num_updates)
        ended.add_metric(["failed"], updates.num_failures)
        yield ended
        yield GaugeMetricFamily("tercet_requests_held", "Requests that wait for a switch.", gate.num_held)
        yield GaugeMetricFamily("tercet_paused", "1 from /pause until /resume.", gate.is_paused)


def _usage(workers: list[pb.WorkerStatus]) -> float:
    total = sum(each.kv_blocks_total for each in workers)
    return sum(each.kv_blocks_used for each in workers) / max(1, total)


def _info(name: str, meaning: str, labels: dict[str, str], value: float = 1) -> Metric:
    gauge = GaugeMetricFamily(f"tercet_{name}_info", meaning, labels=list(labels))
    gauge.add_metric(list(labels.values()), value)
    return gauge


def _adapter_names(sequences: Iterable[Sequence]) -> str:
    return ",".join(sorted({sequence.adapter.name for sequence in sequences if sequence.adapter}))
