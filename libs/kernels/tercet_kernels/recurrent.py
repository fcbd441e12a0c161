"""The kernels of recurrent layers in plain JAX: token by token, in float32.

Each takes a layer's raw projections, and does all that lies between them and the layer's norm. A state array
is float32, with one whole state in each block. `layout.states` says which blocks are read and written.
Outputs have the dtype of the activations, and their rows of padding are unspecified.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp

from tercet_kernels.layout import NO_BLOCK, TokenLayout

L2_EPS = 1e-6  # Added to the sum of squares of a query or key.
GATES: dict[str, Callable[[jax.Array], jax.Array]] = {"silu": jax.nn.silu, "sigmoid": jax.nn.sigmoid}

# The convolution's last inputs [blocks, K - 1, C], oldest first, and a matrix for each head [blocks, H, *, *]
type States = tuple[jax.Array, jax.Array]


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Columns:
    """Some columns of a projection [T, N]. A kernel can read them in place, where a slice would be a copy."""

    array: jax.Array
    start: int = field(metadata={"static": True})
    width: int = field(metadata={"static": True})

    @classmethod
    def split(cls, array: jax.Array, *widths: int) -> list[Self]:
        """Return the leading runs of these widths."""
        return [cls(array, sum(widths[:index]), width) for index, width in enumerate(widths)]

    @classmethod
    def whole(cls, array: jax.Array) -> Self:
        return cls(array, 0, array.shape[1])

    def values(self) -> jax.Array:
        return self.array[:, self.start : self.start + self.width]


class Conv(NamedTuple):
    """A causal convolution of each channel by itself."""

    weight: jax.Array  # float32 [K, C]; the last row multiplies the newest token
    bias: jax.Array | None = None  # float32 [C]


class Decay(NamedTuple):
    """A state decays by exp(-exp(a_log) * step), where a token's step is softplus(projection + dt_bias)."""

    a_log: jax.Array  # float32 [H]
    dt_bias: jax.Array  # float32, as wide as the projection: [H], or [H * Dk] for a decay in each channel


def causal_conv(
    x: Columns,
    conv: Conv,
    state: jax.Array,
    layout: TokenLayout,
    *,
    gates: tuple[Columns, Columns] | None = None,
) -> tuple[jax.Array, jax.Array]:
    """Convolve x [T, C], with no activation. Return the output [T, C] and the new state [blocks, K - 1, C].

    The first of the `gates` multiplies the input, before it enters the state, and the second the output.
    """

    def step(states: tuple[jax.Array, ...], x: jax.Array, *gate: jax.Array) -> Any:
        out, history = _convolve(x * gate[0] if gate else x, conv, states[0])
        return out * gate[1] if gate else out, (history,)

    out, (state,) = _scan(step, (x, *(gates or ())), (state,), layout, x.width)
    return out, state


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
    """Run a gated delta net, or KDA, on matrices [blocks, H, Dk, Dv]. Return [T, H * Dv] and the new states.

    qkv [T, 2 * Hk * Dk + H * Dv] passes through the convolution and SiLU, and queries and keys are scaled to
    unit length. Head h uses the query and key h // (H / Hk). `a` gives the decay: [T, H], or for KDA
    [T, H * Dk]. A token writes with the strength beta_scale * sigmoid(b [T, H]).
    """
    _, num_heads, key_dim, value_dim = states[1].shape
    keys_width = (qkv.width - num_heads * value_dim) // 2

    def step(states: States, qkv: jax.Array, a: jax.Array, b: jax.Array) -> Any:
        qkv, history = _convolve(qkv, conv, states[0])
        q, k, v = jnp.split(jax.nn.silu(qkv), [keys_width, 2 * keys_width])
        q, k = (_for_each_head(_unit_length(x.reshape(-1, key_dim)), num_heads) for x in (q, k))
        time_step = jax.nn.softplus(a + decay.dt_bias).reshape(num_heads, -1)
        matrix = states[1] * jnp.exp(-jnp.exp(decay.a_log)[:, None] * time_step)[:, :, None]
        error = v.reshape(num_heads, value_dim) - _recall(matrix, k)
        matrix += k[:, :, None] * (beta_scale * jax.nn.sigmoid(b)[:, None] * error)[:, None]
        return _recall(matrix, q * key_dim**-0.5), (history, matrix)

    return _scan(step, (qkv, a, b), states, layout, num_heads * value_dim)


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
    """Run Mamba 2 on matrices [blocks, H, N, P]. Return the output [T, H * P] and the new states.

    xbc [T, H * P + 2 * G * N] passes through the convolution and SiLU, and gives x, B and C. Head h uses the
    B and C of group h // (H / G). dt [T, H] gives the time step, which is clamped to `dt_limit`. `skip` [H]
    is Mamba's D: the share of x that goes straight to the output.
    """
    _, num_heads, state_size, head_dim = states[1].shape

    def step(states: States, xbc: jax.Array, dt: jax.Array) -> Any:
        xbc, history = _convolve(xbc, conv, states[0])
        x, bc = jnp.split(jax.nn.silu(xbc), [num_heads * head_dim])
        x = x.reshape(num_heads, head_dim)
        b, c = (_for_each_head(each, num_heads) for each in bc.reshape(2, -1, state_size))
        time_step = jnp.clip(jax.nn.softplus(dt + decay.dt_bias), *dt_limit)
        matrix = states[1] * jnp.exp(-jnp.exp(decay.a_log) * time_step)[:, None, None]
        matrix += b[:, :, None] * (time_step[:, None] * x)[:, None]
        return _recall(matrix, c) + skip[:, None] * x, (history, matrix)

    return _scan(step, (xbc, dt), states, layout, num_heads * head_dim)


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
    """RMS-normalize each group of columns of x [T, N], before or after multiplying by activation(gate).

    The weight is [N], or [group_size] if the groups share it. The activation is one of `GATES`.
    """
    wide = x.astype(jnp.float32).reshape(len(x), -1, group_size)
    opening = GATES[activation](gate.values().astype(jnp.float32)).reshape(wide.shape)
    wide = wide if norm_before_gate else wide * opening
    wide *= jax.lax.rsqrt(jnp.square(wide).mean(-1, keepdims=True) + eps) * weight.reshape(-1, group_size)
    return (wide * opening if norm_before_gate else wide).reshape(x.shape).astype(x.dtype)


