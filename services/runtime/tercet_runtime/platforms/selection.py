"""Picks the platform for this host."""

import importlib.util
from collections.abc import Sequence

import jax

from tercet_runtime import tpu_host
from tercet_runtime.platforms.base import Platform
from tercet_runtime.platforms.devices import open_devices
from tercet_runtime.platforms.discovery import BUILT_IN, find_plugin, platform_names
from tercet_runtime.platforms.plugged import open_plugin
from tercet_serving.errors import StartupError
from tercet_serving.parallelism import ONE_DEVICE, Parallelism


def select_platform(
    name: str = "auto",
    *,
    dtype: str = "auto",
    kv_cache_dtype: str = "auto",
    quantization: str | None = None,
    parallelism: Parallelism = ONE_DEVICE,
) -> Platform:
    """`auto` is that of JAX's default device: a TPU or GPU if there is one, unless JAX_PLATFORMS differs."""
    if name not in ("auto", *BUILT_IN):
        return open_plugin(
            find_plugin(name),
            dtype=dtype,
            kv_cache_dtype=kv_cache_dtype,
            quantization=quantization,
            parallelism=parallelism,
        )
    if quantization:
        raise StartupError(
            f"--quantization {quantization!r} is not supported on the CPU, TPU or GPU, "
            "which serve weights in 16 or 32 bits. Leave the flag out."
        )
    if name in ("auto", "tpu") and tpu_host.usable_chips():
        require_tpu_extra()
    devices = open_devices(parallelism, None if name == "auto" else name)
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
    raise StartupError(
        f"Tercet has no platform of its own for JAX's {device.platform!r} devices. "
        f"Give --platform one of: {', '.join(platform_names())}."
    )


def require_tpu_extra(packages: Sequence[str] = ("libtpu", "tokamax")) -> None:
    """Without them, JAX would leave the chips idle and serve on the CPU."""
    if missing := [name for name in packages if not importlib.util.find_spec(name)]:
        raise StartupError(
            f"This host has TPU chips, but not {' or '.join(missing)}. "
            "Install `tercet[tpu]`, or set JAX_PLATFORMS=cpu to serve on the CPU."
        )
