"""Opens a replica's GPUs, and has JAX take --gpu-memory-utilization of each as its pool."""

import os
from collections.abc import MutableMapping

import jax
from jax._src import distributed, xla_bridge
from jax._src.lib import cuda_versions

from tercet_common.errors import StartupError
from tercet_common.parallelism import Parallelism
from tercet_platform.interface import DEFAULT_UTILIZATION
from tercet_runtime import gpu_host, nvidia_driver
from tercet_runtime.platforms.devices import open_devices

_FRACTION_VARIABLES = (gpu_host.MEMORY_SHARE, "XLA_PYTHON_CLIENT_MEM_FRACTION")  # The second is older.
_OLDEST_DRIVER = 580  # For CUDA 13.
# JAX's plug-in warns that these versions of cuBLAS can silently corrupt results on cards with tensor memory.
_FAULTY_CUBLAS = range(12_08_00, 13_02_00)
_WITH_TENSOR_MEMORY = ("10.", "11.")  # Compute capabilities, such as a B200's.


def open_gpus(parallelism: Parallelism, gpus: gpu_host.Gpus, utilization: float | None) -> list[jax.Device]:
    """Open the first of this host's `gpus`. JAX would otherwise take memory on every one."""
    if not xla_bridge.backends_are_initialized():
        on_host = parallelism.num_devices // distributed.global_state.num_processes
        claim_gpus(gpus, on_host, utilization, os.environ)
    try:
        devices = open_devices(parallelism, "cuda")
    except StartupError as error:
        if not isinstance(error.__cause__, RuntimeError):
            raise
        raise StartupError(
            f"This host has an NVIDIA GPU, but JAX's CUDA plug-in did not start: {error.__cause__} "
            f"Any cause is logged above. The plug-in needs NVIDIA's driver {_OLDEST_DRIVER} or later, and "
            f"this host's is {nvidia_driver.driver_version() or 'not known'}; LD_LIBRARY_PATH must not name "
            f"another CUDA. Or {gpu_host.USE_THE_CPU}."
        ) from error
    if len(kinds := sorted({device.device_kind for device in devices})) > 1:
        raise StartupError(
            f"A replica's GPUs must be alike, but these are {' and '.join(kinds)}. See {gpu_host.VISIBLE}."
        )
    _check_cublas(devices[0])
    return devices


def _check_cublas(device: jax.Device) -> None:
    if not cuda_versions or not device.compute_capability.startswith(_WITH_TENSOR_MEMORY):
        return
    if (version := cuda_versions.cublas_get_version()) in _FAULTY_CUBLAS:
        raise StartupError(
            f"cuBLAS {version // 10000}.{version // 100 % 100} can silently corrupt results on the "
            f"{device.device_kind}. Run `pip install --no-deps 'nvidia-cublas>=13.2'`. torch asks for an "
            "older one, but is given no GPU."
        )


def claim_gpus(
    gpus: gpu_host.Gpus, count: int, utilization: float | None, environ: MutableMapping[str, str]
) -> None:
    """Set the variables that CUDA and JAX read as they start."""
    (own,) = gpu_host.GpuShares(1, count, gpus).worker_environments()
    share = _set_memory_share(utilization, environ)
    if environ.get("JAX_CUDA_VISIBLE_DEVICES") or environ.get("JAX_LOCAL_DEVICE_IDS"):
        return  # They choose among the visible GPUs by number.
    environ.update(own)
    if environ.get("XLA_PYTHON_CLIENT_PREALLOCATE") in ("false", "False", "0"):
        return
    # JAX would settle for a smaller pool, report the size that it asked for, and run out during a step.
    for gpu in filter(None, list(gpus.values())[:count]):
        if gpu.free_bytes < share * gpu.total_bytes:
            raise StartupError(
                f"GPU {gpu.card_index} ({gpu.name}) has {gpu.free_bytes / 2**30:.1f} of "
                f"{gpu.total_bytes / 2**30:.1f} GiB free, which is less than a share of {share:g}. Lower "
                f"--gpu-memory-utilization or {_FRACTION_VARIABLES[0]}, stop what else uses the GPU, "
                f"or name another in {gpu_host.VISIBLE}."
            )


def _set_memory_share(utilization: float | None, environ: MutableMapping[str, str]) -> float:
    """One of JAX's own variables stands for the flag if that is not given, and must otherwise agree."""
    if environ.get("XLA_PYTHON_CLIENT_ALLOCATOR", "").lower() == "platform":
        raise StartupError(
            "XLA_PYTHON_CLIENT_ALLOCATOR=platform keeps no pool, so the KV cache cannot be sized. Unset it."
        )
    share, source = utilization, "--gpu-memory-utilization"
    for name in filter(environ.get, _FRACTION_VARIABLES):
        try:
            value = float(environ[name])
        except ValueError:
            value = 0
        if not 0 < value <= 1:
            raise StartupError(f"{name}={environ[name]!r} must be a number above 0 and at most 1.")
        if share not in (None, value):
            raise StartupError(f"{name} is {value:g}, but {source} is {share:g}. Give only one of them.")
        share, source = value, name
    share = share or DEFAULT_UTILIZATION
    environ.pop(_FRACTION_VARIABLES[1], None)  # JAX refuses both at once.
    environ[_FRACTION_VARIABLES[0]] = repr(share)
    return share
