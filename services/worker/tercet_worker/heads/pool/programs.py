"""The pool head's one program, which goes from a step's hidden states to a row of numbers for each input."""

from collections.abc import Iterator

import jax
import numpy as np

from tercet_kernels.pooling import PooledTokens, pool
from tercet_platform import Platform
from tercet_runtime.execution.packing import Int32Array
from tercet_runtime.execution.programs import LoweredProgram, ProgramKey
from tercet_runtime.model import FlatWeights
from tercet_worker.capacity import Capacity
from tercet_worker.programs.forward import ForwardPass

_FLOAT32_BYTES = 4


def input_size(tokens: int, rows: int) -> int:
    return tokens + 3 * rows + 1


def split_input[A: (Int32Array, jax.Array)](packed: A, tokens: int) -> tuple[PooledTokens, A]:
    """Return the parts of one rank's input: what each row pools, and the number of real rows [1]."""
    rows = (len(packed) - tokens) // 3
    origins, firsts, ends = (packed[start : start + rows] for start in tokens + rows * np.arange(3))
    return PooledTokens(packed[:tokens], origins, firsts, ends), packed[-1:]


def lower_bucket(forward: ForwardPass, tokens: int, hidden: jax.ShapeDtypeStruct) -> Iterator[LoweredProgram]:
    model = forward.model

    def pool_and_project(flat: FlatWeights, states: jax.Array, packed: jax.Array) -> jax.Array:
        assert model.pooling
        pooled_tokens, num_rows = split_input(packed, tokens)
        pooled = pool(states, pooled_tokens, model.pooling.modes)
        return model.logits(forward.unflatten(flat), pooled, num_rows[0])

    size = input_size(tokens, forward.shapes.capacity.row_bucket(tokens))
    yield forward.lower_on_weights(ProgramKey("pool", tokens), pool_and_project, hidden, size, for_host=True)


def reserved_bytes(capacity: Capacity, platform: Platform) -> int:
    """The results of the steps in flight, and the logits of a model that scores by them."""
    assert capacity.pooling
    logits = capacity.vocab_size if capacity.pooling.score_token_ids else 0
    width = capacity.max_steps_in_flight * capacity.pooling.size + logits
    return capacity.row_bucket(capacity.token_buckets[-1]) * width * _FLOAT32_BYTES
