"""The flags of the KV tiers, and vLLM's ways to ask for them."""

import json

import pytest

from tercet_cli.cell.child_commands import worker_specs
from tercet_cli.cell.host_tiers import check_host_tiers
from tercet_common.errors import StartupError
from tercet_runtime import memory_limits
from tests.cli.test_flags import problems, read, read_launch

DISK = {"type": "fs", "root_dir": "/kv"}


def connector(**extra):
    config = {"kv_connector": "OffloadingConnector", "kv_role": "kv_both", "kv_connector_extra_config": extra}
    return f"--kv-transfer-config {json.dumps(config, separators=(',', ':'))}"


@pytest.mark.parametrize(
    ("given", "plain"),
    [
        (connector(cpu_bytes_to_use=3 << 29), "--kv-offloading-size 1.5"),
        (f"{connector(cpu_bytes_to_use=1)} --kv-offloading-size 2", "--kv-offloading-size 2"),
        (connector(spec_name="FSOffloadingSpec", root_dir="/kv"), "--kv-offloading-dir /kv"),
        (
            connector(spec_name="TieringOffloadingSpec", cpu_bytes_to_use=2**30, secondary_tiers=[DISK]),
            "--kv-offloading-size 1 --kv-offloading-dir /kv",
        ),
        ("--kv-offloading-size 4 --kv-offloading-backend native --swap-space 0", "--kv-offloading-size 4"),
    ],
)
def test_vllms_offloading_reaches_the_worker_as_the_plain_flags(given, plain, caplog):
    (launch,) = worker_specs(read(f"serve m {given}"), {"JAX_PLATFORMS": "cpu"})
    assert read(f"worker m {given}") == read(f"worker m {plain}")
    assert read(f"worker m {plain}").items() <= read_launch(launch).items()
    assert not caplog.records


def test_what_only_tunes_vllms_offloading_is_logged(caplog):
    tuned = connector(cpu_bytes_to_use=2**30, eviction_policy="arc")
    values = read(f"serve m {tuned} --kv-offloading-backend lmcache --swap-space 4")
    assert values == {"model": "m", "kv_offloading_size": 1}
    assert {line.split()[0] for line in caplog.messages} == {
        *("eviction_policy", "--kv-offloading-backend", "--swap-space")
    }
    assert "kv_offloading_size" not in read("scheduler m --worker-addresses a:1 --kv-offloading-size 4")


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--kv-offloading-size -1", "must be a number of GiB"),
        ("--kv-offloading-size nan", "must be a number of GiB"),
        ("--kv-offloading-disk-size 4", "applies only with --kv-offloading-dir"),
        ("--kv-offloading-dir kv --kv-staging-tokens 0", "--kv-staging-tokens cannot be 0"),
        ("--kv-offloading-size 1 --no-enable-prefix-caching", "need the prefix cache"),
        (connector(), "needs cpu_bytes_to_use or a root_dir"),
        (connector(cpu_bytes_to_use=[]), "cpu_bytes_to_use must be a number of bytes"),
        (connector(cpu_bytes_to_use=1, secondary_tiers=[{"type": "obj"}]), 'with the type "fs"'),
        (connector(cpu_bytes_to_use=1, spec_module_path="mine"), "no code is loaded by name"),
        (connector(secondary_tiers=[DISK | {"access_mode": "read"}]), "has an access_mode"),
        (f"{connector(root_dir='/a')} --kv-offloading-dir /b", 'makes it "/a"'),
    ],
)
def test_tiers_that_cannot_be_honoured_are_refused(flags, cause):
    (problem,) = problems(f"serve m {flags}")
    assert cause in problem


def test_serve_refuses_host_tiers_that_fit_only_one_at_a_time(monkeypatch):
    monkeypatch.setattr(memory_limits, "total_and_free_bytes", lambda: (16 << 30, 10 << 30))
    values = read("serve m --kv-offloading-size 2 -dp 2")
    check_host_tiers(values, 2)
    with pytest.raises(StartupError, match=r"3 workers need 12.0 GiB of memory, but only 10.0 GiB"):
        check_host_tiers(values, 3)
