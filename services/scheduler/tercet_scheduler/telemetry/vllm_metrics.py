"""Gives the metrics vLLM's names and labels too, at each scrape, wherever the meaning is the same."""

from collections.abc import Callable, Iterator

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.registry import Collector

from tercet_scheduler.telemetry import vllm_buckets
from tercet_scheduler.telemetry.request_metrics import RequestMetrics

# Each has the name of Tercet's metric that it repeats.
_GAUGES = {
    "num_requests_running": "requests_running",
    "num_requests_waiting": "requests_waiting",
    "kv_cache_usage_perc": "kv_cache_usage_ratio",
}
_COUNTERS = {
    "prompt_tokens": "prompt_tokens",
    "prompt_tokens_cached": "cached_tokens",
    "generation_tokens": "generation_tokens",
    "prefix_cache_queries": "prompt_tokens",
    "kv_offload_store_bytes": "kv_saved_bytes",
    "num_preemptions": "preemptions",
    "spec_decode_num_draft_tokens": "draft_tokens",
    "spec_decode_num_accepted_tokens": "draft_tokens_accepted",
}
_ENGINE = {"engine": "0"}  # A cell counts as one engine, whatever its workers and ranks.


class VllmMetrics(Collector):
    def __init__(
        self,
        cell: Collector,
        requests: RequestMetrics,
        model_name: str,
        max_model_len: Callable[[], int | None],
    ) -> None:
        self._cell = cell
        self._requests = requests
        self._labels = {"model_name": model_name, **_ENGINE}
        self._max_model_len = max_model_len

    def collect(self) -> Iterator[Metric]:
        own = {metric.name.removeprefix("tercet_"): metric for metric in self._cell.collect()}
        for kind, names in ((GaugeMetricFamily, _GAUGES), (CounterMetricFamily, _COUNTERS)):
            for name, own_name in names.items():
                yield _repeated(kind, name, own[own_name], self._labels)
        for name, labels in (("cache_config_info", _ENGINE), ("lora_requests_info", {})):
            if name in own:
                yield _repeated(GaugeMetricFamily, name, own[name], labels)
        yield self._steps({name: metric.samples[0].value for name, metric in own.items() if metric.samples})
        yield from self._cache_hits(own)
        yield self._successes()
        yield from self._histograms()

    def _steps(self, totals: dict[str, float]) -> Metric:
        """vLLM's histogram of the tokens in a step. Only its count and its sum are known."""
        tokens = totals["prompt_tokens"] - totals["cached_tokens"] + totals["generation_tokens"]
        meaning = "Steps, and the tokens that they computed or sampled."
        return self._histogram("iteration_tokens_total", meaning, [("+Inf", totals["steps"])], tokens)

    def _cache_hits(self, own: dict[str, Metric]) -> Iterator[Metric]:
        """To vLLM, the prefix cache is the device's, and the other tiers and workers are external."""
        cached, loaded, seconds = (
            {sample.labels["source"]: sample.value for sample in own[name].samples}
            for name in ("cached_tokens_by_source", "kv_restored_bytes", "kv_restore_seconds")
        )
        local = cached["device"]
        external, queries = sum(cached.values()) - local, own["prompt_tokens"].samples[0].value - local
        for name, value in (
            ("prefix_cache_hits", local),
            ("external_prefix_cache_queries", queries),
            ("external_prefix_cache_hits", external),
            ("kv_offload_load_bytes", loaded["host"] + loaded["disk"]),
            ("kv_offload_load_time", seconds["host"] + seconds["disk"]),
        ):
            counter = CounterMetricFamily(f"vllm:{name}", "As in vLLM.", labels=list(self._labels))
            counter.add_metric(list(self._labels.values()), value)
            yield counter
        prompts = {
            "local_compute": queries - external,
            "local_cache_hit": local,
            "external_kv_transfer": external,
        }
        for name, values in (
            ("prompt_tokens_by_source", prompts),
            ("prompt_tokens_cached_by_source", cached),
        ):
            counter = CounterMetricFamily(f"vllm:{name}", "As in vLLM.", labels=[*self._labels, "source"])
            for source, value in values.items():
                counter.add_metric([*self._labels.values(), source], value)
            yield counter

    def _successes(self) -> Metric:
        labels = [*self._labels, "finished_reason"]
        counter = CounterMetricFamily("vllm:request_success", "Sequences that have finished.", labels=labels)
        for reason, count in self._requests.sequences.num_finished.items():
            counter.add_metric([*self._labels.values(), reason], count)
        return counter

    def _histograms(self) -> Iterator[Metric]:
        requests, sequences = self._requests, self._requests.sequences
        context = self._max_model_len() or 0
        tokens = [bound for bound in vllm_buckets.TOKENS if bound <= context]
        whole, per_token = vllm_buckets.REQUEST_SECONDS, vllm_buckets.TOKEN_SECONDS
        for name, histogram, bounds in (
            ("time_to_first_token_seconds", requests.first_token, vllm_buckets.FIRST_TOKEN_SECONDS),
            ("inter_token_latency_seconds", requests.gap, per_token),
            ("request_time_per_output_token_seconds", sequences.per_token, per_token),
            ("e2e_request_latency_seconds", sequences.whole, whole),
            ("request_queue_time_seconds", requests.queue, whole),
            ("request_inference_time_seconds", sequences.inference, whole),
            ("request_prefill_time_seconds", sequences.prefill, whole),
            ("request_decode_time_seconds", sequences.decode, whole),
            ("request_prompt_tokens", sequences.prompt_tokens, tokens),
            ("request_generation_tokens", sequences.output_tokens, tokens),
            ("request_max_num_generation_tokens", requests.longest_output, tokens),
            ("request_num_preemptions", sequences.preemptions, vllm_buckets.PREEMPTIONS),
        ):
            yield self._histogram(name, "As in vLLM.", histogram.buckets(bounds), histogram.sum)

    def _histogram(self, name: str, meaning: str, buckets: list[tuple[str, float]], total: float) -> Metric:
        family = HistogramMetricFamily(f"vllm:{name}", meaning, labels=list(self._labels))
        family.add_metric(list(self._labels.values()), buckets, total)
        return family


def _repeated(
    kind: type[GaugeMetricFamily | CounterMetricFamily], name: str, own: Metric, labels: dict[str, str]
) -> Metric:
    (sample,) = own.samples
    labels = sample.labels | labels
    family = kind(f"vllm:{name}", own.documentation, labels=list(labels))
    family.add_metric(list(labels.values()), sample.value)
    return family
