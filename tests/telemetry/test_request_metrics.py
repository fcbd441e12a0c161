from prometheus_client import CollectorRegistry, Histogram, disable_created_metrics, generate_latest

from tercet_scheduler.telemetry.request_metrics import _SHORT, RequestMetrics


def test_a_histogram_is_written_as_the_librarys_own_is():
    disable_created_metrics()
    registry, reference = CollectorRegistry(), CollectorRegistry()
    ours = RequestMetrics(registry).gap
    name, meaning = "tercet_inter_token_latency_seconds", "Between two deliveries of a sequence's tokens."
    theirs = Histogram(name, meaning, buckets=_SHORT, registry=reference)
    for seconds in (0, 0.025, 0.003, 0.003, *_SHORT, 1000):
        ours.observe(seconds)
        theirs.observe(seconds)

    assert generate_latest(reference).decode() in generate_latest(registry).decode()
