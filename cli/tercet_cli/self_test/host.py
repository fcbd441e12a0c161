"""What a bug report needs to know of the host."""

import os
import platform
from collections.abc import Iterator, Mapping
from importlib import metadata

_PACKAGES = (
    "tercet",
    "jax",
    "jaxlib",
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
    *("TERCET_CPU_ISA", "TERCET_CPU_PREFETCH", "TERCET_CPU_THREADS"),
)


def describe_host(environ: Mapping[str, str]) -> Iterator[str]:
    memory_bytes = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    yield f"{platform.platform()}, {os.cpu_count()} cores, {memory_bytes / 2**30:.0f} GiB"
    yield f"Python {platform.python_version()}"
    for name in _PACKAGES:
        found = next(iter(metadata.distributions(name=name)), None)
        yield f"{name} {found.version if found else 'is not installed'}"
    yield from (f"{name}={environ[name]}" for name in _VARIABLES if name in environ)
