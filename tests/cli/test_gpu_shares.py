"""How `tercet serve` divides GPUs, on made-up hosts."""

import pynvml
import pytest

from tercet_cli.cell.child_commands import drafter_spec, scheduler_spec, worker_specs
from tercet_cli.cell.draft_devices import settle_draft_devices
from tercet_cli.self_test.host import describe_host
from tercet_common.errors import StartupError
from tercet_runtime import gpu_host
from tests.cli.test_flags import read, read_launch
from tests.support.nvidia_hosts import GIB, Card, h100s, install

VISIBLE = "CUDA_VISIBLE_DEVICES"
T4 = Card("GPU-t4", "Tesla T4", (7, 5), 16 * GIB)
L4 = Card("GPU-l4", "NVIDIA L4", (8, 9), 24 * GIB)
WITH_MIG = [Card("GPU-whole", instances=tuple(Card(f"MIG-{name}", total=20 * GIB) for name in "abc"))]


@pytest.fixture
def workers_gpus(monkeypatch, tmp_path):
    def divide(cards, flags, environ, **host):
        install(monkeypatch, cards, **host)
        specs = worker_specs(read(f"serve m {flags}"), environ, tmp_path)
        return [spec.environment.get(VISIBLE) for spec in specs]

    return divide


@pytest.mark.parametrize(
    ("cards", "flags", "visible", "expected"),
    [
        (h100s(4), "", None, ["GPU-0a"]),
        (h100s(4), "--workers 2 -tp 2", None, ["GPU-0a,GPU-1a", "GPU-2a,GPU-3a"]),
        (h100s(4), "-pp 2 -dp 2", None, ["GPU-0a,GPU-1a,GPU-2a,GPU-3a"]),
        (h100s(4), "--prefill-workers 1 --decode-workers 1", "3, 1", ["3", "1"]),
        (h100s(4), "--workers 2", "GPU-2a,GPU-1,-1,0", ["GPU-2a", "GPU-1"]),
        ([T4, L4, *h100s(1)], "--workers 2", None, ["GPU-0a", "GPU-l4"]),
        ([T4, *h100s(1)], "", "0", ["0"]),  # CUDA's 0 is the faster card, and the bus's is the T4.
        (WITH_MIG, "--workers 3", None, ["MIG-a", "MIG-b", "MIG-c"]),
        (WITH_MIG, "--workers 2", "MIG-c,MIG-a", ["MIG-c", "MIG-a"]),
    ],
)
def test_each_worker_gets_its_own(cards, flags, visible, expected, workers_gpus):
    assert workers_gpus(cards, flags, {VISIBLE: visible} if visible else {}) == expected


@pytest.mark.parametrize(
    ("cards", "flags", "environ", "host", "message"),
    [
        (h100s(3), "--workers 2 -tp 2", {}, {}, "2 workers need 4 GPUs, but this host has only 3"),
        (h100s(4), "-tp 2", {VISIBLE: "2"}, {}, "A worker needs 2 GPUs, but this host has only 1 to give: 2"),
        ([T4, *h100s(1)], "--workers 2", {}, {}, "has only 1 to give: GPU-0a"),
        (h100s(2), "", {VISIBLE: "0,2"}, {}, r"must list distinct GPUs out of 0 \(GPU-0a\), 1 \(GPU-1a\)"),
        (h100s(2), "--workers 2", {VISIBLE: "1,GPU-1a"}, {}, "must list distinct GPUs"),
        (h100s(2), "", {VISIBLE: "GPU-"}, {}, "must list distinct GPUs"),
        (WITH_MIG, "-tp 2", {}, {}, "MIG instances cannot exchange data"),
        ([T4], "", {}, {}, "Tesla T4 has compute capability 7.5.*--platform cpu"),
        ([T4, L4], "", {VISIBLE: "0", "CUDA_DEVICE_ORDER": "PCI_BUS_ID"}, {}, "Tesla T4 has compute"),
        (h100s(1), "", {}, {"has_plugin": False}, r"not JAX's CUDA plug-in. Install `tercet\[gpu\]`"),
        (h100s(1), "", {}, {"status": pynvml.NVML_ERROR_LIB_RM_VERSION_MISMATCH}, "mismatch.*nvidia-smi"),
    ],
)
def test_what_the_host_cannot_do_is_refused(cards, flags, environ, host, message, workers_gpus):
    with pytest.raises(StartupError, match=message):
        workers_gpus(cards, flags, environ, **host)


