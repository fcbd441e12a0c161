"""Loads the native library, configures it once, and registers its kernels with XLA."""

import ctypes
import functools
import itertools
import os
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np

from tercet_kernels.cores import usable_cores

_LIBRARY_PATH = Path(__file__).with_name("libtercet_cpu.so")
_MAX_THREADS = 1024


class KernelsUnavailableError(RuntimeError):
    """The native library is missing, or cannot run as the environment asks."""


class _Settings(NamedTuple):
    instruction_set: str
    num_threads: int
    panel_width: int
    multiplies_pairs: bool
    pairs_are_faster: bool
    has_amx: bool


def instruction_set() -> str:
    """The instruction set in use, as TERCET_CPU_ISA spells it."""
    return _load().instruction_set


def num_threads() -> int:
    """How many threads share a kernel's work, the calling one included."""
    return _load().num_threads


def panel_width() -> int:
    """How many output columns a panel of a packed weight has."""
    return _load().panel_width


def multiplies_pairs() -> bool:
    """Whether the instruction set in use has bfloat16 dot products, as AVX512-BF16 and Arm's BF16 do."""
    return _load().multiplies_pairs


def pairs_are_faster() -> bool:
    """Whether this processor's bfloat16 dot products are known to be faster than float32."""
    return _load().pairs_are_faster


def has_amx() -> bool:
    """Whether bfloat16 products run on AMX, which orders their sums otherwise than AVX512-BF16 does."""
    return _load().has_amx


def prefetch_distance() -> str:
    """How far ahead matmuls read their weights, as TERCET_CPU_PREFETCH spells it. It changes no result."""
    default = "far" if _open().tercet_far_prefetch_is_faster() else "near"
    choice = os.environ.get("TERCET_CPU_PREFETCH") or default
    if choice not in ("near", "far"):
        raise KernelsUnavailableError(f"TERCET_CPU_PREFETCH is {choice!r}, but must be near or far")
    return choice


def target(kernel: str) -> str:
    """The name under which XLA knows a kernel."""
    _load()
    return f"tercet_{kernel}"


def compact_bytes(num_outputs: int, depth: int) -> int:
    """The room that `compact` needs, or 0 if the instruction set in use cannot compact such a weight."""
    num_panels = -(-num_outputs // panel_width())
    count = _open().tercet_compact_bytes
    count.restype = ctypes.c_int64
    return count(ctypes.c_int64(num_panels), ctypes.c_int64(depth))


def compact(rows: np.ndarray, out: np.ndarray, *, paired: bool) -> None:
    """Packs a contiguous bfloat16 weight of whole panels, as native/compact.cc describes."""
    sizes = map(ctypes.c_int64, (len(rows) // panel_width(), rows.shape[1]))
    _open().tercet_compact(rows.ctypes, *sizes, paired, out.ctypes)


def supported_instruction_sets() -> list[str]:
    """List the instruction sets that this processor runs, fastest first."""
    list_names = _open().tercet_instruction_sets
    list_names.restype = ctypes.c_char_p
    return list_names().decode().split()


@functools.cache
def _open() -> ctypes.CDLL:
    if not _LIBRARY_PATH.exists():
        raise KernelsUnavailableError(
            "Tercet was installed without its CPU kernels, which need Linux and a C++ compiler. "
            "Install one (for example `apt install g++`), then reinstall Tercet without the build cache."
        )
    return ctypes.CDLL(str(_LIBRARY_PATH))


@functools.cache
def _load() -> _Settings:
    library = _open()
    isa, threads = _choose_instruction_set(), _choose_num_threads()
    width = library.tercet_configure(isa.encode(), threads, prefetch_distance() == "far")
    _register_handlers(library)
    pairs = bool(library.tercet_multiplies_pairs()), bool(library.tercet_pairs_are_faster())
    return _Settings(isa, threads, width, *pairs, bool(library.tercet_has_amx()))


def _register_handlers(library: ctypes.CDLL) -> None:
    name_at, handler_at = library.tercet_handler_name, library.tercet_handler
    name_at.restype, handler_at.restype = ctypes.c_char_p, ctypes.CFUNCTYPE(None)
    for index in map(ctypes.c_size_t, itertools.count()):
        if (name := name_at(index)) is None:
            return
        capsule = jax.ffi.pycapsule(handler_at(index))
        jax.ffi.register_ffi_target(f"tercet_{name.decode()}", capsule, platform="cpu")


def _choose_instruction_set() -> str:
    supported = supported_instruction_sets()
    choice = os.environ.get("TERCET_CPU_ISA") or supported[0]
    if choice not in supported:
        raise KernelsUnavailableError(
            f"TERCET_CPU_ISA is {choice!r}, but this processor runs only: {', '.join(supported)}"
        )
    return choice


def _choose_num_threads() -> int:
    choice = os.environ.get("TERCET_CPU_THREADS")
    if not choice:
        return min(usable_cores(), _MAX_THREADS)
    if not (choice.isdecimal() and 1 <= int(choice) <= _MAX_THREADS):
        raise KernelsUnavailableError(
            f"TERCET_CPU_THREADS is {choice!r}, but must be a whole number from 1 to {_MAX_THREADS}"
        )
    return int(choice)
