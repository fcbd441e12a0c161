"""What every entry depends on: the code, the libraries, their settings and the device."""

import hashlib
import importlib.util
import os
import sys
from importlib import metadata
from pathlib import Path

import platformdirs

from tercet_platform import Platform
from tercet_runtime.compilation_cache.entry import CacheEntry

_PACKAGES = (
    "tercet_drafter",
    "tercet_kernels",
    "tercet_platform",
    "tercet_runtime",
    "tercet_common",
    "tercet_worker",
)
_LIBRARIES = (
    "jax",
    "jax-cuda12-plugin",
    "jax-cuda13-plugin",
    "jaxlib",
    "libtpu",
    "numpy",
    "nvidia-cublas",
    "nvidia-cuda-nvcc",
    "nvidia-cudnn-cu13",
    "qwix",
    "tokamax",
    "torch",
    "torchax",
    "transformers",
    "vllm",
)
# JAX would load a program that was compiled under other values of these variables.
_VARIABLE_PREFIXES = ("JAX_", "LIBTPU_INIT_ARGS", "TOKAMAX_", "XLA_FLAGS")
_HARMLESS_VARIABLES = ("JAX_LOG_COMPILES", "JAX_NO_TRACING", "JAX_PLATFORMS")


def open_cache(folder: str | None, platform: Platform) -> CacheEntry:
    """Return the root entry, whose key all others extend. A `folder` of None is the user's default."""
    path = Path(folder).expanduser() if folder else platformdirs.user_cache_path("tercet") / "compiled"
    return CacheEntry(path).under(results_key(platform), str(platform.fingerprint), _device_ids(platform))


def results_key(platform: Platform) -> object:
    """Return all of the code and the platform that the bits of a program's results depend on.

    A program also depends on its very devices, and on more of a processor than its instruction set.
    """
    return _source_digest(), _versions(), _variables(), _platform_key(platform)


def _device_ids(platform: Platform) -> list[int]:
    return [each.id for mesh in platform.meshes.stages for each in mesh.devices.flat]


def _platform_key(platform: Platform) -> object:
    meshes = platform.meshes
    devices = [
        (each.device_kind, each.client.platform_version)
        for mesh in meshes.stages
        for each in mesh.devices.flat
    ]
    processor = platform.instruction_set or str(platform.fingerprint)
    build = platform.name, platform.code_digest, processor, dict(platform.compiler_options)
    dtypes = platform.precision, platform.dtype.name, platform.kv_cache_dtype.name, platform.quantization
    return build, dtypes, devices, meshes.parallelism


def _source_digest() -> str:
    """Hash Tercet's source, since its version would not tell two checkouts apart."""
    digest = hashlib.sha256()
    for spec in filter(None, map(importlib.util.find_spec, _PACKAGES)):
        for root in map(Path, spec.submodule_search_locations or ()):
            for path in sorted([*root.rglob("*.py"), *root.rglob("*.so")]):
                digest.update(path.read_bytes())
    return digest.hexdigest()


def _versions() -> list[str]:
    installed = (each for name in _LIBRARIES for each in metadata.distributions(name=name))
    return [sys.version, *(f"{each.name} {each.version}" for each in installed)]


def _variables() -> list[tuple[str, str]]:
    names = sorted(name for name in os.environ if name.startswith(_VARIABLE_PREFIXES))
    return [(name, os.environ[name]) for name in names if name not in _HARMLESS_VARIABLES]
