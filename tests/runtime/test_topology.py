"""Where a replica's devices go in its meshes, on fake devices with the coordinates of real slices."""

import itertools
import math
import random
from dataclasses import dataclass

import jax
import numpy as np
import pytest
from jax.experimental import mesh_utils

from tercet_common.errors import StartupError
from tercet_common.parallelism import Parallelism
from tercet_platform.topology import arrange_devices
from tercet_worker.planning.slices import CHIPS, find_slice, slices_of

KINDS = {"v5e": "TPU v5 lite", "v6e": "TPU v6 lite", "v7x": "TPU7x"}


@dataclass(frozen=True)
class FakeDevice:
    coords: tuple
    core_on_chip: int
    process_index: int
    device_kind: str
    platform: str = "tpu"


def devices_of(name):
    """In the order of `jax.devices()`: by host, then by z, y, x and core. A host has 2x2 chips, or all."""
    target = find_slice(name)
    width, height, depth = [*map(int, target.topology.partition(":")[2].split("x")), 1][:3]
    cores = 2 if target.chip.name == "v7x" else 1
    devices = [
        FakeDevice(
            (x, y, z),
            core,
            ((z * height + y) // 2 * width + x) // 2 if target.num_hosts > 1 else 0,
            KINDS[target.chip.name],
        )
        for z, y, x, core in itertools.product(*map(range, (depth, height, width, cores)))
    ]
    return sorted(devices, key=lambda device: device.process_index)[: target.num_devices]


def hops(first, second):
    return sum(abs(a - b) for a, b in zip(first.coords, second.coords, strict=True))


def layouts_of(target):
    powers = [2**power for power in range(9)]
    return [
        Parallelism(stages=stages, shards=shards, dp_ranks=target.num_devices // stages // shards)
        for stages, shards in itertools.product(powers, powers)
        if stages <= target.num_devices // target.num_hosts and stages * shards <= target.num_devices
    ]


@pytest.mark.parametrize("chip", CHIPS, ids=lambda chip: chip.name)
def test_every_layout_uses_each_device_once_and_keeps_a_place_on_one_host(chip, caplog):
    for target in slices_of(chip):
        devices = devices_of(target.name)
        for layout in layouts_of(target):
            grid = arrange_devices(devices, layout)
            assert grid.shape == (layout.stages, layout.dp_ranks, layout.shards)
            assert set(grid.flat) == set(devices)
            hosts = np.vectorize(lambda device: device.process_index)(grid)
            assert (hosts == hosts[0]).all()
            assert len(set(hosts[0].flat)) == target.num_hosts
            if layout.stages == 1:
                expected = mesh_utils.create_device_mesh(
                    grid.shape[1:], devices, allow_split_physical_axes=True
                )
                assert grid[0].tolist() == expected.tolist()
    assert not caplog.records


@pytest.mark.parametrize(
    ("name", "layout"),
    [
        ("v6e-4", Parallelism(shards=4)),
        ("v5e-16", Parallelism(shards=16)),
        ("v6e-8", Parallelism(stages=2, shards=4)),
        ("v7x-8", Parallelism(shards=8)),
        ("v7x-32", Parallelism(dp_ranks=4, shards=8)),
        ("v7x-16", Parallelism(stages=2, shards=8)),
    ],
    ids=str,
)
def test_tensor_shards_form_a_ring_of_neighbours_whatever_the_order_of_the_devices(name, layout):
    def longest_hop(grid):
        rings = grid.reshape(-1, layout.shards)
        return max(hops(*pair) for ring in rings for pair in zip(ring, np.roll(ring, 1), strict=True))

    devices = devices_of(name)
    assert longest_hop(np.array(devices)) > 1
    random.Random(0).shuffle(devices)
    assert longest_hop(arrange_devices(devices, layout)) == 1


@pytest.mark.parametrize("name", ["v7x-8", "v7x-32", "v7x-64", "v7x-128"])
def test_two_shards_share_a_v7x_chip(name):
    devices = devices_of(name)
    (grid,) = arrange_devices(devices, Parallelism(dp_ranks=len(devices) // 2, shards=2))
    assert {hops(*pair) for pair in grid} == {0}


def test_shards_fill_a_box_of_chips_that_spans_hosts():
    (grid,) = arrange_devices(devices_of("v6e-64"), Parallelism(dp_ranks=8, shards=8))
    for shards in grid:
        assert math.prod(np.ptp([device.coords for device in shards], axis=0) + 1) == 8


def test_chips_that_form_no_box_keep_their_order_with_a_warning(caplog):
    devices = devices_of("v6e-8")[:3]
    assert list(arrange_devices(devices, Parallelism(dp_ranks=3)).flat) == devices
    assert "do not form a box" in caplog.text


def test_other_devices_keep_their_order():
    devices = jax.devices()[::-1]
    assert list(arrange_devices(devices, Parallelism(stages=2, dp_ranks=2, shards=2)).flat) == devices


def test_more_stages_than_a_host_has_devices_are_refused():
    with pytest.raises(StartupError, match="a multiple of --pipeline-parallel-size"):
        arrange_devices(devices_of("v6e-16"), Parallelism(stages=8, shards=2))
