"""Pooling models against sentence-transformers: real replicas, under the real engine."""

import json

import numpy as np
import pytest
import torch

from tercet_common.errors import StartupError
from tercet_common.pooling.params import PoolingParams
from tercet_common.pooling.reading import read_pooling
from tercet_common.settings import ModelSource, WorkerSettings
from tercet_runtime.platforms.selection import simulate_platform
from tercet_runtime.vllm_bridge import loader
from tercet_scheduler.errors import RequestError
from tercet_worker.replica import Replica
from tests.support import pooling_models as models
from tests.support.checkpoints import edit_config, edit_tensors
from tests.support.pooling_models import load, save_embedder, save_model, served

CLASSIFIER = "AutoModelForSequenceClassification"
SMALL = {"max_num_batched_tokens": 64}  # Three buckets, and several steps.
QWEN3_RERANKER = {  # vLLM's own recipe for it.
    "architectures": ["Qwen3ForSequenceClassification"],
    "classifier_from_token": ["no", "yes"],
    "is_original_qwen3_reranker": True,
}


def modules():
    from sentence_transformers.sentence_transformer import modules

    torch.manual_seed(0)
    return modules


def bert_with_dense(folder):
    later = modules().Dense(128, 48), modules().Normalize()
    prompts = {"prompts": {"query": "query: "}, "default_prompt_name": "query", "include_prompt": False}
    return save_embedder(folder, "bert", ("mean", "cls"), *later, **prompts)


def roberta_in_other_modes(folder):
    return save_embedder(folder, "roberta", ("max", "weightedmean", "mean_sqrt_len_tokens", "lasttoken"))


def modernbert_with_residuals(folder):
    dense = modules().Dense(64, 40, bias=False, activation_function=torch.nn.GELU(), use_residual=True)
    return save_embedder(folder, "modernbert", "cls", dense, modules().LayerNorm(40), truncate_dim=24)


def qwen3_embedding(folder):
    return models.as_qwen3_embedding(save_embedder(folder, "qwen3", "lasttoken", modules().Normalize()))


def classifier(model_type, **settings):
    return lambda folder: save_model(folder, CLASSIFIER, model_type, **{"num_labels": 1} | settings)


def qwen3_reranker(folder):
    return save_model(folder, "AutoModelForCausalLM", "qwen3")


EMBEDDERS = {
    "bert": (bert_with_dense, {}),
    "roberta on two ranks": (roberta_in_other_modes, {"data_parallel_size": 2}),
    "xlm-roberta as published": (
        lambda folder: save_model(folder, "AutoModelForMaskedLM", "xlm-roberta"),
        {},
    ),
    "modernbert": (modernbert_with_residuals, {}),
    "qwen3 by its mean": (lambda folder: save_embedder(folder, "qwen3", "mean"), {}),
}
SCORERS = {
    "bert on two shards": (classifier("bert"), {"tensor_parallel_size": 2}),
    "xlm-roberta in two stages": (classifier("xlm-roberta", num_labels=3), {"pipeline_parallel_size": 2}),
    "modernbert on two shards": (
        classifier("modernbert", classifier_pooling="mean"),
        {"tensor_parallel_size": 2},
    ),
    "qwen3 with a classifier": (classifier("qwen3"), {}),
    "qwen3 by its logits": (
        qwen3_reranker,
        {"runner": "pooling", "hf_overrides": json.dumps(QWEN3_RERANKER)},
    ),
}


async def assert_matches(replica, reference, tolerance=1e-4):
    """Return the values, which must have the same bits together, alone and in another order."""
    prompts, params, expected = reference
    async with served(replica) as engine:
        compilations = replica.info().compilations
        together = await engine.pool(prompts, params)
        alone = [(await engine.pool([prompt], own))[0] for prompt, own in zip(prompts, params, strict=True)]
        again = await engine.pool(prompts[::-1] * 3, params[::-1] * 3)
        assert replica.info().compilations == compilations
    np.testing.assert_allclose(together, expected, atol=tolerance, rtol=0)
    np.testing.assert_array_equal(alone, together)
    np.testing.assert_array_equal(again, together[::-1] * 3)
    return together


@pytest.mark.slow_after(1)
@pytest.mark.parametrize("name", EMBEDDERS)
async def test_vectors_match_sentence_transformers(name, tmp_path):
    save, settings = EMBEDDERS[name]
    replica = load(save(tmp_path), tmp_path / "cache", **SMALL | settings)
    await assert_matches(replica, models.embeddings(tmp_path))
    assert ("no KV cache" in replica.description) == ("qwen3" not in name)


@pytest.mark.slow
@pytest.mark.parametrize("name", SCORERS)
async def test_scores_match_sentence_transformers(name, tmp_path):
    save, settings = SCORERS[name]
    replica = load(save(tmp_path), tmp_path / "cache", **SMALL | settings)
    values = await assert_matches(replica, models.scores(tmp_path, apply_softmax=True))
    assert np.ptp(values, axis=0).min() > 1e-3  # The inputs are told apart.


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "compute"),
    [
        ("sentence-transformers/all-MiniLM-L6-v2", models.embeddings),
        ("intfloat/e5-small-v2", models.embeddings),
        ("cross-encoder/ms-marco-MiniLM-L6-v2", models.scores),
    ],
)
async def test_published_models_match_at_the_default_settings(name, compute, tmp_path):
    texts = [*models.TEXTS, "Light is refracted when it passes from one medium into another. " * 50]
    inputs = texts if compute is models.embeddings else [("what bends light?", text or "-") for text in texts]
    replica = load(name, tmp_path)
    reference = compute(name, inputs)
    assert max(map(len, reference.prompts)) == replica.info().max_model_len
    values = await assert_matches(replica, reference)
    print(f"{name}: within {np.abs(values - reference.values).max():.1e}")