def _scan[Arrays: tuple[jax.Array, ...]](
    step: Callable[..., tuple[jax.Array, Arrays]],
    inputs: tuple[Columns, ...],
    pools: Arrays,
    layout: TokenLayout,
    width: int,
) -> tuple[jax.Array, Arrays]:
    """Call `step(states, *a token's inputs) -> (output, states)` for each real token, in order.

    All arithmetic is inside `step`, whose shapes depend on no batch, so neither do its bits.
    """
    rows = [jnp.asarray(each.values()) for each in inputs]
    starts, ends, sources, targets, num_runs = _runs(layout)

    def add_token(token: jax.Array, carry: tuple[jax.Array, Arrays]) -> tuple[jax.Array, Arrays]:
        out, states = carry
        row, states = step(states, *(each[token].astype(jnp.float32) for each in rows))
        return out.at[token].set(row.reshape(-1).astype(out.dtype)), states

    def add_run(run: jax.Array, carry: tuple[jax.Array, Arrays]) -> tuple[jax.Array, Arrays]:
        out, pools = carry
        states = jax.tree.map(lambda pool: jnp.where(sources[run] == NO_BLOCK, 0, pool[sources[run]]), pools)
        out, states = jax.lax.fori_loop(starts[run], ends[run], add_token, (out, states))
        return out, jax.tree.map(lambda pool, state: pool.at[targets[run]].set(state), pools, states)

    blank = jnp.zeros((len(rows[0]), width), rows[0].dtype)
    result: tuple[jax.Array, Arrays] = jax.lax.fori_loop(0, num_runs, add_run, (blank, pools))
    return result


def _runs(layout: TokenLayout) -> tuple[jax.Array, ...]:
    """Cut the tokens after each one whose state is written.

    Return each run's first token, its end, the blocks that it reads and writes, and the number of runs.
    """
    blocks, query_starts = layout.states, jnp.asarray(layout.query_starts)
    read, write = jnp.asarray(blocks.read), jnp.asarray(blocks.write)
    (lasts,) = jnp.nonzero(write != NO_BLOCK, size=len(write))
    starts = jnp.roll(lasts + 1, 1).at[0].set(0)
    seqs = jnp.searchsorted(query_starts[1:], starts, side="right", method="compare_all")
    sources = jnp.where(starts == query_starts[seqs], read[seqs], write[starts - 1])
    return starts, lasts + 1, sources, write[lasts], (write != NO_BLOCK).sum()


def _convolve(x: jax.Array, conv: Conv, history: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Return one token's output, and the inputs that the next token needs."""
    window = jnp.concatenate([history, x[None]])
    out = (window * conv.weight).sum(0)
    return out if conv.bias is None else out + conv.bias, window[1:]


def _unit_length(x: jax.Array) -> jax.Array:
    return x * jax.lax.rsqrt(jnp.square(x).sum(-1, keepdims=True) + L2_EPS)


def _for_each_head(shared: jax.Array, num_heads: int) -> jax.Array:
    return shared.repeat(num_heads // len(shared), axis=0)


def _recall(matrix: jax.Array, key: jax.Array) -> jax.Array:
    """Multiply each head's key [H, K] by its matrix [H, K, V]."""
    return (matrix * key[:, :, None]).sum(1)
