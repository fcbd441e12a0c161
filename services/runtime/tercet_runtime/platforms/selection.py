"""Picks the platform for this host."""

import importlib.util
from collections.abc import Sequence

import jax

from tercet_runtime import tpu_host
from tercet_runtime.platforms.base import Platform
from tercet_runtime.platforms.devices import open_devices
from tercet_serving.errors import StartupError
from tercet_serving.parallelism import ONE_DEVICE, Parallelism


def select_platform(
    *, dtype: str = "auto", kv_cache_dtype: str = "auto", parallelism: Parallelism = ONE_DEVICE
) -> Platform:
    """The platform of JAX's default device: a TPU or GPU if there is one, unless JAX_PLATFORMS differs."""
    if tpu_host.usable_chips():
        require_tpu_extra()
    devices = open_devices(parallelism)
    platform = _platform_of(devices[0], dtype, kv_cache_dtype)
    return platform.across(devices, parallelism)


def _platform_of(device: jax.Device, dtype: str, kv_cache_dtype: str) -> Platform:
    # Each platform imports kernels that another's host may not have.
    match device.platform:
        case "cpu":
            from tercet_runtime.platforms.cpu import CpuPlatform

            return CpuPlatform(dtype=dtype, kv_cache_dtype=kv_cache_dtype)
        case "tpu":
            from tercet_runtime.platforms.tpu import TpuPlatform

            return TpuPlatform(device, dtype=dtype, kv_cache_dtype=kv_cache_dtype)
        case "gpu":
            from tercet_runtime.platforms.gpu import GpuPlatform

            return GpuPlatform(device, dtype=dtype, kv_cache_dtype=kv_cache_dtype)
    raise StartupError(f"Tercet has no platform for JAX's {device.platform!r} devices.")


def require_tpu_extra(packages: Sequence[str] = ("libtpu", "tokamax")) -> None:
    """Without them, JAX would leave the chips idle and serve on the CPU."""
    if missing := [name for name in packages if not importlib.util.find_spec(name)]:
        raise StartupError(
            f"This host has TPU chips, but not {' or '.join(missing)}. "
            "Install `tercet[tpu]`, or set JAX_PLATFORMS=cpu to serve on the CPU."
        )
