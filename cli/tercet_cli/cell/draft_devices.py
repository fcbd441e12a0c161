"""Settles --draft-devices: where `tercet serve` runs a draft head or a draft model."""

import importlib.util
import logging
from collections.abc import Mapping
from pathlib import Path

from tercet_cli.cell.child_commands import share_chips, uses_tpu_chips
from tercet_common.dataclass_flags import Values
from tercet_common.errors import StartupError
from tercet_runtime.tpu_host import PCI_DEVICES

logger = logging.getLogger(__name__)

_NVIDIA_FILES = (Path("/dev/nvidiactl"), Path("/dev/dxg"))  # The second is WSL's.
_PLACES = {"cpu": "in a process of its own, on the CPU", "worker": "inside each worker, on its devices"}


def settle_draft_devices(
    values: Values, environ: Mapping[str, str], pci_devices: Path = PCI_DEVICES
) -> Values:
    """Returns the values with "cpu", "worker" or a number of TPU devices for any drafter that has a model."""
    if values.get("speculative") in (None, "ngram"):
        return values
    chips = share_chips(values, environ, pci_devices)
    if "draft_devices" in values:
        choice, reason = values["draft_devices"], "--draft-devices says so"
    elif chips and chips.num_free:
        choice, reason = 1, "the workers leave a chip free"
    elif uses_tpu_chips(values, environ, pci_devices):
        choice, reason = "worker", "the workers take every TPU chip"
    elif _uses_the_cpu(values, environ):
        choice, reason = "cpu", "the workers run on the CPU too"
    else:
        choice, reason = "worker", "the workers' platform is not the CPU"
    if isinstance(choice, int):
        if chips is None:
            raise StartupError(
                f"--draft-devices {choice} asks for TPU devices, but this host has none to spare. "
                "Give worker or cpu."
            )
        chips.drafter_environment(choice)  # It raises if too few are free.
    place = _PLACES.get(choice, f"in a process of its own, on {choice} TPU device{'s' * (choice != 1)}")
    logger.info("the drafter runs %s: %s", place, reason)
    return values | {"draft_devices": choice}


def _uses_the_cpu(values: Values, environ: Mapping[str, str]) -> bool:
    """Foretells the workers' platform on a host with no TPU chips, since this process never imports JAX."""
    if "platform" in values:
        return values["platform"] == "cpu"
    if backends := environ.get("JAX_PLATFORMS"):
        return backends.partition(",")[0] == "cpu"
    return not (any(map(Path.exists, _NVIDIA_FILES)) and importlib.util.find_spec("jax_plugins"))
