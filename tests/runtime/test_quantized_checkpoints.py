"""Each format of quantized checkpoint, against its own library's dequantization."""

import functools
import json
import logging
import re
import shutil

import jax
import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from tercet_common.errors import StartupError
from tercet_common.parallelism import Parallelism
from tercet_runtime.checkpoint import read_checkpoint
from tercet_runtime.checkpoint_tensors import read_tensors
from tercet_runtime.compilation_cache import models
from tercet_runtime.compilation_cache.entry import CacheEntry
from tercet_runtime.config_file import read_config
from tercet_runtime.conformance.stepper import Stepper
from tercet_runtime.draft_head_checkpoint import read_mtp_head
from tercet_runtime.platforms import select_platform
from tercet_runtime.quantization.formats import read_format
from tercet_runtime.vllm_bridge.loader import abstract_model, load_draft_head, load_model
from tests.runtime.accelerators import tpu
from tests.runtime.test_weight_load_plans import bits
from tests.support import quantized_checkpoints as makers
from tests.support.checkpoints import edit_config, edit_tensors, tiny_checkpoint, transformers_logits
from tests.support.families import SETTINGS
from tests.support.haste import unoptimized, with_one_layer
from tests.support.mtp import tiny_mtp_checkpoint

TOKENS = np.random.default_rng(0).integers(0, 300, 20)
GPTQ = makers.USUAL_CONFIGS["GPTQ"]
DOWN = "model.layers.0.mlp.down_proj"

compressed = functools.partial(functools.partial, makers.compressed_tensors)
FORMATS = {
    "W8A8": compressed("W8A8", "int-quantized"),
    "W8A16": compressed("W8A16", "pack-quantized", group_size=32),
    "FP8 by tensor": compressed("FP8", "float-quantized"),
    "FP8 by channel": compressed("FP8_DYNAMIC", "float-quantized"),
    "FP8 by block": compressed("FP8_BLOCK", "float-quantized", block_structure=[16, 32]),
    "W4A16": compressed("W4A16", "pack-quantized", group_size=32),
    "W4A16 by 16": compressed("W4A16", "pack-quantized", group_size=16),
    "W4A16 with zeros": compressed("W4A16_ASYM", "pack-quantized", group_size=32),
    "W4A8": compressed("W4A8", "int-quantized", group_size=16),
    "MXFP4A16": compressed("MXFP4A16", "mxfp4-pack-quantized"),
    "MXFP8": compressed("MXFP8A16", "mxfp8-quantized"),
    "NVFP4": compressed("NVFP4", "nvfp4-pack-quantized"),
    "ModelOpt's NVFP4": functools.partial(makers.modelopt, "NVFP4"),
    "ModelOpt's FP8": functools.partial(makers.modelopt, "FP8"),
    "ModelOpt's FP8 by block": functools.partial(makers.modelopt, "FP8_PB_WO"),
    "ModelOpt's MXFP8": functools.partial(makers.modelopt, "MXFP8"),
    "ModelOpt's mixture": functools.partial(makers.modelopt, "MIXED_PRECISION"),
    "GPTQ": functools.partial(makers.gptq, 4, 32),
    "GPTQ in 8 bits": functools.partial(makers.gptq, 8, -1),
    "GPTQ with zeros": functools.partial(makers.gptq, 4, 32, sym=False),
    "GPTQ v2 with zeros": functools.partial(makers.gptq, 4, 32, sym=False, layout="gptq_v2"),
    "GPTQ with rules": functools.partial(
        makers.gptq, 4, 32, dynamic={"-:.*attn": {}, "+:.*down": {"bits": 8}}
    ),
    "MiniMax's MXFP8": functools.partial(makers.block_fp8, 1, 32, method="mxfp8"),
    "DeepSeek's FP8 and FP4": functools.partial(makers.fp8_with_fp4_experts, 32),
    "DeepSeek's FP8": functools.partial(makers.block_fp8, 32, 32),
    "AWQ": functools.partial(makers.awq, 32),
    "gpt-oss's MXFP4": makers.mxfp4,
}


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    @functools.cache
    def source(family):
        settings = with_one_layer(family) | {"dtype": "float32"}
        return tiny_checkpoint(tmp_path_factory.mktemp(family), family, **settings)

    return source


