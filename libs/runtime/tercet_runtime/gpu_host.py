"""Finds a host's NVIDIA GPUs and shares them among processes, without importing JAX or starting CUDA."""

import ctypes
import importlib.util
import itertools
import os
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING

from tercet_common.errors import StartupError

if TYPE_CHECKING:
    from tercet_runtime.nvidia_driver import Gpu

VISIBLE = "CUDA_VISIBLE_DEVICES"
OLDEST_CAPABILITY = (8, 0)  # Ampere, the first with bfloat16 products.
MEMORY_SHARE = "XLA_CLIENT_MEM_FRACTION"  # Of each GPU, which JAX takes as its pool.
USE_THE_CPU = "give --platform cpu to serve on the CPU"

_DEVICE_FILES = Path("/dev")
_PLUGINS = ("jax_cuda13_plugin", "jax_cuda12_plugin")


# By the entry of CUDA_VISIBLE_DEVICES that names each. None if only CUDA can tell which GPU an entry is.
type Gpus = dict[str, Gpu | None]


def usable_gpus(environ: Mapping[str, str] = os.environ) -> Gpus:
    """Return the GPUs that a process with this environment could open, in the order to take them."""
    if environ.get("JAX_PLATFORMS", "").partition(",")[0] not in ("", "cuda", "gpu"):
        return {}
    entries = _entries(environ[VISIBLE]) if VISIBLE in environ else None
    if entries == []:
        return {}
    from tercet_runtime.nvidia_driver import list_gpus  # The base install lacks pynvml.

    if not (gpus := list_gpus()):
        unlisted = _indices_without_nvml() if gpus is None else []
        return dict.fromkeys(entries if unlisted and entries else unlisted)
    if entries is None:  # A host may have a small card for its display.
        best = sorted(gpus, key=lambda gpu: (gpu.capability, gpu.total_bytes), reverse=True)
        return {gpu.uuid: gpu for gpu in [gpu for gpu in best if gpu.capability >= OLDEST_CAPABILITY] or best}
    found = [_find(entry, gpus) for entry in entries]
    if None in found or len(set(found)) < len(found):
        known = ", ".join(f"{gpu.card_index} ({gpu.uuid})" for gpu in gpus)
        raise StartupError(f"{VISIBLE}={environ[VISIBLE]!r} must list distinct GPUs out of {known}.")
    # CUDA counts the fastest card first, by a guess of its own.
    in_bus_order = environ.get("CUDA_DEVICE_ORDER") == "PCI_BUS_ID" or len({gpu.name for gpu in gpus}) == 1
    return {
        entry: gpu if in_bus_order or not entry.isdecimal() else None
        for entry, gpu in zip(entries, found, strict=True)
    }


def has_cuda_plugin() -> bool:
    return any(map(importlib.util.find_spec, _PLUGINS))


def check_capability(name: str, capability: tuple[int, int]) -> None:
    if capability < OLDEST_CAPABILITY:
        raise StartupError(
            f"The {name} has compute capability {capability[0]}.{capability[1]}, and Tercet's kernels need "
            f"8.0 (Ampere) or later. Name another GPU in {VISIBLE}, or {USE_THE_CPU}."
        )


class GpuShares:
    """Gives a host's first GPUs to its workers, and the next to a drafter."""

    def __init__(self, num_workers: int, devices_each: int, gpus: Gpus) -> None:
        """Refuses a host that cannot serve on its GPUs, where JAX would silently take the CPU."""
        self._gpus, self._num_workers, self._each = gpus, num_workers, devices_each
        self._num_taken = num_workers * devices_each
        self.num_free = len(gpus) - self._num_taken
        if self.num_free < 0:
            needs = "A worker needs" if num_workers == 1 else f"{num_workers} workers need"
            raise StartupError(
                f"{needs} {self._num_taken} GPUs, but this host has only {len(gpus)} to give: "
                f"{','.join(gpus)}. Lower the number of workers or the parallel sizes, or see {VISIBLE}."
            )
        for gpu in filter(None, list(gpus.values())[: self._num_taken]):
            check_capability(gpu.name, gpu.capability)
        present = {"JAX's CUDA plug-in": has_cuda_plugin(), "tokamax": importlib.util.find_spec("tokamax")}
        if missing := [name for name, is_present in present.items() if not is_present]:
            raise StartupError(
                f"This host has an NVIDIA GPU, but not {' or '.join(missing)}. "
                f"Install `tercet[gpu]`, or {USE_THE_CPU}."
            )

    def worker_environments(self) -> list[dict[str, str]]:
        return [self._environment(index * self._each, self._each) for index in range(self._num_workers)]

    def drafter_environment(self, num_devices: int) -> dict[str, str]:
        if num_devices > self.num_free:
            raise StartupError(
                f"--draft-devices {num_devices} needs that many of this host's {len(self._gpus)} GPUs, but "
                f"the workers leave {self.num_free}. --draft-devices worker shares theirs."
            )
        return self._environment(self._num_taken, num_devices)

    def _environment(self, first: int, count: int) -> dict[str, str]:
        own = list(self._gpus.items())[first : first + count]
        if count > 1 and any(gpu and gpu.uuid.startswith("MIG-") for _, gpu in own):
            raise StartupError(
                f"A replica of {count} devices needs whole GPUs, since MIG instances cannot exchange data. "
                "Give each instance a worker of its own with --workers."
            )
        return {VISIBLE: ",".join(entry for entry, _ in own)}


def _entries(visible: str) -> list[str]:
    """CUDA stops at the first entry that is no device, which is why "-1" and "none" hide them all."""
    entries = (each.strip() for each in visible.split(","))
    return list(itertools.takewhile(lambda each: each.isdecimal() or each[:4] in ("GPU-", "MIG-"), entries))


def _find(entry: str, gpus: list["Gpu"]) -> "Gpu | None":
    """An entry is a card's index, which stands for its first MIG instance if it has any, or starts a UUID."""
    if entry.isdecimal():
        return next((gpu for gpu in gpus if gpu.card_index == int(entry)), None)
    matches = [gpu for gpu in gpus if gpu.uuid.startswith(entry)]
    return matches[0] if len(matches) == 1 else None


def _indices_without_nvml() -> list[str]:
    """A container may be given CUDA's driver and the device files, and not the management library."""
    if count := len(list(_DEVICE_FILES.glob("nvidia[0-9]*"))):
        try:
            ctypes.CDLL("libcuda.so.1")
        except OSError:
            return []
    return [str(index) for index in range(count)]
