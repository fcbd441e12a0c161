"""Lowers, compiles and runs programs. All are compiled ahead of time, so no request can cause a compilation.

Lowering needs only shapes: the weights may be abstract, and the devices compile-only.
"""

import threading
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.stages import Compiled, Lowered
from numpy.typing import NDArray

from tercet_platform import Platform
from tercet_platform.meshes import Meshes
from tercet_runtime.compilation_cache.entry import CacheEntry
from tercet_runtime.compilation_cache.programs import load_or_compile

_COUNTER_SIZE = 4096
_COMPILER_THREADS = 2
# A worker and its own drafter launch programs from two threads. Launches that overlapped could reach two
# devices in opposite orders, and each device would then wait in a collective for the other.
_SHARDED_LAUNCH = threading.Lock()


class ProgramKey(NamedTuple):
    name: str
    size: int = 1  # The bucket that it was compiled for: of tokens, of sampled rows or of blocks.
    stage: int = -1  # The pipeline stage, for programs that use its arrays. The others run on the last.
    group: int = 0  # The KV cache group, for programs that copy blocks.


type LoweredProgram = tuple[ProgramKey, Lowered]


def ordering_counter(meshes: Meshes) -> NDArray[np.int32] | None:
    """A counter that each program on a CPU takes from the one before it and increments. Others need none.

    The CPU would run independent programs in any order, and two hosts that differed would deadlock. It would
    also run any of under 1,000 operations on the caller's thread, and it counts none for a native kernel.
    """
    return np.zeros(_COUNTER_SIZE, np.int32) if meshes.stages[0].devices.flat[0].platform == "cpu" else None


def lower(
    platform: Platform,
    key: ProgramKey,
    function: Callable[..., Any],
    arguments: tuple[Any, ...],
    specs: tuple[Any, Any],
    donate: int | tuple[int, ...] | None = None,
    options: Mapping[str, Any] | None = None,
) -> LoweredProgram:
    """Lower a function for one device to a program for all of a stage's devices.

    `specs` say which part of each argument a device takes, and of each result it gives. `options` add to the
    platform's compiler options. The program takes `ordering_counter` last, and returns (result, counter).
    """
    meshes = platform.meshes

    def program(*given: Any) -> tuple[Any, jax.Array | None]:
        *inputs, counter = given
        result = meshes.per_device(function, *specs, key.stage)(*inputs)
        return result, None if counter is None else counter + 1

    program.__name__ = key.name  # A profile shows programs by name.
    counter = jax.tree.map(lambda first: meshes.describe(first, stage=key.stage), ordering_counter(meshes))
    options = {**platform.compiler_options, **(options or {})}
    return key, jax.jit(program, donate_argnums=donate, compiler_options=options).lower(*arguments, counter)


def compile_programs(lowered: Iterable[LoweredProgram]) -> dict[ProgramKey, Compiled]:
    """Compile in the background while this thread, which holds the GIL, traces the next program."""
    with ThreadPoolExecutor(_COMPILER_THREADS, "compiler") as compilers:
        pending = {key: compilers.submit(program.compile) for key, program in lowered}
        return {key: compiled.result() for key, compiled in pending.items()}


class Programs:
    """A role's compiled programs. Calls run in order, and return before the work is done."""

    def __init__(
        self, platform: Platform, cache: CacheEntry | None, lowered: Iterable[LoweredProgram]
    ) -> None:
        """`lowered` should be lazy: it is not read if the compilation cache has the programs."""
        self.compiled = load_or_compile(
            cache, platform, lambda: compile_programs(lowered), lambda key: key.stage
        )
        meshes, counter = platform.meshes, ordering_counter(platform.meshes)
        self._counters = [
            None if counter is None else meshes.place(counter, stage) for stage in range(len(meshes.stages))
        ]
        self._launching = _SHARDED_LAUNCH if meshes.stages[0].size > 1 else nullcontext()

    def run(self, key: ProgramKey, *arguments: Any) -> Any:
        """Run a program that `lower` made."""
        with self._launching:
            result, self._counters[key.stage] = self.compiled[key](*arguments, self._counters[key.stage])
        return result
