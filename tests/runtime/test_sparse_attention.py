"""Models with sparse attention. test_model_families.py also runs each on two devices."""

import functools
import shutil

import jax
import numpy as np
import pytest

from tercet_common.errors import StartupError
from tercet_common.parallelism import Parallelism
from tercet_runtime.config_file import read_config
from tercet_runtime.conformance.stepper import Stepper
from tercet_runtime.platforms import select_platform
from tercet_runtime.vllm_bridge.loader import abstract_model, load_model
from tests.runtime.accelerators import gpu
from tests.runtime.test_logits import BUCKET, CHUNKS, TOKENS
from tests.runtime.test_lora_layers import MLA, logits_beside_pefts
from tests.support import checkpoints
from tests.support.checkpoints import edit_config, tiny_checkpoint, tiny_config, transformers_logits
from tests.support.families import SPARSE

LONG = np.random.default_rng(1).integers(0, 300, 401)


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    @functools.cache
    def make(model_type):
        folder = tiny_checkpoint(tmp_path_factory.mktemp(model_type), model_type, **SPARSE[model_type])
        return folder, transformers_logits(folder, TOKENS)

    return make


def cpu(**parallelism):
    return select_platform(dtype="float32", parallelism=Parallelism(**parallelism))


def logits_of(folder, platform, **options):
    return Stepper(load_model(folder, platform, **options), platform).run(TOKENS, CHUNKS, BUCKET)[1]


@pytest.mark.slow_after(1)
@pytest.mark.parametrize("model_type", SPARSE)
def test_it_matches_with_the_same_bits_in_another_bucket_and_can_start_warm(model_type, checkpoint):
    (folder, expected), platform, plans = checkpoint(model_type), cpu(), []
    stepper = Stepper(load_model(folder, platform, on_load_plan=lambda *plan: plans.append(plan)), platform)
    _, logits = stepper.run(TOKENS, CHUNKS, BUCKET)
    np.testing.assert_allclose(logits, expected, atol=2e-4, rtol=0)
    stepper.reset(np.nan)
    np.testing.assert_array_equal(stepper.run(TOKENS, [3, *[4] * 9, 1], 4)[1], logits)
    assert plans


@pytest.mark.slow
@pytest.mark.parametrize("model_type", ["deepseek_v4", "minimax_m3_vl"])
def test_the_plain_kernels_match_too(model_type, checkpoint):
    folder, expected = checkpoint(model_type)
    np.testing.assert_allclose(logits_of(folder, gpu(dtype="float32")), expected, atol=2e-4, rtol=0)


@pytest.mark.slow
@pytest.mark.parametrize(("model_type", "shards"), [("deepseek_v4", 2), ("minimax_m3_vl", 4)])
def test_whole_experts_on_each_shard_and_more_shards_than_kv_heads_match(model_type, shards, checkpoint):
    folder, expected = checkpoint(model_type)
    np.testing.assert_allclose(
        logits_of(folder, cpu(shards=shards, by_expert=True)), expected, atol=2e-4, rtol=0
    )


@pytest.mark.slow
def test_one_latent_too_many_would_show(checkpoint, tmp_path):
    (folder, expected), top_k = checkpoint("deepseek_v32"), SPARSE["deepseek_v32"]["index_topk"]
    edit_config(shutil.copytree(folder, tmp_path / "wrong"), index_topk=top_k + 1)
    errors = np.abs(logits_of(tmp_path / "wrong", cpu()) - expected).max(axis=1)
    assert errors[:top_k].max() < 1e-4
    assert errors[top_k:].min() > 1e-2


@pytest.mark.slow
def test_deepseek_v4_matches_at_its_published_ratios_as_transformers_saves_it(tmp_path, monkeypatch):
    monkeypatch.setattr(checkpoints, "as_published", lambda *_: None)
    changes = {"compress_rates": None, "max_position_embeddings": 512, "index_topk": 20}
    folder, platform = tiny_checkpoint(tmp_path, "deepseek_v4", **SPARSE["deepseek_v4"] | changes), cpu()
    stepper = Stepper(load_model(folder, platform), platform, context=512)
    stepper.reset(np.nan)
    _, logits = stepper.run(LONG, [101, 26, 1, 1, 130, 124, *[1] * 18], 144)
    np.testing.assert_allclose(logits, transformers_logits(folder, LONG), atol=1e-3, rtol=0)


