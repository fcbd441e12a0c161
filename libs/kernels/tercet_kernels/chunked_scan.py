"""The kernels of `recurrent.py` in forms that suit an accelerator, still in plain JAX.

A prompt goes through a chunk at a time, as products of matrices. Decodes and drafts, which write a state
after every token, go a few sequences at a time. Both loops stop at the last real sequence.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp

from tercet_kernels.layout import NO_BLOCK, TokenLayout
from tercet_kernels.recurrent import L2_EPS, Columns, Conv, Decay, States

_CHUNK_TOKENS = 64
_TILE_SEQS = 8
_einsum = functools.partial(jnp.einsum, precision=jax.lax.Precision.HIGHEST)


class Tokens(NamedTuple):
    """What a scan takes from each token, in float32. A token of zeros leaves the state as it is."""

    queries: jax.Array  # [T, G, K]; head h has those of group h // (H / G)
    keys: jax.Array  # [T, G, K]
    values: jax.Array  # [T, H, V]
    log_decays: jax.Array  # [T, H, 1], or [T, H, K] if the rows of a matrix differ
    # [T, H, 1], for the delta rule: a token writes beta * (its value - what its key reads). Otherwise it
    # writes its value.
    betas: jax.Array | None = None


# Takes one sequence's matrices [H, K, V] through some tokens, and returns the outputs [T, H, V] too.
type Advance = Callable[[Tokens, jax.Array], tuple[jax.Array, jax.Array]]
# Convolves x [T, C], given each sequence's earlier inputs [S, K - 1, C]. All are float32.
type Convolve = Callable[[jax.Array, Conv, jax.Array, TokenLayout], jax.Array]


def convolve(x: jax.Array, conv: Conv, histories: jax.Array, layout: TokenLayout) -> jax.Array:
    out = (_last_inputs(x, histories, layout, jnp.arange(len(x)), len(conv.weight)) * conv.weight).sum(1)
    return out if conv.bias is None else out + conv.bias


def advance_chunk(tokens: Tokens, matrices: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Each token reads the matrices, decayed since the chunk's start, and the writes before it."""
    queries, keys, values, log_decays, betas = _with_own_keys(tokens)
    totals = jnp.cumsum(log_decays, 0)
    is_visible = jnp.tri(len(keys), dtype=bool)[:, :, None, None]
    between = jnp.exp(jnp.where(is_visible, totals[:, None] - totals, -jnp.inf))

    def read_matrices(readers: jax.Array) -> jax.Array:
        return _einsum("thk,hkv->thv", readers * jnp.exp(totals), matrices)

    def overlaps(readers: jax.Array) -> jax.Array:
        """How much of token s's write token t reads: [H, t, s]."""
        if between.shape[-1] == 1:
            return _einsum("thk,shk->hts", readers, keys) * between[..., 0].transpose(2, 0, 1)
        return (readers[:, None] * keys * between).sum(-1).transpose(2, 0, 1)

    writes = values
    if betas is not None:  # Each write depends on those before it.
        errors = (betas * (values - read_matrices(keys))).swapaxes(0, 1)
        coupling = betas.swapaxes(0, 1) * overlaps(keys)
        writes = jax.lax.linalg.triangular_solve(
            coupling, errors, left_side=True, lower=True, unit_diagonal=True
        ).swapaxes(0, 1)
    out = read_matrices(queries) + _einsum("hts,shv->thv", overlaps(queries), writes)
    written = _einsum("thk,thv->hkv", keys * jnp.exp(totals[-1] - totals), writes)
    return out, matrices * jnp.exp(totals[-1])[:, :, None] + written


