"""Random sequences, fed step by step through a paged attention kernel."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from tercet_kernels.layout import TokenLayout

BLOCK_SIZE = 16
SCALE = 0.3


class Sequence(NamedTuple):
    q: np.ndarray
    k: np.ndarray
    v: np.ndarray
    blocks: np.ndarray


def random_sequences(lengths, num_heads, num_kv_heads, head_dim):
    """Their blocks are shuffled. Block 0, where padding points, belongs to none of them."""
    rng = np.random.default_rng(0)
    counts = [-(-length // BLOCK_SIZE) for length in lengths]
    tables = np.split(1 + rng.permutation(sum(counts)), np.cumsum(counts)[:-1])
    heads = (num_heads, num_kv_heads, num_kv_heads)
    return [
        Sequence(*(rng.standard_normal((length, count, head_dim), np.float32) for count in heads), table)
        for length, table in zip(lengths, tables, strict=True)
    ]


def share_prefix(sequences, source, target, num_tokens):
    """Gives one sequence another's first tokens, and their blocks, as a prefix-cache hit does."""
    for theirs, ours in zip(sequences[source][:3], sequences[target][:3], strict=True):
        ours[:num_tokens] = theirs[:num_tokens]
    num_blocks = num_tokens // BLOCK_SIZE
    sequences[target].blocks[:num_blocks] = sequences[source].blocks[:num_blocks]


def nan_cache(kernels, sequences, dtype):
    num_blocks = 1 + sum(len(sequence.blocks) for sequence in sequences)
    shape = kernels.cache_shape(num_blocks, BLOCK_SIZE, *sequences[0].k.shape[1:])
    return jnp.asarray(np.full(shape, np.nan, dtype))


def step_inputs(sequences, chunks, bucket):
    """q, k, v and the layout for chunks of (sequence index, start, end). Padding rows hold NaN."""
    num_slots = len(sequences) + 1
    width = max(len(sequence.blocks) for sequence in sequences) + 1
    qkv = [np.full((bucket, *array.shape[1:]), np.nan, np.float32) for array in sequences[0][:3]]
    positions, starts = np.zeros(bucket, np.int32), np.zeros(num_slots + 1, np.int32)
    kv_lens, tables = np.zeros(num_slots, np.int32), np.zeros((num_slots, width), np.int32)
    for slot, (index, start, end) in enumerate(chunks):
        sequence = sequences[index]
        starts[slot + 1 :] = starts[slot] + end - start
        rows = slice(starts[slot], starts[slot + 1])
        for padded, array in zip(qkv, sequence[:3], strict=True):
            padded[rows] = array[start:end]
        positions[rows], kv_lens[slot] = np.arange(start, end), end
        tables[slot, : len(sequence.blocks)] = sequence.blocks
    counts = np.int32(len(chunks)), np.int32(0), starts[-1]
    return *qkv, TokenLayout(positions, starts, kv_lens, tables, *counts)


def rotary_inputs(sequences, chunks, bucket):
    """The qkv, cos and sin of `rotary_attention`, the q, k and v that they stand for, and the layout."""
    q, k, v, layout = step_inputs(sequences, chunks, bucket)
    half = q.shape[2] // 2
    cos, sin = np.random.default_rng(1).uniform(-1, 1, (2, bucket, 2 * half)).astype(np.float32)
    signed = sin * np.repeat(np.float32([-1, 1]), half)
    turned = [x * cos[:, None] + np.roll(x, half, axis=2) * signed[:, None] for x in (q, k)]
    return (np.concatenate([q, k, v], axis=1), cos, sin), (*turned, v), layout


@functools.cache
def jitted_attention(kernels, **options):
    return jax.jit(functools.partial(kernels.paged_attention, scale=SCALE, **options), donate_argnums=3)


def run_steps(kernels, sequences, steps, bucket, cache_dtype, **options):
    """Each sequence's outputs, with zeros for tokens that no step had, and the final cache."""
    by_head = {name: options.pop(name, None) for name in ("sinks", "alibi_slopes")}
    cache = nan_cache(kernels, sequences, cache_dtype)
    outputs = [np.zeros_like(sequence.q) for sequence in sequences]
    for chunks in steps:
        q, k, v, layout = step_inputs(sequences, chunks, bucket)
        for slot, (_, start, _) in enumerate(chunks):  # Blocks that have left the window are gone.
            layout.block_tables[
                slot, : max(0, start + 1 - options.get("window", start + 1)) // BLOCK_SIZE
            ] = 0
        out, cache = jitted_attention(kernels, **options)(q, k, v, cache, layout, **by_head)
        for (index, start, end), row in zip(chunks, layout.query_starts, strict=False):
            outputs[index][start:end] = np.asarray(out)[row : row + end - start]
    return outputs, np.asarray(cache)


def random_steps(sequences, max_chunk, seed):
    """Steps that cover every sequence, in chunks of random size and in random company."""
    rng = np.random.default_rng(seed)
    done, steps = [0] * len(sequences), []
    while waiting := [index for index, sequence in enumerate(sequences) if done[index] < len(sequence.q)]:
        steps.append([])
        for index in rng.permutation(waiting)[: rng.integers(1, len(waiting) + 1)]:
            end = min(done[index] + rng.integers(1, max_chunk + 1), len(sequences[index].q))
            steps[-1].append((index, done[index], end))
            done[index] = end
    return steps
