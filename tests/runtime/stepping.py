"""Runs a Model step by step, as a worker would, on a pool whose blocks are handed out in shuffled order."""

import jax
import jax.numpy as jnp
import numpy as np

from tercet_kernels.layout import TokenLayout
from tercet_runtime.meshes import BY_DEVICE, WHOLE, specs_of

MAX_SEQS = 4


class Stepper:
    def __init__(self, model, platform, *, context=128):
        self._model = model
        block_size = platform.block_size(context, MAX_SEQS)
        blocks_per_seq = -(-context // block_size)
        num_blocks = 1 + MAX_SEQS * blocks_per_seq
        self._block_size = block_size
        self._tables = np.random.default_rng(0).permutation(np.arange(1, num_blocks)).reshape(MAX_SEQS, -1)
        self._shapes = platform.cache_shapes(model.attention_layers, num_blocks, block_size)
        options = dict(platform.compiler_options)
        per_device, weights = platform.meshes.per_device, specs_of(model.weights)
        forward = per_device(model.forward, (weights, BY_DEVICE, WHOLE, WHOLE), (WHOLE, BY_DEVICE))
        self._forward = jax.jit(forward, donate_argnums=1, compiler_options=options)
        self._logits = jax.jit(
            per_device(model.logits, (weights, WHOLE, WHOLE), WHOLE), compiler_options=options
        )
        self.reset()

    def reset(self, fill=0.0):
        """Forgets every sequence, and sets every slot of the pool to `fill`."""
        self.cache = [
            jnp.full(shape.shape, fill, shape.dtype, device=shape.sharding) for shape in self._shapes
        ]
        self._lengths = [0] * MAX_SEQS

    def step(self, chunks, bucket):
        """Appends {sequence: tokens}. Returns {sequence: (hidden states, logits)}, a row for each token."""
        token_ids, layout = self.inputs(chunks, bucket)
        hidden, self.cache = self._forward(self._model.weights, self.cache, token_ids, layout)
        logits = np.asarray(self._logits(self._model.weights, hidden, layout.num_tokens))
        hidden = np.asarray(hidden)
        rows = map(slice, layout.query_starts, layout.query_starts[1:])
        return {seq: (hidden[own], logits[own]) for seq, own in zip(chunks, rows, strict=False)}

    def run(self, tokens, chunk_sizes, bucket):
        """One new sequence, alone, in these chunks. Returns its (hidden states, logits)."""
        self._lengths[0] = 0
        chunks = np.split(np.asarray(tokens), np.cumsum(chunk_sizes)[:-1])
        hidden, logits = zip(*(self.step({0: chunk}, bucket)[0] for chunk in chunks), strict=True)
        return np.concatenate(hidden), np.concatenate(logits)

    def inputs(self, chunks, bucket):
        token_ids, positions = np.zeros((2, bucket), np.int32)
        query_starts = np.zeros(MAX_SEQS + 1, np.int32)
        kv_lens = np.zeros(MAX_SEQS, np.int32)
        tables = np.zeros(self._tables.shape, np.int32)
        for row, (seq, tokens) in enumerate(chunks.items()):
            own = slice(query_starts[row], query_starts[row] + len(tokens))
            token_ids[own] = tokens
            positions[own] = self._lengths[seq] + np.arange(len(tokens))
            query_starts[row + 1 :] = own.stop
            kv_lens[row] = self._lengths[seq] = self._lengths[seq] + len(tokens)
            used = -(-kv_lens[row] // self._block_size)
            tables[row, :used] = self._tables[seq, :used]
        is_decode = [len(tokens) == 1 for tokens in chunks.values()]
        counts = map(np.int32, (len(chunks), [*is_decode, False].index(False), query_starts[-1]))
        return token_ids, TokenLayout(positions, query_starts, kv_lens, tables, *counts)
