"""The metrics, as the docs, the dashboard and a real Prometheus see them."""

import json
import math
import re
import subprocess
from pathlib import Path

import httpx
import pytest
import yaml
from prometheus_client.parser import text_string_to_metric_families

from benchmarks.cluster import free_ports
from tests.core.harness import DECODE, PREFILL
from tests.engine.requests import request
from tests.languages.tools import require
from tests.support.endpoints import wait_until
from tests.support.fake_cell import fake_cell
from tests.support.fake_worker import draft_limits

ROOT = Path(__file__).parents[2]
MONITORING = ROOT / "deploy" / "monitoring"
DRAFTING = {"draft_limits": draft_limits(per_row=1)}


def samples(http):
    families = text_string_to_metric_families(http.get("/metrics").text)
    return {
        (each.name, *sorted(each.labels.values())): each.value
        for family in families
        for each in family.samples
    }


def test_histograms_count_each_choice_and_the_counter_each_request(pair, http):
    before = samples(http)
    pair.stub.Generate(request(length=100, max_tokens=2, n=3))
    after = samples(http)
    gained = {key: value - before[key] for key, value in after.items()}
    for name in ("request_queue_time", "time_to_first_token", "inter_token_latency"):
        assert gained[f"tercet_{name}_seconds_count",] == 3
    assert (
        gained["tercet_e2e_request_latency_seconds_count",]
        == gained["tercet_requests_total", "finished"]
        == 1
    )
    hit_ratio = after["tercet_cached_tokens_total",] / after["tercet_prompt_tokens_total",]
    assert after["tercet_prefix_cache_hit_ratio",] == pytest.approx(hit_ratio) and hit_ratio > 0


def test_each_worker_has_its_own_gauges(pair, http):
    prefill, decode = pair.workers
    prefill.paused = True
    try:
        reply = pair.stub.Generate.future(request(length=100, cache_salt="gauges"))
        wait_until(lambda: pair.status().requests_running)
        worker, now = pair.status().workers[0], samples(http)
    finally:
        prefill.paused = False
    reply.result()
    usage = now["tercet_worker_kv_cache_usage_ratio", prefill.address, "prefill"]
    assert usage == worker.kv_blocks_used / worker.kv_blocks_total > 0
    assert now["tercet_worker_requests_waiting", decode.address, "decode"] == 0


def test_the_docs_name_every_metric(http):
    served = set(re.findall(r"^# TYPE ([\w:]+)", http.get("/metrics").text, re.MULTILINE))
    documented = set(re.findall(r"`((?:tercet_|vllm:)\w+)`", (ROOT / "docs" / "monitoring.md").read_text()))
    assert served == documented - {"tercet_lora_requests_info", "vllm:lora_requests_info"}


def test_every_query_on_the_dashboard_has_data_in_a_real_prometheus(tmp_path):
    require("prometheus")
    dashboard = json.loads((MONITORING / "grafana" / "dashboards" / "tercet.json").read_text())
    queries = [
        target["expr"].replace("$__rate_interval", "1m").replace("$job", "tercet")
        for panel in dashboard["panels"]
        for target in panel["targets"]
    ]
    workers = [{"role": PREFILL, **DRAFTING}, {"role": DECODE, **DRAFTING}]
    with fake_cell(workers=workers, drafter_addresses=("drafter.invalid:1",), api_key=("key",)) as cell:
        cell.workers[1].script = lambda sequence: 1000
        cell.workers[1].drafter = lambda sequence, most: [1000]
        config = yaml.safe_load((MONITORING / "prometheus.yml").read_text())
        config["global"]["scrape_interval"] = "200ms"
        (job,) = config["scrape_configs"]
        job["static_configs"][0]["targets"] = [cell.http_url.removeprefix("http://")]
        job["authorization"]["credentials_file"] = "key"
        (tmp_path / "key").write_text("key\n")
        (tmp_path / "prometheus.yml").write_text(yaml.dump(config))
        address = f"127.0.0.1:{free_ports(1)[0]}"
        command = ["prometheus", f"--web.listen-address={address}", "--log.level=warn"]
        with (
            subprocess.Popen(command, cwd=tmp_path) as prometheus,
            httpx.Client(trust_env=False, verify=False) as client,
        ):

            def has_data(query):
                try:
                    reply = client.get(f"http://{address}/api/v1/query", params={"query": query})
                except httpx.ConnectError:
                    return False
                assert reply.status_code in (200, 503), reply.text
                series = reply.json()["data"]["result"] if reply.is_success else []
                return series and not any(math.isnan(float(each["value"][1])) for each in series)

            def all_have_data():
                salted = request(length=100, max_tokens=20, cache_salt=str(cell.status().generation_tokens))
                cell.stub.Generate(salted, metadata=[("authorization", "Bearer key")])
                while queries and has_data(queries[-1]):
                    queries.pop()
                return not queries

            try:
                wait_until(all_have_data, timeout=60)
            except AssertionError as error:
                raise AssertionError(f"no data for {queries[-1]}") from error
            finally:
                prometheus.kill()
