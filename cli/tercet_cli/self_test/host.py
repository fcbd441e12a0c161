"""What a bug report needs to know of the host."""

import os
import platform
from collections.abc import Iterator, Mapping
from importlib import metadata

from tercet_common.errors import StartupError

_PACKAGES = (
    "tercet",
    "jax",
    "jaxlib",
    "jax-cuda13-plugin",
    "libtpu",
    "tokamax",
    "qwix",
    "torch",
    "torchax",
    "vllm",
    "transformers",
)
# Only variables that are known to hold no secret or host name are shown.
_VARIABLES = (
    *("JAX_PLATFORMS", "XLA_FLAGS", "LIBTPU_INIT_ARGS"),
    *("TPU_ACCELERATOR_TYPE", "TPU_TOPOLOGY", "TPU_VISIBLE_CHIPS", "TPU_VISIBLE_DEVICES"),
    *("TPU_CHIPS_PER_PROCESS_BOUNDS", "TPU_PROCESS_BOUNDS", "TPU_CHIPS_PER_HOST_BOUNDS", "TPU_HOST_BOUNDS"),
    *("CUDA_VISIBLE_DEVICES", "CUDA_DEVICE_ORDER", "XLA_CLIENT_MEM_FRACTION"),
    *("XLA_PYTHON_CLIENT_MEM_FRACTION", "XLA_PYTHON_CLIENT_PREALLOCATE", "XLA_PYTHON_CLIENT_ALLOCATOR"),
    *("TERCET_CPU_ISA", "TERCET_CPU_PREFETCH", "TERCET_CPU_THREADS"),
)


def describe_host(environ: Mapping[str, str]) -> Iterator[str]:
    memory_bytes = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    yield f"{platform.platform()}, {os.cpu_count()} cores, {memory_bytes / 2**30:.0f} GiB"
    yield from _describe_gpus()
    yield f"Python {platform.python_version()}"
    for name in _PACKAGES:
        found = next(iter(metadata.distributions(name=name)), None)
        yield f"{name} {found.version if found else 'is not installed'}"
    yield from (f"{name}={environ[name]}" for name in _VARIABLES if name in environ)


def _describe_gpus() -> list[str]:
    from tercet_runtime.nvidia_driver import driver_version, list_gpus  # The base install lacks pynvml.

    try:
        gpus, driver = list_gpus() or [], driver_version()
    except StartupError as error:
        return [str(error)]
    return [
        f"GPU {gpu.card_index}: {gpu.name}, {gpu.free_bytes / 2**30:.1f} of {gpu.total_bytes / 2**30:.1f} "
        f"GiB free, driver {driver}"
        for gpu in gpus
    ]
