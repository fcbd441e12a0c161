"""Multimodal checkpoints as text models: their layouts, and all else that must understand the nested form."""

import dataclasses
import json
import logging
import shutil

import jax
import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from tercet_common.layer_names import unnested
from tercet_common.settings import ModelSource, SchedulerSettings
from tercet_runtime import eagle3
from tercet_runtime.compilation_cache import models
from tercet_runtime.compilation_cache.entry import CacheEntry
from tercet_runtime.config_file import read_config
from tercet_runtime.conformance.stepper import Stepper
from tercet_runtime.draft_head_checkpoint import find_embedding
from tercet_runtime.vllm_bridge import loader
from tercet_scheduler.input_processing.text_config import TextConfig
from tercet_scheduler.lora.folder import Folder
from tercet_scheduler.lora.loading import read_adapter
from tests.lora.folders import matrices, write_adapter
from tests.runtime.test_logits import BUCKET, CHUNKS, TOKENS
from tests.runtime.test_lora_layers import cpu, with_adapters
from tests.support.checkpoints import (
    auto_class,
    edit_config,
    edit_tensors,
    tiny_checkpoint,
    transformers_logits,
)
from tests.support.families import GEMMA3N, MULTIMODAL
from tests.support.haste import unoptimized
from tests.support.peft_adapters import PeftAdapters
from tests.support.published_configs import folder_of
from tests.support.quantized_checkpoints import compressed_tensors, quantize_checkpoint
from tests.support.tiny_tokenizers import write_folder


def checkpoint(folder, model_type, **changes):
    return tiny_checkpoint(folder, model_type, **MULTIMODAL[model_type] | changes)


def load(folder, platform, **options):
    return loader.load_model(folder, platform, language_model_only=True, **options)


def assert_matches(model, platform, expected):
    _, logits = Stepper(model, unoptimized(platform)).run(TOKENS, CHUNKS, BUCKET)
    np.testing.assert_allclose(logits, expected, atol=1e-4, rtol=0)


@pytest.mark.slow_after(1)
@pytest.mark.parametrize(
    ("model_type", "language_model", "tower"),
    [
        ("qwen2_5_vl", "model.layers.", "visual."),
        ("gemma3", "language_model.model.layers.", "vision_tower."),
        ("mistral3", "language_model.model.layers.", "multi_modal_projector."),
        ("idefics3", "model.text_model.layers.", "model.vision_model."),
        ("llava", "language_model.model.layers.", "vision_tower."),
    ],
)
def test_the_hubs_layout_matches_whatever_its_tower_holds(model_type, language_model, tower, tmp_path):
    folder, platform = checkpoint(tmp_path, model_type), cpu()
    expected, names = transformers_logits(folder, TOKENS), list(load_file(folder / "model.safetensors"))
    assert all(any(name.startswith(each) for name in names) for each in (language_model, tower))
    edit_tensors(
        folder, {name: torch.zeros(3, 3, dtype=torch.int64) for name in names if name.startswith(tower)}
    )
    assert_matches(load(folder, platform), platform, expected)


def test_a_start_says_that_it_is_text_only_and_the_next_needs_no_vllm(tmp_path, caplog, monkeypatch):
    folder, platform, cache = (
        checkpoint(tmp_path / "model", "kimi_k25"),
        cpu(),
        CacheEntry(tmp_path / "cache"),
    )
    with caplog.at_level(logging.INFO):
        cold, _ = models.load_model(cache, folder, platform, load_format="auto")
    assert "KimiK25ForConditionalGeneration is loaded as a text model, since Tercet cannot run" in caplog.text
    assert not [name for part in cold.weights for name in part if not name.startswith("language_model.")]

    edit_tensors(folder, {"vision_tower.patch_embed.proj.bias": torch.ones(7)})
    monkeypatch.delattr(loader, "load_model")
    warm, _ = models.load_model(cache, folder, platform, load_format="auto")
    assert warm.weights_fingerprint == cold.weights_fingerprint


def test_dummy_weights_need_only_the_config(tmp_path):
    folder = folder_of(read_config(checkpoint(tmp_path / "real", "qwen3_vl")), tmp_path / "config")
    model = load(folder, cpu(), load_format="dummy")
    assert (model.vocab_size, model.input_kinds[0]) == (300, "token_ids")
    assert all(name.startswith("language_model.") for name in model.weights.matrices)


@pytest.mark.slow
def test_gemma_3n_loads_on_two_devices_though_its_tower_needs_timm(tmp_path):
    text, platform = tiny_checkpoint(tmp_path / "text", "gemma3n_text", **GEMMA3N), cpu(2)
    folder, tensors = shutil.copytree(text, tmp_path / "nested"), load_file(text / "model.safetensors")
    nested = {
        "model.language_model." + unnested(name).removeprefix("model."): each
        for name, each in tensors.items()
    }
    tower = {"model.vision_tower.timm_model.conv_stem.conv.weight": torch.zeros(3)}
    edit_tensors(folder, dict.fromkeys(tensors) | nested | tower)
    config = {"architectures": ["Gemma3nForConditionalGeneration"], "model_type": "gemma3n"}
    folder_of(config | {"text_config": read_config(text), "vision_config": {"hidden_size": 2048}}, folder)
    assert_matches(load(folder, platform), platform, transformers_logits(text, TOKENS))


