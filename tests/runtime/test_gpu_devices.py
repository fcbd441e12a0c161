"""What a worker does before JAX opens a GPU, on made-up hosts."""

import os
import subprocess
import sys
from contextlib import nullcontext
from types import SimpleNamespace

import pytest
import torch
from jaxlib.xla_client import generate_pjrt_gpu_plugin_options

from tercet_cli.cell.device_shares import NO_GPU
from tercet_common.errors import StartupError
from tercet_common.parallelism import ONE_DEVICE
from tercet_common.settings import ModelSource, WorkerSettings
from tercet_runtime.gpu_host import usable_gpus
from tercet_runtime.platforms import gpu_devices, select_platform
from tercet_runtime.platforms.gpu_devices import claim_gpus
from tercet_runtime.vllm_bridge.loader import abstract_model
from tercet_worker.multi_host.placement_group import actor_resources, host_bundle
from tests.support.checkpoints import tiny_config
from tests.support.families import FAMILIES
from tests.support.nvidia_hosts import GIB, Card, h100s, install

NEW, OLD = "XLA_CLIENT_MEM_FRACTION", "XLA_PYTHON_CLIENT_MEM_FRACTION"
HALF_FULL = [Card("GPU-busy", used=40 * GIB)]


def claimed(monkeypatch, cards, count, utilization, environ):
    install(monkeypatch, cards)
    claim_gpus(usable_gpus(environ), count, utilization, environ)
    return environ


@pytest.mark.parametrize(
    ("utilization", "environ", "expected"),
    [
        (None, {}, 0.9),
        (0.45, {}, 0.45),
        (None, {NEW: ".6"}, 0.6),
        (None, {OLD: ".6"}, 0.6),
        (0.6, {OLD: ".60"}, 0.6),
    ],
)
def test_jax_takes_the_share_that_the_flag_or_its_own_variable_gives(
    utilization, environ, expected, monkeypatch
):
    monkeypatch.setattr(os, "environ", claimed(monkeypatch, h100s(4), 2, utilization, dict(environ)))
    assert generate_pjrt_gpu_plugin_options()["memory_fraction"] == expected
    assert os.environ["CUDA_VISIBLE_DEVICES"] == "GPU-0a,GPU-1a"


@pytest.mark.parametrize(
    ("cards", "utilization", "environ", "message"),
    [
        (h100s(1), 0.8, {OLD: "0.5"}, f"{OLD} is 0.5, but --gpu-memory-utilization is 0.8"),
        (h100s(1), None, {NEW: "0.8", OLD: "0.5"}, f"{OLD} is 0.5, but {NEW} is 0.8"),
        (h100s(1), None, {NEW: "most"}, "must be a number above 0 and at most 1"),
        (h100s(1), None, {"XLA_PYTHON_CLIENT_ALLOCATOR": "platform"}, "keeps no pool"),
        (HALF_FULL, None, {}, "has 40.0 of 80.0 GiB free, which is less than a share of 0.9"),
    ],
)
def test_a_share_that_cannot_be_had_is_refused(cards, utilization, environ, message, monkeypatch):
    with pytest.raises(StartupError, match=message):
        claimed(monkeypatch, cards, 1, utilization, dict(environ))