@pytest.mark.slow
async def test_a_decoder_embeds_in_chunks_and_from_the_prefix_cache(tmp_path):
    replica = load(qwen3_embedding(tmp_path), tmp_path / "cache", max_num_batched_tokens=13)
    reference = models.embeddings(tmp_path)
    values = await assert_matches(replica, reference)
    async with served(replica) as engine:
        for _ in range(2):
            np.testing.assert_array_equal(await engine.pool(reference.prompts[4:5]), values[4:5])
        assert engine.cell.totals.cached_tokens == 48


@pytest.fixture(scope="module")
def bert(tmp_path_factory):
    """Its token 200 has an embedding of NaN."""
    from safetensors.torch import load_file

    folder = bert_with_dense(tmp_path_factory.mktemp("bert"))
    name = "embeddings.word_embeddings.weight"
    edit_tensors(
        folder, {name: load_file(folder / "model.safetensors")[name].index_fill(0, torch.tensor(200), np.nan)}
    )
    return folder


@pytest.mark.slow
async def test_a_warm_start_cuts_vectors_and_fails_only_an_input_that_is_not_finite(
    bert, tmp_path, monkeypatch
):
    cold = load(bert, tmp_path, max_model_len=24, max_num_batched_tokens=24)
    for name in ("load_model", "abstract_model"):
        monkeypatch.setattr(loader, name, lambda *_, **__: pytest.fail("vLLM is needed"))
    warm = load(bert, tmp_path, max_model_len=24, max_num_batched_tokens=24)
    prompts = [[0, 5, 6, 1], [0, 200, 1], [0, 5, 6, 1], [0, 5, 6, 1]]
    params = [PoolingParams(), PoolingParams(), PoolingParams(7), PoolingParams(use_activation=False)]
    async with served(cold) as engine:
        (alone,) = await engine.pool(prompts[:1])
    async with served(warm) as engine:
        whole, failure, cut, raw = await engine.pool(prompts, params)
    assert isinstance(failure, RequestError)
    assert "not finite" in failure.message
    np.testing.assert_array_equal(whole, alone)
    np.testing.assert_allclose(cut, raw[:7] / np.linalg.norm(raw[:7]), atol=1e-6)
    np.testing.assert_allclose(whole, raw / np.linalg.norm(raw), atol=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize("settings", [{"quantization": "int8"}, {"dtype": "bfloat16"}])
async def test_rounded_weights_give_near_vectors(settings, tmp_path):
    replica = load(bert_with_dense(tmp_path), tmp_path / "cache", **SMALL | settings)
    reference = models.embeddings(tmp_path)
    values = await assert_matches(replica, reference, tolerance=0.03)
    assert np.abs(values - reference.values).max() > 1e-4


@pytest.mark.slow
async def test_a_simulated_tpu_gives_near_vectors(tmp_path):
    folder = modernbert_with_residuals(tmp_path)
    settings = WorkerSettings(source=ModelSource(model=str(folder)), max_num_batched_tokens=64)
    platform, simulator = simulate_platform("v6e")
    platform.token_buckets = lambda tokens: (tokens,)
    model = loader.load_model(folder, platform, pooling=read_pooling(folder, settings))
    prompts, params, expected = models.embeddings(folder)
    replica = Replica(model, platform, settings, weights_fingerprint="", tokenizer_fingerprint="")
    async with served(replica) as engine:
        values = await engine.pool(prompts, params)
    assert (np.linalg.norm(values - expected, axis=1) < 0.05 * np.linalg.norm(expected, axis=1)).all()
    assert simulator.executed["splash_mha_fwd_segmented_no_residuals"] >= 4


@pytest.mark.slow
async def test_made_up_weights_need_no_files_of_weights(tmp_path):
    for path in list(bert_with_dense(tmp_path).rglob("*.safetensors")):
        path.unlink()
    replica = load(
        tmp_path, tmp_path / "cache", load_format="dummy", max_model_len=4, max_num_batched_tokens=4
    )
    async with served(replica) as engine:
        (vector,) = await engine.pool([[0, 5, 1]])
    assert (len(vector), np.linalg.norm(vector)) == (48, pytest.approx(1))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        (
            {"max_num_batched_tokens": 59},
            r"--max-num-batched-tokens \(59\) must be at least --max-model-len \(60\)",
        ),
        ({"max_model_len": 65}, "must be from 1 to this model's context, 64"),
        ({"enable_lora": True}, "--enable-lora is not supported for a pooling model"),
        ({"speculative": "ngram"}, "--speculative needs a model that generates tokens"),
        ({"runner": "generate"}, "do not support `--runner generate`"),
    ],
)
def test_settings_that_a_pooling_model_cannot_follow_are_refused(settings, cause, bert, tmp_path):
    with pytest.raises(StartupError, match=cause):
        load(bert, tmp_path, **settings)


@pytest.mark.slow
def test_a_module_without_its_weights_is_refused(tmp_path):
    edit_tensors(bert_with_dense(tmp_path) / "2_Dense", {"linear.bias": None})
    with pytest.raises(StartupError, match=r"missing tensors for sentence_layers\.0\.linear\.bias"):
        load(tmp_path, tmp_path / "cache")
    edit_config(tmp_path / "2_Dense", in_features=64)
    with pytest.raises(StartupError, match="2_Dense takes 64 numbers, and is given 128"):
        load(tmp_path, tmp_path / "cache")
