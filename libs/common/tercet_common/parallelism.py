"""How one replica is spread over devices."""

import math
from dataclasses import dataclass

MAX_DEVICES = 4096


@dataclass(frozen=True, kw_only=True)
class Parallelism:
    dp_ranks: int = 1  # Data-parallel ranks, each with sequences and a KV pool of its own.
    stages: int = 1  # Pipeline stages, each with consecutive layers.
    shards: int = 1  # Tensor shards, each with a part of every layer of its stage.
    by_expert: bool = False  # Expert parallelism: a device has a few whole experts, not a part of each.

    @property
    def num_devices(self) -> int:
        return self.dp_ranks * self.stages * self.shards

    def expert_ranks(self, num_experts: int) -> int:
        """How many data-parallel ranks share one copy of the experts: the most that get equal numbers."""
        return math.gcd(self.dp_ranks, num_experts // self.shards) if self.by_expert and num_experts else 1

    @property
    def flags(self) -> list[str]:
        """The flags that ask for this layout."""
        sizes = {"tensor": self.shards, "pipeline": self.stages, "data": self.dp_ranks}
        flags = [f"--{kind}-parallel-size {size}" for kind, size in sizes.items() if size > 1]
        return flags + ["--enable-expert-parallel"] * self.by_expert


ONE_DEVICE = Parallelism()


def tensor_parallel_sizes(num_heads: int, num_kv_heads: int) -> list[int]:
    """Returns the sizes that give each shard whole query heads, and whole KV heads or a copy of one."""
    return [
        size
        for size in range(1, num_heads + 1)
        if num_heads % size == 0 and max(size, num_kv_heads) % min(size, num_kv_heads) == 0
    ]
