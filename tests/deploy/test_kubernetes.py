"""Quick checks of the manifests. `make test-kubernetes` gives them to a real API server, and runs a cell."""

import json
import os
import re
from pathlib import Path

import kubernetes_validate
import pytest
import yaml

from tercet_cli.commands import VARIABLES
from tercet_common.dataclass_flags import flags_of
from tercet_common.rpc import LIVENESS, split_address
from tercet_common.settings import (
    DrafterSettings,
    FrontendSettings,
    FrontSettings,
    SchedulerSettings,
    WorkerSettings,
)
from tests.deploy.manifests import CELLS, FOLDER, allowed_calls, build, of_kind, pods, templates
from tests.languages.tools import run

KUBERNETES = "1.30"  # The oldest in which everything here is on by default.
SETTINGS = {
    "scheduler": SchedulerSettings,
    "front": FrontSettings,
    "worker": WorkerSettings,
    "drafter": DrafterSettings,
}
EXIT_SECONDS = 15


@pytest.fixture(scope="module")
def secrets(tmp_path_factory):
    """The files that create-secrets.sh hands to kubectl, by the name of their Secret."""
    folder = tmp_path_factory.mktemp("secrets")
    (folder / "kubectl").write_text(f'#!/bin/sh\necho "$@" >>{folder}/calls\n')
    (folder / "kubectl").chmod(0o755)
    run(FOLDER / "create-secrets.sh", "tercet", folder, PATH=f"{folder}{os.pathsep}{os.defpath}", HF_TOKEN="")
    made = re.findall(r"secret generic (\S+) .*--from-file=(\S+)", (folder / "calls").read_text())
    return {name: {file.name: file.read_text() for file in Path(path).iterdir()} for name, path in made}


@pytest.fixture(params=CELLS)
def objects(request):
    return build(request.param)


@pytest.fixture
def all_pods(objects, secrets):
    return pods(objects, secrets["keys"])


@pytest.fixture
def roles(all_pods):
    return [pod for pod in all_pods if pod.component in SETTINGS]


def setting(pod, name):
    return pod.flags.get(name, getattr(SETTINGS[pod.component], name, 0))


def the(component, among):
    (pod,) = [pod for pod in among if pod.component == component]
    return pod


def test_every_object_meets_its_schema():
    """A LeaderWorkerSet is not Kubernetes' own, so only its pods have one here."""
    distinct = {json.dumps(each): each for cell in CELLS for each in build(cell)}
    for each in distinct.values():
        parts = [each]
        if each["kind"] == "LeaderWorkerSet":
            parts = [{"apiVersion": "v1", "kind": "PodTemplate", "template": pod} for pod in templates(each)]
        for part in parts:
            kubernetes_validate.validate(part, KUBERNETES, strict=True)


def test_the_schemas_refuse_a_misspelt_field():
    service = of_kind(build("cpu"), "Service")["workers"]
    with pytest.raises(kubernetes_validate.ValidationError, match="clusterIp"):
        kubernetes_validate.validate(service | {"spec": {"clusterIp": "None"}}, KUBERNETES, strict=True)


@pytest.mark.parametrize(
    ("cell", "expected"),
    [
        ("cpu", {("both", 1)}),
        ("gke-tpu", {("prefill", 1), ("decode", 1)}),
        ("gke-tpu-multihost", {("both", 4)}),
        ("gke-tpu-multihost-disaggregated", {("prefill", 4), ("decode", 4)}),
    ],
)
def test_workers_have_their_roles_and_as_many_chips_as_their_mesh(cell, expected, secrets):
    workers = [pod for pod in pods(build(cell), secrets["keys"]) if pod.component == "worker"]
    assert {(pod.flags["role"], setting(pod, "nnodes")) for pod in workers} == expected
    for pod in workers if "tpu" in cell else ():
        hosts = pod.workload["spec"].get("leaderWorkerTemplate", {}).get("size", 1)
        width, height = map(int, pod.spec["nodeSelector"]["cloud.google.com/gke-tpu-topology"].split("x"))
        chips = hosts * pod.container["resources"]["limits"]["google.com/tpu"]
        assert hosts == setting(pod, "nnodes")
        assert (
            chips == width * height == pod.flags["tensor_parallel_size"] * setting(pod, "data_parallel_size")
        )


