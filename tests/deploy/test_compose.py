"""Quick checks of compose.yaml and the Dockerfile. `python -m deploy.rehearse` runs the cell."""

import os
import re
import tomllib
from pathlib import Path

import pytest

from deploy.images import read_images
from deploy.services import COMPOSE, ROOT, read_config, read_services
from tercet_cli.commands import VARIABLES
from tercet_cli.flags.reader import read_values
from tercet_common.settings import DrafterSettings, SchedulerSettings, WorkerSettings
from tests.languages.tools import require
from tests.support.chat_model import DEFAULT_MODEL

SETTINGS = {"scheduler": SchedulerSettings, "worker": WorkerSettings, "drafter": DrafterSettings}


def configured(**variables):
    require(COMPOSE)
    # A developer's .env file would set variables too.
    return read_config({"PATH": os.environ["PATH"], "COMPOSE_DISABLE_ENV_FILE": "1", **variables})


@pytest.fixture(scope="module")
def config():
    return configured()


def read(command, environment):
    program, name, *arguments = command
    assert program == "tercet"
    return read_values(name, "", arguments, environment)


def flags_by_service(config):
    return {name: read(each.command, each.environment) for name, each in read_services(config).items()}


def grpc_port(service):
    return read(service.command, service.environment).get("grpc_port", SETTINGS[service.command[1]].grpc_port)


def test_the_services_make_one_cell(config):
    services, flags = read_services(config), flags_by_service(config)
    assert {name: (services[name].command[1], flags[name].get("role")) for name in services} == {
        "scheduler": ("scheduler", None),
        "prefill": ("worker", "prefill"),
        "decode": ("worker", "decode"),
        "drafter": ("drafter", None),
    }
    assert {(values["model"], values["host"]) for values in flags.values()} == {(DEFAULT_MODEL, "0.0.0.0")}
    assert {flags[name]["speculative"] for name in ("prefill", "decode", "drafter")} == {"ngram"}
    addresses = {name: f"{name}:{grpc_port(service)}" for name, service in services.items()}
    assert flags["scheduler"]["worker_addresses"] == (addresses["prefill"], addresses["decode"])
    assert flags["scheduler"]["drafter_addresses"] == (addresses["drafter"],)


def test_each_service_probes_its_own_port_keeps_models_and_has_time_to_drain():
    for service in read_services(configured(COMPOSE_PROFILES="gpu")).values():
        assert service.health_check[1] == "health"
        probe = read(service.health_check, service.environment)
        assert probe == {"address": f"127.0.0.1:{grpc_port(service)}"}
        assert service.environment["HF_HOME"] in service.mount_points
        assert service.stop_grace_seconds > SchedulerSettings.shutdown_timeout


@pytest.mark.parametrize("variable", ["TERCET_COMPILATION_CACHE_DIR", "TERCET_KV_OFFLOADING_DIR"])
def test_only_the_workers_mount_the_compilation_cache_and_the_disk_tier(variable):
    config = configured(TERCET_KV_OFFLOADING_DIR="/kv")
    services = config["services"]
    for name in ("prefill", "decode"):
        folder = Path(read_services(config)[name].environment[variable])
        (volume,) = [each for each in services[name]["volumes"] if folder.is_relative_to(each["target"])]
        mounting = {
            other
            for other, service in services.items()
            if any(each["source"] == volume["source"] for each in service["volumes"])
        }
        assert mounting == {"prefill", "decode"}
        # A new volume takes its owner from the image's folder.
        assert re.search(rf"--owner tercet .*{volume['target']}\b", (ROOT / "Dockerfile").read_text())


def test_only_the_scheduler_publishes_ports_and_only_on_loopback(config):
    assert [
        (name, port["host_ip"], port["target"])
        for name, service in config["services"].items()
        for port in service.get("ports", ())
    ] == [("scheduler", "127.0.0.1", port) for port in (SchedulerSettings.port, SchedulerSettings.grpc_port)]


def test_variables_reach_only_the_roles_that_take_them():
    config = configured(MODEL="a/b", TERCET_MAX_MODEL_LEN="1K", TERCET_KV_CACHE_TOKENS="2K", TERCET_PORT="9")
    flags = flags_by_service(config)
    assert {values["model"] for values in flags.values()} == {"a/b"}
    assert (flags["decode"]["max_model_len"], flags["prefill"]["kv_cache_tokens"]) == (1024, 2048)
    assert config["services"]["scheduler"]["ports"][0]["published"] == "9"
    assert "port" not in flags["scheduler"]


def test_by_default_the_roles_share_a_key_file_that_no_other_service_mounts():
    config = configured(COMPOSE_PROFILES="monitoring,gpu")
    flags = flags_by_service(config)
    assert {"gpu-scheduler", "gpu-worker", "gpu-prefill"} < flags.keys()
    (path,) = {Path(values["cell_key_file"]) for values in flags.values()}
    sources = {
        name: volume["source"]
        for name, service in config["services"].items()
        for volume in service["volumes"]
        if volume["source"] == "keys" or path.is_relative_to(volume["target"])
    }
    assert sources == dict.fromkeys(flags, "keys")
    assert re.search(rf"--owner tercet .*{path.parent}\b", (ROOT / "Dockerfile").read_text())