@pytest.fixture
def make(source, tmp_path):
    return lambda family, name: makers.quantize_checkpoint(source(family), tmp_path, FORMATS[name]())


def quantized_matrices(model):
    return {name for name, packed in model.weights.matrices.items() if getattr(packed, "code", 0)}


@pytest.mark.parametrize("name", FORMATS)
def test_every_weight_is_read_exactly(name, make):
    family = "gpt_oss" if "gpt-oss" in name else "deepseek_v3" if "DeepSeek" in name else "llama"
    folder, dequantized = make(family, name)
    tensors, expected = (
        read_checkpoint(folder, with_weights=True).tensors,
        load_file(dequantized / "model.safetensors"),
    )

    assert tensors.keys() == expected.keys()
    encoded = {name: stored for name, stored in tensors.items() if stored.encoding}
    assert len(encoded) >= 2
    for name, weight in read_tensors(encoded):
        due = expected[name].mT if encoded[name].encoding.is_transposed else expected[name]
        np.testing.assert_array_equal(weight.values(), due, name)


# Between them: every kind of code, both layouts of experts, MLA, and cuts across a group.
@pytest.mark.slow_after(1)
@pytest.mark.parametrize(
    ("family", "name", "parallelism", "num_quantized"),
    [
        ("qwen3_moe", "W8A8", Parallelism(shards=2, by_expert=True), 4),
        ("llama", "AWQ", Parallelism(shards=2), 4),
        ("deepseek_v3", "DeepSeek's FP8", Parallelism(), 7),
        ("deepseek_v3", "DeepSeek's FP8", Parallelism(dp_ranks=2, shards=2, by_expert=True), 7),
        ("gpt_oss", "gpt-oss's MXFP4", Parallelism(shards=2), 2),
        ("qwen3_moe", "GPTQ with zeros", Parallelism(shards=2), 4),
        ("llama", "GPTQ with rules", Parallelism(), 2),
        ("llama", "NVFP4", Parallelism(), 4),
        ("qwen3_moe", "ModelOpt's mixture", Parallelism(shards=2), 4),
    ],
)
def test_a_model_stays_quantized_and_matches_transformers(family, name, parallelism, num_quantized, make):
    folder, dequantized = make(family, name)
    platform = unoptimized(select_platform(dtype="float32", parallelism=parallelism))
    model = load_model(folder, platform)
    _, logits = Stepper(model, platform).run(TOKENS, [13, 7], 16)

    np.testing.assert_allclose(logits, transformers_logits(dequantized, TOKENS), atol=1e-4, rtol=0)
    assert len(quantized_matrices(model)) == num_quantized
    assert quantized_matrices(abstract_model(folder, platform)) == quantized_matrices(model)


@pytest.mark.slow
@pytest.mark.parametrize(
    "family",
    [
        "qwen3_5",
        "qwen3_5_moe",
        "qwen3_next",
        "qwen3_vl_moe",
        "gemma4",
        "mistral3",
        "nemotron_h",
        "lfm2",
        "llama4",
        "kimi_k25",
        "deepseek_v32",
        "deepseek_v4",
        "minimax_m3_vl",
        "granitemoehybrid",
        "kimi_linear",
    ],
)
def test_a_familys_checkpoint_stays_quantized_and_matches_transformers(family, tmp_path, caplog):
    whole_groups = {"moe_intermediate_size": 96} if family == "deepseek_v4" else {}
    source = tiny_checkpoint(tmp_path / "source", family, dtype="float32", **SETTINGS[family] | whole_groups)
    own = {
        "deepseek_v4": "DeepSeek's FP8 and FP4",
        "minimax_m3_vl": "MiniMax's MXFP8",
        "kimi_k25": "W4A16 by 16",
    }
    maker = FORMATS[own[family]]() if family in own else makers.block_fp8(16, 16)
    folder, dequantized = makers.quantize_checkpoint(source, tmp_path, maker)
    platform = unoptimized(select_platform(dtype="float32"))
    model = load_model(folder, platform, language_model_only=True)
    _, logits = Stepper(model, platform).run(TOKENS, [13, 7], 16)

    np.testing.assert_allclose(logits, transformers_logits(dequantized, TOKENS), atol=1e-3, rtol=0)
    assert "dequantized" not in caplog.text
    assert quantized_matrices(model) > set(model.expert_stacks)


