"""Tiny models on a GPU's real kernels against transformers, through chunked prefill and decoding."""

import itertools

import numpy as np
import pytest

from tercet_common.parallelism import Parallelism
from tercet_common.pooling.reading import read_pooling
from tercet_common.settings import ModelSource, WorkerSettings
from tercet_runtime.platforms.selection import simulate_platform
from tercet_runtime.vllm_bridge.loader import load_model
from tercet_worker import conformance
from tercet_worker.replica import Replica
from tests.interpreter.test_models import assert_as_close_as_transformers, settings_of, steps_for
from tests.support import pooling_models, quantized_checkpoints
from tests.support.checkpoints import tiny_checkpoint
from tests.support.haste import unoptimized
from tests.worker.test_pooling import modernbert_with_residuals

NUM_LAYERS = 2
STEPS = steps_for(64)


def calls_of(simulator, kernel):
    return sum(count for name, count in simulator.executed.items() if kernel in name)


@pytest.mark.slow_after(1)
@pytest.mark.parametrize(
    ("family", "card", "shards", "num_moe_layers"),
    [
        ("qwen3", "h200", 1, 0),
        ("gpt_oss", "h100", 1, 2),  # Experts, sinks and a window.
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
    assert calls_of(simulator, "ragged_dot") == 2 * shards * num_moe_layers * len(STEPS)


@pytest.mark.slow
def test_a_quantized_checkpoint_is_as_close_as_its_dequantization_in_bfloat16(tmp_path):
    source = tiny_checkpoint(tmp_path / "source", "qwen3", **settings_of("qwen3"))
    folder, dequantized = quantized_checkpoints.quantize_checkpoint(
        source, tmp_path, quantized_checkpoints.awq(32)
    )
    platform, simulator = simulate_platform("h100")

    assert_as_close_as_transformers(folder, "qwen3", platform, STEPS, dequantized)

    assert calls_of(simulator, "quantized_matmul") == 4 * NUM_LAYERS * len(STEPS)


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


@pytest.mark.slow
async def test_pipeline_stages_and_data_ranks_give_the_logprobs_of_one_device(tmp_path):
    folder = tiny_checkpoint(tmp_path, "qwen3", **settings_of("qwen3"))
    settings = WorkerSettings(
        source=ModelSource(model=str(folder)), max_num_seqs=1, max_num_batched_tokens=32, kv_staging_tokens=0
    )
    sequence = conformance._new_sequence(0, np.arange(30), is_greedy=True)
    scores = []
    for parallelism in Parallelism(), Parallelism(stages=2, dp_ranks=2):
        platform, simulator = simulate_platform("h100", parallelism=parallelism)
        platform.token_buckets = lambda tokens: (tokens,)
        model = load_model(folder, unoptimized(platform))
        replica = Replica(model, platform, settings, weights_fingerprint="", tokenizer_fingerprint="")
        (result,) = await conformance._run(
            replica, itertools.islice(conformance._plans([sequence], replica.info()), 1)
        )
        scores.append(result.prompt_logprobs[0].logprobs)
        assert calls_of(simulator, "attention_prefill") >= parallelism.dp_ranks * NUM_LAYERS
    assert len(scores[0]) == 29
    np.testing.assert_allclose(*scores, atol=0.05)
