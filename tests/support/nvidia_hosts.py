"""Made-up hosts with NVIDIA GPUs: a stand-in for the driver's library, under the real pynvml."""

from dataclasses import dataclass

import pynvml

from tercet_runtime import gpu_host

GIB = 1 << 30


@dataclass(frozen=True)
class Card:
    uuid: str
    name: str = "NVIDIA H100 80GB HBM3"
    capability: tuple[int, int] = (9, 0)
    total: int = 80 * GIB
    used: int = 0
    instances: tuple["Card", ...] | None = None  # With MIG enabled.


def h100s(count):
    return [Card(f"GPU-{index}a") for index in range(count)]


class Library:
    """libnvidia-ml. Each function writes its results through pointers, and returns a status."""

    def __init__(self, cards, status):
        self._cards, self._status, self._handles = cards, status, []

    def nvmlInitWithFlags(self, flags):
        return self._status

    def nvmlShutdown(self):
        return 0

    def nvmlSystemGetDriverVersion(self, text, size):
        return _store(text, b"550.54")

    def nvmlDeviceGetCount_v2(self, count):
        return _store(count, len(self._cards))

    def nvmlDeviceGetHandleByIndex_v2(self, index, handle):
        return self._open(self._cards[index.value], handle)

    def nvmlDeviceGetMigMode(self, handle, current, pending):
        return pynvml.NVML_ERROR_NOT_SUPPORTED if self._of(handle).instances is None else _store(current, 1)

    def nvmlDeviceGetMaxMigDeviceCount(self, handle, count):
        return _store(count, 7)

    def nvmlDeviceGetMigDeviceHandleByIndex(self, handle, index, instance):
        found = self._of(handle).instances[index.value :]
        return self._open(found[0], instance) if found else pynvml.NVML_ERROR_NOT_FOUND

    def nvmlDeviceGetName(self, handle, text, size):
        return _store(text, self._of(handle).name.encode())

    def nvmlDeviceGetUUID(self, handle, text, size):
        return _store(text, self._of(handle).uuid.encode())

    def nvmlDeviceGetCudaComputeCapability(self, handle, major, minor):
        major._obj.value, minor._obj.value = self._of(handle).capability
        return 0

    def nvmlDeviceGetMemoryInfo(self, handle, memory):
        card = self._of(handle)
        memory._obj.total, memory._obj.free = card.total, card.total - card.used
        return 0

    def _open(self, card, handle):
        handle._obj.contents = pynvml.struct_c_nvmlDevice_t()
        self._handles.append((handle._obj, card))
        return 0

    def _of(self, handle):
        return next(card for known, card in self._handles if known is handle)


def _store(target, value):
    getattr(target, "_obj", target).value = value
    return 0


def install(monkeypatch, cards, *, status=0, has_plugin=True):
    monkeypatch.setattr(pynvml, "nvmlLib", Library(cards, status))
    monkeypatch.setattr(pynvml, "_nvmlGetFunctionPointer_cache", {})
    monkeypatch.setattr(gpu_host, "has_cuda_plugin", lambda: has_plugin)
