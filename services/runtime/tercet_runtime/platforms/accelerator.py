"""What TPUs and GPUs share: memory of their own, and padding that costs as much as real rows."""

from typing import Any

import jax
import numpy as np

from tercet_runtime.platforms.base import Platform, geometric_buckets
from tercet_runtime.platforms.host_memory import Memory, host_memory

# The rest holds activations and compiled programs.
_DEFAULT_UTILIZATION = 0.9
_SMALLEST_BUCKET = 16


class AcceleratorPlatform(Platform):
    staging_share = 1 / 8

    @property
    def description(self) -> str:
        return f"{self.name} ({self._device.device_kind})"

    def weight_dtype(self, checkpoint_dtype: np.dtype[Any]) -> np.dtype[Any]:
        return self.dtype

    def token_buckets(self, max_num_batched_tokens: int) -> tuple[int, ...]:
        largest = max_num_batched_tokens + -max_num_batched_tokens % _SMALLEST_BUCKET
        return geometric_buckets(_SMALLEST_BUCKET, 2, largest)

    def free_memory_bytes(self) -> int:
        return self._memory().free_bytes

    def kv_memory_bytes(self, utilization: float | None, weight_bytes: int = 0) -> int:
        total, free = self._memory()
        share = _DEFAULT_UTILIZATION if utilization is None else utilization
        return max(0, int(total * share) - (total - free))

    def _memory(self) -> Memory:
        stats = self._device.memory_stats()
        if stats is None:  # The CPU is standing in for the accelerator.
            return host_memory()
        return Memory(stats["bytes_limit"], stats["bytes_limit"] - stats["bytes_in_use"])

    @property
    def _device(self) -> jax.Device:
        return self.mesh.devices.item()
