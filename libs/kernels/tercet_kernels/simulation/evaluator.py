"""Runs a jaxpr with NumPy, one equation at a time. Nothing is compiled, and callbacks are plain calls."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax.core import ShapedArray
from jax.extend.core import Jaxpr, JaxprEqn, Literal

from tercet_kernels.simulation import numpy_ops
from tercet_kernels.simulation.numpy_ops import Array

type Function = Callable[..., Sequence[Array]]
# By a primitive's name, what makes the function for one of its equations.
type Rules = Mapping[str, Callable[[JaxprEqn], Callable[..., Any]]]

# Primitives that only call a jaxpr, with the parameter that holds it.
_CALLS = {
    "jit": "jaxpr",
    "custom_jvp_call": "call_jaxpr",
    "custom_vjp_call": "call_jaxpr",
    "custom_vmap_call": "call",
}


def as_function(jaxpr: Jaxpr, rules: Rules) -> Function:
    """Return the jaxpr as a function of NumPy arrays. `rules` add to `numpy_ops`, or overrule it."""
    initial: list[Array] = []  # A slot for each variable and constant.
    slots: dict[Any, int] = {}

    def slot(atom: Any) -> int:
        if (index := slots.setdefault(id(atom), len(initial))) == len(initial):
            initial.append(
                np.asarray(atom.val, _type_of(atom).dtype)[()] if isinstance(atom, Literal) else None
            )
        return index

    for variable, value in zip(jaxpr.constvars, jaxpr.consts, strict=True):
        initial[slot(variable)] = np.asarray(value)
    arguments, results = [*map(slot, jaxpr.invars)], [*map(slot, jaxpr.outvars)]
    steps, needed = [], set(results)
    for equation in reversed(jaxpr.eqns):
        inputs, outputs = [*map(slot, equation.invars)], [*map(slot, equation.outvars)]
        last_used = {slot(each) for each in equation.invars if _type_of(each).shape} - needed
        needed.update(inputs)
        target = outputs if equation.primitive.multiple_results else outputs[0]
        steps.append((_operation(equation, rules), inputs, target, last_used))
    steps.reverse()

    def run(*given: Array) -> list[Array]:
        values = initial.copy()
        for index, value in zip(arguments, given, strict=True):
            values[index] = value
        for operation, inputs, target, last_used in steps:
            result = operation(*[values[index] for index in inputs])
            if isinstance(target, int):
                values[target] = result
            else:
                for index, value in zip(target, result, strict=True):
                    values[index] = value
            for index in last_used:
                values[index] = None
        return [values[index] for index in results]

    return run


def _type_of(atom: Any) -> ShapedArray:
    return atom.aval


def _operation(equation: JaxprEqn, rules: Rules) -> Callable[..., Any]:
    name, parameters = equation.primitive.name, equation.params
    if name in rules:
        return rules[name](equation)
    if name in numpy_ops.PLAIN:
        return _checked(numpy_ops.PLAIN[name], equation)
    if name in numpy_ops.WITH_PARAMETERS:
        return _checked(functools.partial(numpy_ops.WITH_PARAMETERS[name], **parameters), equation)
    if name in _CALLS:
        return as_function(parameters[_CALLS[name]], rules)
    if name == "call_hi_primitive":  # JAX defines it by other primitives, as it does `searchsorted`.
        expand = functools.partial(equation.primitive.to_lojax, **parameters)
        return as_function(jax.make_jaxpr(expand)(*map(_type_of, equation.invars)), rules)
    if name in _CONTROL_FLOW:
        return _CONTROL_FLOW[name](rules, **parameters)
    if name == "io_callback":
        return parameters["callback"]
    raise NotImplementedError(f"The simulator lacks the primitive {name!r}. Add it to {numpy_ops.__name__}.")


def _checked(operation: Callable[..., Array], equation: JaxprEqn) -> Callable[..., Array]:
    """Hold an operation on arrays to its equation's type, which NumPy's promotion might not give."""
    if equation.primitive.multiple_results or not _type_of(equation.outvars[0]).shape:
        return operation
    due = _type_of(equation.outvars[0])

    def run(*inputs: Array) -> Array:
        result = operation(*inputs)
        if result.shape != due.shape or result.dtype != due.dtype:
            raise TypeError(f"NumPy's {equation.primitive} gave {result.dtype}{result.shape}, not {due}.")
        return result

    return run


def _cond(rules: Rules, *, branches: Sequence[Jaxpr], **_: Any) -> Function:
    functions = [as_function(branch, rules) for branch in branches]
    return lambda index, *operands: functions[int(index)](*operands)


def _while(
    rules: Rules, *, cond_jaxpr: Jaxpr, body_jaxpr: Jaxpr, cond_nconsts: int, body_nconsts: int
) -> Function:
    goes_on, body = as_function(cond_jaxpr, rules), as_function(body_jaxpr, rules)

    def run(*operands: Array) -> Sequence[Array]:
        for_cond, others = operands[:cond_nconsts], operands[cond_nconsts:]
        for_body = others[:body_nconsts]
        carry: Sequence[Array] = others[body_nconsts:]
        while goes_on(*for_cond, *carry)[0]:
            carry = body(*for_body, *carry)
        return carry

    return run


def _scan(rules: Rules, *, jaxpr: Jaxpr, length: int, reverse: bool, ft_in: Any, **_: Any) -> Function:
    num_constants, num_carried, _num_scanned = (len(list(each)) for each in ft_in.unpack())
    body, stacked_types = as_function(jaxpr, rules), [*map(_type_of, jaxpr.outvars[num_carried:])]

    def run(*operands: Array) -> Sequence[Array]:
        constants, others = operands[:num_constants], operands[num_constants:]
        carry: Sequence[Array] = others[:num_carried]
        stacks = [np.empty((length, *each.shape), each.dtype) for each in stacked_types]
        for index in range(length)[:: -1 if reverse else 1]:
            results = body(*constants, *carry, *(each[index] for each in others[num_carried:]))
            carry = results[:num_carried]
            for stack, result in zip(stacks, results[num_carried:], strict=True):
                stack[index] = result
        return [*carry, *stacks]

    return run


_CONTROL_FLOW: dict[str, Callable[..., Function]] = {"cond": _cond, "while": _while, "scan": _scan}
