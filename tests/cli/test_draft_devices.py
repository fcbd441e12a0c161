"""Where `tercet serve` runs a draft head, on made-up hosts."""

import pytest

from tercet_cli.cell.child_commands import drafter_spec, worker_specs
from tercet_cli.cell.draft_devices import settle_draft_devices
from tercet_common.errors import StartupError
from tests.cli.test_flags import read, read_launch
from tests.support.pci_buses import v6e_host, v7x_host

TWO_HOSTS = "--nnodes 2 --master-addr 10.0.0.1"


def no_chips(folder):
    return folder


def settled(flags, bus, environ=None):
    return settle_draft_devices(read(f"serve m --speculative mtp {flags}"), environ or {}, bus)


@pytest.mark.parametrize(
    ("host", "flags", "environ", "choice", "logged"),
    [
        (v6e_host, "-tp 4", {}, 1, "on 1 TPU device: the workers leave a TPU chip free"),
        (v6e_host, "-tp 4 --workers 2", {}, "worker", "inside each worker, on its devices: the workers take"),
        (v7x_host, "--workers 4", {}, "worker", "the workers take every TPU chip"),
        (v6e_host, f"-tp 16 {TWO_HOSTS}", {}, "worker", "the workers take every TPU chip"),
        (v6e_host, "", {"TPU_VISIBLE_CHIPS": "5"}, "worker", "the workers take every TPU chip"),
        (v6e_host, "--platform cpu", {}, "cpu", "on the CPU: the workers run on the CPU too"),
        (v6e_host, "--draft-devices worker", {}, "worker", "--draft-devices says so"),
        (v6e_host, "--draft-devices cpu", {}, "cpu", "--draft-devices says so"),
        (no_chips, "--draft-devices auto", {"JAX_PLATFORMS": "cpu"}, "cpu", "the workers run on the CPU too"),
        (no_chips, "--draft-devices worker", {"JAX_PLATFORMS": "cpu"}, "worker", "--draft-devices says so"),
        (no_chips, "", {"JAX_PLATFORMS": "cuda,cpu"}, "worker", "platform is not the CPU"),
        (no_chips, "--platform example", {}, "worker", "platform is not the CPU"),
    ],
)
def test_the_choice_is_logged_and_only_a_worker_that_drafts_hears_of_it(
    host, flags, environ, choice, logged, tmp_path, caplog
):
    caplog.set_level("INFO")
    values = settled(flags, bus := host(tmp_path), environ)
    assert values["draft_devices"] == choice
    assert logged in caplog.text
    for worker in worker_specs(values, environ, bus):
        assert read_launch(worker).get("draft_devices") == ("worker" if choice == "worker" else None)


@pytest.mark.parametrize(
    ("host", "flags", "shards", "of_workers", "of_drafter"),
    [
        (v6e_host, "-tp 2 --workers 3", 1, ["0,1", "2,3", "4,5"], "6"),
        (v6e_host, "--draft-devices 4", 4, ["0"], "4,5,6,7"),
        (v7x_host, "-tp 2 --draft-devices 4", 4, ["0"], "2,3"),
    ],
)
def test_a_drafter_gets_neighbouring_chips_that_no_worker_has(
    host, flags, shards, of_workers, of_drafter, tmp_path
):
    values = settled(flags, bus := host(tmp_path))
    *workers, drafter = cell = [*worker_specs(values, {}, bus), drafter_spec(values, {}, bus)]
    assert [each.environment["TPU_VISIBLE_CHIPS"] for each in cell] == [*of_workers, of_drafter]
    assert len({each.environment["TPU_PROCESS_PORT"] for each in cell}) == len(workers) + 1
    assert "JAX_PLATFORMS" not in drafter.environment
    assert read_launch(drafter).items() >= {"platform": "tpu", "tensor_parallel_size": shards}.items()


def test_a_replica_that_spans_hosts_keeps_its_slices_variables(tmp_path):
    (worker,) = worker_specs(read(f"serve m -tp 8 {TWO_HOSTS}"), {}, v6e_host(tmp_path))
    assert not [name for name in worker.environment if "TPU" in name]


@pytest.mark.parametrize(
    ("host", "flags", "message"),
    [
        (no_chips, "--draft-devices 1", "this host has none to spare"),
        (v6e_host, f"-tp 16 {TWO_HOSTS} --draft-devices 1", "this host has none to spare"),
        (v6e_host, "-tp 8 --draft-devices 1", "the workers leave 0"),
        (v6e_host, "--workers 5 --draft-devices 4", "needs 4 of the TPU chips .* the workers leave 3"),
        (v6e_host, "--draft-devices 3", "but not 3"),
    ],
)
def test_devices_that_the_host_cannot_give_are_refused(host, flags, message, tmp_path):
    with pytest.raises(StartupError, match=message):
        settled(flags, host(tmp_path))


def test_ngram_lookup_gets_no_chip(tmp_path):
    values = settle_draft_devices(read("serve m --speculative ngram"), {}, bus := v6e_host(tmp_path))
    assert drafter_spec(values, {}, bus).environment["JAX_PLATFORMS"] == "cpu"
