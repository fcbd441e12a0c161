"""Paged attention in which the tokens of an image see each other in both directions."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tercet_kernels import cpu, reference
from tercet_kernels.attention_ahead import attend_ahead
from tercet_runtime.conformance import numpy_reference
from tests.support import attention_cases as cases

LENGTHS = [600, 40, 9]
IMAGES = [[range(3, 20), range(250, 560)], [range(0, 7), range(7, 40)], []]  # Of each sequence.
AT_ONCE = [[(0, 0, 600), (1, 0, 40), (2, 0, 9)]]
CHUNKED = [[(1, 0, 7), (0, 0, 21)], [(0, 21, 250), (2, 0, 9)], [(1, 7, 40), (0, 250, 561)], [(0, 561, 600)]]


def key_ends_of(index):
    ends = np.zeros(LENGTHS[index], np.int32)
    for image in IMAGES[index]:
        ends[image] = image.stop
    return ends


def beside_a_causal_kernel(q, k, v, cache, layout, *, key_ends, window=None, soft_cap=None, **options):
    options |= {"window": window, "soft_cap": soft_cap, "sinks": options.get("sinks")}
    causal, cache = reference.paged_attention(q, k, v, cache, layout, **options)
    return attend_ahead(
        q, causal, key_ends, layout, lambda block: jnp.unstack(cache[block], axis=2), **options
    ), cache


def run(kernel, cache, sequences, steps, bucket, **options):
    outputs = [np.zeros_like(sequence.q) for sequence in sequences]
    attend = jax.jit(functools.partial(kernel, scale=cases.SCALE, **options))
    for chunks in steps:
        q, k, v, layout = cases.step_inputs(sequences, chunks, bucket)
        key_ends = np.concatenate([key_ends_of(index)[start:end] for index, start, end in chunks])
        out, cache = attend(q, k, v, cache, layout, key_ends=np.pad(key_ends, (0, bucket - len(key_ends))))
        for (index, start, end), row in zip(chunks, layout.query_starts, strict=False):
            outputs[index][start:end] = np.asarray(out)[row : row + end - start]
    return np.concatenate(outputs)


@pytest.mark.slow_after(1)
@pytest.mark.parametrize(
    "options",
    [{"window": 12}, {}, {"window": 300, "soft_cap": 1.5, "sinks": np.linspace(-3, 5, 4, dtype=np.float32)}],
    ids=["window", "plain", "all"],
)
def test_a_token_sees_to_the_end_of_its_image_and_back_to_its_own_window(options):
    sequences = cases.random_sequences(LENGTHS, 4, 2, 8)
    expected = np.concatenate(
        [
            numpy_reference.attention(*sequence[:3], cases.SCALE, key_ends=key_ends_of(index), **options)
            for index, sequence in enumerate(sequences)
        ]
    )
    outputs = [
        run(kernel, cases.nan_cache(layout, sequences, np.float32), sequences, steps, bucket, **options)
        for kernel, layout, steps, bucket in (
            (cpu.paged_attention, cpu, AT_ONCE, 650),
            (cpu.paged_attention, cpu, CHUNKED, 350),
            (reference.paged_attention, reference, CHUNKED, 350),
            (beside_a_causal_kernel, reference, CHUNKED, 350),
        )
    ]
    for output in outputs:
        np.testing.assert_allclose(output, expected, atol=3e-5)
    assert outputs[0].tobytes() == outputs[1].tobytes()


def test_the_cpu_refuses_to_see_past_the_tokens_of_the_step():
    sequences = cases.random_sequences([20], 2, 1, 8)
    q, k, v, layout = cases.step_inputs(sequences, [(0, 0, 8)], 8)
    cache = cases.nan_cache(cpu, sequences, np.float32)
    with pytest.raises(jax.errors.JaxRuntimeError, match="key_ends"):
        jax.block_until_ready(cpu.paged_attention(q, k, v, cache, layout, scale=1, key_ends=np.full(8, 9)))