def causal_conv(
    x: Columns,
    conv: Conv,
    state: jax.Array,
    layout: TokenLayout,
    *,
    gates: tuple[Columns, Columns] | None = None,
    convolve: Convolve = convolve,
) -> tuple[jax.Array, jax.Array]:
    inputs = _wide(x) * _wide(gates[0]) if gates else _wide(x)
    out, state = _convolve_and_save(inputs, conv, state, layout, convolve)
    return (out * _wide(gates[1]) if gates else out).astype(x.array.dtype), state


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
    convolve: Convolve = convolve,
) -> tuple[jax.Array, States]:
    _, num_heads, key_dim, value_dim = states[1].shape
    mixed, history = _convolve_and_save(_wide(qkv), conv, states[0], layout, convolve)
    both, values = jnp.split(jax.nn.silu(mixed), [qkv.width - num_heads * value_dim], axis=1)
    both = both.reshape(len(mixed), 2, -1, key_dim)
    both *= jax.lax.rsqrt(jnp.square(both).sum(-1, keepdims=True) + L2_EPS)
    time_steps = jax.nn.softplus(_wide(a) + decay.dt_bias).reshape(len(mixed), num_heads, -1)
    tokens = Tokens(
        queries=both[:, 0] * key_dim**-0.5,
        keys=both[:, 1],
        values=values.reshape(-1, num_heads, value_dim),
        log_decays=-jnp.exp(decay.a_log)[:, None] * time_steps,
        betas=beta_scale * jax.nn.sigmoid(_wide(b))[:, :, None],
    )
    out, matrices = _scan(tokens, states[1], layout, advance_chunk, _CHUNK_TOKENS)
    return out.reshape(len(out), -1).astype(qkv.array.dtype), (history, matrices)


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
    convolve: Convolve = convolve,
    advance: Advance = advance_chunk,
    chunk_tokens: int = _CHUNK_TOKENS,
) -> tuple[jax.Array, States]:
    _, num_heads, state_size, head_dim = states[1].shape
    mixed, history = _convolve_and_save(_wide(xbc), conv, states[0], layout, convolve)
    x, both = jnp.split(jax.nn.silu(mixed), [num_heads * head_dim], axis=1)
    x, both = x.reshape(-1, num_heads, head_dim), both.reshape(len(mixed), 2, -1, state_size)
    time_steps = jnp.clip(jax.nn.softplus(_wide(dt) + decay.dt_bias), *dt_limit)[:, :, None]
    tokens = Tokens(both[:, 1], both[:, 0], time_steps * x, -jnp.exp(decay.a_log)[:, None] * time_steps)
    out, matrices = _scan(tokens, states[1], layout, advance, chunk_tokens)
    return (out + skip[:, None] * x).reshape(len(out), -1).astype(xbc.array.dtype), (history, matrices)


def _convolve_and_save(
    x: jax.Array, conv: Conv, pool: jax.Array, layout: TokenLayout, convolve: Convolve
) -> tuple[jax.Array, jax.Array]:
    blocks = layout.states
    histories, write = _read(pool, blocks.read), jnp.asarray(blocks.write)
    most_writers = min(len(x), len(histories) * blocks.max_window)
    (writers,) = jnp.nonzero(write != NO_BLOCK, size=most_writers, fill_value=len(x))
    targets = write.at[writers].get(mode="fill", fill_value=NO_BLOCK)
    saved = _last_inputs(x, histories, layout, writers, pool.shape[1])
    return convolve(x, conv, histories, layout), _write(pool, targets, saved)


def _last_inputs(
    x: jax.Array, histories: jax.Array, layout: TokenLayout, tokens: jax.Array, count: int
) -> jax.Array:
    """Return the `count` inputs of its sequence that end with each of these tokens: [tokens, count, C]."""
    starts, num_kept = jnp.asarray(layout.query_starts), histories.shape[1]
    seqs = jnp.searchsorted(starts[1:-1], tokens, side="right", method="compare_all")[:, None]
    rows = tokens[:, None] + jnp.arange(1 - count, 1)
    in_history = len(x) + (seqs + 1) * num_kept + rows - starts[seqs]
    inputs = jnp.concatenate([x, histories.reshape(-1, x.shape[1])])
    return inputs[jnp.where(rows < starts[seqs], in_history, rows)]


