"""Settles --draft-devices: where `tercet serve` runs a draft head or a draft model."""

import logging
from collections.abc import Mapping
from pathlib import Path

from tercet_cli.cell.device_shares import accelerator_of, share_devices
from tercet_common.dataclass_flags import Values
from tercet_common.errors import StartupError
from tercet_runtime.tpu_host import PCI_DEVICES

logger = logging.getLogger(__name__)

_UNITS = {"tpu": "TPU chip", "gpu": "GPU"}
_PLACES = {"cpu": "in a process of its own, on the CPU", "worker": "inside each worker, on its devices"}


def settle_draft_devices(
    values: Values, environ: Mapping[str, str], pci_devices: Path = PCI_DEVICES
) -> Values:
    """Returns the values with "cpu", "worker" or a number of devices for any drafter that has a model."""
    if values.get("speculative") in (None, "ngram"):
        return values
    shares = share_devices(values, environ, pci_devices)
    accelerator = accelerator_of(values, environ, pci_devices) or ""
    if "draft_devices" in values:
        choice, reason = values["draft_devices"], "--draft-devices says so"
    elif shares and shares.num_free:
        choice, reason = 1, f"the workers leave a {_UNITS[accelerator]} free"
    elif accelerator:
        choice, reason = "worker", f"the workers take every {_UNITS[accelerator]}"
    elif uses_the_cpu(values, environ):
        choice, reason = "cpu", "the workers run on the CPU too"
    else:
        choice, reason = "worker", "the workers' platform is not the CPU"
    if isinstance(choice, int):
        if shares is None:
            raise StartupError(
                f"--draft-devices {choice} asks for TPUs or GPUs, but this host has none to spare. "
                "Give worker or cpu."
            )
        shares.drafter_environment(choice)  # It raises if too few are free.
    devices = f"{choice} {accelerator.upper()} device{'s' * (choice != 1)}"
    place = _PLACES.get(choice, f"in a process of its own, on {devices}")
    logger.info("the drafter runs %s: %s", place, reason)
    return values | {"draft_devices": choice}


def uses_the_cpu(values: Values, environ: Mapping[str, str]) -> bool:
    """Foretells the workers' platform on a host with no TPU or GPU for them."""
    if "platform" in values:
        return values["platform"] == "cpu"
    return environ.get("JAX_PLATFORMS", "").partition(",")[0] in ("", "cpu")