@pytest.mark.slow
def test_the_tpus_path_matches_transformers_through_an_fp8_cache_with_scales(make):
    folder, dequantized = make("llama", "W4A16 with zeros")
    edit_tensors(folder, {"model.layers.0.self_attn.k_scale": torch.tensor(0.02)})
    platform = unoptimized(tpu(kv_cache_dtype="fp8_e4m3"))
    _, logits = Stepper(load_model(folder, platform), platform).run(TOKENS[:16], [16], 16)
    expected = transformers_logits(dequantized, TOKENS[:16])
    assert np.median(np.abs(logits - expected)) < 0.05 * expected.std()


def test_an_mtp_layer_stays_quantized(tmp_path):
    maker, platform = FORMATS["DeepSeek's FP8"](), select_platform()
    folder, _ = makers.quantize_checkpoint(tiny_mtp_checkpoint(tmp_path / "source"), tmp_path, maker)
    held = quantized_matrices(load_draft_head(read_mtp_head(folder), platform))
    assert {"eh_proj", "o_proj", "w13_weight", "w2_weight"} <= {name.rpartition(".")[2] for name in held}


def test_a_warm_start_gives_the_same_codes_without_vllm(make, tmp_path, caplog):
    caplog.set_level(logging.INFO)
    (folder, _), cache, platform = make("llama", "W4A16"), CacheEntry(tmp_path / "cache"), select_platform()
    cold, _ = models.load_model(cache, folder, platform, load_format="auto")
    caplog.clear()
    warm, _ = models.load_model(cache, folder, platform, load_format="auto")
    assert "vLLM" not in caplog.text
    assert bits(warm.weights) == bits(cold.weights)


def test_it_stays_quantized_where_vllm_needs_the_values_of_other_tensors(make, tmp_path):
    """It ties a stored LM head that equals the embedding."""
    (folder, _), platform = make("llama", "W8A8"), select_platform()
    edit_config(folder, tie_word_embeddings=True)
    headless = shutil.copytree(folder, tmp_path / "headless")
    edit_tensors(headless, {"lm_head.weight": None})
    embedding = load_file(folder / "model.safetensors")["model.embed_tokens.weight"]
    edit_tensors(folder, {"lm_head.weight": embedding.clone()})
    model = load_model(
        folder, platform, on_load_plan=lambda *_: pytest.fail("it holds the checkpoint's values")
    )
    assert bits(model.weights) == bits(load_model(headless, platform).weights)


def test_a_fused_matrix_with_a_16_bit_part_is_dequantized_and_named(source, tmp_path, caplog):
    maker = makers.compressed_tensors("W8A8", "int-quantized", ignore=["re:.*0.self_attn.k_proj"])
    platform, qkv = select_platform(), "model.layers.0.self_attn.qkv_proj"
    model, expected = (
        load_model(each, platform) for each in makers.quantize_checkpoint(source("qwen3"), tmp_path, maker)
    )
    assert bits(model.weights.matrices[qkv]) == bits(expected.weights.matrices[qkv])
    assert f"{qkv} is dequantized" in caplog.text
    assert len(quantized_matrices(model)) == 3