def test_a_card_can_be_shared(monkeypatch):
    assert claimed(monkeypatch, HALF_FULL, 1, 0.45, {})[NEW] == "0.45"
    assert claimed(monkeypatch, HALF_FULL, 1, None, {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"})[NEW] == "0.9"


def test_jaxs_own_choice_of_devices_keeps_its_numbers(monkeypatch):
    assert "CUDA_VISIBLE_DEVICES" not in claimed(
        monkeypatch, h100s(4), 1, None, {"JAX_LOCAL_DEVICE_IDS": "3"}
    )


_SELECT = """
import pytest
from tercet_common.errors import StartupError
from tercet_runtime.platforms import select_platform
from tests.support.nvidia_hosts import h100s, install

for name, has_plugin in ("auto", False), ("auto", True), ("cpu", False):
    install(pytest.MonkeyPatch(), h100s(1), has_plugin=has_plugin)
    try:
        print(select_platform(name).name)
    except StartupError as error:
        print(error)
"""


def test_a_gpu_that_jax_cannot_open_never_becomes_the_cpu_unasked():
    environ = {name: value for name, value in os.environ.items() if name != "JAX_PLATFORMS"}
    lines = subprocess.check_output([sys.executable, "-c", _SELECT], env=environ, text=True).splitlines()
    assert "Install `tercet[gpu]`, or give --platform cpu" in lines[0]
    assert "plug-in did not start" in lines[1]
    assert "driver 580 or later, and this host's is 550.54" in lines[1]
    assert lines[2:] == ["cpu"]


def test_torch_is_given_no_gpu(tmp_path, monkeypatch):
    for name, answer in ("is_available", True), ("device_count", 8), ("_lazy_init", None):
        monkeypatch.setattr(torch.cuda, name, lambda answer=answer: answer)
    tiny_config("llama", **FAMILIES["llama"]).save_pretrained(tmp_path)
    abstract_model(tmp_path, select_platform())
    assert (torch.cuda.is_available(), torch.cuda.device_count()) == (False, 0)
    with pytest.raises(RuntimeError, match="Tercet gives torch no GPU"):
        torch.zeros(1, device="cuda")


_IMPORT_VLLM = """
import torch
from tercet_runtime.vllm_bridge import plugin

torch.cuda.is_available = lambda: True
plugin.activate()
from vllm.triton_utils import HAS_TRITON
print(HAS_TRITON)
"""


@pytest.mark.slow
def test_vllm_leaves_triton_off_on_a_host_with_a_gpu_and_in_a_child_that_is_given_none():
    output = subprocess.check_output([sys.executable, "-c", _IMPORT_VLLM], env=os.environ | NO_GPU, text=True)
    assert output.split() == ["False"]


@pytest.mark.parametrize(
    ("capability", "version", "is_refused"),
    [("10.0", 130101, True), ("10.3", 130200, False), ("9.0", 130101, False), ("12.0", 130101, False)],
)
def test_a_cublas_that_can_corrupt_results_on_the_card_is_refused(
    capability, version, is_refused, monkeypatch
):
    device = SimpleNamespace(device_kind="NVIDIA card", compute_capability=capability)
    monkeypatch.setattr(gpu_devices.xla_bridge, "backends_are_initialized", lambda: True)
    monkeypatch.setattr(gpu_devices, "open_devices", lambda *_: [device])
    monkeypatch.setattr(gpu_devices, "cuda_versions", SimpleNamespace(cublas_get_version=lambda: version))
    with (
        pytest.raises(StartupError, match=r"cuBLAS 13\.1 .*nvidia-cublas>=13\.2")
        if is_refused
        else nullcontext()
    ):
        assert gpu_devices.open_gpus(ONE_DEVICE, {}, None) == [device]


def test_a_replica_on_ray_reserves_each_hosts_gpus(monkeypatch):
    install(monkeypatch, h100s(8))
    monkeypatch.delenv("JAX_PLATFORMS")

    def options(resources, **flags):
        settings = WorkerSettings(source=ModelSource(model="m"), nnodes=2, tensor_parallel_size=16, **flags)
        return actor_resources(host_bundle(settings, resources))

    assert options({"CPU": 96, "GPU": 8}) == {"num_cpus": 0, "num_gpus": 8, "resources": {}}
    assert options({"CPU": 96, "GPU": 8}, platform="cpu") == {"num_cpus": 96, "num_gpus": 0, "resources": {}}
    with pytest.raises(StartupError, match="takes 8 GPUs on each host, but this Ray node has 0"):
        options({"CPU": 96})
