"""Asks NVIDIA's driver about the host's GPUs through NVML, which takes none of their memory."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import pynvml

from tercet_common.errors import StartupError


class Gpu(NamedTuple):
    """A card, or a MIG instance of one."""

    uuid: str
    card_index: int  # In the order of the PCI bus.
    name: str
    capability: tuple[int, int]
    total_bytes: int  # 0 if it shares the host's memory.
    free_bytes: int


def list_gpus() -> list[Gpu] | None:
    """Return None if the driver cannot be asked."""
    with _nvml() as is_running:
        if not is_running:
            return None
        return [gpu for index in range(pynvml.nvmlDeviceGetCount()) for gpu in _gpus_of_card(index)]


def driver_version() -> str | None:
    with _nvml() as is_running:
        return pynvml.nvmlSystemGetDriverVersion() if is_running else None


@contextmanager
def _nvml() -> Iterator[bool]:
    """Start the driver's management library. Yield False if the host has no such library or no driver."""
    try:
        try:
            pynvml.nvmlInit()
        except pynvml.NVMLError as error:
            if error.value not in (pynvml.NVML_ERROR_LIBRARY_NOT_FOUND, pynvml.NVML_ERROR_DRIVER_NOT_LOADED):
                raise
            yield False
        else:
            try:
                yield True
            finally:
                pynvml.nvmlShutdown()
    except pynvml.NVMLError as error:
        raise StartupError(
            f"NVIDIA's driver cannot list this host's GPUs: {error}. "
            "Repair it until `nvidia-smi` works, or give --platform cpu to serve on the CPU."
        ) from error


def _gpus_of_card(index: int) -> Iterator[Gpu]:
    if not (card := _unless(pynvml.NVML_ERROR_NO_PERMISSION, pynvml.nvmlDeviceGetHandleByIndex, index)):
        return
    handles, mig_modes = [card], _unless(pynvml.NVML_ERROR_NOT_SUPPORTED, pynvml.nvmlDeviceGetMigMode, card)
    if mig_modes and mig_modes[0] == pynvml.NVML_DEVICE_MIG_ENABLE:
        handles = [
            _unless(pynvml.NVML_ERROR_NOT_FOUND, pynvml.nvmlDeviceGetMigDeviceHandleByIndex, card, place)
            for place in range(pynvml.nvmlDeviceGetMaxMigDeviceCount(card))
        ]
    name, capability = pynvml.nvmlDeviceGetName(card), pynvml.nvmlDeviceGetCudaComputeCapability(card)
    for handle in filter(None, handles):
        memory = _unless(pynvml.NVML_ERROR_NOT_SUPPORTED, pynvml.nvmlDeviceGetMemoryInfo, handle)
        sizes = (memory.total, memory.free) if memory else (0, 0)
        yield Gpu(pynvml.nvmlDeviceGetUUID(handle), index, name, capability, *sizes)


def _unless(code: int, query: Callable[..., Any], *arguments: Any) -> Any:
    """Return a query's answer, or None if it fails with this code."""
    try:
        return query(*arguments)
    except pynvml.NVMLError as error:
        if error.value != code:
            raise
        return None