def _scan(
    tokens: Tokens, pool: jax.Array, layout: TokenLayout, advance: Advance, chunk_tokens: int
) -> tuple[jax.Array, jax.Array]:
    """Return all outputs [T, H, V], and the new pool of matrices."""
    bucket = len(tokens.values)
    size = min(chunk_tokens, 1 << (bucket.bit_length() - 1))
    tokens = jax.tree.map(lambda each: jnp.pad(each, ((0, size), (0, 0), (0, 0))), tokens)
    out, pool = _scan_windows(tokens, pool, layout)
    blocks, starts = jax.tree.map(jnp.asarray, (layout.states, layout.query_starts))

    def add_sequence(seq: jax.Array, carry: States) -> States:
        (out, pool), start, end = carry, starts[seq], starts[seq + 1]

        def add_chunk(index: jax.Array, carry: States) -> States:
            first = start + index * size
            is_real = (first + jnp.arange(size) < end)[:, None, None]
            chunk = jax.tree.map(
                lambda each: jnp.where(is_real, jax.lax.dynamic_slice_in_dim(each, first, size), 0), tokens
            )
            rows, matrices = advance(chunk, carry[1])
            # Rows past the sequence's end are those of later ones, which write them again.
            return jax.lax.dynamic_update_slice_in_dim(carry[0], rows, first, 0), matrices

        carry = out, _read(pool, blocks.read[seq])
        out, matrices = jax.lax.fori_loop(0, -((start - end) // size), add_chunk, carry)
        return out, _write(pool, blocks.write[end - 1], matrices)

    out, pool = jax.lax.fori_loop(blocks.num_windows, layout.num_seqs, add_sequence, (out, pool))
    return out[:bucket], pool


def _scan_windows(tokens: Tokens, pool: jax.Array, layout: TokenLayout) -> tuple[jax.Array, jax.Array]:
    """Scan the leading sequences, which write a state after each token."""
    blocks, starts = jax.tree.map(jnp.asarray, (layout.states, layout.query_starts))
    tile_seqs = min(_TILE_SEQS, len(blocks.read))

    def add_tile(tile: jax.Array, carry: States) -> States:
        (out, pool), seqs = carry, tile * tile_seqs + jnp.arange(tile_seqs)
        matrices = _read(pool, blocks.read[seqs])
        for offset in range(blocks.max_window):
            rows = starts[seqs] + offset
            is_real = (seqs < blocks.num_windows) & (rows < starts[seqs + 1])
            results, matrices = _step(_take(tokens, rows), matrices)
            out = _write(out, jnp.where(is_real, rows, NO_BLOCK), results)
            pool = _write(pool, jnp.where(is_real, blocks.write[rows], NO_BLOCK), matrices)
        return out, pool

    num_tiles = -(-blocks.num_windows // tile_seqs)
    result: States = jax.lax.fori_loop(0, num_tiles, add_tile, (jnp.zeros_like(tokens.values), pool))
    return result


def _step(tokens: Tokens, matrices: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Take each sequence's matrices [S, H, K, V] through one token."""
    queries, keys, values, log_decays, betas = _with_own_keys(tokens)
    matrices = matrices * jnp.exp(log_decays)[..., None]
    writes = values if betas is None else betas * (values - (keys[..., None] * matrices).sum(-2))
    matrices += keys[..., None] * writes[:, :, None]
    return (queries[..., None] * matrices).sum(-2), matrices


def _take(tokens: Tokens, rows: jax.Array) -> Tokens:
    return Tokens._make(None if each is None else each[rows] for each in tokens)


def _with_own_keys(tokens: Tokens) -> Tokens:
    """Repeat the groups' queries and keys, so that each head has its own."""
    copies = tokens.values.shape[1] // tokens.keys.shape[1]
    return tokens._replace(queries=tokens.queries.repeat(copies, 1), keys=tokens.keys.repeat(copies, 1))


def _read(pool: jax.Array, blocks: jax.Array) -> jax.Array:
    """NO_BLOCK reads as zeros."""
    return jnp.asarray(pool).at[blocks].get(mode="fill", fill_value=0, wrap_negative_indices=False)


def _write(pool: jax.Array, blocks: jax.Array, states: jax.Array) -> jax.Array:
    """NO_BLOCK writes nothing."""
    return jnp.asarray(pool).at[blocks].set(states, mode="drop", wrap_negative_indices=False)


def _wide(columns: Columns) -> jax.Array:
    return jnp.asarray(columns.values(), jnp.float32)
