"""What loading gives, and what it refuses."""

import os
import re
import subprocess
import sys
import textwrap

import jax
import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from tercet_common.errors import StartupError
from tercet_platform.meshes import device_bytes
from tercet_runtime.checkpoint import read_checkpoint
from tercet_runtime.conformance.stepper import Stepper
from tercet_runtime.model import AttentionSpec
from tercet_runtime.platforms import select_platform
from tercet_runtime.vllm_bridge.loader import abstract_model, load_model
from tests.support.checkpoints import (
    UNGROUPED,
    edit_config,
    edit_tensors,
    tiny_checkpoint,
    tiny_config,
    transformers_logits,
)
from tests.support.families import FAMILIES, SETTINGS
from tests.support.published_configs import QWEN3_5_0_8B, folder_of

TOKENS = np.arange(3, 19)


@pytest.fixture(scope="module")
def platform():
    return select_platform(dtype="float32")


@pytest.fixture
def llama(tmp_path):
    return tiny_checkpoint(tmp_path, "llama")


def matrix_dtypes(model):
    matrices = model.weights.matrices.values()
    return {
        "bfloat16" if packed.is_compact or packed.paired else packed.panels.dtype.name for packed in matrices
    }


def test_a_model_describes_itself(llama, platform):
    model = load_model(llama, platform)
    assert (model.architecture, model.vocab_size, model.max_model_len) == ("LlamaForCausalLM", 300, 128)
    assert model.attention_layers == (AttentionSpec(num_heads=4, num_kv_heads=2, head_dim=16),) * 2
    assert load_model(llama, platform, max_model_len=50).max_model_len == 50


@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_the_cpu_keeps_the_dtype_of_the_tensors_whatever_the_config_says(dtype, tmp_path, platform):
    folder = tiny_checkpoint(tmp_path, "qwen3", dtype=dtype)
    edit_config(folder, dtype="float16")
    assert matrix_dtypes(load_model(folder, platform)) == {dtype}


@pytest.mark.slow_after(1)
@pytest.mark.parametrize("family", ["nemotron_h", "mimo_v2_flash", "minimax_m3_vl", "deepseek_v4"])
def test_float32_routers_are_kept_exactly_and_widen_no_other_matrix(family, tmp_path, platform):
    folder = tiny_checkpoint(tmp_path, family, **SETTINGS[family])
    tensors = load_file(folder / "model.safetensors")
    routers = {name: each.float() * 1.002 for name, each in tensors.items() if name.endswith(".gate.weight")}
    assert routers  # Rounding any to bfloat16 would undo most of that factor.
    before = load_model(folder, platform, language_model_only=True)
    edit_tensors(folder, routers)
    model = load_model(folder, platform, language_model_only=True)
    assert device_bytes(model.weights) < 1.05 * device_bytes(before.weights)
    _, logits = Stepper(model, platform).run(TOKENS, [16], 16)
    np.testing.assert_allclose(logits, transformers_logits(folder, TOKENS), atol=1e-4, rtol=0)


def test_without_tensors_the_dtype_may_be_stated_for_the_language_model_alone(tmp_path):
    assert read_checkpoint(folder_of(QWEN3_5_0_8B, tmp_path), with_weights=False).dtype == "bfloat16"


@pytest.mark.parametrize("head_is_stored", [False, True])
def test_tied_weights_are_held_once(head_is_stored, tmp_path, platform):
    untied = load_model(tiny_checkpoint(tmp_path / "untied", "llama"), platform)
    folder = tiny_checkpoint(tmp_path / "tied", "llama", tie_word_embeddings=True)
    if head_is_stored:
        embedding = load_file(folder / "model.safetensors")["model.embed_tokens.weight"]
        edit_tensors(folder, {"lm_head.weight": embedding.clone()})
    assert len(load_model(folder, platform).weights.matrices) == len(untied.weights.matrices) - 1


def test_dummy_weights_follow_the_seed_and_need_no_weight_files(tmp_path, platform):
    tiny_config("qwen3").save_pretrained(tmp_path)

    def logits(seed):
        model = load_model(tmp_path, platform, load_format="dummy", seed=seed)
        return Stepper(model, platform).run(TOKENS, [16], 16)[1]

    first = logits(1)
    assert np.isfinite(first).all()
    assert np.array_equal(first, logits(1))
    assert not np.array_equal(first, logits(2))


