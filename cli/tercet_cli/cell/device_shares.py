"""Divides a host's accelerators among the children of `tercet serve`."""

from collections.abc import Mapping
from pathlib import Path

from tercet_cli.command_settings import ServeSettings
from tercet_common.dataclass_flags import Values, from_values
from tercet_common.settings import ParallelSettings
from tercet_runtime.gpu_host import VISIBLE, GpuShares, usable_gpus
from tercet_runtime.tpu_host import ChipShares, usable_chips

# The environment of a child that must take no GPU's memory. With an empty value, vLLM would expect a GPU
# later, and load Triton.
NO_GPU = {VISIBLE: "-1"}


def accelerator_of(values: Values, environ: Mapping[str, str], pci_devices: Path) -> str | None:
    """Foretells whether the workers' platform is "tpu" or "gpu", since this process never imports JAX."""
    if values.get("platform", "tpu") == "tpu" and usable_chips(environ, pci_devices):
        return "tpu"
    return "gpu" if values.get("platform", "gpu") == "gpu" and usable_gpus(environ) else None


def share_devices(
    values: Values, environ: Mapping[str, str], pci_devices: Path
) -> ChipShares | GpuShares | None:
    """Returns None if there are none to share. A replica that spans hosts takes each host whole."""
    parallel = from_values(ParallelSettings, values)
    if parallel.nnodes > 1 or not (accelerator := accelerator_of(values, environ, pci_devices)):
        return None
    needs = len(from_values(ServeSettings, values).worker_roles), parallel.parallelism.num_devices
    if accelerator == "gpu":
        return GpuShares(*needs, usable_gpus(environ))
    return ChipShares(*needs, environ, pci_devices)
