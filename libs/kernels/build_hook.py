"""Compiles the CPU kernels into one shared library.

Hatchling runs this for wheels and editable installs. Run it directly after changing the C++ sources.
"""

import importlib.util
import os
import platform
import shlex
import shutil
import subprocess
import sys
import tempfile
import tomllib
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

_KERNELS_ROOT = Path(__file__).resolve().parent
_LIBRARY = "tercet_kernels/cpu/libtercet_cpu.so"
_SOURCES = _KERNELS_ROOT / "tercet_kernels/cpu/native"

# Without -ffp-contract=off the compiler may fuse a multiply and an add in one tile shape and not another.
_FLAGS = ["-std=c++20", "-O2", "-DNDEBUG", "-ffp-contract=off", "-fPIC", "-fvisibility=hidden", "-pthread"]
_AVX2_FLAGS = ["-mavx2", "-mfma", "-mf16c", "-mprfchw"]
_INSTRUCTION_SETS: dict[str, dict[str, list[str]]] = {
    "x86_64": {"avx2": _AVX2_FLAGS, "avx512": [*_AVX2_FLAGS, "-mavx512f", "-mavx512bw"]},
    "aarch64": {"neon": []},
}
# More flags, for the integer products with each one's dot product. On x86-64 that is written in assembly.
_DOT_PRODUCT_FLAGS: dict[str, list[str]] = {"avx2": [], "avx512": [], "neon": ["-march=armv8.2-a+dotprod"]}


class KernelsBuildHook(BuildHookInterface):  # type: ignore[misc]
    """Adds the library where it can be built. Elsewhere the distribution still serves as the client."""

    def dependencies(self) -> list[str]:
        """The kernels need the headers of the very jaxlib that the worker runs."""
        if find_compiler() is None:
            return []
        project = tomllib.loads(Path(self.root, "pyproject.toml").read_text())["project"]
        return [line for line in project["optional-dependencies"]["worker"] if line.startswith("jaxlib==")]

    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        compiler = find_compiler()
        if compiler is None:
            self.app.display_warning("Skipping the CPU kernels, which need Linux and a C++ compiler.")
            return
        # An editable install imports from the source tree, so it too finds the library there.
        library = _KERNELS_ROOT / _LIBRARY
        build_library(compiler, library)
        if version != "editable":
            build_data["force_include"][str(library)] = _LIBRARY
            build_data["pure_python"] = False
            build_data["tag"] = f"py3-none-linux_{platform.machine()}"


def find_compiler() -> list[str] | None:
    """The command in CXX, or else a C++ compiler on the path."""
    if sys.platform != "linux":
        return None
    if command := os.environ.get("CXX"):
        return shlex.split(command)
    return next(([name] for name in ("c++", "g++", "clang++") if shutil.which(name)), None)


def build_library(
    compiler: list[str], library: Path, machine: str = platform.machine(), flags: Sequence[str] = ()
) -> None:
    """Replaces the library in one step, so that processes that have it loaded are unharmed.

    A cross-compiler needs its `machine` named. `flags` override the usual ones.
    """
    units = [["-isystem", str(_xla_headers()), str(source)] for source in sorted(_SOURCES.glob("*.cc"))]
    # Of duplicate inline functions the linker keeps the first, so those that run anywhere come first.
    units += arithmetic_units(machine)

    def run(*arguments: str) -> None:
        subprocess.run([*compiler, *_FLAGS, *flags, *arguments], check=True)

    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(os.cpu_count()) as pool:
        objects = [f"{folder}/{index}.o" for index in range(len(units))]
        list(pool.map(lambda unit, output: run("-c", *unit, "-o", output), units, objects))
        staged = library.with_suffix(f".{os.getpid()}.so")
        run("-shared", "-Wl,--no-undefined", *objects, "-o", str(staged))
        staged.replace(library)


def arithmetic_units(machine: str) -> list[list[str]]:
    """The compiler's arguments for each build of isa/, amx/ and i8mm/, with the most widely run first."""
    sources, integers = sorted(_SOURCES.glob("isa/*.cc")), str(_SOURCES / "isa" / "integers.cc")
    units = []
    for name, own_flags in {"portable": [], **_INSTRUCTION_SETS.get(machine, {})}.items():
        flags = [*own_flags, f"-DTERCET_ISA_{name}"]
        units += [[*flags, f"-DTERCET_TABLE={source.stem}_{name}", str(source)] for source in sources]
        if name in _DOT_PRODUCT_FLAGS:
            flags += [*_DOT_PRODUCT_FLAGS[name], "-DTERCET_DOT_PRODUCT"]
            units.append([*flags, f"-DTERCET_TABLE=integers_{name}_dot", integers])
    if machine == "x86_64":
        flags = [*_INSTRUCTION_SETS[machine]["avx512"], "-mavx512dq", "-mavx512bf16", "-DTERCET_ISA_avx512"]
        units.append([*flags, str(_SOURCES / "amx" / "kernels.cc")])
    if machine == "aarch64":
        flags = ["-march=armv8.2-a+dotprod+i8mm", "-DTERCET_ISA_neon", "-DTERCET_DOT_PRODUCT"]
        units.append([*flags, str(_SOURCES / "i8mm" / "integers.cc")])
    return units


def _xla_headers() -> Path:
    # Not imported, which would load all of XLA.
    jaxlib = importlib.util.find_spec("jaxlib")
    if jaxlib is None or jaxlib.origin is None:
        raise ModuleNotFoundError("building the CPU kernels needs jaxlib, for its headers")
    return Path(jaxlib.origin).with_name("include")


if __name__ == "__main__":
    build_library(find_compiler() or sys.exit("No C++ compiler was found."), _KERNELS_ROOT / _LIBRARY)
