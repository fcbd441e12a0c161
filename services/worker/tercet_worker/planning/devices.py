"""Devices that stand for a slice's: its compiler's own, or virtual ones where that is not installed."""

import importlib.util
import os
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import jax
from jax.experimental import topologies
from jax.experimental.pallas import tpu as pltpu

from tercet_common.parallelism import Parallelism
from tercet_common.settings import WorkerSettings
from tercet_kernels.gpu.cards import CARDS
from tercet_platform import Platform
from tercet_runtime.gpu_host import has_cuda_plugin
from tercet_runtime.gpu_ratings import RATINGS
from tercet_runtime.platforms import select_platform
from tercet_runtime.platforms.devices import open_devices
from tercet_runtime.platforms.selection import create_simulated
from tercet_runtime.tpu_host import set_libtpu_flags
from tercet_worker.planning import gpu_compiler
from tercet_worker.planning.slices import Chip, GpuKind, Slice


def has_tpu_compiler() -> bool:
    return importlib.util.find_spec("libtpu") is not None


def has_compiler(target: Slice) -> bool:
    return has_cuda_plugin() if target.is_gpu else has_tpu_compiler()


def memory_bytes(chip: Chip | GpuKind) -> int:
    """The memory of one device."""
    if isinstance(chip, GpuKind):
        return RATINGS[chip.name].memory_bytes
    return pltpu.get_tpu_info_for_chip(pltpu.ChipVersion(chip.version), 1).hbm_capacity_bytes


def open_slice(target: Slice, settings: WorkerSettings) -> tuple[Platform, list[jax.Device]]:
    """Return the platform on the first device, and all devices. They can only compile, not run."""
    jax.config.update("jax_platforms", "cpu")  # An accelerator that this host has may be another process's.
    flags: dict[str, Any] = {
        "dtype": settings.dtype,
        "kv_cache_dtype": settings.kv_cache_dtype,
        "quantization": settings.quantization,
        "quantization_rules": settings.quantization_rules,
    }
    if has_compiler(target):
        devices = _compile_only_devices(target)
        return select_platform(devices=devices[:1], **flags), devices
    devices = open_devices(Parallelism(shards=target.num_devices))
    return create_simulated(target.chip.name, devices[0], **flags), devices


def lowering_for(target: Slice) -> AbstractContextManager[Any]:
    """Return the context in which to lower the target's programs."""
    return gpu_compiler.mosaic_for(CARDS[target.chip.name]) if target.is_gpu else nullcontext()


def _compile_only_devices(target: Slice) -> list[jax.Device]:
    if isinstance(target.chip, GpuKind):
        return gpu_compiler.compile_only_devices(CARDS[target.chip.name], target.num_devices)
    set_libtpu_flags()
    os.environ.update(
        TPU_SKIP_MDS_QUERY="1",
        TPU_ACCELERATOR_TYPE=target.chip.accelerator_type,
        TPU_WORKER_HOSTNAMES="localhost",
    )
    return topologies.get_topology_desc(target.topology, "tpu").devices
