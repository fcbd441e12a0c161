"""The native kernels of recurrent layers, which `tercet_kernels.recurrent` defines.

A state is updated in place if it was donated. Rows of padding cost nothing, and come back unspecified.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from tercet_kernels.cpu import library
from tercet_kernels.layout import TokenLayout
from tercet_kernels.recurrent import Columns, Conv, Decay, States

_IS_SIGMOID = {"silu": False, "sigmoid": True}


def causal_conv(
    x: Columns,
    conv: Conv,
    state: jax.Array,
    layout: TokenLayout,
    *,
    gates: tuple[Columns, Columns] | None = None,
) -> tuple[jax.Array, jax.Array]:
    return _convolve(x, conv, state, layout, gates, silu=False)


def gated_delta_rule(
    qkv: Columns,
    a: Columns,
    b: Columns,
    conv: Conv,
    decay: Decay,
    states: States,
    layout: TokenLayout,
    *,
    beta_scale: float = 1.0,
) -> tuple[jax.Array, States]:
    options = {"b_start": np.int64(b.start), "beta_scale": np.float32(beta_scale)}
    return _scan("delta_rule_scan", qkv, a, b.array, conv, decay, states, layout, **options)


def mamba2_scan(
    xbc: Columns,
    dt: Columns,
    conv: Conv,
    decay: Decay,
    skip: jax.Array,
    states: States,
    layout: TokenLayout,
    *,
    dt_limit: tuple[float, float] = (0.0, float("inf")),
) -> tuple[jax.Array, States]:
    limits = {"dt_min": np.float32(dt_limit[0]), "dt_max": np.float32(dt_limit[1])}
    return _scan("mamba2_scan", xbc, dt, skip, conv, decay, states, layout, **limits)


def gated_rms_norm(
    x: jax.Array,
    gate: Columns,
    weight: jax.Array,
    eps: float,
    num_rows: jax.Array,
    *,
    group_size: int,
    norm_before_gate: bool,
    activation: str = "silu",
) -> jax.Array:
    call = jax.ffi.ffi_call(library.target("gated_rms_norm"), jax.ShapeDtypeStruct(x.shape, jnp.float32))
    return call(
        *(jnp.asarray(each, jnp.float32) for each in (x, gate.array, weight)),
        jnp.asarray(num_rows, jnp.int32),
        gate_start=np.int64(gate.start),
        group_size=np.int64(group_size),
        norm_before_gate=norm_before_gate,
        sigmoid=_IS_SIGMOID[activation],
        eps=np.float32(eps),
    )


def _convolve(
    x: Columns,
    conv: Conv,
    state: jax.Array,
    layout: TokenLayout,
    gates: tuple[Columns, Columns] | None,
    *,
    silu: bool,
) -> tuple[jax.Array, jax.Array]:
    columns = x, *(gates or (x, x))
    inputs = *(each.array for each in columns), conv.weight, np.empty(0) if conv.bias is None else conv.bias
    starts = np.array([each.start for each in columns], np.int64)
    return _call("causal_conv", x.width, state, layout, inputs, starts=starts, gated=bool(gates), silu=silu)


def _scan(
    kernel: str,
    channels: Columns,
    time_steps: Columns,
    own_input: jax.Array,
    conv: Conv,
    decay: Decay,
    states: States,
    layout: TokenLayout,
    **attributes: Any,
) -> tuple[jax.Array, States]:
    """Run the convolution and then a scan. `own_input` is the one that only that scan takes."""
    mixed, history = _convolve(channels, conv, states[0], layout, None, silu=True)
    _, num_heads, _, value_dim = states[1].shape
    inputs, attributes["dt_start"] = (mixed, time_steps.array, *decay, own_input), np.int64(time_steps.start)
    out, matrices = _call(kernel, num_heads * value_dim, states[1], layout, inputs, **attributes)
    return out, (history, matrices)


def _call(
    kernel: str,
    width: int,
    state: jax.Array,
    layout: TokenLayout,
    inputs: tuple[ArrayLike, ...],
    **attributes: Any,
) -> tuple[jax.Array, jax.Array]:
    """Return a kernel's output [T, width] and the new state."""
    blocks = layout.states
    results = [
        jax.ShapeDtypeStruct(shape, jnp.float32) for shape in ((len(blocks.write), width), state.shape)
    ]
    out, state = jax.ffi.ffi_call(library.target(kernel), results, input_output_aliases={0: 1})(
        state,
        *(jnp.asarray(each, jnp.int32) for each in (layout.query_starts, blocks.read, blocks.write)),
        *(jnp.asarray(each, jnp.float32) for each in inputs),
        **attributes,
    )
    return out, state