@pytest.mark.slow
def test_kimis_int4_experts_are_found_from_a_config_inside_text_config(tmp_path, monkeypatch):
    monkeypatch.setattr("tercet_runtime.platforms.cpu._INTEGER_SCHEMES", {})  # Activations stay exact.
    ignored = ["re:.*self_attn.*", "re:.*shared_experts.*", r"re:.*mlp\.(gate|up|down)_proj.*", "re:.*vision"]
    maker = compressed_tensors("W4A16", "pack-quantized", ignored, group_size=32)
    source = checkpoint(tmp_path / "source", "kimi_k25", dtype="float32")
    folder, dequantized = quantize_checkpoint(source, tmp_path, maker)
    config, platform = read_config(folder), cpu()
    config["text_config"]["quantization_config"] = config.pop("quantization_config")
    folder_of(config, folder)
    model = load(folder, platform)

    def sizes(each):
        return {
            name: sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(packed))
            for name, packed in each.weights.matrices.items()
        }

    planned, plain = (loader.abstract_model(each, platform) for each in (folder, dequantized))
    smaller = {name for name, size in sizes(planned).items() if size < sizes(plain)[name]}
    assert smaller == set(model.expert_stacks)
    assert_matches(model, platform, transformers_logits(dequantized, TOKENS))


def test_a_plan_leaves_unquantized_what_the_config_names_in_transformers_way(tmp_path):
    folder = checkpoint(tmp_path, "qwen3_vl")
    plain = loader.abstract_model(folder, cpu(), language_model_only=True).weights.matrices
    kept = ["model.language_model.layers.1", "model.visual"]
    edit_config(folder, quantization_config={"quant_method": "fp8", "ignored_layers": kept})
    planned = loader.abstract_model(folder, cpu(), language_model_only=True).weights.matrices
    changed = {name for name in plain if jax.tree.leaves(plain[name]) != jax.tree.leaves(planned[name])}
    assert changed == {name for name in plain if ".layers.0." in name}


@pytest.mark.slow
@pytest.mark.parametrize("model_type", ["qwen3_vl", "llama4", "idefics3"])
def test_an_adapter_of_the_language_model_gives_pefts_logits(model_type, tmp_path):
    folder, platform, tokens = checkpoint(tmp_path, model_type), cpu(), TOKENS[:12]
    targets = r".*(language|text)_model.*\.[qkvo]_proj"
    peft = PeftAdapters(folder, folder / "adapters", {"first": {"r": 4, "target_modules": targets}})
    model = with_adapters(load(folder, platform), platform, list(peft.folders.values()))
    step = Stepper(model, unoptimized(platform)).step(dict.fromkeys(range(2), tokens), 24)
    np.testing.assert_allclose(step[1][1], peft.logits("first", tokens.tolist()), atol=1e-3, rtol=0)
    assert np.abs(step[1][1] - step[0][1]).max() > 0.1


@pytest.mark.parametrize("root", ["model.", "language_model.model.", "model.language_model."])
def test_an_adapter_may_nest_its_names_as_any_version_of_transformers_did(root, tmp_path):
    folder = write_adapter(tmp_path, tensors=matrices(target=f"{root}layers.0.mlp.up_proj"))
    (part,) = read_adapter("", Folder(folder), None, 2**20).adapter.parts
    assert part.target == "model.layers.0.mlp.up_proj"


@pytest.mark.slow_after(1)
@pytest.mark.parametrize("model_type", ["qwen3_vl", "idefics3", "gemma4"])
def test_eagle3_gets_the_language_models_hidden_states_and_embedding(model_type, tmp_path):
    from transformers import AutoConfig

    folder, platform = checkpoint(tmp_path, model_type), unoptimized(cpu())
    hidden, _ = Stepper(load(folder, platform, hidden_layer_ids=(1,)), platform).run(TOKENS[:8], [8], 8)
    reference = auto_class(AutoConfig.from_pretrained(folder)).from_pretrained(folder, dtype="float32")
    with torch.no_grad():
        expected = reference(torch.tensor(TOKENS[:8])[None], output_hidden_states=True).hidden_states[1][0]
    np.testing.assert_allclose(hidden[:, 64:], expected, atol=1e-4, rtol=0)
    assert find_embedding(folder).shape == [300, 64]


def test_sizes_that_a_text_config_leaves_out_are_transformers_defaults(tmp_path):
    # As in LLaVA 1.5's config.json.
    target = folder_of(
        {"vocab_size": 1, "text_config": {"model_type": "llama", "vocab_size": 32064}}, tmp_path / "a"
    )
    head = folder_of({"model_type": "llama", "vocab_size": 32064, "hidden_size": 4096}, tmp_path / "head")
    assert dataclasses.astuple(eagle3.fit_head(target, head)) == (32064, 4096, (2, 16, 29))


def test_end_tokens_may_be_in_the_text_config(tmp_path):
    write_folder(tmp_path)
    (tmp_path / "generation_config.json").unlink(missing_ok=True)
    (tmp_path / "config.json").write_text(json.dumps({"text_config": {"eos_token_id": [20, 21]}}))
    settings = SchedulerSettings(source=ModelSource(model=str(tmp_path)), worker_addresses=())
    assert {20, 21} <= TextConfig(tmp_path, settings).eos_token_ids
