"""Routing tokens to experts, and the matmuls that take a stack of weights."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tercet_kernels import cpu, reference
from tercet_kernels.moe import Choices, Groups, mix_in_passes

RNG = np.random.default_rng(0)
WEIGHTS = RNG.standard_normal((5, 37, 24)).astype(jnp.bfloat16)


@pytest.mark.parametrize("kernels", [cpu, reference])
def test_each_token_gets_the_weighted_sum_of_those_of_its_experts_that_are_here(kernels):
    x, weights = RNG.standard_normal((12, 24), np.float32), RNG.random((12, 3), np.float32)
    x[9:] = np.nan
    experts = np.stack([RNG.choice([-1, 0, 1, 3, 4, 5], 3, replace=False) for _ in x])

    groups = Groups(experts, len(WEIGHTS), 9)
    rows = kernels.grouped_matmul(groups.spread(jnp.asarray(x)), kernels.pack_stack(WEIGHTS), groups.sizes)
    joined = groups.join(rows, weights, lambda product: product)

    is_here = (experts >= 0) & (experts < 5)
    expected = np.einsum("tc,tcnk,tk->tn", weights * is_here, WEIGHTS.astype(np.float64)[experts % 5], x)
    np.testing.assert_allclose(joined[:9], expected[:9], atol=1e-4, equal_nan=False)
    assert groups.num_rows == is_here[:9].sum()


@pytest.mark.parametrize(("num_here", "passes"), [(0, []), (4, [4]), (9, [4, 4, 1]), (22, [4] * 5 + [2])])
def test_passes_take_only_the_tokens_that_chose_an_expert_here(num_here, passes):
    x, here, taken = RNG.standard_normal((22, 3), np.float32), RNG.permutation(22) < num_here, []
    experts = np.stack([np.full(22, -1), np.where(here, 4, 5)], 1)

    def mix(x, choices, num_tokens):
        jax.debug.callback(lambda count: taken.append(min(int(count), len(x))), num_tokens, ordered=True)
        return x * choices.weights[:, 1:]

    mixed = mix_in_passes(mix, jnp.asarray(x), Choices(x[:, :2], experts), 5, pass_tokens=4)
    np.testing.assert_array_equal(mixed, np.where(here[:, None], x * x[:, 1:2], 0))
    jax.effects_barrier()
    assert taken == passes


def test_a_head_has_the_bits_of_a_matmul_by_its_own_weight():
    x = RNG.standard_normal((7, 5, 24), np.float32)
    product = cpu.matmul_by_head(x, cpu.pack_stack(WEIGHTS), 6)
    for head, weight in enumerate(WEIGHTS):
        np.testing.assert_array_equal(
            product[:6, head], cpu.matmul(x[:, head], cpu.pack_weight(weight), 6)[:6]
        )


@pytest.mark.parametrize(
    ("sizes", "message"),
    [([1, 0, 0, 0, 4], "size is 4"), ([-1, 0, 0, 0, 0], "size is -1"), ([1, 1], "do not fit")],
)
def test_bad_groups_are_refused(sizes, message):
    with pytest.raises((jax.errors.JaxRuntimeError, ValueError), match=message):
        jax.block_until_ready(cpu.grouped_matmul(np.ones((4, 24)), cpu.pack_stack(WEIGHTS), np.array(sizes)))
