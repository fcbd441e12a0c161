"""The families with recurrent layers against transformers, through chunked prefill and then decoding."""

import functools

import numpy as np
import pytest

from tercet_common.parallelism import Parallelism
from tercet_runtime.conformance.stepper import Stepper
from tercet_runtime.platforms import select_platform
from tercet_runtime.vllm_bridge.loader import load_model
from tests.runtime.test_logits import BUCKET, CHUNKS, TOKENS
from tests.support.checkpoints import tiny_checkpoint, transformers_logits
from tests.support.families import RECURRENT, RECURRENT_MULTIMODAL

SETTINGS = RECURRENT | RECURRENT_MULTIMODAL
TOLERANCE = 2e-4


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    @functools.cache
    def make(model_type):
        folder = tiny_checkpoint(tmp_path_factory.mktemp(model_type), model_type, **SETTINGS[model_type])
        return folder, transformers_logits(folder, TOKENS)

    return make


def platform_of(**parallelism):
    return select_platform(dtype="float32", parallelism=Parallelism(**parallelism))


@pytest.mark.slow_after(3)
@pytest.mark.parametrize("model_type", SETTINGS)
def test_one_device_matches_and_can_load_again_without_vllm(model_type, checkpoint):
    (folder, expected), platform, plans = checkpoint(model_type), platform_of(), []
    stepper = Stepper(load_model(folder, platform, on_load_plan=lambda _, plan: plans.append(plan)), platform)
    stepper.reset(np.nan)
    np.testing.assert_allclose(stepper.run(TOKENS, CHUNKS, BUCKET)[1], expected, atol=TOLERANCE, rtol=0)
    assert plans


@pytest.mark.slow_after(1)
@pytest.mark.parametrize("model_type", [name for name in SETTINGS if name != "zaya"])
def test_two_tensor_shards_match(model_type, checkpoint):
    (folder, expected), platform = checkpoint(model_type), platform_of(shards=2)
    _, logits = Stepper(load_model(folder, platform), platform).run(TOKENS, CHUNKS, BUCKET)
    np.testing.assert_allclose(logits, expected, atol=TOLERANCE, rtol=0)
