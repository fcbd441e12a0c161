"""Tiny models on a GPU's real kernels against transformers, through chunked prefill and decoding."""

import numpy as np
import pytest

from tercet_common.parallelism import Parallelism
from tercet_common.pooling.reading import read_pooling
from tercet_common.settings import ModelSource, WorkerSettings
from tercet_runtime.platforms.selection import simulate_platform
from tercet_runtime.vllm_bridge.loader import load_model
from tercet_worker.replica import Replica
from tests.interpreter.test_models import assert_as_close_as_transformers, settings_of, steps_for
from tests.support import pooling_models, quantized_checkpoints
from tests.support.checkpoints import tiny_checkpoint
from tests.worker.test_pooling import modernbert_with_residuals

NUM_LAYERS = 2
STEPS = steps_for(64)


def calls_of(simulator, kernel):
    return sum(count for name, count in simulator.executed.items() if kernel in name)


@pytest.mark.slow_after(1)
@pytest.mark.parametrize(
    ("family", "card", "shards", "num_moe_layers"),
    [
        ("gpt_oss", "h100", 1, 2),  # Experts, sinks and a window.
        ("qwen3", "h200", 1, 0),
        ("gemma2", "l4", 1, 0),  # A soft cap.
        ("deepseek_v3", "a100", 1, 1),  # MLA.
        ("gpt_oss", "l4", 2, 2),
    ],
)
def test_the_logits_are_as_close_as_transformers_own_in_bfloat16(
    family, card, shards, num_moe_layers, tmp_path
):
    folder = tiny_checkpoint(tmp_path, family, **settings_of(family))
    platform, simulator = simulate_platform(card, parallelism=Parallelism(shards=shards))

    assert_as_close_as_transformers(folder, family, platform, STEPS)

    for kernel in ("attention_prefill", "attention_decode"):
        assert calls_of(simulator, kernel) == shards * NUM_LAYERS * len(STEPS)


@pytest.mark.slow
def test_a_quantized_checkpoint_is_as_close_as_its_dequantization_in_bfloat16(tmp_path):
    source = tiny_checkpoint(tmp_path / "source", "qwen3", **settings_of("qwen3"))
    folder, dequantized = quantized_checkpoints.quantize_checkpoint(
        source, tmp_path, quantized_checkpoints.awq(32)
    )
    platform, simulator = simulate_platform("h100")

    assert_as_close_as_transformers(folder, "qwen3", platform, STEPS, dequantized)

    assert calls_of(simulator, "attention_decode") == NUM_LAYERS * len(STEPS)


@pytest.mark.slow
async def test_an_encoders_vectors_are_near_those_of_sentence_transformers(tmp_path):
    folder = modernbert_with_residuals(tmp_path)
    settings = WorkerSettings(source=ModelSource(model=str(folder)), max_num_batched_tokens=64)
    platform, simulator = simulate_platform("h100")
    platform.token_buckets = lambda tokens: (tokens,)
    model = load_model(folder, platform, pooling=read_pooling(folder, settings))
    prompts, params, expected = pooling_models.embeddings(folder)
    replica = Replica(model, platform, settings, weights_fingerprint="", tokenizer_fingerprint="")
    async with pooling_models.served(replica) as engine:
        values = await engine.pool(prompts, params)
    errors = np.linalg.norm(values - expected, axis=1) / np.linalg.norm(expected, axis=1)
    assert (errors < 0.05).all()
    assert calls_of(simulator, "encoder_attention") >= 4
