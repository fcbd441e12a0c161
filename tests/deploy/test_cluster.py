"""Gives the manifests to a real API server, and runs the CPU cell's containers as it stores them.

There is no kubelet: each container runs from this Python environment, in a network namespace of its own.
"""

import base64
import json
import os
import secrets
import shlex
import subprocess
from collections import defaultdict
from contextlib import ExitStack

import grpc
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc
from huggingface_hub.constants import HF_HUB_CACHE

import tercet
from deploy.container import Container
from deploy.network import Network
from deploy.services import Service
from tests.deploy.manifests import (
    FOLDER,
    LONE_CELLS,
    POOL,
    build,
    crd_files,
    of_kind,
    pods,
    selects,
    templates,
)
from tests.languages.tools import require, run
from tests.support.chat_model import DEFAULT_MODEL, chat_model
from tests.support.endpoints import wait_until
from tests.support.processes import START_SECONDS, Command

PORT = 6443


@pytest.fixture(scope="module")
def network(tmp_path_factory):
    assert os.getpid() == 1, "run `make test-kubernetes`, which gives this test a network of its own"
    return Network(tmp_path_factory.mktemp("network"))


@pytest.fixture(scope="module")
def kubectl(network, tmp_path_factory):
    require("etcd", "kube-apiserver", "kubectl")
    folder, token = tmp_path_factory.mktemp("cluster"), secrets.token_hex()
    (folder / "tokens").write_text(f"{token},admin,admin,system:masters\n")
    run("openssl", "genrsa", "-out", folder / "accounts.key")
    server = {"server": f"https://127.0.0.1:{PORT}", "certificate-authority": f"{folder}/apiserver.crt"}
    config = {
        "clusters": [{"name": "test", "cluster": server}],
        "users": [{"name": "test", "user": {"token": token}}],
        "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
        "current-context": "test",
    }
    (folder / "config").write_text(json.dumps(config))
    commands = [
        "etcd --data-dir=etcd",
        f"kube-apiserver --bind-address=127.0.0.1 --secure-port={PORT} --advertise-address=192.0.2.1 "
        "--endpoint-reconciler-type=none --etcd-servers=http://127.0.0.1:2379 --cert-dir=. "
        "--token-auth-file=tokens --authorization-mode=RBAC --service-account-issuer=test "
        "--service-account-key-file=accounts.key --service-account-signing-key-file=accounts.key",
    ]
    with ExitStack() as stack:
        stack.enter_context(pytest.MonkeyPatch.context()).setenv("KUBECONFIG", str(folder / "config"))
        log = stack.enter_context((folder / "log").open("w"))
        for command in commands:
            process = subprocess.Popen(command.split(), cwd=folder, stdout=log, stderr=log)
            stack.callback(process.kill)
        Command(process, folder / "log").wait_for("Serving securely")
        ready = ["kubectl", "get", "--raw=/readyz"]
        wait_until(lambda: subprocess.run(ready, capture_output=True).returncode == 0, START_SECONDS)
        yield lambda *arguments, **options: run("kubectl", f"--cache-dir={folder}", *arguments, **options)


def apply(kubectl, objects, folder, **options):
    """Warnings count, such as those of the namespace's Pod Security level."""
    (folder / "objects.json").write_text(json.dumps({"apiVersion": "v1", "kind": "List", "items": objects}))
    flags = ["--validate=strict", "--warnings-as-errors", f"--filename={folder}/objects.json"]
    return kubectl("apply", *flags, **options)


@pytest.mark.parametrize("cell", LONE_CELLS)
def test_the_api_server_takes_every_object(cell, kubectl, tmp_path):
    objects = [each for each in build(cell) if each["kind"] != "LeaderWorkerSet"]
    for name, group in of_kind(build(cell), "LeaderWorkerSet").items():  # Its controller makes these.
        objects += [
            {
                "apiVersion": "apps/v1",
                "kind": "StatefulSet",
                "metadata": {"name": f"{name}-hosts-{index}", "namespace": "tercet"},
                "spec": {"selector": {"matchLabels": pod["metadata"]["labels"]}, "template": pod},
            }
            for index, pod in enumerate(templates(group))
        ]
    assert len(apply(kubectl, objects, tmp_path).stdout.splitlines()) == len(objects)


def test_the_api_server_takes_the_pool_under_its_real_definitions(kubectl, tmp_path):
    files = [f"--filename={path}" for path in crd_files()]
    kubectl("apply", "--server-side", *files)
    kubectl("wait", "--for=condition=established", "customresourcedefinitions", "--all")
    objects = json.loads(json.dumps(build(POOL)))
    assert len(apply(kubectl, objects, tmp_path).stdout.splitlines()) == len(objects)
    picker = "--as=system:serviceaccount:tercet:picker"
    assert "cells" in kubectl("get", "inferencepools", "--namespace=tercet", picker).stdout
    assert "Forbidden" in kubectl("get", "secrets", "--namespace=tercet", picker, status=1).stderr
    del of_kind(objects, "InferencePool")["cells"]["spec"]["endpointPickerRef"]["port"]
    assert "port is required" in apply(kubectl, objects, tmp_path, status=1).stderr