def test_the_roles_make_one_cell(objects, roles):
    assert len({(pod.flags["model"], pod.flags["host"]) for pod in roles}) == 1
    for pod in roles:
        assert {name for name in pod.environment if name.startswith("TERCET_")} <= VARIABLES
    services, scheduler = of_kind(objects, "Service"), the("scheduler", roles)
    for component in ("worker", "drafter"):
        ((name, port),) = map(split_address, scheduler.flags[f"{component}_addresses"])
        service = services[name]["spec"]
        behind = [pod for pod in roles if service["selector"].items() <= pod.labels.items()]
        assert behind == [pod for pod in roles if pod.component == component]
        assert (service.get("clusterIP") == "None") == (component == "worker")
        assert {port} == {each["port"] for each in service["ports"]}
        assert {port} == {setting(pod, "grpc_port") for pod in behind}
    for pod in roles:
        ports = {"http": setting(pod, "port"), "grpc": setting(pod, "grpc_port")}
        ports["fronts"] = setting(pod, "front_port")
        if events := setting(pod, "kv_events_config"):
            ports["kv-events"] = split_address(events.endpoint)[1]
        declared = {each["name"]: each["containerPort"] for each in pod.container["ports"]}
        assert declared == {name: port for name, port in ports.items() if port}


def test_every_role_has_its_keys_and_its_own_certificate(roles, secrets):
    keys = secrets["keys"]
    assert the("scheduler", roles).flags["api_key"] == (keys["api-key"], keys["metrics-key"])
    for pod in roles:
        assert pod.flags["cell_key"] == keys["cell-key"]
        mounts = {each["mountPath"]: each["name"] for each in pod.container["volumeMounts"]}
        volumes = {each["name"]: each for each in pod.spec["volumes"]}
        name = volumes[mounts[pod.flags["cell_tls_dir"]]]["secret"]["secretName"]
        assert name == ("front-role-tls" if pod.component == "front" else f"{pod.component}-tls")
        assert secrets[name].keys() == {"tls.crt", "tls.key", "ca.crt"}
        assert not any(key in " ".join(pod.command) for key in keys.values())


def test_a_front_reaches_its_scheduler_and_treats_clients_as_it_does(secrets):
    objects = build("cpu-fronts")
    front, scheduler = (the(each, pods(objects, secrets["keys"])) for each in ("front", "scheduler"))
    name, port = split_address(front.flags["scheduler_address"])
    service = of_kind(objects, "Service")[name]["spec"]
    assert service["selector"].items() <= scheduler.labels.items() and service["publishNotReadyAddresses"]
    assert [port] == [scheduler.flags["front_port"]] == [each["port"] for each in service["ports"]]
    assert front.container["image"] == scheduler.container["image"]
    for key in flags_of(FrontendSettings):
        assert setting(front, key) == setting(scheduler, key), key


def test_the_disk_tier_fits_its_volume_and_has_a_folder_of_its_own(secrets):
    worker = the("worker", pods(build("cpu-fronts"), secrets["keys"]))
    mounts = {each["mountPath"]: each["name"] for each in worker.container["volumeMounts"]}
    name = mounts[str(Path(worker.flags["kv_offloading_dir"]).parent)]
    (claim,) = [
        each["ephemeral"]["volumeClaimTemplate"] for each in worker.spec["volumes"] if each["name"] == name
    ]
    size = claim["spec"]["resources"]["requests"]["storage"]
    assert worker.flags["kv_offloading_disk_size"] <= 0.9 * int(size.removesuffix("Gi"))


def test_only_tpu_workers_move_blocks_unencrypted(roles):
    for pod in roles:
        assert (pod.flags.get("kv_transfer") == "direct") == (pod.flags.get("platform") == "tpu")


