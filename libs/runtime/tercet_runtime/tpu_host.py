"""Finds a host's TPU chips, shares them among processes and sets libtpu's flags, without importing JAX."""

import math
import os
from collections.abc import Mapping, MutableMapping
from pathlib import Path

from tercet_common.errors import StartupError

PCI_DEVICES = Path("/sys/bus/pci/devices")

_GOOGLE_VENDOR_ID = "0x1ae0"
# v2 and v3, v4, v5p, v5e, v6e, 7x, 8t, 8i. Google's disks and network cards share the vendor id.
_TPU_DEVICE_IDS = {"0x0027", "0x005e", "0x0062", "0x0063", "0x006f", "0x0076", "0x007c", "0x0083"}
# libtpu's bounds for each number of neighbouring chips.
_BOUNDS = {1: "1,1,1", 2: "1,2,1", 4: "2,2,1"}
_BOUNDS_VARIABLE = "TPU_CHIPS_PER_PROCESS_BOUNDS"
_FIRST_PORT = 8476  # A process's libtpu listens here, plus the index of its first chip.
_DYNAMIC_SCALAR_MEMORY = "--xla_tpu_use_dynamic_smem_negotiation"


def set_libtpu_flags(environ: MutableMapping[str, str] = os.environ) -> None:
    """Adds the flag with which tokamax tests its attention kernel, unless the operator has given it a value.

    libtpu reads its flags once, so call this before JAX opens a device.
    """
    given = environ.get("LIBTPU_INIT_ARGS", "")
    if _DYNAMIC_SCALAR_MEMORY not in (flag.partition("=")[0] for flag in given.split()):
        environ["LIBTPU_INIT_ARGS"] = f"{given} {_DYNAMIC_SCALAR_MEMORY}=true".strip()


def usable_chips(environ: Mapping[str, str] = os.environ, pci_devices: Path = PCI_DEVICES) -> list[str]:
    """Return the indices of the chips that a process with this environment would open."""
    platforms = environ.get("JAX_PLATFORMS")
    if platforms and "tpu" not in platforms.split(","):
        return []
    if not (num_chips := _count_chips(pci_devices)):
        return []
    # libtpu reads the second only if the first is empty.
    for name, on_chip in (("TPU_VISIBLE_CHIPS", 1), ("TPU_VISIBLE_DEVICES", _devices_on_chip(pci_devices))):
        if visible := environ.get(name):
            listed, known = [each.strip() for each in visible.split(",")], _indices(num_chips * on_chip)
            if len(set(listed)) < len(listed) or not set(listed) <= set(known):
                raise StartupError(f"{name}={visible!r} must list distinct indices out of {','.join(known)}.")
            return list(dict.fromkeys(str(int(index) // on_chip) for index in listed))
    return _indices(num_chips)


def check_whole_slice(
    num_hosts: int, environ: Mapping[str, str] = os.environ, pci_devices: Path = PCI_DEVICES
) -> None:
    """Refuse a replica on a part of a slice. libtpu would wait for the other hosts without a word."""
    # JAX takes a slice's hosts from these, in this order.
    name = "TPU_PROCESS_ADDRESSES" if environ.get("TPU_PROCESS_ADDRESSES") else "TPU_WORKER_HOSTNAMES"
    hosts = [host for host in environ.get(name, "").split(",") if host.strip()]
    if hosts and len(hosts) != num_hosts and usable_chips(environ, pci_devices):
        raise StartupError(
            f"--nnodes is {num_hosts}, but {name} lists {len(hosts)}. A replica takes its whole TPU slice."
        )


class ChipShares:
    """Gives a host's first chips to its workers, and others to a drafter. Each process is then a slice."""

    def __init__(
        self, num_workers: int, devices_each: int, environ: Mapping[str, str], pci_devices: Path = PCI_DEVICES
    ) -> None:
        """The host must have usable chips."""
        self._chips = chips = usable_chips(environ, pci_devices)
        self._devices_on_chip = _devices_on_chip(pci_devices)
        self._num_workers = num_workers
        self._each = each = math.ceil(devices_each / self._devices_on_chip)
        self.num_free = len(chips) - num_workers * each
        if self.num_free < 0:
            raise StartupError(
                f"{num_workers} workers need {'a TPU chip' if each == 1 else f'{each} TPU chips'} each, "
                f"but only chips {','.join(chips)} are available."
            )
        # The host's own variables describe all of its chips, and any slice that it is part of. They say
        # nothing of a few visible ones, unless the operator has given their bounds.
        is_described = len(chips) == _count_chips(pci_devices) or _BOUNDS_VARIABLE in environ
        self._needs_no_variables = each == len(chips) and is_described

    def worker_environments(self) -> list[dict[str, str]]:
        if self._needs_no_variables:
            return [{}]
        each = self._each
        if each not in _BOUNDS:
            raise StartupError(
                f"A worker can have 1, 2 or 4 of a host's TPU chips, or all of them, but not {each}."
            )
        return [_own_slice(self._chips[index * each :][:each]) for index in range(self._num_workers)]

    def drafter_environment(self, num_devices: int) -> dict[str, str]:
        count = math.ceil(num_devices / self._devices_on_chip)
        if count not in _BOUNDS:
            raise StartupError(f"A drafter can have 1, 2 or 4 of a host's TPU chips, but not {count}.")
        # Chips are neighbours only in runs that begin at a multiple of their length.
        first = math.ceil(self._num_workers * self._each / count) * count
        if first + count > len(self._chips):
            raise StartupError(
                f"--draft-devices {num_devices} needs {count} of the TPU chips {','.join(self._chips)}, but "
                f"the workers leave {self.num_free}. --draft-devices worker shares theirs."
            )
        return _own_slice(self._chips[first : first + count])


def _indices(count: int) -> list[str]:
    return [str(index) for index in range(count)]


def _count_chips(pci_devices: Path) -> int:
    """A chip with two devices has two PCI functions, so this counts the first."""
    return sum(map(_is_tpu, pci_devices.glob("*.0")))


def _devices_on_chip(pci_devices: Path) -> int:
    return sum(map(_is_tpu, pci_devices.iterdir())) // _count_chips(pci_devices)


def _is_tpu(device: Path) -> bool:
    vendor_id, device_id = ((device / name).read_text().strip() for name in ("vendor", "device"))
    return vendor_id == _GOOGLE_VENDOR_ID and device_id in _TPU_DEVICE_IDS


def _own_slice(chips: list[str]) -> dict[str, str]:
    """The variables that make a process the only one of a slice of these chips."""
    port = str(_FIRST_PORT + int(chips[0]))
    return {
        "TPU_VISIBLE_CHIPS": ",".join(chips),
        _BOUNDS_VARIABLE: _BOUNDS[len(chips)],
        "TPU_PROCESS_BOUNDS": "1,1,1",
        "TPU_PROCESS_ADDRESSES": f"localhost:{port}",
        "TPU_PROCESS_PORT": port,
        "CLOUD_TPU_TASK_ID": "0",
        # The same by their older names, which GKE presets to the whole slice.
        "TPU_CHIPS_PER_HOST_BOUNDS": _BOUNDS[len(chips)],
        "TPU_HOST_BOUNDS": "1,1,1",
        "TPU_WORKER_HOSTNAMES": "localhost",
        "TPU_WORKER_ID": "0",
        # libtpu takes bounds of 2,2,1 for a whole host, even one of eight chips, and would take its lock.
        "ALLOW_MULTIPLE_LIBTPU_LOAD": "1",
    }