def test_it_refuses_a_pod_that_may_be_root(kubectl, tmp_path):
    objects = json.loads(json.dumps(build("cpu")))
    del of_kind(objects, "Deployment")["drafter"]["spec"]["template"]["spec"]["securityContext"]
    assert "runAsNonRoot" in apply(kubectl, objects, tmp_path, status=1).stderr


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_ray_reads_the_flags_of_each_host():
    from ray.scripts.scripts import start

    hosts = pods(build("gke-tpu-multihost"), defaultdict(secrets.token_hex))
    leader, follower = (pod for pod in hosts if pod.workload["kind"] == "LeaderWorkerSet")
    head, other = (
        start.make_context("start", command[2:]).params
        for command in (shlex.split(leader.command[2].partition("&&")[0]), follower.command)
    )
    assert head["head"] and head["node_ip_address"] == leader.flags["master_addr"]
    assert other["address"] == f"leader:{head['port']}"
    assert follower.container["readinessProbe"]["tcpSocket"] == {"port": other["node_manager_port"]}
    assert leader.environment["RAY_AUTH_TOKEN"] == follower.environment["RAY_AUTH_TOKEN"]
    assert leader.container["resources"] == follower.container["resources"]
    assert leader.spec["nodeSelector"] == follower.spec["nodeSelector"]


def test_the_cpu_cell_passes_its_probes_under_mutual_tls_and_stops_in_time(kubectl, network, tmp_path):
    for _ in range(2):  # The second time renews the certificates.
        run(FOLDER / "create-secrets.sh", "tercet", tmp_path / "secrets")
    kubectl("delete", "deployments,services", "--all", "--namespace=tercet")
    kubectl("apply", "--kustomize", FOLDER / "cpu-fronts")  # It has all that `cpu` has.
    kinds = "deployments,services,configmaps,secrets"
    objects = json.loads(kubectl("get", kinds, "--namespace=tercet", "--output=json").stdout)["items"]
    stored = {
        name: {key: base64.b64decode(value).decode() for key, value in secret["data"].items()}
        for name, secret in of_kind(objects, "Secret").items()
    }
    cell = {pod.component: pod for pod in pods(objects, stored["keys"])}
    containers = {name: start(pod, objects, stored, network, tmp_path / name) for name, pod in cell.items()}

    def passes(name, probe):
        assert containers[name].exit_code() is None
        return is_serving(containers[name].host.ip, **cell[name].container[probe]["grpc"])

    for name in ("worker", "scheduler"):
        wait_until(lambda name=name: passes(name, "startupProbe"), START_SECONDS)
        assert passes(name, "livenessProbe") and not passes(name, "readinessProbe")
    for name in cell:
        wait_until(lambda name=name: passes(name, "readinessProbe"), START_SECONDS)
        assert passes(name, "livenessProbe")

    address = f"{containers['front'].host.ip}:50051"
    with tercet.Client(address) as stranger, pytest.raises(tercet.TercetError, match="API key"):
        stranger.status()
    with tercet.Client(address, api_key=stored["keys"]["api-key"]) as client:
        reply = client.generate("The capital of France is", max_tokens=4, temperature=0)
        assert "Paris" in reply.choices[0].text
        wait_until(lambda: client.generate("a b " * 20, max_tokens=8) and client.status().drafters[0].live)
    assert [containers[name].stop() for name in ("front", "scheduler", "worker", "drafter")] == [0, 0, 0, 0]
    assert any(path.is_file() for path in (tmp_path / "worker/kv/blocks").rglob("*"))


def start(pod, objects, stored, network, folder):
    """Its mounts lie under `folder`, and its name is that of the Service by which other roles call it."""
    (volume,) = [each["secret"] for each in pod.spec["volumes"] if each["name"] == "cell-tls"]
    (folder / "cell-tls").mkdir(parents=True)
    for name, text in stored[volume["secretName"]].items():
        (folder / "cell-tls" / name).write_text(text)
    (name,) = [
        name
        for name, service in of_kind(objects, "Service").items()
        if name != "scheduler" and selects({"matchLabels": service["spec"]["selector"]}, pod.labels)
    ]
    # The network leads to no hub. No memory limit sizes the pool here.
    variables = {"HF_HUB_CACHE": HF_HUB_CACHE, "TERCET_KV_CACHE_TOKENS": "4K"}
    variables["TERCET_MODEL"] = pod.environment["TERCET_MODEL"].replace(DEFAULT_MODEL, chat_model())
    service = Service(
        name=name,
        command=pod.command,
        environment=pod.environment | variables | {"PYTHONPATH": os.environ.get("PYTHONPATH", "")},
        health_check=(),
        mount_points=tuple(each["mountPath"] for each in pod.container["volumeMounts"]),
        stop_grace_seconds=pod.spec["terminationGracePeriodSeconds"],
    )
    return Container(service, network.add_host(name), folder)


def is_serving(ip, port, service):
    """As the kubelet asks: without TLS or a key."""
    with grpc.insecure_channel(f"{ip}:{port}", [("grpc.enable_http_proxy", 0)]) as channel:
        request = health_pb2.HealthCheckRequest(service=service)
        try:
            reply = health_pb2_grpc.HealthStub(channel).Check(request, timeout=5)
        except grpc.RpcError:
            return False
    return reply.status == health_pb2.HealthCheckResponse.SERVING
