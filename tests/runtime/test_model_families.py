"""The model families against transformers, through chunked prefill and then decoding, past their windows."""

import functools
import shutil

import numpy as np
import pytest
import torch

from tercet_common.errors import StartupError
from tercet_common.parallelism import Parallelism
from tercet_platform.meshes import device_bytes
from tercet_runtime.config_file import read_config
from tercet_runtime.conformance.stepper import Stepper
from tercet_runtime.kv_cache import kv_cache_shapes
from tercet_runtime.platforms import select_platform
from tercet_runtime.vllm_bridge.loader import abstract_model, load_model
from tests.runtime.test_logits import BUCKET, CHUNKS, TOKENS
from tests.support.checkpoints import edit_config, edit_tensors, tiny_checkpoint, transformers_logits
from tests.support.families import FAMILIES, PUBLISHED, SETTINGS, WINDOW, WITH_EXPERTS


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    @functools.cache
    def make(model_type):
        folder = tiny_checkpoint(tmp_path_factory.mktemp(model_type), model_type, **FAMILIES[model_type])
        return folder, transformers_logits(folder, TOKENS)

    return make


def stepper_for(folder, **parallelism):
    platform = select_platform(dtype="float32", parallelism=Parallelism(**parallelism))
    return Stepper(load_model(folder, platform, language_model_only=True), platform)


@pytest.mark.slow_after(1)
@pytest.mark.parametrize("name", PUBLISHED)
def test_a_published_layout_matches_on_one_device_and_on_two(name, tmp_path):
    architecture, model_type, changes = PUBLISHED[name]
    folder = tiny_checkpoint(tmp_path, model_type, **SETTINGS[model_type] | (changes or {}))
    assert read_config(folder)["architectures"] == [architecture]
    expected = transformers_logits(folder, TOKENS)
    for shards in (1, 2):
        stepper = stepper_for(folder, shards=shards)
        stepper.reset(np.nan)
        np.testing.assert_allclose(stepper.run(TOKENS, CHUNKS, BUCKET)[1], expected, atol=1e-3, rtol=0)


@pytest.mark.parametrize("model_type", FAMILIES)
def test_one_device_matches_with_the_same_bits_in_another_bucket(model_type, checkpoint):
    folder, expected = checkpoint(model_type)
    stepper = stepper_for(folder)
    _, logits = stepper.run(TOKENS, CHUNKS, BUCKET)
    np.testing.assert_allclose(logits, expected, atol=1e-4, rtol=0)
    stepper.reset(np.nan)
    np.testing.assert_array_equal(stepper.run(TOKENS, [4] * 10, 4)[1], logits)


@pytest.mark.slow_after(1)
@pytest.mark.parametrize(
    ("model_type", "by_expert"),
    [*((name, False) for name in FAMILIES), *((name, True) for name in WITH_EXPERTS)],
)
def test_two_devices_match(model_type, by_expert, checkpoint):
    folder, expected = checkpoint(model_type)
    _, logits = stepper_for(folder, shards=2, by_expert=by_expert).run(TOKENS, CHUNKS, BUCKET)
    np.testing.assert_allclose(logits, expected, atol=1e-4, rtol=0)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("change", "first_wrong"),
    [({"sliding_window": WINDOW + 1}, WINDOW), ({"rope_parameters": {"rope_theta": 9000.0}}, 1)],
)
def test_a_window_that_is_one_too_wide_or_a_slightly_wrong_rope_would_show(
    change, first_wrong, checkpoint, tmp_path
):
    folder, expected = checkpoint("mistral")
    edit_config(shutil.copytree(folder, tmp_path / "wrong"), **change)
    errors = np.abs(stepper_for(tmp_path / "wrong").run(TOKENS, CHUNKS, BUCKET)[1] - expected).max(axis=1)
    assert errors[:first_wrong].max() < 1e-4
    assert errors[first_wrong:].min() > 1e-3


def test_mla_caches_a_latent_for_each_token(checkpoint):
    platform, sizes = select_platform(), FAMILIES["deepseek_v3"]
    layer, _ = abstract_model(checkpoint("deepseek_v3")[0], platform).attention_layers
    latent_bytes = 2 * (sizes["kv_lora_rank"] + sizes["qk_rope_head_dim"])
    assert device_bytes(kv_cache_shapes(platform, [layer], 3, 16)) == 3 * 16 * latent_bytes


@pytest.mark.parametrize("model_type", ["gpt_oss", "deepseek_v3"])
def test_experts_load_a_tensor_at_a_time_and_again_without_vllm(model_type, checkpoint):
    plans = []
    load_model(checkpoint(model_type)[0], select_platform(), on_load_plan=lambda _, plan: plans.append(plan))
    assert any("w13_weight" in name for name in plans[0].parameter_plans)


@pytest.mark.parametrize(
    ("model_type", "name", "shape", "cause"),
    [
        ("qwen3_moe", "mlp.experts.5.up_proj.weight", None, "missing tensors for .*w13_weight"),
        ("qwen3_moe", "mlp.experts.5.down_proj.weight", (64, 31), "w2_weight"),
        ("gpt_oss", "mlp.experts.gate_up_proj", (8, 64, 200), "cannot hold .*gate_up_proj"),
        ("gpt_oss", "mlp.experts.down_proj_bias", (1, 64), "cannot hold .*down_proj_bias"),
        ("gpt_oss", "self_attn.sinks", None, "missing tensors for .*sinks"),
        ("deepseek_v3", "mlp.gate.e_score_correction_bias", None, "missing tensors for .*correction_bias"),
    ],
)
def test_a_missing_or_misshapen_tensor_is_refused(model_type, name, shape, cause, checkpoint, tmp_path):
    folder = shutil.copytree(checkpoint(model_type)[0], tmp_path / "damaged")
    edit_tensors(folder, {f"model.layers.1.{name}": shape and torch.zeros(shape, dtype=torch.bfloat16)})
    with pytest.raises(StartupError, match=cause):
        load_model(folder, select_platform())


@pytest.mark.parametrize(
    ("model_type", "changes", "cause"),
    [("llama", {}, "has no experts"), ("mixtral", {"num_local_experts": 5}, "must divide the 5 experts")],
)
def test_experts_that_cannot_be_dealt_out_are_refused(model_type, changes, cause, checkpoint, tmp_path):
    shutil.copy(checkpoint(model_type)[0] / "config.json", tmp_path)
    edit_config(tmp_path, **changes)
    with pytest.raises(StartupError, match=cause):
        abstract_model(tmp_path, select_platform(parallelism=Parallelism(shards=2, by_expert=True)))
