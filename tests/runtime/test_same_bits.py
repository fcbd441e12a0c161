"""On the CPU, a row's hidden states and logits do not depend on what surrounds the row."""

import numpy as np
import pytest

from tercet_runtime.adapter.loader import load_model
from tercet_runtime.conformance.stepping import Stepper
from tercet_runtime.platforms import select_platform
from tests.support.checkpoints import DISTILGPT2, SMOLLM2, published_checkpoint, tiny_checkpoint

TOKENS, OTHERS = np.split(np.random.default_rng(2).integers(0, 300, 120), [36])


@pytest.fixture(scope="module")
def platform():
    return select_platform()


@pytest.fixture(scope="module", params=[SMOLLM2, DISTILGPT2, "qwen3"])
def stepper(request, platform, tmp_path_factory):
    if request.param == "qwen3":
        folder = tiny_checkpoint(tmp_path_factory.mktemp("qwen3"), "qwen3")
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