def test_every_role_gets_the_cell_key_and_only_the_scheduler_the_api_keys():
    flags = flags_by_service(configured(TERCET_API_KEY="one two", TERCET_CELL_KEY="ours"))
    assert {values["cell_key"] for values in flags.values()} == {"ours"}
    assert {name: values["api_key"] for name, values in flags.items() if "api_key" in values} == {
        "scheduler": ("one", "two")
    }


def test_monitoring_is_on_loopback_and_has_a_key_to_scrape_with():
    config = configured(COMPOSE_PROFILES="monitoring", TERCET_API_KEY="one")
    services = [config["services"][name] for name in ("prometheus", "grafana")]
    assert [port["host_ip"] for service in services for port in service["ports"]] == ["127.0.0.1"] * 2
    (key,) = services[0]["configs"]
    assert config["configs"][key["source"]]["content"] == "one"
    assert read_services(config).keys() == {"scheduler", "prefill", "decode", "drafter"}


def test_the_gpu_profile_is_a_cell_of_its_own_with_a_card_for_each_worker():
    config = configured(COMPOSE_PROFILES="gpu", PREFILL_GPU="GPU-b", TERCET_GPU_MEMORY_UTILIZATION="0.5")
    services, flags = config["services"], flags_by_service(config)
    reserved = {
        name: (device["driver"], *device["capabilities"], *device["device_ids"])
        for name, service in services.items()
        if "deploy" in service
        for device in service["deploy"]["resources"]["reservations"]["devices"]
    }
    assert reserved == {"gpu-worker": ("nvidia", "gpu", "0"), "gpu-prefill": ("nvidia", "gpu", "GPU-b")}
    for name in reserved:
        assert flags[name].items() >= {"platform": "gpu", "gpu_memory_utilization": 0.5}.items()
        assert "kv_cache_tokens" not in flags[name]  # The card's memory sizes the pool.
        assert services[name]["container_name"] == f"tercet-{name}"
        assert services[name]["depends_on"].keys() == {"drafter"}
    assert services["gpu-scheduler"]["depends_on"].keys() == {"gpu-worker"}  # So no CPU worker starts.
    assert flags["gpu-scheduler"]["worker_addresses"] == (f"gpu-worker:{WorkerSettings.grpc_port}",)
    assert services["gpu-prefill"]["networks"]["default"]["aliases"] == ["gpu-worker"]
    assert services["gpu-scheduler"]["networks"]["default"]["aliases"] == ["scheduler"]  # For Prometheus.
    assert services["gpu-scheduler"]["ports"] == services["scheduler"]["ports"]


def test_every_variable_is_tercets_and_in_the_manual():
    named = set(re.findall(r"TERCET_\w+", (ROOT / "compose.yaml").read_text()))
    assert named - VARIABLES == {"TERCET_CPU_THREADS"}
    documented = set(re.findall(r"TERCET_\w+", (ROOT / "docs/deployment.md").read_text()))
    set_by_the_file = {"TERCET_MODEL", "TERCET_SPECULATIVE", "TERCET_COMPILATION_CACHE_DIR"}
    assert named - documented <= set_by_the_file


def test_every_image_runs_its_role_as_a_user_other_than_root():
    images = {name: image for name, image in read_images(ROOT / "Dockerfile").items() if image.entrypoint}
    assert {name: image.entrypoint[1] for name, image in images.items()} == {
        "scheduler": "scheduler",
        "worker": "worker",
        "gpu-worker": "worker",
        "tpu-worker": "worker",
        "drafter": "drafter",
        "eagle3-drafter": "drafter",
    }
    for image in images.values():
        assert int(image.user) > 0
        assert read([*image.entrypoint, "m"], image.environment | head_for(image))["host"] == "0.0.0.0"


def head_for(image):
    return {"TERCET_DRAFT_MODEL": "h"} if "--speculative=eagle3" in image.entrypoint else {}


def test_the_images_install_extras_that_exist_from_sources_that_are_sent():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())
    extras = set(re.findall(r"--extra (\w+)", (ROOT / "Dockerfile").read_text()))
    assert extras == project["project"]["optional-dependencies"].keys() - {
        "serve",
        "bench",
        "pathways",
        "tracing",
    }
    sent = re.findall(r"^!(.+)", (ROOT / ".dockerignore").read_text(), re.MULTILINE)
    wheel = project["tool"]["hatch"]["build"]["targets"]["wheel"]
    for path in [
        *wheel["packages"],
        wheel["hooks"]["custom"]["path"],
        project["project"]["readme"],
        "LICENSE",
    ]:
        assert any((ROOT / path).is_relative_to(ROOT / entry) for entry in sent), path