@pytest.mark.parametrize(
    ("cards", "flags", "environ", "status"),
    [
        ([T4], "--platform cpu", {}, pynvml.NVML_ERROR_LIB_RM_VERSION_MISMATCH),
        ([T4], "", {"JAX_PLATFORMS": "cpu"}, 0),
        ([T4], "", {VISIBLE: ""}, 0),
        ([T4], "", {VISIBLE: "-1"}, 0),
        ([T4], "", {}, pynvml.NVML_ERROR_DRIVER_NOT_LOADED),
        ([], "", {VISIBLE: "0"}, 0),
        ([Card("GPU-unused", instances=())], "", {}, 0),
    ],
)
def test_a_host_with_no_gpu_to_use_is_not_bothered(cards, flags, environ, status, workers_gpus):
    found = workers_gpus(cards, f"--workers 2 {flags}", environ, status=status, has_plugin=False)
    assert found == [environ.get(VISIBLE)] * 2


@pytest.mark.parametrize(
    ("flags", "choice", "of_drafter"),
    [
        ("--speculative mtp -tp 2", 1, "GPU-2a"),
        ("--speculative mtp --draft-devices 2", 2, "GPU-1a,GPU-2a"),
        ("--speculative mtp --workers 4", "worker", None),
        ("--speculative mtp --draft-devices cpu", "cpu", "-1"),
        ("--speculative ngram", None, "-1"),
    ],
)
def test_a_drafter_gets_gpus_that_no_worker_has(flags, choice, of_drafter, monkeypatch, tmp_path):
    install(monkeypatch, h100s(4))
    values = settle_draft_devices(read(f"serve m {flags}"), {}, tmp_path)
    assert values.get("draft_devices") == choice
    if choice != "worker":
        drafter = drafter_spec(values, {}, tmp_path)
        assert drafter.environment[VISIBLE] == of_drafter
        assert read_launch(drafter).get("platform") == (None if of_drafter == "-1" else "gpu")


def test_a_drafter_takes_the_same_share_of_its_gpu_as_the_workers(monkeypatch, tmp_path):
    install(monkeypatch, h100s(2))
    values = read("serve m --speculative mtp --draft-devices 1 --gpu-memory-utilization 0.4")
    assert drafter_spec(values, {}, tmp_path).environment["XLA_CLIENT_MEM_FRACTION"] == "0.4"


def test_a_drafter_cannot_have_more_than_the_workers_leave(monkeypatch, tmp_path):
    install(monkeypatch, h100s(4))
    with pytest.raises(StartupError, match="of this host's 4 GPUs, but the workers leave 1"):
        settle_draft_devices(read("serve m --speculative mtp --workers 3 --draft-devices 2"), {}, tmp_path)


def test_a_container_with_cuda_and_no_management_library_has_its_gpus_counted(
    workers_gpus, monkeypatch, tmp_path
):
    (files := tmp_path.with_name("dev")).mkdir()
    for name in ("nvidia3", "nvidia5", "nvidiactl", "nvidia-uvm"):
        (files / name).touch()
    monkeypatch.setattr(gpu_host, "_DEVICE_FILES", files)
    monkeypatch.setattr(gpu_host.ctypes, "CDLL", lambda name: None)
    assert workers_gpus([], "--workers 2", {}, status=pynvml.NVML_ERROR_LIBRARY_NOT_FOUND) == ["0", "1"]


def test_a_self_tests_report_names_the_gpus(monkeypatch):
    install(monkeypatch, [L4])
    assert "GPU 0: NVIDIA L4, 24.0 of 24.0 GiB free, driver 550.54" in describe_host({})


def test_the_scheduler_sees_no_gpu():
    assert scheduler_spec(read("serve m"), {VISIBLE: "0,1"}, ["a:1"], []).environment[VISIBLE] == "-1"