def test_the_flag_rounds_only_what_the_checkpoint_has_left(make):
    folder, _ = make("llama", "W4A16")
    plain, rounded = (load_model(folder, select_platform(quantization=each)) for each in (None, "int8"))
    assert quantized_matrices(rounded) - quantized_matrices(plain) == {"model.embed_tokens", "lm_head"}
    assert bits(rounded.weights.matrices[DOWN]) == bits(plain.weights.matrices[DOWN])


def test_dummy_weights_take_the_format_of_the_config(make):
    folder, _ = make("llama", "W4A16 with zeros")
    real, dummy = (load_model(folder, select_platform(), load_format=each) for each in ("auto", "dummy"))
    assert jax.tree.map(np.shape, dummy.weights) == jax.tree.map(np.shape, real.weights)


@pytest.mark.parametrize(
    ("usual", "changes"),
    [
        ({"quant_method": "fp8", "weight_block_size": [128, 128]}, {"fmt": "float8_e4m3fn"}),  # MiniMax-M2.
        (
            {"quant_algo": "FP8", "kv_cache_scheme": {"type": "float", "num_bits": 8}},
            {"kv_cache_scheme": "FP8"},
        ),
    ],
)
def test_other_published_spellings_mean_the_same(usual, changes):
    expected, found = (read_format({"quantization_config": each}, "it") for each in (usual, usual | changes))
    assert found == expected


def with_weights(compression="pack-quantized", **weights):
    group = {
        "targets": ["Linear"],
        "weights": {"num_bits": 4, "strategy": "group", "group_size": 32} | weights,
    }
    return {"quant_method": "compressed-tensors", "format": compression, "config_groups": {"group_0": group}}


