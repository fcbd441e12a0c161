"""Sharing a host's TPU chips among workers, on a made-up PCI bus."""

import os

import jax
import pytest

from tercet_common.errors import StartupError
from tercet_runtime.platforms.selection import require_tpu_extra, select_platform
from tercet_runtime.tpu_host import ChipShares, check_whole_slice, set_libtpu_flags, usable_chips
from tercet_worker.multi_host.jax_distributed import shared_environment
from tests.support.pci_buses import GOOGLE_NIC, OTHER_VENDOR, pci_bus, v6e_host, v7x_host


@pytest.fixture
def four_chips(tmp_path):
    return v7x_host(tmp_path)


def worker_environments(num_workers, environ, bus, devices_each=1):
    return ChipShares(num_workers, devices_each, environ, bus).worker_environments()


def chips_and_bounds(*environments):
    return [(each["TPU_VISIBLE_CHIPS"], each["TPU_CHIPS_PER_PROCESS_BOUNDS"]) for each in environments]


def test_no_chips_are_found_off_a_tpu_host(tmp_path):
    bus = pci_bus(tmp_path, {"0000:00:01.0": GOOGLE_NIC, "0000:00:02.0": OTHER_VENDOR})
    assert usable_chips({"TPU_VISIBLE_CHIPS": "0"}, bus) == []


def test_no_chips_are_found_where_jax_is_kept_off_them(four_chips):
    assert usable_chips({"JAX_PLATFORMS": "cpu"}, four_chips) == []


def test_each_worker_is_a_slice_of_one_chip_with_a_port_of_its_own(four_chips):
    environments = worker_environments(4, {}, four_chips)
    assert [environment["TPU_VISIBLE_CHIPS"] for environment in environments] == ["0", "1", "2", "3"]
    assert len({environment["TPU_PROCESS_PORT"] for environment in environments}) == 4
    for environment in environments:
        assert environment["TPU_CHIPS_PER_PROCESS_BOUNDS"] == environment["TPU_PROCESS_BOUNDS"] == "1,1,1"
        assert environment["TPU_PROCESS_ADDRESSES"] == f"localhost:{environment['TPU_PROCESS_PORT']}"
        assert environment["CLOUD_TPU_TASK_ID"] == environment["TPU_WORKER_ID"] == "0"


def test_workers_take_as_many_chips_as_their_devices_need(four_chips):
    halves = worker_environments(2, {}, four_chips, devices_each=4)  # Each of these chips is two devices.
    assert chips_and_bounds(*halves) == [("0,1", "1,2,1"), ("2,3", "1,2,1")]
    assert worker_environments(1, {}, four_chips, devices_each=8) == [{}]
    with pytest.raises(StartupError, match="but not 3"):
        worker_environments(1, {}, four_chips, devices_each=6)


def test_two_halves_of_eight_chips_do_not_contend_for_libtpus_lock(tmp_path):
    halves = worker_environments(2, {}, v6e_host(tmp_path), devices_each=4)
    assert chips_and_bounds(*halves) == [("0,1,2,3", "2,2,1"), ("4,5,6,7", "2,2,1")]
    assert [each["ALLOW_MULTIPLE_LIBTPU_LOAD"] for each in halves] == ["1", "1"]


@pytest.mark.parametrize(
    "visible",
    [
        {"TPU_VISIBLE_CHIPS": "3, 1", "JAX_PLATFORMS": "tpu,cpu"},
        {"TPU_VISIBLE_DEVICES": "6,7,2,3"},
        {"TPU_VISIBLE_CHIPS": "3,1", "TPU_VISIBLE_DEVICES": "0"},
    ],
)
def test_workers_stay_within_the_visible_chips(visible, four_chips):
    environments = worker_environments(2, visible, four_chips)
    assert [environment["TPU_VISIBLE_CHIPS"] for environment in environments] == ["3", "1"]


def test_a_worker_on_all_of_a_few_visible_chips_is_given_their_bounds_unless_it_has_some(four_chips):
    visible = {"TPU_VISIBLE_CHIPS": "2,3"}
    assert chips_and_bounds(*worker_environments(1, visible, four_chips, 4)) == [("2,3", "1,2,1")]
    assert worker_environments(1, visible | {"TPU_CHIPS_PER_PROCESS_BOUNDS": "2,1,1"}, four_chips, 4) == [{}]


@pytest.mark.parametrize(("num_workers", "environ"), [(5, {}), (2, {"TPU_VISIBLE_CHIPS": "2"})])
def test_too_few_chips_are_refused(num_workers, environ, four_chips):
    with pytest.raises(StartupError, match=f"{num_workers} workers need a TPU chip each"):
        worker_environments(num_workers, environ, four_chips)


@pytest.mark.parametrize("visible", ["0,0", "4", "all"])
def test_a_bad_list_of_visible_chips_is_refused(visible, four_chips):
    with pytest.raises(StartupError, match=f"TPU_VISIBLE_CHIPS='{visible}'"):
        usable_chips({"TPU_VISIBLE_CHIPS": visible}, four_chips)


def test_a_replica_on_a_part_of_a_slice_is_refused(four_chips):
    of_gke = {"TPU_WORKER_HOSTNAMES": "a,b,c,d"}
    with pytest.raises(StartupError, match="--nnodes is 2, but TPU_WORKER_HOSTNAMES lists 4"):
        check_whole_slice(2, of_gke, four_chips)
    check_whole_slice(4, of_gke, four_chips)
    check_whole_slice(2, of_gke | {"TPU_PROCESS_ADDRESSES": "a:8471,b:8471"}, four_chips)
    check_whole_slice(2, of_gke | {"JAX_PLATFORMS": "cpu"}, four_chips)
    check_whole_slice(2, {}, four_chips)


def test_other_hosts_get_the_slices_variables_and_not_the_first_hosts_own(monkeypatch):
    own = {"TPU_WORKER_ID", "TPU_HOSTNAME_OVERRIDE", "TPU_VISIBLE_DEVICES", "JAX_LOCAL_DEVICE_IDS"}
    shared = {"TPU_WORKER_HOSTNAMES", "TPU_HOST_BOUNDS", "LIBTPU_INIT_ARGS"}
    for name in own | shared:
        monkeypatch.setenv(name, "0")
    assert shared_environment().keys() & (own | shared) == shared


def test_chips_without_the_tpu_extra_get_advice():
    with pytest.raises(StartupError, match=r"Install `tercet\[tpu\]`"):
        require_tpu_extra(["json", "a_package_that_is_not_installed"])


FLAG = "--xla_tpu_use_dynamic_smem_negotiation"


@pytest.mark.parametrize(
    ("given", "expected"),
    [("", f"{FLAG}=true"), ("--a=1", f"--a=1 {FLAG}=true"), (f"{FLAG}=false --a", f"{FLAG}=false --a")],
)
def test_the_kernels_flag_is_added_once_to_the_operators_own(given, expected):
    environ = {"LIBTPU_INIT_ARGS": given}
    set_libtpu_flags(environ)
    set_libtpu_flags(environ)
    assert environ == {"LIBTPU_INIT_ARGS": expected}


def test_the_flag_is_set_before_a_device_is_opened(monkeypatch):
    seen, local_devices = [], jax.local_devices

    def open_and_note(*arguments):
        seen.append(os.environ["LIBTPU_INIT_ARGS"])
        return local_devices(*arguments)

    monkeypatch.setenv("LIBTPU_INIT_ARGS", "")
    monkeypatch.setattr(jax, "local_devices", open_and_note)
    select_platform()
    assert seen[0] == f"{FLAG}=true"
