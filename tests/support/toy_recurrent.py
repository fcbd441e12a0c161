"""A tiny recurrent model in plain JAX, for any mesh, and the same model in NumPy with no state.

Its convolution has channels for each head and channels that all heads share, as Mamba's does. It forgets so
slowly that a stale or misplaced state changes the tokens.
"""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np

from tercet_kernels import reference
from tercet_platform.meshes import MODEL_AXIS
from tercet_runtime import pipeline_stages
from tercet_runtime.model import AttentionSpec
from tercet_runtime.state.recurrent import ConvSpec, ScanSpec, Section
from tests.support.toy_model import toy_model

BAD_TOKEN = 202  # Its embedding is NaN, and it is never the likeliest.
_HEADS, _HEAD_DIM, _SHARED, _WIDTH = 4, 8, 2, 32
_TAPS, _DECAY = (0.3, -0.5, 0.8), 0.97
_WEIGHTS = {name: np.array(each) for name, each in toy_model().weights.items()}
_WEIGHTS["tokens"][BAD_TOKEN], _WEIGHTS["head"][:, BAD_TOKEN] = np.nan, 0


def _mixer(x, states, layout, shards):
    """Follows `StateBlocks` token by token, writing in place, so a block that two rows use shows."""
    blocks, tokens, width = layout.states, jnp.arange(len(x)), _WIDTH // shards
    first = width * jax.lax.axis_index(MODEL_AXIS) if shards > 1 else 0
    inputs = jnp.hstack([jax.lax.dynamic_slice_in_dim(x, first, width, 1), x[:, :_SHARED]])
    rows = jnp.searchsorted(layout.query_starts[1:], tokens, side="right")

    def step(carried, token):
        (own, states), (new, starts_row, read, write) = carried, token
        past, matrix = (
            jnp.where(starts_row, jnp.where(read < 0, 0, stored[read]), running)
            for running, stored in zip(own, states, strict=True)
        )
        window = jnp.vstack([past, new])
        y = jnp.tanh(jnp.array(_TAPS) @ window)
        own = window[1:], _DECAY * matrix + y[:width].reshape(-1, _HEAD_DIM, 1) * y[width:]
        block = jnp.where(write < 0, len(states[0]), write)
        states = [stored.at[block].set(each, mode="drop") for stored, each in zip(states, own, strict=True)]
        return (own, states), own[1].sum(-1).ravel()

    each = inputs, tokens == layout.query_starts[rows], blocks.read[rows], blocks.write
    (_, states), out = jax.lax.scan(step, ((states[0][0], states[1][0]), states), each)
    return (jax.lax.all_gather(out, MODEL_AXIS, axis=1, tiled=True) if shards > 1 else out), states


def recurrent_toy_model(kinds, platform):
    """A layer for each letter of `kinds`, spread evenly over the stages: R is recurrent and A attention."""
    num_stages, shards = platform.meshes.parallelism.stages, platform.meshes.parallelism.shards
    stages = [index * num_stages // len(kinds) for index in range(len(kinds))]
    sections, layers = (Section(_HEADS, _HEAD_DIM), Section(1, _SHARED)), []
    for kind, stage in zip(kinds, stages, strict=True):
        if kind == "A":
            layers.append(AttentionSpec(1, 1, _WIDTH, stage=stage, kv_copies=shards))
        else:
            layers.append(ConvSpec(_HEADS, len(_TAPS), sections, shards, stage=stage))
            layers.append(ScanSpec(_HEADS, (_HEAD_DIM, _SHARED), shards, stage=stage))

    def forward(weights, cache, token_ids, layout):
        x, left, updated = weights["tokens"][token_ids], iter(cache), []
        for index, kind in enumerate(kinds):
            if index and stages[index] != stages[index - 1]:
                pipeline_stages.begin_next_stage(x)
            if kind == "A":
                qkv = (x @ weights["qkv"])[:, :, None, :]
                out, *arrays = reference.paged_attention(*qkv, next(left), layout.of_group(0), scale=0.1)
            else:
                out, arrays = _mixer(x, [next(left), next(left)], layout, shards)
            x, updated = x + out.reshape(x.shape) / 2, updated + arrays
        return jnp.sin(x), updated

    placed = [
        {name: platform.meshes.place(weight, stage) for name, weight in _WEIGHTS.items()}
        for stage in range(num_stages)
    ]
    return dataclasses.replace(
        toy_model(forward),
        attention_layers=tuple(layers),
        weights=placed[0],
        stage_weights=tuple(map(jax.tree.leaves, placed)),
    )


def greedy_tokens(prompt, length, kinds):
    """The prompt and what follows it, in float64."""
    token_ids = list(prompt)
    while len(token_ids) < length:
        x, count = _WEIGHTS["tokens"][token_ids].astype(np.float64), len(token_ids)
        for kind in kinds:
            if kind == "A":
                q, k, v = x @ _WEIGHTS["qkv"]
                shares = np.tril(np.exp(q @ k.T * 0.1))
                out = shares @ v / shares.sum(-1, keepdims=True)
            else:
                padded = np.pad(x, ((len(_TAPS) - 1, 0), (0, 0)))
                y = np.tanh(sum(tap * padded[lag : lag + count] for lag, tap in enumerate(_TAPS)))
                decays = np.tril(_DECAY ** np.subtract.outer(range(count), range(count)))
                out = decays @ (y * y[:, :_SHARED].sum(1, keepdims=True))
            x = x + out / 2
        token_ids.append(int((np.sin(x[-1]) @ _WEIGHTS["head"]).argmax()))
    return token_ids