@pytest.mark.parametrize(
    ("stated", "message"),
    [
        ({"quant_method": "bitsandbytes"}, "the method 'bitsandbytes'"),
        (GPTQ | {"bits": 3}, "3-bit GPTQ"),
        (GPTQ | {"dynamic": {".*down": {"bits": 8, "sym": False}}}, "asymmetric 8-bit GPTQ"),
        (GPTQ | {"desc_act": True}, "activation order (desc_act)"),
        (GPTQ | {"checkpoint_format": "marlin"}, "GPTQ's marlin layout"),
        ({"quant_method": "modelopt", "quant_algo": "NVFP4_AWQ"}, "ModelOpt's NVFP4_AWQ"),
        ({"quant_method": "fp8", "quant_algo": "MIXED_PRECISION"}, "ModelOpt's formats and DeepSeek's FP8"),
        ({"quant_method": "awq", "group_size": 32, "version": "GEMV"}, "AWQ's gemv layout"),
        ({"quant_method": "awq", "group_size": 32, "bits": 3}, "3-bit AWQ"),
        ({"quant_method": "awq", "group_size": 0}, "0 is not the size of a group"),
        ({"quant_method": "fp8", "fmt": "e5m2"}, "FP8 weights in e5m2"),
        (with_weights("marlin-24"), "the format 'marlin-24'"),
        (with_weights(strategy="tensor_group"), "scales by tensor_group"),
        (with_weights(num_bits=2), "2-bit int weights"),
        (with_weights(num_bits=8, symmetric=False), "asymmetric 8-bit int weights"),
        (with_weights(actorder="group"), "activation order"),
        (with_weights() | {"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparse-24-bitmask sparsity"),
        (with_weights() | {"transform_config": {"config_groups": {}}}, "transforms"),
        (with_weights() | {"ignore": ["re:("]}, "does not say how"),
        (["awq"], "does not say how"),
    ],
)
def test_a_format_that_is_not_supported_is_refused_by_name(stated, message, tmp_path):
    (tmp_path / "config.json").write_text('{"architectures": ["LlamaForCausalLM"]}')
    edit_config(tmp_path, quantization_config=stated)
    with pytest.raises(StartupError, match=re.escape(message)):
        read_checkpoint(tmp_path, with_weights=False)


@pytest.mark.parametrize(
    ("name", "part", "tensor", "message"),
    [
        ("W8A8", "weight_scale", None, "weight' is I8, and has no scales"),
        ("W8A8", "weight_scale", torch.ones(63, 1), "weight_scale' is F32 [63, 1], but"),
        ("W8A8", "weight", torch.ones(64, 96), "weight' is F32 [64, 96], but"),
        ("W4A16", "weight_scale", torch.ones(64, 2), "must be BF16 or F16 or F32 or U8 or F8_E8M0 [64, 3]"),
        ("W4A16 with zeros", "weight_zero_point", None, "missing the zero points"),
        ("AWQ", "qzeros", torch.ones(3, 64, dtype=torch.int32), "must be I32 [3, 8]"),
        ("AWQ", "qweight", torch.ones(3, dtype=torch.int32), "is no quantized weight"),
        ("GPTQ", "g_idx", torch.ones(3, dtype=torch.int32), "must be I32 [96]"),
        ("NVFP4", "weight_global_scale", None, "missing the global scale"),
        ("ModelOpt's NVFP4", "weight_scale_2", torch.ones(2), "must be BF16 or F16 or F32 [1]"),
    ],
)
def test_a_damaged_part_is_named(name, part, tensor, message, make):
    folder, _ = make("llama", name)
    edit_tensors(folder, {f"{DOWN}.{part}": tensor})
    with pytest.raises(StartupError, match=re.escape(message)) as refusal:
        read_checkpoint(folder, with_weights=True)
    assert DOWN in str(refusal.value)


@pytest.mark.parametrize(
    ("name", "part", "tensor", "message"),
    [
        ("W8A8", "weight_scale", torch.full((64, 1), torch.nan), "has a scale that is not finite"),
        ("NVFP4", "weight_global_scale", torch.zeros(1), "has a scale that is not finite"),
        ("GPTQ", "g_idx", torch.arange(96, dtype=torch.int32) % 3, "puts columns in activation order"),
    ],
)
def test_a_part_with_bad_values_is_named(name, part, tensor, message, make):
    folder, _ = make("llama", name)
    edit_tensors(folder, {f"{DOWN}.{part}": tensor})
    with pytest.raises(StartupError, match=f"{DOWN}.{part}' {message}"):
        load_model(folder, select_platform())


def test_modelopts_own_file_serves_as_the_config_and_is_in_the_fingerprint(make):
    (folder, _), platform = make("llama", "ModelOpt's NVFP4"), select_platform()
    expected, config = load_model(folder, platform), read_config(folder)
    (folder / "hf_quant_config.json").write_text(json.dumps(config.pop("quantization_config")))
    (folder / "config.json").write_text(json.dumps(config))
    model = load_model(folder, platform)
    assert bits(model.weights) == bits(expected.weights)
    assert model.weights_fingerprint == expected.weights_fingerprint


def test_the_biases_of_zeros_that_autogptq_gives_every_layer_are_passed_over(make):
    (folder, _), platform = make("llama", "GPTQ"), select_platform()
    expected = load_model(folder, platform)
    edit_tensors(folder, {f"{DOWN}.bias": torch.zeros(64, dtype=torch.float16)})
    model = load_model(folder, platform)
    assert bits(model.weights) == bits(expected.weights)
    assert model.weights_fingerprint == expected.weights_fingerprint  # A warm start does not read them.


def test_a_zero_point_beyond_4_bits_is_named(make):
    folder, _ = make("llama", "W4A16 with zeros")
    scales = read_checkpoint(folder, with_weights=True).tensors[f"{DOWN}.weight"].encoding.scales
    edit_tensors(folder, {f"{DOWN}.weight_zero_point": torch.full(scales.shape, 8, dtype=torch.int8)})
    with pytest.raises(StartupError, match=rf"{DOWN}\.weight_zero_point' has a zero point that 4 bits"):
        load_model(folder, select_platform())
