"""Which states the plain recurrent kernels read and write. Tests of whole models check their sums."""

import jax
import numpy as np
import pytest

from tercet_kernels import recurrent
from tercet_kernels.layout import NO_BLOCK, StateBlocks, TokenLayout
from tercet_kernels.recurrent import Columns, Conv, Decay

BUCKET, BLOCKS, HEADS, CHANNELS = 12, 8, 4, 36


def random(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape).astype(np.float32)


ROWS = random(BUCKET, 3 * CHANNELS)
CONV, DECAY = Conv(random(4, CHANNELS, seed=1), random(CHANNELS)), Decay(random(HEADS) - 2, random(HEADS))


def conv(rows, states, layout):
    x, *gates = Columns.split(rows, *[CHANNELS] * 3)
    out, history = recurrent.causal_conv(x, CONV, states[0], layout, gates=gates)
    return out, (history,)


def delta_rule(rows, states, layout):
    inputs = Columns.split(rows, CHANNELS, HEADS, HEADS)
    return recurrent.gated_delta_rule(*inputs, CONV, DECAY, states, layout)


def mamba2(rows, states, layout):
    inputs = Columns.split(rows, CHANNELS, HEADS)
    return recurrent.mamba2_scan(*inputs, CONV, DECAY, random(HEADS), states, layout)


def layout_of(*sequences):
    """Each sequence is (the block that it reads, the block that each of its tokens writes)."""
    reads, writes = zip(*sequences, strict=True)
    starts = np.cumsum([0, *map(len, writes), 0, 0, 0], dtype=np.int32)[:4]
    write = np.concatenate([*writes, [NO_BLOCK] * BUCKET], dtype=np.int32)[:BUCKET]
    blocks = StateBlocks(np.int32([*reads, NO_BLOCK, NO_BLOCK][:3]), write, np.int32(0))
    return TokenLayout(None, starts, *[None] * 5, state_blocks=blocks)


@pytest.mark.parametrize("kernel", [conv, delta_rule, mamba2])
def test_a_state_that_any_token_wrote_continues_its_sequence(kernel):
    shapes = [(3, CHANNELS), (HEADS, 4, 5)][: 1 if kernel is conv else 2]
    unused = tuple(np.full((BLOCKS, *shape), np.nan, np.float32) for shape in shapes)
    run = jax.jit(kernel)
    expected, (final, *_) = run(ROWS, unused, layout_of((NO_BLOCK, [NO_BLOCK] * 8 + [0])))
    assert np.isfinite(expected[:9]).all()

    _, states = run(ROWS, unused, layout_of((NO_BLOCK, [NO_BLOCK] * 2 + [5])))
    # Three tokens that each write, the first over the block that was read, and then another sequence.
    out, states = run(
        ROWS[[3, 4, 5, *range(9)]], states, layout_of((5, [5, 0, 2]), (NO_BLOCK, [NO_BLOCK, 7]))
    )
    np.testing.assert_array_equal(out[:5], expected[np.array([3, 4, 5, 0, 1])])
    order = np.array([2, *range(5, 9), 6, *[0] * 6])
    out, states = run(ROWS[order], states, layout_of((7, [7]), (0, [NO_BLOCK] * 3 + [1]), (2, [2])))
    np.testing.assert_array_equal(out[:6], expected[order[:6]])
    np.testing.assert_array_equal(states[0][1], final[0])
    assert all(np.isnan(each[np.array([3, 4, 6])]).all() for each in states)
