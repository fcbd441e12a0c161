"""The TPU slices and sets of GPUs that can be planned for, by the names that they are rented under."""

from typing import NamedTuple

from tercet_common.errors import StartupError
from tercet_runtime.gpu_ratings import RATINGS


class Chip(NamedTuple):
    name: str  # The start of its slices' names.
    version: str  # Its name in Pallas.
    topology_prefix: str  # Its name in the TPU compiler's topologies.
    accelerator_type: str  # The type of one host, which the compiler wants in its environment.
    devices_on_host: int  # In a slice of several hosts.
    topologies: dict[int, str]  # By the number of devices. The smallest also stands for a part of itself.

    @property
    def sizes(self) -> tuple[int, ...]:
        return tuple(self.topologies)


class GpuKind(NamedTuple):
    name: str
    devices_on_host: int = 8
    sizes: tuple[int, ...] = (1, 2, 4, 8, 16, 32)


_FLAT = {1: "2x2", 4: "2x2", 8: "2x4", 16: "4x4", 32: "4x8", 64: "8x8", 128: "8x16", 256: "16x16"}
_CUBIC = {8: "2x2x1", 16: "2x2x2", 32: "2x2x4", 64: "2x4x4", 128: "4x4x4"}
CHIPS = (
    Chip("v5e", "v5e", "v5e", "v5litepod-4", 4, _FLAT),
    Chip("v6e", "v6e", "v6e", "v6e-4", 4, _FLAT),
    Chip("v7x", "7x", "tpu7x", "tpu7x-8", 8, _CUBIC),
)
GPUS = tuple(map(GpuKind, RATINGS))
_OTHER_NAMES = {"v5litepod": "v5e", "tpu7x": "v7x"}
_MOST_DEVICES_ON_A_LONE_HOST = 8


class Slice(NamedTuple):
    chip: Chip | GpuKind
    num_devices: int  # A v7x chip is two devices, each with half of its memory.

    @property
    def name(self) -> str:
        return f"{self.chip.name}-{self.num_devices}"

    @property
    def with_article(self) -> str:
        return f"{'an' if self.is_gpu else 'a'} {self.name}"

    @property
    def is_gpu(self) -> bool:
        return isinstance(self.chip, GpuKind)

    @property
    def topology(self) -> str:
        assert isinstance(self.chip, Chip)
        return f"{self.chip.topology_prefix}:{self.chip.topologies[self.num_devices]}"

    @property
    def num_hosts(self) -> int:
        is_lone = self.num_devices <= _MOST_DEVICES_ON_A_LONE_HOST
        return 1 if is_lone else self.num_devices // self.chip.devices_on_host


def slices_of(chip: Chip | GpuKind) -> list[Slice]:
    """A chip's slices, smallest first."""
    return [Slice(chip, num_devices) for num_devices in chip.sizes]


def find_slice(name: str) -> Slice:
    kind, _, size = name.lower().partition("-")
    chips: list[Chip | GpuKind] = [*CHIPS, *GPUS]
    known = {each.name: each for chip in chips for each in slices_of(chip)}
    if found := known.get(f"{_OTHER_NAMES.get(kind, kind)}-{size}"):
        return found
    raise StartupError(f"--target {name!r} is not a slice that can be planned for: {', '.join(known)}.")
