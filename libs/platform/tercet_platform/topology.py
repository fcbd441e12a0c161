"""Gives each of a replica's devices its place in the meshes, so that their axes follow a TPU's links."""

import logging
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from jax.experimental import mesh_utils

from tercet_common.errors import StartupError
from tercet_common.parallelism import Parallelism

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class _PackedDevice:
    """What `create_device_mesh` reads of a device, with the gaps that other stages leave closed up."""

    index: int  # Among its stage's devices.
    device_kind: str
    coords: tuple[int, ...]
    core_on_chip: int
    platform: str = "tpu"


def arrange_devices(devices: Sequence[jax.Device], parallelism: Parallelism) -> np.ndarray[Any, Any]:
    """Return the devices as an array [stages, data-parallel ranks, tensor shards].

    Every stage spans all hosts, so that all hosts run the same programs. A place in the mesh is on the same
    host in every stage, so activations never leave their host between stages.
    """
    shape = parallelism.dp_ranks, parallelism.shards
    if devices[0].platform != "tpu":  # Only a TPU's devices say how they are linked.
        return _split_into_stages(devices, parallelism.stages).reshape(-1, *shape)
    by_stage = _split_into_stages(sorted(devices, key=_location), parallelism.stages)
    return by_stage[:, _order_along_links(by_stage[0], shape)]


def _split_into_stages(devices: Sequence[jax.Device], num_stages: int) -> np.ndarray[Any, Any]:
    """Give each stage an equal run of every host's devices: [stages, devices]."""
    hosts = sorted({device.process_index for device in devices})
    by_host = [[device for device in devices if device.process_index == host] for host in hosts]
    if len(set(map(len, by_host))) > 1 or len(by_host[0]) % num_stages:
        raise StartupError(
            f"The hosts have {', '.join(str(len(own)) for own in by_host)} of the replica's devices. "
            "Each must have the same number, and a multiple of --pipeline-parallel-size."
        )
    return np.array(by_host).reshape(len(hosts), num_stages, -1).swapaxes(0, 1).reshape(num_stages, -1)


def _order_along_links(devices: Sequence[jax.Device], shape: tuple[int, int]) -> np.ndarray[Any, Any]:
    """Return the index of the device for each place. The last axis, with most traffic, gets the best links.

    `create_device_mesh` takes only a box of chips with no holes, in the order of `_location`. A stage that
    has a part of each host is such a box once each coordinate is replaced by its rank.
    """
    axes = np.array([_location(device) for device in devices]).T
    ranks = np.array([np.unique(axis, return_inverse=True)[1] for axis in axes]).T
    if not len(devices) == len(np.unique(ranks, axis=0)) == math.prod(ranks.max(0) + 1):
        logger.warning("A stage's %d devices do not form a box, so its mesh ignores the links", len(devices))
        return np.arange(len(devices)).reshape(shape)
    packed = [
        _PackedDevice(index, devices[index].device_kind, (x, y, z), core)
        for index, (z, y, x, core) in sorted(enumerate(ranks.tolist()), key=lambda pair: pair[1])
    ]
    mesh = mesh_utils.create_device_mesh(shape, packed, allow_split_physical_axes=True)
    return np.array([[device.index for device in row] for row in mesh])


def _location(device: jax.Device) -> tuple[int, ...]:
    """A TPU device's (z, y, x, core)."""
    return *reversed(device.coords), device.core_on_chip
