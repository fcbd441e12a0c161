"""On the CPU, a row's hidden states and logits do not depend on what surrounds the row."""

import collections
import contextvars
import re

import jax
import numpy as np
import pytest

from tercet_kernels import cpu
from tercet_runtime.conformance.stepper import Stepper
from tercet_runtime.platforms import select_platform
from tercet_runtime.vllm_bridge.loader import load_model
from tests.support.checkpoints import (
    DISTILGPT2,
    published_checkpoint,
    tiny_checkpoint,
    tiny_config,
    transformers_logits,
)
from tests.support.endpoints import MODEL
from tests.support.families import RECURRENT

TOKENS, OTHERS = np.split(np.random.default_rng(2).integers(0, 300, 120), [36])


@pytest.fixture(scope="module")
def platform():
    return select_platform()


@pytest.fixture(
    scope="module",
    params=[
        pytest.param(MODEL, id="chat", marks=pytest.mark.slow),
        pytest.param(DISTILGPT2, marks=pytest.mark.slow),
        "qwen3",
        "lfm3",  # Besides its convolutions, it has a sigmoid of a few numbers for each token.
        *(
            pytest.param(each, marks=pytest.mark.slow)
            for each in ("qwen3_next", "nemotron_h", "kimi_linear", "zaya")
        ),
    ],
)
def stepper(request, platform, tmp_path_factory):
    if (name := request.param) == "qwen3" or name in RECURRENT:
        folder = tiny_checkpoint(tmp_path_factory.mktemp(name), name, **RECURRENT.get(name, {}))
    else:
        folder = published_checkpoint(request.param)
    return Stepper(load_model(folder, platform), platform)


@pytest.fixture(scope="module")
def alone(stepper):
    hidden, logits = stepper.run(TOKENS, [len(TOKENS)], 144)
    assert np.isfinite(logits).all()
    return hidden, logits


def assert_same_bits(actual, expected):
    for actual_rows, expected_rows in zip(actual, expected, strict=True):
        np.testing.assert_array_equal(actual_rows.view(np.uint32), expected_rows.view(np.uint32))