def test_an_abstract_model_has_the_shapes_of_the_real_one(llama, platform):
    abstract, real = abstract_model(llama, platform).weights, load_model(llama, platform).weights
    assert abstract == jax.tree.map(
        lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=x.sharding), real
    )


K_PROJ = "model.layers.1.self_attn.k_proj.weight"
DOWN_PROJ = "model.layers.0.mlp.down_proj.weight"


@pytest.mark.parametrize(
    ("name", "shape", "message"),
    [
        (K_PROJ, None, "missing tensors for model.layers.1.self_attn.qkv_proj.weight"),
        (DOWN_PROJ, None, f"missing tensors for {DOWN_PROJ}"),
        ("model.norm.weight", None, "missing tensors for model.norm.weight"),
        ("lm_head.weight", None, "missing tensors for lm_head.weight"),
        (K_PROJ, (16, 64), f"'{K_PROJ}' of shape [16, 64]"),
        (K_PROJ, (48, 64), f"'{K_PROJ}' of shape [48, 64]"),
        (DOWN_PROJ, (64, 128), f"'{DOWN_PROJ}' of shape [64, 128]"),
        (DOWN_PROJ, (96, 64), f"'{DOWN_PROJ}' of shape [96, 64]"),
        ("model.embed_tokens.weight", (320, 64), "'model.embed_tokens.weight' of shape [320, 64]"),
        ("model.layers.0.mlp.extra.weight", (64, 64), "'model.layers.0.mlp.extra.weight'"),
    ],
)
def test_a_missing_misshapen_or_unknown_tensor_is_named(name, shape, message, llama, platform):
    edit_tensors(llama, {name: shape and torch.ones(shape, dtype=torch.bfloat16)})
    with pytest.raises(StartupError, match=re.escape(message)):
        load_model(llama, platform)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"architectures": ["AlpacaForCausalLM"]}, "no model class for the architecture 'AlpacaForCausalLM'"),
        ({"architectures": []}, "names no model class"),
        ({"quantization_config": {"quant_method": "awq"}}, "quantized"),
        ({"num_hidden_layers": 3}, "missing tensors for model.layers.2"),
        ({"hidden_size": "wide"}, "Cannot build the model.*hidden_size"),
        ({"vocab_size": 2**32}, "GiB|memory"),
    ],
)
def test_a_bad_config_is_refused(changes, message, llama, platform):
    edit_config(llama, **changes)
    with pytest.raises(StartupError, match=message):
        load_model(llama, platform)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"max_model_len": 129}, "--max-model-len is 129.* 128"),
        ({"max_model_len": 0}, "--max-model-len is 0"),
        ({"load_format": "pt"}, "--load-format 'pt'.*auto, safetensors, dummy"),
    ],
)
def test_a_bad_setting_is_refused(arguments, message, llama, platform):
    with pytest.raises(StartupError, match=message):
        load_model(llama, platform, **arguments)


