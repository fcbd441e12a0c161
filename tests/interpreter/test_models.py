"""Tiny models on a TPU's real kernels against transformers, through chunked prefill and decoding."""

import collections

import numpy as np
import pytest

from tercet_runtime.conformance.stepper import Stepper
from tercet_runtime.platforms.selection import simulate_platform
from tercet_runtime.vllm_bridge.loader import load_model
from tests.support.checkpoints import tiny_checkpoint, transformers_logits
from tests.support.families import FAMILIES, GEMMA4_E, LLAMA4, MIMO_V2

# Chunks of one block of a v5e, caches that layers share, and values that are narrower than keys.
SETTINGS = FAMILIES | {
    "llama4_text": LLAMA4 | {"attention_chunk_size": 128},
    "gemma4_text": GEMMA4_E,
    "mimo_v2_flash": MIMO_V2 | {"num_experts_per_tok": 7},
}


def settings_of(family):
    """With experts that are wide enough for the grouped matmul, and a context of two blocks."""
    settings = SETTINGS[family] | {
        "hidden_size": 128,
        "intermediate_size": 128,
        "max_position_embeddings": 512,
    }
    if "moe_intermediate_size" in settings:
        settings["moe_intermediate_size"] = 128
    if family == "gpt_oss":  # The last that is chosen then weighs little, so a near tie changes little.
        settings["num_experts_per_tok"] = 7
    if "rope_parameters" in settings:  # YaRN's context is four times this.
        settings["rope_parameters"] = settings["rope_parameters"] | {"original_max_position_embeddings": 128}
    return settings


def steps_for(block_size):
    """Each step's numbers of tokens. Sequence 0 enters its second block in a chunk, beside a decode."""
    return [{0: block_size - 28, 1: 20}, {1: 1, 0: 40}, {0: 1, 1: 15}, *[{0: 1, 1: 1}] * 3]


def errors_of(logits, exact):
    return np.linalg.norm(logits - exact, axis=1) / np.linalg.norm(exact, axis=1)


def assert_as_close_as_transformers(folder, family, platform, steps, dequantized=None):
    """Ours may be half as far again from transformers' float32 logits as its own bfloat16 ones are."""
    stepper = Stepper(load_model(folder, platform), platform, context=2 * platform.block_size)
    rng, reference = np.random.default_rng(0), dequantized or folder
    chunks = [{seq: rng.integers(0, 300, count) for seq, count in step.items()} for step in steps]

    results = [stepper.step(step, platform.block_size) for step in chunks]

    ours, theirs = [], []
    for seq in (0, 1):
        tokens = np.concatenate([step[seq] for step in chunks])
        exact = transformers_logits(reference, tokens)
        ours += [*errors_of(np.concatenate([result[seq][1] for result in results]), exact)]
        theirs += [*errors_of(transformers_logits(reference, tokens, "bfloat16"), exact)]
    # Rounding sends a few tokens to another expert that weighs much, in transformers too.
    shares = [0.5, 0.95 if family in ("deepseek_v3", "llama4_text") else 1]
    assert (np.quantile(ours, shares) < 1.5 * np.quantile(theirs, shares)).all()


@pytest.mark.slow_after(1)
@pytest.mark.parametrize(
    ("family", "chip", "attention", "num_moe_layers"),
    [
        ("gpt_oss", "v5e", "RPA", 2),
        ("qwen3", "v6e", "RPA", 0),
        ("gemma2", "v7x", "RPA", 0),
        ("deepseek_v3", "v7x", "MLA", 1),
        ("llama4_text", "v5e", "RPA", 2),
        ("gemma4_text", "v5e", "RPA", 0),
        ("mimo_v2_flash", "v5e", "RPA", 1),
    ],
)
def test_the_logits_are_as_close_as_transformers_own_in_bfloat16(
    family, chip, attention, num_moe_layers, tmp_path
):
    folder = tiny_checkpoint(tmp_path, family, **settings_of(family))
    platform, simulator = simulate_platform(chip)
    steps = steps_for(platform.block_size)
    assert_as_close_as_transformers(folder, family, platform, steps)

    calls = collections.Counter(name.partition("-")[0] for name in simulator.executed.elements())
    assert (
        calls[f"{attention}d"]
        == calls[f"{attention}m"]
        == SETTINGS[family].get("num_hidden_layers", 2) * len(steps)
    )
    assert calls["gmm_v2"] == 2 * num_moe_layers * len(steps)
