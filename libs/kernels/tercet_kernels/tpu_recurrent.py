"""A TPU's recurrent layers, by tokamax's kernels. `chunked_scan.py` does what those cannot."""

import functools
import math

import jax
import jax.numpy as jnp
from jax.experimental.pallas import tpu as pltpu
from tokamax._src.ops.causal_conv1d_gated_delta_rule.config import AttentionMode, GDNConfig
from tokamax._src.ops.causal_conv1d_gated_delta_rule.wrapper import fused_conv1d_gdn
from tokamax._src.ops.experimental.ragged_causal_conv1d.causal_conv1d import ragged_causal_conv1d
from tokamax._src.ops.experimental.ssd_scan.ssd_scan import ssd_scan

from tercet_kernels.chunked_scan import Tokens
from tercet_kernels.launcher import Launcher
from tercet_kernels.layout import NO_BLOCK, TokenLayout
from tercet_kernels.recurrent import Columns, Conv, Decay, States

MAMBA2_CHUNK_TOKENS = 128
_LANES = 128
_OLDEST_WITH_DELTA_KERNEL = 6  # tokamax supports it on none before.
_CONV_TILE_TOKENS = 16  # The kernel's loop over them is unrolled, and it holds a state for each.


def why_no_conv_kernel(conv: Conv) -> str | None:
    """Return what keeps `convolve` from taking this convolution, if anything does."""
    kernel_size, channels = conv.weight.shape
    if channels % _LANES:
        return f"a shard's {channels} channels are no multiple of {_LANES}"
    return None if 2 <= kernel_size <= _CONV_TILE_TOKENS else f"it has {kernel_size} taps"


def why_no_delta_kernel(
    chip: pltpu.TpuInfo, states: States, max_window: int, beta_scale: float
) -> str | None:
    """Return what keeps `gated_delta_rule` from taking such a layer, if anything does."""
    key_dim, value_dim = states[1].shape[2:]
    if chip.generation < _OLDEST_WITH_DELTA_KERNEL:
        return "tokamax's needs v6e or later"
    if key_dim % _LANES or value_dim % _LANES:
        return f"its heads of {key_dim} by {value_dim} are no multiples of {_LANES}"
    # The kernel double-buffers the state that a row reads and each that it writes, and works on two more.
    state_bytes = sum(math.prod(pool.shape[1:]) * pool.dtype.itemsize for pool in states)
    if 2 * (max_window + 2) * state_bytes > GDNConfig.get_vmem_limit_bytes(
        max_window, chip.vmem_capacity_bytes
    ):
        return f"its states for {max_window - 1} drafts do not fit vector memory"
    return None if beta_scale == 1 else "tokamax's does not scale beta"


def convolve(
    x: jax.Array, conv: Conv, histories: jax.Array, layout: TokenLayout, *, launch: Launcher
) -> jax.Array:
    """`chunked_scan.convolve`.

    The kernel can write only a sequence's last state, over the one that it read. So it works on the step's
    copy of the states, and what it writes there is dropped.
    """
    return launch(_conv_kernel, x, histories, *conv, layout.query_starts, layout.num_seqs)


@jax.jit  # So that layers share one trace.
def _conv_kernel(
    x: jax.Array,
    histories: jax.Array,
    weight: jax.Array,
    bias: jax.Array | None,
    query_starts: jax.Array,
    num_seqs: jax.Array,
) -> jax.Array:
    seqs, distribution = jnp.arange(len(histories)), jnp.array([0, num_seqs, num_seqs])
    inputs = x, histories, weight.T[:, None], bias, query_starts, seqs, seqs < num_seqs, distribution
    return ragged_causal_conv1d(*inputs, tile_size=_CONV_TILE_TOKENS, interpret=False)[0]


