"""Logits against transformers', through chunked prefill and then decoding."""

import functools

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
    transformers_logits,
)
from tests.support.endpoints import MODEL
from tests.support.families import FAMILIES

TOKENS = np.random.default_rng(0).integers(0, 300, 40)
CHUNKS = [19, 17, 1, 1, 1, 1]
BUCKET = 24


def stepper_for(folder, platform):
    return Stepper(load_model(folder, platform), platform)


@functools.cache
def published_logits(name):
    return transformers_logits(published_checkpoint(name), TOKENS)


@pytest.mark.slow
@pytest.mark.parametrize("name", [pytest.param(MODEL, id="chat"), DISTILGPT2])
def test_published_models_match_transformers_on_the_cpu(name):
    folder = published_checkpoint(name)
    _, logits = stepper_for(folder, select_platform(dtype="float32")).run(TOKENS, CHUNKS, BUCKET)
    np.testing.assert_allclose(logits, published_logits(name), atol=1e-3, rtol=0)


@pytest.mark.slow
@pytest.mark.skipif(not cpu.multiplies_pairs(), reason="the processor has no bfloat16 dot products")
def test_bfloat16_products_are_closer_to_float32_than_transformers_own_and_keep_their_bits(tmp_path):
    folder = tiny_checkpoint(tmp_path, "llama")
    platform = select_platform(dtype="bfloat16")
    stepper = stepper_for(folder, platform)
    _, logits = stepper.run(TOKENS, CHUNKS, BUCKET)
    exact, theirs = (transformers_logits(folder, TOKENS, dtype) for dtype in ("float32", "bfloat16"))
    assert 1e-3 < np.abs(logits - exact).mean() < np.abs(theirs - exact).mean()
    np.testing.assert_array_equal(stepper.run(TOKENS, [4] * 10, 4)[1], logits)
    assert platform.precision != select_platform(dtype="float16").precision  # So a cell does not mix the two.


@pytest.mark.parametrize(
    ("dtype", "is_faster", "precision"),
    [
        ("auto", True, "bfloat16"),
        ("auto", False, "float32"),
        ("bfloat16", False, "bfloat16"),
        ("float16", True, "float32"),
    ],
)
def test_auto_takes_bfloat16_products_only_where_they_are_faster(monkeypatch, dtype, is_faster, precision):
    monkeypatch.setattr(cpu, "multiplies_pairs", lambda: True)
    monkeypatch.setattr(cpu, "pairs_are_faster", lambda: is_faster)
    assert select_platform(dtype=dtype).precision == precision


def test_a_cell_tells_amx_from_other_extensions_only_where_it_changes_results(monkeypatch):
    monkeypatch.setattr(cpu, "instruction_set", lambda: "avx512-amx")
    monkeypatch.setattr(cpu, "multiplies_pairs", lambda: True)
    monkeypatch.setattr(cpu, "has_amx", lambda: True)
    assert select_platform(dtype="bfloat16").instruction_set == "avx512-amx"
    assert select_platform(dtype="float16").instruction_set == "avx512"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model_type", "routing"),
    [
        ("deepseek_v3", {"topk_method": None, "scoring_func": None}),
        ("deepseek_v3", {"scoring_func": None}),
        ("deepseek_v2", {"topk_method": "greedy", "scoring_func": None}),
    ],
)
def test_routing_that_transformers_takes_for_granted_is_followed(model_type, routing, tmp_path):
    folder = tiny_checkpoint(tmp_path, model_type, **FAMILIES["deepseek_v3"] | routing)
    _, logits = stepper_for(folder, select_platform(dtype="float32")).run(TOKENS, CHUNKS, BUCKET)
    np.testing.assert_allclose(logits, transformers_logits(folder, TOKENS), atol=1e-4, rtol=0)
