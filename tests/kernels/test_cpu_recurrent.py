"""The native kernels of recurrent layers, against float64 and the plain references."""

import copy
import dataclasses
import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tercet_kernels import recurrent
from tercet_kernels.layout import NO_BLOCK, StateBlocks, TokenLayout
from tercet_runtime.conformance.recurrent import check_gated_norm, check_layer, run_steps
from tercet_runtime.conformance.recurrent_layers import DeltaNet, Mamba2, ShortConv
from tercet_runtime.conformance.tolerances import NonconformanceError, require_close
from tercet_runtime.platforms import select_platform

ODD_LAYERS = [ShortConv(531, has_bias=True), DeltaNet(6, 3, 21, 83, True, 2.0), Mamba2(6, 2, 19, 70)]


@pytest.fixture(scope="module")
def platform():
    return select_platform("cpu", dtype="float32")


def random_layer(seed):
    rng = np.random.default_rng(seed)

    def draw(low, high):
        return int(rng.integers(low, high))

    conv = {"kernel_size": draw(1, 6), "has_bias": bool(draw(0, 2))}
    key_heads = draw(1, 4)
    sizes = key_heads * draw(1, 4), key_heads, draw(3, 70), draw(3, 150)
    return [
        ShortConv(draw(8, 1100), is_gated=bool(draw(0, 2)), **conv),
        DeltaNet(*sizes, beta_scale=float(draw(1, 3)), **conv),
        DeltaNet(*sizes, decays_by_channel=True, **conv),
        Mamba2(*sizes, **conv),
    ][seed % 4]


def layout_of(bucket, *sequences):
    """Each sequence is (the block that it reads, the block that each of its tokens writes)."""
    reads, writes = zip(*sequences, strict=True)
    write = np.concatenate([*writes, [NO_BLOCK] * bucket], dtype=np.int32)[:bucket]
    blocks = StateBlocks(np.int32(reads), write, np.int32(0))
    return TokenLayout(
        None, np.cumsum([0, *map(len, writes)], dtype=np.int32), *[None] * 5, state_blocks=blocks
    )


def random_states(layer, num_blocks):
    rng = np.random.default_rng(1)
    return tuple(rng.standard_normal((num_blocks, *shape), np.float32) for shape in layer.state_shapes)


@pytest.mark.parametrize("seed", range(16))
def test_a_layer_of_any_size_is_right_and_has_the_same_bits_in_any_steps(platform, seed):
    check_layer(platform, random_layer(seed), max_window=1 + seed % 5)


def forget_state(blocks):
    return dataclasses.replace(blocks, read=jnp.full_like(blocks.read, NO_BLOCK))


def keep_no_state_for_drafts(blocks):
    is_followed = (jnp.roll(blocks.write, -1) != NO_BLOCK) & (jnp.arange(len(blocks.write)) == 0)
    return dataclasses.replace(blocks, write=jnp.where(is_followed, NO_BLOCK, blocks.write))


def let_chunks_write_block_0(blocks):
    return dataclasses.replace(blocks, write=jnp.maximum(blocks.write, 0))


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (forget_state, "is wrong in"),
        (keep_no_state_for_drafts, "is wrong in"),
        (let_chunks_write_block_0, "no token writes has changed"),
    ],
)
def test_the_check_fails_a_kernel_that_mistakes_its_blocks(platform, fault, message):
    faulty = copy.copy(platform)
    faulty.gated_delta_rule = lambda *inputs, **options: platform.gated_delta_rule(
        *inputs[:-1], inputs[-1]._replace(state_blocks=fault(inputs[-1].states)), **options
    )
    with pytest.raises(NonconformanceError, match=message):
        check_layer(faulty, DeltaNet(2, 1, 16, 16), max_window=3)


@pytest.mark.parametrize(("width", "group_size"), [(7, 7), (66, 22), (256, 128)])
def test_the_gated_norm_is_right(platform, width, group_size):
    check_gated_norm(platform, width, group_size)


@pytest.mark.parametrize("layer", ODD_LAYERS, ids=lambda layer: type(layer).__name__)
def test_outputs_and_states_are_those_of_the_reference(platform, layer):
    rows = layer.random_rows(np.random.default_rng(0), 80, np.float32)
    layout = layout_of(80, (3, [3, 0]), (NO_BLOCK, [NO_BLOCK] * 69 + [1]), (2, [NO_BLOCK] * 4 + [5]))
    (out, states), (wanted, wanted_states) = (
        jax.jit(functools.partial(layer.call, kernels))(rows, random_states(layer, 6), layout)
        for kernels in (platform, recurrent)
    )
    for result, expected in zip((out[:77], *states), (wanted[:77], *wanted_states), strict=True):
        require_close("a result", result, np.float64(expected), 1e-5)


@pytest.mark.parametrize(
    "layer", [DeltaNet(2, 1, 16, 16), DeltaNet(2, 1, 16, 16, True), Mamba2(2, 1, 16, 16, (0, np.inf))]
)
def test_gates_far_from_zero_and_a_long_prompt_stay_exact(platform, layer):
    rows = layer.random_rows(np.random.default_rng(0), 600, np.float32)
    rows[:, -sum(layer.widths[1:]) :] *= np.geomspace(0.1, 100, len(rows))[:, None]
    (output,) = run_steps(platform, layer, [rows], bucket=512, max_window=1)
    exact = layer.exact_output(rows)
    np.testing.assert_allclose(output, exact, rtol=1e-4, atol=1e-5 * np.abs(exact).mean())


@pytest.mark.parametrize("layer", ODD_LAYERS, ids=lambda layer: type(layer).__name__)
def test_a_loop_of_steps_copies_no_state(platform, layer):
    rows, layout = layer.random_rows(np.random.default_rng(0), 4, np.float32), layout_of(4, (3, [3]))

    def burst(states, rows, layout):
        return jax.lax.scan(
            lambda states, _: layer.call(platform, rows, states, layout)[::-1], states, length=3
        )

    states = jax.tree.map(jnp.asarray, random_states(layer, 77))
    text = jax.jit(burst, donate_argnums=0).lower(states, rows, layout).compile().as_text()
    makers = set(re.findall(r"= f32\[77,\S* ([\w-]+)\(", text))
    assert makers == {"parameter", "get-tuple-element"}


@pytest.mark.parametrize(
    ("sequence", "message"),
    [
        ((4, [0]), "a block to read is 4"),
        ((0, [-2]), "a block to write is -2"),
        ((0, [0] * 5), "query_starts is 5"),
    ],
)
@pytest.mark.parametrize("layer", ODD_LAYERS[:2], ids=["conv", "scan"])
def test_a_bad_index_is_refused(platform, layer, sequence, message):
    rows = layer.random_rows(np.random.default_rng(0), 4, np.float32)
    with pytest.raises(jax.errors.JaxRuntimeError, match=message):
        jax.block_until_ready(layer.call(platform, rows, random_states(layer, 4), layout_of(4, sequence)))


@pytest.mark.parametrize(
    ("changes", "message"),
    [({"kernel_size": 3}, "state does not fit"), ({"key_dim": 63, "num_key_heads": 1}, "decays do not fit")],
)
def test_a_state_of_another_shape_is_refused(platform, changes, message):
    layer = ODD_LAYERS[1]
    rows, states = (
        layer.random_rows(np.random.default_rng(0), 4, np.float32),
        random_states(dataclasses.replace(layer, **changes), 4),
    )
    with pytest.raises(jax.errors.JaxRuntimeError, match=message):
        jax.block_until_ready(layer.call(platform, rows, states, layout_of(4, (0, [0]))))
