"""Weights as programs take them: a flat list, with None for each array that the program does not read.

Dispatch pays for every node and array among a call's arguments, read or not, and it pays on every step.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.stages import Compiled

from tercet_runtime.model import Weights

type FlatWeights = list[Any]


def restore(flat: FlatWeights, like: Weights) -> Weights:
    """The model's own tree, inside a trace. The zeros that fill its gaps are dead code."""
    leaves, structure = jax.tree.flatten(like)
    filled = [
        jnp.zeros(leaf.shape, leaf.dtype) if given is None else given
        for given, leaf in zip(flat, leaves, strict=True)
    ]
    return jax.tree.unflatten(structure, filled)


def read_by(function: Callable[..., Any], flat: FlatWeights, *arguments: Any) -> FlatWeights:
    """Keeps the weights that `function(flat, *arguments)` uses."""
    jaxpr = jax.make_jaxpr(function)(flat, *arguments).jaxpr
    used = {id(operand) for equation in jaxpr.eqns for operand in equation.invars}
    return [
        leaf if id(variable) in used else None for leaf, variable in zip(flat, jaxpr.invars, strict=False)
    ]


def taken_by(program: Compiled, flat: FlatWeights) -> FlatWeights:
    """Keeps the weights that a program was compiled to take, as its first argument."""
    (expected, *_), _ = program.args_info
    return [None if info is None else leaf for leaf, info in zip(flat, expected, strict=True)]
