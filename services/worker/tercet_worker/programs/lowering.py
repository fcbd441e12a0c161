"""How a function for one device becomes a program for all of a stage's."""

from collections.abc import Callable
from functools import partial
from typing import Any, Literal, NamedTuple

import jax
from jax.stages import Lowered

from tercet_runtime.platforms import Platform


class Key(NamedTuple):
    name: Literal["allocate", "forward", "logits", "greedy", "full", "score", "upload", "gather", "write"]
    # The token bucket for `forward` and `logits`, the piece size for `gather` and `write`, and the sample
    # bucket for the samplers and `score`.
    size: int = 1
    stage: int = -1  # Only for those that use a stage's cache. The others run on the last.


def lower(
    platform: Platform,
    key: Key,
    function: Callable[..., Any],
    arguments: tuple[Any, ...],
    specs: tuple[Any, Any],
    donate: int | None = None,
) -> tuple[Key, Lowered]:
    """`specs` say what part of each argument a device takes, and of each result it gives."""
    program = partial(platform.meshes.per_device(function, *specs, key.stage))
    program.__name__ = key.name  # type: ignore[attr-defined]  # A profile shows programs by name.
    options = dict(platform.compiler_options)
    return key, jax.jit(program, donate_argnums=donate, compiler_options=options).lower(*arguments)
