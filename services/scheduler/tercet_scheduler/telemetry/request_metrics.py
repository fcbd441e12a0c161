"""Prometheus metrics for requests' latencies and outcomes."""

from collections.abc import Iterator

from prometheus_client import CollectorRegistry
from prometheus_client.core import CounterMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.registry import Collector

from tercet_scheduler.errors import Reason, RequestError
from tercet_scheduler.telemetry import vllm_buckets
from tercet_scheduler.telemetry.histogram import Histogram

FINISHED = "finished"
CANCELLED = "cancelled"

# From a TPU's step to a long wait in the queue. No bound is more than twice the one before.
_SHORT = (0.002, 0.004, 0.007, 0.01, 0.015, 0.02, 0.03, 0.05, 0.075, 0.1, 0.15, 0.25, 0.5, 1, 2, 4, 8, 15)
_SUBSECOND = (0.005, 0.01, 0.02, 0.04, 0.07, 0.1, 0.15, 0.25, 0.5, 0.75)
_LONG = (*_SUBSECOND, 1, 1.5, 2.5, 5, 10, 20, 40, 80, 160, 320, 640)


def outcome_of(error: BaseException | None) -> str:
    """Label a request that did not finish. With no error, its client went away."""
    if not isinstance(error, Exception):
        return CANCELLED
    return (error.reason if isinstance(error, RequestError) else Reason.INTERNAL).name.lower()


class SequenceMetrics:
    """What is noted once for each sequence that finishes. It is served only under vLLM's names."""

    def __init__(self) -> None:
        self.num_finished = {"stop": 0, "length": 0}
        self.whole = Histogram(vllm_buckets.REQUEST_SECONDS)  # From its request's arrival.
        self.inference = Histogram(vllm_buckets.REQUEST_SECONDS)  # From when it was first scheduled.
        self.prefill = Histogram(vllm_buckets.REQUEST_SECONDS)  # From then until its first token.
        self.decode = Histogram(vllm_buckets.REQUEST_SECONDS)  # From its first token.
        self.per_token = Histogram(vllm_buckets.TOKEN_SECONDS)
        self.prompt_tokens = Histogram(vllm_buckets.TOKENS)
        self.output_tokens = Histogram(vllm_buckets.TOKENS)
        self.preemptions = Histogram(vllm_buckets.PREEMPTIONS)


class RequestMetrics(Collector):
    def __init__(self, registry: CollectorRegistry | None = None) -> None:
        self.queue = Histogram(_LONG, vllm_buckets.REQUEST_SECONDS)
        self.first_token = Histogram(_LONG, vllm_buckets.FIRST_TOKEN_SECONDS)
        self.gap = Histogram(_SHORT, vllm_buckets.TOKEN_SECONDS)
        self.whole = Histogram(_LONG)
        self.longest_output = Histogram(vllm_buckets.TOKENS)  # Among a finished request's sequences.
        self.sequences = SequenceMetrics()
        # Each starts at 0, or a rate would miss its first count.
        self.outcomes = dict.fromkeys((FINISHED, CANCELLED, *(reason.name.lower() for reason in Reason)), 0)
        if registry:
            registry.register(self)

    @property
    def histograms(self) -> list[Histogram]:
        parts = *vars(self).values(), *vars(self.sequences).values()
        return [each for each in parts if isinstance(each, Histogram)]

    @property
    def counters(self) -> list[dict[str, int]]:
        return [self.outcomes, self.sequences.num_finished]

    def collect(self) -> Iterator[Metric]:
        for name, meaning, histogram, bounds in (
            ("request_queue_time", "A sequence's wait before its first token.", self.queue, _LONG),
            ("time_to_first_token", "From arrival to a sequence's first token.", self.first_token, _LONG),
            ("inter_token_latency", "Between two deliveries of a sequence's tokens.", self.gap, _SHORT),
            ("e2e_request_latency", "From arrival to the end of a finished request.", self.whole, _LONG),
        ):
            buckets = histogram.buckets(bounds)
            yield HistogramMetricFamily(f"tercet_{name}_seconds", meaning, buckets, histogram.sum)
        ended = CounterMetricFamily("tercet_requests", "Requests that have ended.", labels=["outcome"])
        for outcome, count in self.outcomes.items():
            ended.add_metric([outcome], count)
        yield ended
