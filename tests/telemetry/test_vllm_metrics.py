"""The metrics under vLLM's names. tests/runtime/test_vllm_interfaces.py holds those against vLLM's source."""

import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.engine.requests import request
from tests.support.endpoints import MODEL, wait_until


def scrape(http):
    """Returns vLLM's samples by name and further labels, having checked the labels that they all have."""
    values = {}
    for family in text_string_to_metric_families(http.get("/metrics").text):
        for name, labels, value, *_ in family.samples:
            if name.startswith("vllm:") and not name.endswith("_info"):
                assert (labels.pop("model_name"), labels.pop("engine")) == (MODEL, "0")
                values[" ".join([name.removeprefix("vllm:"), *labels.values()])] = value
    return values


def test_each_sequence_counts_as_a_request_does_in_vllm(pair, http):
    before = scrape(http)
    pair.stub.Generate(request(length=100, max_tokens=5, n=2))
    gained = {name: value - before[name] for name, value in scrape(http).items()}
    expected = {
        "request_success_total length": 2,
        "request_success_total stop": 0,
        "prompt_tokens_total": 200,
        "prefix_cache_queries_total": 200,
        "generation_tokens_total": 10,
        "request_prompt_tokens_bucket 50.0": 0,
        "request_prompt_tokens_bucket 100.0": 2,
        "request_generation_tokens_sum": 10,
        "request_max_num_generation_tokens_sum": 5,
        "e2e_request_latency_seconds_count": 2,
        "time_to_first_token_seconds_bucket 2560.0": 2,
    }
    assert {name: gained[name] for name in expected} == expected
    prefill, decode, inference, per_token = (
        gained[f"request_{name}_seconds_sum"]
        for name in ("prefill_time", "decode_time", "inference_time", "time_per_output_token")
    )
    assert 0 < prefill < inference == pytest.approx(prefill + decode)
    assert inference < gained["e2e_request_latency_seconds_sum"]
    assert per_token == pytest.approx(decode / 4)


def test_what_gateways_and_autoscalers_read(pair, http):
    prefill = pair.workers[0]
    prefill.paused = True
    try:
        reply = pair.stub.Generate.future(request(length=100, cache_salt="gateway"))
        wait_until(lambda: pair.status().requests_running)
        now, usage = scrape(http), pair.sample("tercet_kv_cache_usage_ratio")
    finally:
        prefill.paused = False
    reply.result()
    assert (now["num_requests_running"], now["num_requests_waiting"]) == (1, 0)
    assert now["kv_cache_usage_perc"] == usage > 0
    size = str(pair.status().workers[0].block_size_tokens)
    assert pair.sample("vllm:cache_config_info", block_size=size, engine="0") == 1