def test_in_every_bucket(stepper, platform, alone):
    # A budget of one token makes a bucket of one row, which XLA treats unlike any other.
    for bucket in (
        *platform.token_buckets(1),
        *platform.token_buckets(platform.default_max_num_batched_tokens),
    ):
        size = min(bucket, 18)
        assert_same_bits(stepper.run(TOKENS, [size] * (len(TOKENS) // size), bucket), alone)


def test_among_other_sequences_in_uneven_chunks(stepper, alone):
    stepper.reset()
    steps = [
        ({1: OTHERS[:30], 0: TOKENS[:7], 2: OTHERS[30:80]}, 144),
        ({0: TOKENS[7:8], 2: OTHERS[80:81], 1: OTHERS[81:83]}, 4),
        ({2: OTHERS[83:], 0: TOKENS[8:31]}, 24),
        ({3: OTHERS[:19], 0: TOKENS[31:]}, 24),
    ]
    rows = [stepper.step(chunks, bucket)[0] for chunks, bucket in steps]
    assert_same_bits(map(np.concatenate, zip(*rows, strict=True)), alone)


def test_in_a_pool_whose_unused_slots_hold_nan(stepper, alone):
    stepper.reset(np.nan)
    assert_same_bits(stepper.run(TOKENS, [21, 1, 14], 24), alone)


def test_when_the_last_layer_skips_other_rows(stepper, alone, monkeypatch):
    inputs = stepper.inputs
    for wanted in ([], [35], [3, 4, 20], list(range(len(TOKENS)))):

        def masked_inputs(chunks, bucket, wanted=wanted):
            token_ids, layout = inputs(chunks, bucket)
            return token_ids, layout._replace(is_wanted=np.isin(np.arange(bucket), wanted))

        monkeypatch.setattr(stepper, "inputs", masked_inputs)
        hidden, _ = stepper.run(TOKENS, [len(TOKENS)], 144)
        assert np.isfinite(hidden).all()
        assert (hidden == alone[0]).all(1).nonzero()[0].tolist() == (wanted or [0])


def kernel_calls(model, platform):
    """How often a compiled step calls each native kernel, and how many loops of XLA's own it has."""
    stepper = Stepper(model, platform)
    inputs = model.weights, stepper.cache, *stepper.inputs({0: TOKENS[:3]}, 24)
    step = jax.jit(model.forward, donate_argnums=1, compiler_options=dict(platform.compiler_options))
    text = step.lower(*inputs).compile().as_text()
    return collections.Counter(re.findall(r'target="tercet_(\w+)', text)), text.count(" fusion(")


def separate_matmul(x, packed, num_rows, *, norm=None, gated=False, addend=None):
    result = cpu.matmul(cpu.rms_norm(x, *norm, num_rows) if norm else x, packed, num_rows)
    result = cpu.silu_and_mul(result, num_rows) if gated else result
    return result if addend is None else result + addend


@pytest.mark.parametrize(("model_type", "num_head_norms"), [("llama", 0), ("qwen3", 6)])
def test_whether_or_not_kernels_take_over_their_neighbours(model_type, num_head_norms, platform, tmp_path):
    folder = tiny_checkpoint(tmp_path, model_type, num_hidden_layers=3)
    plain = select_platform()
    plain.fused_matmul, plain.rotary_attention = separate_matmul, None
    model = load_model(folder, platform)
    expected = Stepper(load_model(folder, plain), plain).run(TOKENS, [21, 15], 24)
    assert_same_bits(Stepper(model, platform).run(TOKENS, [21, 15], 24), expected)

    calls, num_loops = kernel_calls(model, platform)
    assert calls == {"embed": 1, "matmul": 12, "rotary_attention": 3, "rms_norm": 1 + num_head_norms}
    assert num_head_norms or num_loops < 3  # No layer has one.


def test_a_short_convolution_reads_its_projection_in_place_and_its_sum_fuses(platform, tmp_path):
    def calls_with(num_convolutions):
        kinds = ["conv"] * num_convolutions + ["full_attention"]
        settings = RECURRENT["lfm2"] | {"layer_types": kinds, "num_hidden_layers": len(kinds)}
        tiny_config("lfm2", **settings).save_pretrained(tmp_path)
        return kernel_calls(load_model(tmp_path, platform, load_format="dummy"), platform)

    (calls, num_loops), (more_calls, more_loops) = calls_with(1), calls_with(3)
    assert more_calls - calls == {"matmul": 8, "causal_conv": 2}
    assert more_loops == num_loops


@pytest.mark.parametrize("operation", ["sigmoid", "softmax"])
def test_the_exponentials_of_narrow_rows(operation, platform):
    """Left to itself, XLA gives about one in a hundred of these other bits in a small bucket."""
    import torchax
    from torchax.interop import jax_view, torch_view

    from tercet_runtime.vllm_bridge.narrow_rows import widen_narrow_rows
    from tercet_runtime.vllm_bridge.trace_context import TraceContext, current_trace

    def apply(x):
        current_trace.set(TraceContext(platform, {}, len(x), len(x)))
        with torchax.default_env() as env:
            widen_narrow_rows(env)
            return jax_view(torch_view(x).softmax(-1) if operation == "softmax" else torch_view(x).sigmoid())

    run = jax.jit(
        lambda x: contextvars.copy_context().run(apply, x), compiler_options=dict(platform.compiler_options)
    )
    rows = np.random.default_rng(0).normal(0, 2, (576, 4)).astype(np.float32)
    np.testing.assert_allclose(run(rows), getattr(jax.nn, operation)(rows), atol=1e-6)
    np.testing.assert_array_equal(np.concatenate([run(each) for each in np.split(rows, 144)]), run(rows))


def test_a_rotation_of_another_kind_is_left_to_the_model(tmp_path):
    folder = tiny_checkpoint(tmp_path, "ernie4_5")  # It turns neighbours.
    platform = select_platform(dtype="float16")  # The tolerance is for products in float32.
    model = load_model(folder, platform)
    _, logits = Stepper(model, platform).run(TOKENS, [21, 15], 24)
    np.testing.assert_allclose(logits, transformers_logits(folder, TOKENS), atol=0.02)
    assert "rotary_attention" not in kernel_calls(model, platform)[0]