def advance_mamba2(tokens: Tokens, matrices: jax.Array, *, launch: Launcher) -> tuple[jax.Array, jax.Array]:
    """`chunked_scan.advance_chunk`, for Mamba 2.

    The kernel would take a whole step, but only with every sequence padded to whole chunks, and with a copy
    of the state for each chunk. So it is given one chunk at a time.
    """
    values, log_decays, keys, queries = (
        each.swapaxes(0, 1)[None] for each in (tokens.values, tokens.log_decays, tokens.keys, tokens.queries)
    )
    out, final = launch(_ssd_kernel, values, log_decays[..., 0], keys, queries, matrices.swapaxes(1, 2)[None])
    return out[0].swapaxes(0, 1), final[0].swapaxes(1, 2)


@jax.jit
def _ssd_kernel(*inputs: jax.Array) -> tuple[jax.Array, jax.Array]:
    *chunk, initial = inputs
    return ssd_scan(*chunk, jnp.zeros(1, jnp.int32), initial, jnp.ones(1, bool), interpret=False)


def gated_delta_rule(
    qkv: Columns,
    a: Columns,
    b: Columns,
    conv: Conv,
    decay: Decay,
    states: States,
    layout: TokenLayout,
    *,
    launch: Launcher,
) -> tuple[jax.Array, States]:
    """`recurrent.gated_delta_rule`, with beta unscaled. The kernel does the convolution too."""
    _, num_heads, key_dim, value_dim = states[1].shape
    blocks, is_kda = layout.states, a.width > num_heads
    has_state, checkpoints = blocks.read != NO_BLOCK, _checkpoints(layout)
    read_offsets = None
    if blocks.max_window > 1:  # The kernel then reads from among the checkpoints.
        is_read = checkpoints == blocks.read[:, None]
        read_offsets = is_read.argmax(1)
        states = _copy_blocks(states, blocks.read, checkpoints[:, 0], has_state & ~is_read.any(1))
    checkpoints = jnp.maximum(checkpoints, 0)
    states, out = launch(
        fused_conv1d_gdn,
        qkv.values(),
        *(each.values().astype(qkv.array.dtype) for each in (b, a)),
        states,
        conv.weight.T[:, None],
        conv.bias,
        decay.a_log,
        decay.dt_bias.reshape(num_heads, key_dim) if is_kda else decay.dt_bias,
        layout.query_starts,
        checkpoints[:, 0],
        jnp.array([blocks.num_windows, blocks.num_windows, layout.num_seqs]),
        jnp.diff(layout.query_starts) + has_state,  # It reads a state if this is more than the new tokens.
        jnp.maximum(blocks.read, 0),
        read_offsets,
        checkpoints if blocks.max_window > 1 else None,
        n_kq=(qkv.width - num_heads * value_dim) // (2 * key_dim),
        n_v=num_heads,
        d_k=key_dim,
        d_v=value_dim,
        kernel_size=len(conv.weight),
        attention_mode=AttentionMode.KDA if is_kda else AttentionMode.GDN,
        num_spec_tokens=blocks.max_window - 1,
    )
    return out, states


def _checkpoints(layout: TokenLayout) -> jax.Array:
    """Return the blocks that each sequence writes, in order, and then the one that it reads: [S, window]."""
    blocks, ends = layout.states, layout.query_starts[1:]
    is_window = jnp.arange(len(ends)) < blocks.num_windows
    rows = jnp.where(is_window, layout.query_starts[:-1], ends - 1)[:, None] + jnp.arange(blocks.max_window)
    return jnp.where(rows < ends[:, None], jnp.asarray(blocks.write)[rows], blocks.read[:, None])


def _copy_blocks(states: States, sources: jax.Array, targets: jax.Array, is_wanted: jax.Array) -> States:
    """Copy the wanted blocks one by one, so that a step with none pays nothing."""
    (seqs,) = jnp.nonzero(is_wanted, size=len(is_wanted))
    sources, targets = jnp.asarray(sources)[seqs], targets[seqs]

    def copy(index: jax.Array, pool: jax.Array) -> jax.Array:
        return pool.at[targets[index]].set(pool[sources[index]])

    history, matrices = map(functools.partial(jax.lax.fori_loop, 0, is_wanted.sum(), copy), states)
    return history, matrices
