"""Picks the platform for this host."""

import importlib.util
import logging
import pkgutil
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import jax

from tercet_common.errors import StartupError
from tercet_common.parallelism import ONE_DEVICE, Parallelism
from tercet_platform import Platform
from tercet_platform.meshes import Meshes
from tercet_runtime import gpu_host, tpu_host
from tercet_runtime.gpu_ratings import RATINGS
from tercet_runtime.platforms.devices import open_devices
from tercet_runtime.platforms.discovery import BUILT_IN, find_plugin, platform_names
from tercet_runtime.platforms.flags import check_flags
from tercet_runtime.platforms.gpu_devices import open_gpus

if TYPE_CHECKING:
    from tercet_kernels.simulation.simulator import Simulator

logger = logging.getLogger(__name__)


def select_platform(
    name: str = "auto",
    *,
    parallelism: Parallelism = ONE_DEVICE,
    devices: Sequence[jax.Device] = (),
    memory_utilization: float | None = None,
    **flags: Any,
) -> Platform:
    """Open the devices and start the named platform on them. `flags` are the keywords of `check_flags`.

    `auto` is the platform of JAX's default device: a TPU or GPU if there is one, unless JAX_PLATFORMS
    differs. `devices` are for a process that has opened its own already. On a GPU, JAX takes
    `memory_utilization` of the memory at once.
    """
    if name in ("auto", *BUILT_IN):
        devices = devices or _open_built_in(name, parallelism, memory_utilization)
        platform = create_platform(_built_in_for(devices[0]), devices[0], parallelism=parallelism, **flags)
    else:
        plugin = find_plugin(name)
        # The flags are checked before any device is opened.
        setup = check_flags(plugin.platform_class, f"platform {name!r}", parallelism=parallelism, **flags)
        devices = devices or open_devices(parallelism, plugin.platform_class.jax_backend)
        platform = plugin.start(setup(device=devices[0]))
    platform.use_meshes(Meshes(devices, parallelism))
    return platform


def simulate_platform(
    chip: str, *, parallelism: Parallelism = ONE_DEVICE, **flags: Any
) -> tuple[Platform, "Simulator"]:
    """Start the platform of a `v6e`, an `h100` or the like on CPU devices. Return it and its simulator."""
    devices = open_devices(parallelism, "cpu")
    platform: Any = create_simulated(chip, devices[0], parallelism=parallelism, **flags)
    platform.use_meshes(Meshes(devices, parallelism))
    return platform, platform.simulator


def create_simulated(chip: str, device: jax.Device, **flags: Any) -> Platform:
    if chip in RATINGS:
        from tercet_kernels.gpu.cards import CARDS
        from tercet_runtime.platforms.cuda import CudaPlatform

        return create_platform(CudaPlatform, device, CARDS[chip], **flags)
    from tercet_runtime.platforms.tpu import CHIPS, TpuPlatform

    return create_platform(TpuPlatform, device, CHIPS[chip], **flags)


def create_platform(kind: type[Platform], device: jax.Device, *arguments: Any, **flags: Any) -> Platform:
    """Start one of Tercet's own platforms on one device. `arguments` follow the setup in its constructor."""
    return kind(check_flags(kind, kind.name.upper(), **flags)(device=device), *arguments)


def _open_built_in(name: str, parallelism: Parallelism, utilization: float | None) -> list[jax.Device]:
    """Look at the host first, since JAX takes the CPU whenever it cannot open an accelerator."""
    if name in ("auto", "tpu") and tpu_host.usable_chips():
        require_tpu_extra()
    elif name in ("auto", "gpu") and (gpus := gpu_host.usable_gpus()):
        return open_gpus(parallelism, gpus, utilization)
    elif name == "auto" and gpu_host.has_cuda_plugin() and not jax.config.jax_platforms:
        name = "cpu"  # With no GPU, the plug-in would log a traceback.
    return open_devices(parallelism, None if name == "auto" else name)


def _built_in_for(device: jax.Device) -> type[Platform]:
    if device.platform not in BUILT_IN:
        raise StartupError(
            f"Tercet has no platform of its own for JAX's {device.platform!r} devices. "
            f"Give --platform one of: {', '.join(platform_names())}."
        )
    if device.platform == "gpu":
        if "cuda" in device.client.platform_version:
            return pkgutil.resolve_name("tercet_runtime.platforms.cuda:CudaPlatform")
        logger.warning("Tercet has no kernels for the %s, and runs all in plain JAX.", device.device_kind)
    return pkgutil.resolve_name(BUILT_IN[device.platform])


def require_tpu_extra(packages: Sequence[str] = ("libtpu", "tokamax")) -> None:
    """Refuse a TPU host without these packages, where JAX would silently serve on the CPU."""
    if missing := [name for name in packages if not importlib.util.find_spec(name)]:
        raise StartupError(
            f"This host has TPU chips, but not {' or '.join(missing)}. "
            "Install `tercet[tpu]`, or set JAX_PLATFORMS=cpu to serve on the CPU."
        )