def test_probes_differ_and_need_no_certificate(roles):
    for pod in roles:
        port = pod.flags["probe_port"]
        assert pod.container["readinessProbe"]["grpc"] == {"port": port}
        for probe in ("livenessProbe", "startupProbe"):
            assert pod.container[probe]["grpc"] == {"port": port, "service": LIVENESS}


def test_every_pod_has_time_to_drain(all_pods, roles):
    for pod in roles:
        needed = setting(pod, "shutdown_delay") + setting(pod, "shutdown_timeout") + EXIT_SECONDS
        assert pod.spec["terminationGracePeriodSeconds"] == needed
    for pod in (pod for pod in roles if pod.component in ("scheduler", "front")):
        probe = pod.container["readinessProbe"]
        assert pod.flags["shutdown_delay"] / 2 > probe["periodSeconds"] * probe["failureThreshold"]
    for follower in (pod for pod in all_pods if pod.component == "follower"):
        stay = follower.container["lifecycle"]["preStop"]["sleep"]["seconds"]
        leader = the("worker", [pod for pod in roles if pod.workload is follower.workload])
        assert (
            leader.spec["terminationGracePeriodSeconds"]
            <= stay
            < follower.spec["terminationGracePeriodSeconds"]
        )


def test_the_network_lets_through_only_what_a_cell_needs(objects, all_pods):
    callers = [(pod.component, pod.labels, None) for pod in all_pods]
    callers += [("neighbour", {}, None), ("client", None, {"tercet-client": "true"}), ("stranger", None, {})]
    allowed = allowed_calls(objects, callers, [(pod.component, pod.labels) for pod in all_pods])
    of_fronts = {
        ("client", "front", FrontSettings.port),
        ("client", "front", FrontSettings.grpc_port),
        ("front", "scheduler", setting(the("scheduler", all_pods), "front_port")),
    }
    hosts = {"worker", "follower"} & {pod.component for pod in all_pods}
    assert allowed == {
        ("client", "scheduler", SchedulerSettings.port),
        ("client", "scheduler", SchedulerSettings.grpc_port),
        ("scheduler", "worker", WorkerSettings.grpc_port),
        ("worker", "drafter", DrafterSettings.grpc_port),
        *((one, other, "any") for one in hosts for other in hosts),
        *(of_fronts if any(pod.component == "front" for pod in all_pods) else ()),
    }


def test_all_but_the_scheduler_have_an_autoscaler_on_their_own_load(objects, roles):
    scalers = [each["spec"] for each in of_kind(objects, "HorizontalPodAutoscaler").values()]
    assert len(scalers) == len(roles) - 1
    for pod in (pod for pod in roles if pod.component != "scheduler"):
        target = {key: pod.workload[key] for key in ("apiVersion", "kind")}
        target["name"] = pod.workload["metadata"]["name"]
        (scaler,) = [each for each in scalers if each["scaleTargetRef"] == target]
        assert "replicas" not in pod.workload["spec"]  # Each `apply` would undo the autoscaler's work.
        for metric in scaler["metrics"] if pod.component == "worker" else ():
            own = {"role": pod.flags["role"]} | ({"cell": pod.labels["cell"]} if "cell" in pod.labels else {})
            assert metric["external"]["metric"]["selector"] == {"matchLabels": own}


def test_the_adapter_passes_on_the_autoscalers_metrics():
    wanted = {
        metric["external"]["metric"]["name"]
        for cell in CELLS
        for scaler in of_kind(build(cell), "HorizontalPodAutoscaler").values()
        for metric in scaler["spec"]["metrics"]
        if metric["type"] == "External"
    }
    (rule,) = yaml.safe_load((FOLDER / "metrics/adapter-values.yaml").read_text())["rules"]["external"]
    pattern = re.search(r'__name__=~"(.*?)"', rule["seriesQuery"])[1]
    assert wanted and all(re.fullmatch(pattern, name) for name in wanted)
