"""What the kernels need to know of a GPU to choose their tiles and grids."""

from dataclasses import dataclass
from typing import Any

from jax.sharding import AbstractDevice


@dataclass(frozen=True)
class Card:
    name: str
    device_kind: str  # As JAX reports it.
    compute_capability: int  # 90 for 9.0.
    multiprocessors: int
    shared_memory_bytes: int  # The most that one program of a kernel may have.

    @property
    def abstract_device(self) -> AbstractDevice:
        """What stands for the card in an `AbstractMesh`, so that kernels are lowered without one."""
        return AbstractDevice(device_kind=self.device_kind, num_cores=self.multiprocessors, platform="gpu")


CARDS = {
    card.name: card
    for card in (
        Card("h100", "NVIDIA H100 80GB HBM3", 90, 132, 227 * 1024),
        Card("h200", "NVIDIA H200", 90, 132, 227 * 1024),
        Card("a100", "NVIDIA A100-SXM4-80GB", 80, 108, 163 * 1024),
        Card("l4", "NVIDIA L4", 89, 58, 99 * 1024),
    )
}


def card_of(device: Any) -> Card:
    """Read the facts from a `jax.Device`, which need not be one of `CARDS`."""
    capability = int(device.compute_capability.replace(".", ""))
    kind = device.device_kind
    return Card(kind, kind, capability, device.core_count, device.shared_memory_per_block_optin)
