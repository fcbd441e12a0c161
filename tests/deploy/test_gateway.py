"""The manifests of several cells behind the inference gateway agree with each other, and with a cell."""

import os
import socket
import subprocess
from collections import defaultdict

import httpx
import jsonschema
import kubernetes_validate
import pytest
import yaml
from prometheus_client.parser import text_string_to_metric_families

from tercet_common.rpc import split_address
from tercet_kernels.cpu import BLOCK_SIZE
from tests.deploy.manifests import (
    COMPONENT,
    FOLDER,
    POOL,
    POOLED_CELLS,
    allowed_calls,
    build,
    crd_files,
    of_kind,
    pods,
    selects,
)
from tests.deploy.test_kubernetes import KUBERNETES, setting
from tests.languages.tools import require
from tests.support.fake_adapters import lora_limits
from tests.support.fake_cell import fake_cell

CUSTOM_KINDS = ("HTTPRoute", "InferencePool")
POD_IP = "192.0.2.7"
# What llm-d's picker reads of a vLLM server by default, with the labels that it needs.
PICKER_METRICS = {
    "vllm:num_requests_waiting": set(),
    "vllm:num_requests_running": set(),
    "vllm:kv_cache_usage_perc": set(),
    "vllm:cache_config_info": {"block_size", "num_gpu_blocks"},
    "vllm:lora_requests_info": {"max_lora", "running_lora_adapters", "waiting_lora_adapters"},
}


@pytest.fixture(scope="module")
def objects():
    return build(POOL)


@pytest.fixture(scope="module")
def roles(objects):
    return pods(objects, defaultdict(lambda: "key"), POD_IP)


@pytest.fixture(scope="module")
def picker(objects):
    return of_kind(objects, "Deployment")["picker"]["spec"]["template"]


@pytest.fixture(scope="module")
def cell():
    settings = {"api_key": ("client-key", "picker-key"), "keyless_metrics": True}
    with fake_cell(workers=[{"lora_limits": lora_limits()}], **settings) as running:
        yield running


def test_kubernetes_own_objects_meet_their_schemas(objects):
    for each in objects:
        if each["kind"] not in CUSTOM_KINDS and "cell" not in each["metadata"].get("labels", {}):
            kubernetes_validate.validate(each, KUBERNETES, strict=True)


def closed(schema):
    """An API server drops an unknown field, or with strict validation refuses it."""
    if not isinstance(schema, dict):
        return schema
    is_object = schema.get("type") == "object" and "properties" in schema
    inner = {key: closed(value) for key, value in schema.items()}
    return inner | {"additionalProperties": False} if is_object else inner


@pytest.mark.parametrize("kind", CUSTOM_KINDS)
def test_the_pool_and_the_route_meet_their_real_schemas(objects, kind):
    definitions = [each for path in crd_files() for each in yaml.load_all(path.read_text(), yaml.CSafeLoader)]
    (own,) = of_kind(objects, kind).values()
    (schema,) = [
        closed(version["schema"]["openAPIV3Schema"])
        for each in definitions
        if each and each["kind"] == "CustomResourceDefinition" and each["spec"]["names"]["kind"] == kind
        for version in each["spec"]["versions"]
        if f"{each['spec']['group']}/{version['name']}" == own["apiVersion"]
    ]
    jsonschema.Draft4Validator(schema).validate(own)
    assert not jsonschema.Draft4Validator(schema).is_valid(own | {"spec": own["spec"] | {"stray": 1}})