@pytest.mark.parametrize("name", ["config.json", "model.safetensors"])
def test_a_file_that_was_cut_short_is_named(name, llama, platform):
    os.truncate(llama / name, (llama / name).stat().st_size // 2)
    with pytest.raises(StartupError, match=f"Cannot read .*{name}"):
        load_model(llama, platform)


def test_a_bias_is_used_or_refused_and_never_skipped(tmp_path, platform):
    """vLLM's class for Qwen3 may have no place for this one."""
    folder = tiny_checkpoint(tmp_path, "qwen3", attention_bias=True)
    try:
        model = load_model(folder, platform)
    except StartupError as error:
        assert re.search(r"would leave out .*o_proj\.bias", str(error))
    else:
        _, logits = Stepper(model, platform).run(TOKENS, [16], 16)
        np.testing.assert_allclose(logits, transformers_logits(folder, TOKENS), atol=1e-4, rtol=0)


def test_a_missing_routing_bias_is_refused_where_transformers_holds_it_as_a_buffer(tmp_path, platform):
    folder = tiny_checkpoint(tmp_path, "axk1", **FAMILIES["deepseek_v3"])
    edit_tensors(folder, {"model.layers.1.mlp.gate.e_score_correction_bias": None})
    with pytest.raises(StartupError, match=r"missing tensors for .*e_score_correction_bias"):
        load_model(folder, platform)


def test_integer_weights_are_refused(llama, platform):
    edit_tensors(llama, {DOWN_PROJ: torch.ones(64, 96, dtype=torch.int8)})
    with pytest.raises(StartupError, match=f"{DOWN_PROJ}.* is I8"):
        load_model(llama, platform)


def test_pickled_weights_are_refused(llama, platform):
    torch.save(load_file(llama / "model.safetensors"), llama / "pytorch_model.bin")
    (llama / "model.safetensors").unlink()
    with pytest.raises(StartupError, match="pickles"):
        load_model(llama, platform)


def test_a_checkpoints_own_code_is_never_run(llama, platform):
    marker = llama / "ran"
    (llama / "custom.py").write_text(f"open({str(marker)!r}, 'w')")
    edit_config(llama, model_type="custom", auto_map={"AutoConfig": "custom.C", "AutoModel": "custom.M"})
    with pytest.raises(StartupError, match="custom code"):
        load_model(llama, platform)
    assert not marker.exists()


@pytest.mark.parametrize(
    ("model_type", "settings", "feature"),
    [
        ("gpt_oss", {"sliding_window": 16, "layer_types": ["full_attention"] * 2}, "windows on other layers"),
        ("nemotron_h", {"num_hidden_layers": None, "mamba_hidden_act": "relu"}, "with the activation relu"),
        ("llama", {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0}}, "dynamic RoPE"),
        ("qwen3", {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0}}, "dynamic RoPE"),
        ("gpt2", {"scale_attn_weights": False, **UNGROUPED}, "unscaled attention"),
        ("gemma3_text", {"use_bidirectional_attention": True}, "bidirectional attention"),
        ("mixtral", {"hidden_act": "relu"}, "SiLU where config.json names another"),
        ("cohere", {"hidden_act": "relu"}, "SiLU where config.json names another"),
        ("deepseek_v3", FAMILIES["deepseek_v3"] | {"rope_interleave": False}, "overlooks `rope_interleave`"),
        ("afmoe", {}, "needs the setting `score_func`"),
    ],
)
def test_a_feature_that_is_not_implemented_is_named(model_type, settings, feature, tmp_path, platform):
    tiny_config(model_type, **settings).save_pretrained(tmp_path)
    with pytest.raises(StartupError, match=feature):
        load_model(tmp_path, platform, load_format="dummy")


def test_a_sliding_window_that_covers_the_context_is_full_attention(tmp_path, platform):
    folder = tiny_checkpoint(tmp_path, "mistral", sliding_window=16)
    model = load_model(folder, platform, max_model_len=16)
    assert [layer.window for layer in model.attention_layers] == [None, None]
    _, logits = Stepper(model, platform).run(TOKENS, [16], 16)
    np.testing.assert_allclose(logits, transformers_logits(folder, TOKENS), atol=1e-4, rtol=0)


@pytest.mark.slow
def test_a_fresh_process_claims_vllm_only_to_load_and_does_so_quietly_leaving_no_socket_or_thread(llama):
    script = """
        import sys, pathlib, psutil
        from importlib.metadata import entry_points
        from tercet_runtime import tpu_host
        assert "jax" not in sys.modules
        from tercet_runtime.vllm_bridge.loader import load_model
        from tercet_runtime.platforms import select_platform
        platform = select_platform()
        assert not {"torch", "vllm"} & sys.modules.keys()
        plugin = entry_points(group="vllm.platform_plugins")["tercet"].load()
        assert plugin() is None
        load_model(pathlib.Path(sys.argv[1]), platform)
        assert plugin() is not None
        assert not psutil.Process().net_connections()
        threads = [path.read_text() for path in pathlib.Path("/proc/self/task").glob("*/comm")]
        assert not [name for name in threads if "gloo" in name], threads
    """
    # What an earlier load in this process has set, the child must set for itself.
    inherited = ("VLLM_PLUGINS", "VLLM_CONFIGURE_LOGGING", "GLOO_SOCKET_IFNAME", "TRANSFORMERS_VERBOSITY")
    environment = {name: value for name, value in os.environ.items() if name not in inherited}
    command = [sys.executable, "-c", textwrap.dedent(script), llama]
    result = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    assert (result.returncode, result.stdout, result.stderr) == (0, "", "")