@pytest.mark.slow
@pytest.mark.parametrize(
    "make_platform", [cpu, functools.partial(gpu, dtype="float32")], ids=["cpu", "plain"]
)
def test_at_ten_times_the_context_a_token_reads_no_more_latents(make_platform, tmp_path):
    settings = SPARSE["deepseek_v32"] | {"num_hidden_layers": 1, "max_position_embeddings": 512}
    folder, platform, asked = tiny_checkpoint(tmp_path, "deepseek_v32", **settings), make_platform(), []
    attend = platform.sparse_attention

    def spy(q, cache, ids, *others, **options):
        jax.debug.callback(lambda own: asked.append(np.array(own)), ids[0])
        return attend(q, cache, ids, *others, **options)

    platform.sparse_attention = spy
    stepper = Stepper(load_model(folder, platform), platform, context=512)

    def decode(context, kept=slice(None)):
        """Every latent but those of `kept` is made NaN first."""
        stepper.run(LONG[:context], [40] * (context // 40), 40)
        index, latents = stepper.cache
        rows = np.asarray(latents).reshape(-1, latents.shape[-1])
        poisoned = np.full_like(rows, np.nan)
        poisoned[kept] = rows[kept]
        stepper.cache = [index, jax.device_put(poisoned.reshape(latents.shape), latents.sharding)]
        return stepper.step({0: LONG[context : context + 1]}, 40)[0][1]

    for context in (40, 400):
        logits = decode(context)
        jax.effects_barrier()
        chosen = asked[-1]
        assert len(chosen) == settings["index_topk"]
        assert np.isfinite(logits).all()
        np.testing.assert_array_equal(decode(context, chosen), logits)
        assert np.isnan(decode(context, chosen[2:])).all()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model_type", "targets"),
    [
        ("deepseek_v32", [*MLA, "wq_b", "wk", "weights_proj"]),
        ("deepseek_v4", ["q_a_proj", "q_b_proj", "kv_proj", "o_b_proj"]),
        ("minimax_m3_vl", r".*language_model.*\.(q_proj|k_proj|v_proj|o_proj)"),
    ],
)
def test_adapters_reach_attention_and_its_indexer(model_type, targets, checkpoint):
    own, expected = logits_beside_pefts(checkpoint(model_type)[0], cpu(), targets)
    np.testing.assert_allclose(own, expected, atol=1e-3, rtol=0)
    assert np.abs(expected[1:] - expected[0]).max((1, 2)).min() > 0.1


@pytest.mark.slow
@pytest.mark.parametrize("model_type", ["glm_moe_dsa", "deepseek_v4", "minimax_m3_vl"])
def test_dummy_weights_run(model_type, tmp_path):
    tiny_config(model_type, **SPARSE[model_type]).save_pretrained(tmp_path)
    assert np.isfinite(logits_of(tmp_path, select_platform(), load_format="dummy")).all()


@pytest.mark.slow_after(1)
@pytest.mark.parametrize(
    ("model_type", "changes", "shards", "cause"),
    [
        ("deepseek_v4", {}, 4, "must divide the 2 groups"),
        ("deepseek_v4", {"scoring_func": "relu"}, 1, "relu routing"),
        ("minimax_m3_vl", {"sparse_attention_config": {"sparse_init_block": 1}}, 1, "always chosen"),
        ("minimax_m3_vl", {"index_n_heads": 1}, 1, "one head for each key/value head"),
        ("glm_moe_dsa", {"indexer_types": ["shared", "full", "full"]}, 1, "no earlier choice"),
    ],
)
def test_what_cannot_be_run_right_is_refused(model_type, changes, shards, cause, tmp_path):
    tiny_config(model_type, **SPARSE[model_type]).save_pretrained(tmp_path)
    text = read_config(tmp_path).get("text_config")
    edit_config(tmp_path, **({"text_config": text | changes} if text else changes))
    with pytest.raises(StartupError, match=cause):
        abstract_model(tmp_path, cpu(shards=shards))
