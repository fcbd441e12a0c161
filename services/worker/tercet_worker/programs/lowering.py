"""How a function for one device becomes a program for all of a stage's."""

from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import jax
import numpy as np
from jax.stages import Lowered

from tercet_runtime.platforms import Platform


class Key(NamedTuple):
    name: Literal["allocate", "forward", "logits", "greedy", "full", "score", "upload", "gather", "write"]
    # The token bucket for `forward` and `logits`, the piece size for `gather` and `write`, and the sample
    # bucket for the samplers and `score`.
    size: int = 1
    stage: int = -1  # Only for those that use a stage's cache. The others run on the last.
    group: int = 0  # The cache group of `gather` and `write`.


def lower(
    platform: Platform,
    key: Key,
    function: Callable[..., Any],
    arguments: tuple[Any, ...],
    specs: tuple[Any, Any],
    donate: int | None = None,
) -> tuple[Key, Lowered]:
    """`specs` say what part of each argument a device takes, and of each result it gives.

    The program also takes a `turn` last, and gives (the function's result, the next turn).
    """
    meshes = platform.meshes

    def program(*given: Any) -> tuple[Any, jax.Array | None]:
        *inputs, turn = given
        return meshes.per_device(function, *specs, key.stage)(*inputs), None if turn is None else turn + 1

    program.__name__ = key.name  # A profile shows programs by name.
    turn = meshes.describe(np.int32(0), stage=key.stage) if meshes.needs_turns else None
    options = dict(platform.compiler_options)
    return key, jax.jit(program, donate_argnums=donate, compiler_options=options).lower(*arguments, turn)
