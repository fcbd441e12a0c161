"""The manifests as Kustomize builds them, and what a kubelet would make of their containers."""

import functools
import os
import re
from dataclasses import dataclass
from pathlib import Path

import pytest
import yaml

from deploy.images import read_images
from deploy.services import ROOT
from tercet_cli.flags.reader import read_values
from tests.languages.tools import require, run

FOLDER = ROOT / "deploy/kubernetes"
POOL = "gateway"  # It has several cells, each in a folder of its own.
POOLED_CELLS = sorted(f"{POOL}/{path.parent.name}" for path in FOLDER.glob(f"{POOL}/*/kustomization.yaml"))
LONE_CELLS = sorted({path.parent.name for path in FOLDER.glob("*/kustomization.yaml")} - {POOL})
CELLS = [*LONE_CELLS, POOLED_CELLS[0]]
IMAGES = {f"tercet-{target}": image for target, image in read_images(ROOT / "Dockerfile").items()}
COMPONENT = "app.kubernetes.io/component"


@functools.cache
def build(cell):
    require("kustomize")
    return list(yaml.load_all(run("kustomize", "build", FOLDER / cell).stdout, yaml.CSafeLoader))


def crd_files():
    """The definitions of HTTPRoute and InferencePool are other projects', so they are not kept here."""
    if not (folder := os.environ.get("TERCET_TEST_CRDS")):
        pytest.skip("TERCET_TEST_CRDS names no folder with the CRDs of HTTPRoute and InferencePool")
    return sorted(Path(folder).glob("*.yaml"))


def of_kind(objects, kind):
    return {each["metadata"]["name"]: each for each in objects if each["kind"] == kind}


def templates(workload):
    if workload["kind"] == "LeaderWorkerSet":
        return [workload["spec"]["leaderWorkerTemplate"][key] for key in ("leaderTemplate", "workerTemplate")]
    return [workload["spec"]["template"]] if workload["kind"] == "Deployment" else []


def selects(selector, labels):
    expressions = selector.get("matchExpressions", ())
    assert {each["operator"] for each in expressions} <= {"In"}
    return selector.get("matchLabels", {}).items() <= labels.items() and all(
        labels.get(each["key"]) in each["values"] for each in expressions
    )


@dataclass(frozen=True)
class Pod:
    workload: dict
    labels: dict
    spec: dict
    container: dict
    command: list
    environment: dict

    @property
    def component(self):
        return self.labels[COMPONENT]

    @property
    def flags(self):
        """As Tercet reads them."""
        name, *arguments = self.command[self.command.index("tercet") + 1 :]
        assert name == self.component
        return read_values(name, "", arguments, self.environment)


def pods(objects, keys, ip="127.0.0.1"):
    """`keys` is the data of the Secret of that name."""
    return [
        _pod(each, template, objects, keys, ip)
        for each in objects
        for template in templates(each)
        if template["spec"]["containers"][0]["image"] in IMAGES
    ]


def allowed_calls(objects, callers, targets):
    """Gives (caller, target, port) by name. A caller has its pod's labels, or else its namespace's."""
    policies = [each["spec"] for each in of_kind(objects, "NetworkPolicy").values()]
    allowed = set()
    for target, target_labels in targets:
        applying = [policy for policy in policies if selects(policy["podSelector"], target_labels)]
        assert applying
        for rule in (rule for policy in applying for rule in policy.get("ingress", ())):
            ports = [each["port"] for each in rule.get("ports", [{"port": "any"}])]
            for peer in rule["from"]:
                ((kind, selector),) = peer.items()
                for name, pod_labels, namespace_labels in callers:
                    labels = {"podSelector": pod_labels, "namespaceSelector": namespace_labels}[kind]
                    if labels is not None and selects(selector, labels):
                        allowed |= {(name, target, port) for port in ports}
    return allowed


def _pod(workload, template, objects, keys, ip):
    (container,) = template["spec"]["containers"]
    labels, image = template["metadata"]["labels"], IMAGES[container["image"]]
    fields = {"status.podIP": ip} | {f"metadata.labels['{key}']": value for key, value in labels.items()}
    variables = {"LWS_LEADER_ADDRESS": "leader"} if workload["kind"] == "LeaderWorkerSet" else {}

    def expand(text):
        return re.sub(r"\$\((\w+)\)", lambda match: variables[match[1]], text)

    for source in container.get("envFrom", ()):
        variables |= of_kind(objects, "ConfigMap")[source["configMapRef"]["name"]]["data"]
    for variable in container["env"]:
        match variable:
            case {"value": value}:
                variables[variable["name"]] = expand(value)
            case {"valueFrom": {"fieldRef": {"fieldPath": path}}}:
                variables[variable["name"]] = fields[path]
            case {"valueFrom": {"secretKeyRef": {"name": "keys", "key": key} as reference}}:
                if key in keys or not reference.get("optional"):
                    variables[variable["name"]] = keys[key]
            case _:
                raise ValueError(f"cannot work out {variable}")
    command = [*map(expand, [*container.get("command", image.entrypoint), *container.get("args", ())])]
    return Pod(workload, labels, template["spec"], container, command, {**image.environment, **variables})