def test_the_picker_is_set_up_for_the_cells_events(objects, roles, picker):
    pool = of_kind(objects, "InferencePool")["cells"]["spec"]
    endpoints = [pod for pod in roles if selects(pool["selector"], pod.labels)]
    assert [pod.component for pod in endpoints] == ["scheduler"] * len(POOLED_CELLS)
    container = picker["spec"]["containers"][0]
    (source,) = [each["valueFrom"]["configMapKeyRef"] for each in container["env"] if each["name"] == "MODEL"]
    model = of_kind(objects, "ConfigMap")[source["name"]]["data"][source["key"]]
    flags = dict(each.replace("$(MODEL)", model).split("=", 1) for each in container["args"])
    plugins = {
        each["type"]: each.get("parameters") for each in yaml.safe_load(flags["--config-text"])["plugins"]
    }
    precise = plugins["precise-prefix-cache-producer"]
    assert flags["--pool-name"] == "cells" and plugins["token-producer"]["modelName"] == model
    assert precise["tokenProcessorConfig"]["blockSizeTokens"] == BLOCK_SIZE
    for pod in endpoints:
        events, port = pod.flags["kv_events_config"], setting(pod, "port")
        assert pool["targetPorts"] == [{"number": port}] and pod.flags["keyless_metrics"]
        assert events.topic == f"{precise['kvEventsConfig']['topicFilter']}{POD_IP}:{port}@{model}"
        assert events.endpoint == f"tcp://*:{precise['kvEventsConfig']['podDiscoveryConfig']['socketPort']}"
    service = of_kind(objects, "Service")[pool["endpointPickerRef"]["name"]]["spec"]
    assert service["selector"] == picker["metadata"]["labels"]
    assert service["ports"][0]["port"] == pool["endpointPickerRef"]["port"]["number"]


def test_each_scheduler_finds_only_its_own_workers_and_drafters(objects, roles):
    for scheduler in (pod for pod in roles if pod.component == "scheduler"):
        for component in ("worker", "drafter"):
            ((name, _),) = map(split_address, scheduler.flags[f"{component}_addresses"])
            selector = of_kind(objects, "Service")[name]["spec"]["selector"]
            assert selector == {COMPONENT: component, "cell": scheduler.labels["cell"]}


def test_only_the_picker_reads_events_and_no_cell_reaches_another(objects, roles, picker):
    targets = [((pod.component, pod.labels["cell"]), pod.labels) for pod in roles]
    targets.append(("picker", picker["metadata"]["labels"]))
    callers = [(name, labels, None) for name, labels in targets]
    callers += [("gateway", None, {"kubernetes.io/metadata.name": "gateway"}), ("stranger", None, {})]
    callers += [("client", None, {"tercet-client": "true"})]
    expected = {("gateway", "picker", 9002)}
    for name in {pod.labels["cell"] for pod in roles}:
        scheduler, worker, drafter = ((each, name) for each in ("scheduler", "worker", "drafter"))
        expected |= {(caller, scheduler, 8000) for caller in ("gateway", "picker", "client")}
        expected |= {("picker", scheduler, 5557), ("client", scheduler, 50051), (scheduler, worker, 50061)}
        expected |= {(worker, worker, "any"), (worker, drafter, 50071)}
    assert allowed_calls(objects, callers, targets) == expected


def test_every_routed_path_is_served_and_needs_a_key(objects, cell):
    rules = of_kind(objects, "HTTPRoute")["cells"]["spec"]["rules"]
    paths = [match["path"] for rule in rules for match in rule["matches"]]
    with httpx.Client(base_url=cell.http_url, trust_env=False) as http:
        served = http.get("/openapi.json", headers={"x-api-key": "client-key"}).json()["paths"]
        for path in paths:
            (method,) = served[path["value"]]
            assert path["type"] == "Exact" and http.request(method, path["value"]).status_code == 401


def test_the_picker_finds_its_metrics_without_a_key(cell):
    text = httpx.get(f"{cell.http_url}/metrics", trust_env=False).raise_for_status().text
    samples = [sample for family in text_string_to_metric_families(text) for sample in family.samples]
    for name, labels in PICKER_METRICS.items():
        (sample,) = [each for each in samples if each.name == name]
        assert labels <= sample.labels.keys()


@pytest.mark.slow
def test_the_render_proxy_adds_a_key_for_render_alone(cell):
    require("haproxy")
    with socket.create_server(("127.0.0.1", 0)) as listener:
        variables = {"LISTEN": f"fd@{listener.fileno()}", "API_KEY": "picker-key"}
        variables["CELLS"] = cell.http_url.removeprefix("http://")
        command = ["haproxy", "-db", "-f", FOLDER / POOL / "render-proxy.cfg"]
        process = subprocess.Popen(command, env=os.environ | variables, pass_fds=[listener.fileno()])
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
    try:
        with httpx.Client(base_url=url, trust_env=False, timeout=30) as http:
            body = {"prompt": [7, 8, 9]}
            assert http.post("/v1/completions/render", json=body).json()[0]["token_ids"] == [7, 8, 9]
            assert http.post("/v1/completions", json=body).status_code == 403
    finally:
        process.kill()
        process.wait()
