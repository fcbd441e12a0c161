"""Devices that stand for a slice's: the TPU compiler's own, or virtual ones where it is not installed."""

import importlib.util
import os

import jax
from jax.experimental import topologies
from jax.experimental.pallas import tpu as pltpu

from tercet_common.parallelism import Parallelism
from tercet_common.settings import WorkerSettings
from tercet_platform import Platform
from tercet_runtime.platforms import create_platform
from tercet_runtime.platforms.devices import open_devices
from tercet_runtime.platforms.tpu import TpuPlatform
from tercet_runtime.tpu_host import set_libtpu_flags
from tercet_worker.planning.slices import Chip, Slice


def has_tpu_compiler() -> bool:
    return importlib.util.find_spec("libtpu") is not None


def memory_bytes(chip: Chip) -> int:
    """The memory of one device."""
    return pltpu.get_tpu_info_for_chip(pltpu.ChipVersion(chip.version), 1).hbm_capacity_bytes


def open_slice(target: Slice, settings: WorkerSettings) -> tuple[Platform, list[jax.Device]]:
    """Return the platform on the first device, and all devices. They can only compile, not run."""
    jax.config.update("jax_platforms", "cpu")  # A TPU that this host has may be another process's.
    simulated_chip = None
    if has_tpu_compiler():
        set_libtpu_flags()
        os.environ.update(
            TPU_SKIP_MDS_QUERY="1",
            TPU_ACCELERATOR_TYPE=target.chip.accelerator_type,
            TPU_WORKER_HOSTNAMES="localhost",
        )
        devices = topologies.get_topology_desc(target.topology, "tpu").devices
    else:
        devices = open_devices(Parallelism(shards=target.num_devices))
        simulated_chip = pltpu.ChipVersion(target.chip.version)
    platform = create_platform(
        TpuPlatform,
        devices[0],
        simulated_chip,
        dtype=settings.dtype,
        kv_cache_dtype=settings.kv_cache_dtype,
        quantization=settings.quantization,
        quantization_rules=settings.quantization_rules,
    )
    return platform, devices
