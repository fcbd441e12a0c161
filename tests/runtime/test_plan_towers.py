"""`tercet plan` counts each family's vision tower at its published widths, and lowers it for each chip."""

import itertools
import json

import pytest

from tercet_cli.main import main
from tercet_runtime.multimodal import VISION_ARCHITECTURES
from tercet_runtime.vllm_bridge import plugin
from tercet_worker.planning import devices
from tests.support.published_configs import CUT_SHORT, QWEN3_5_0_8B, folder_of
from tests.support.tiny_processors import write_processor

_LLAMA, _LAYERS = CUT_SHORT["Llama-3.1-8B"], {"num_hidden_layers": 2}
_SIGLIP = _LAYERS | {"hidden_size": 1152, "intermediate_size": 4304, "num_attention_heads": 16}
_LARGE = _LAYERS | {
    "hidden_size": 1024,
    "intermediate_size": 4096,
    "num_attention_heads": 16,
    "patch_size": 14,
}
_QWEN3_PIXELS = {"patch_size": 16, "min_pixels": 256**2, "max_pixels": 4096**2}


def _qwen(name, **rope):
    text = {
        key: value for key, value in CUT_SHORT[name].items() if key not in ("architectures", "model_type")
    }
    return text | {"rope_parameters": {"rope_type": "default", "rope_theta": 1e6} | rope}


# By model_type: the architecture, config.json with two layers in each half, and the processor's options.
# What is not given, transformers' defaults have as published.
MODELS = {
    "idefics3": (
        "Idefics3",
        {
            "text_config": _LLAMA | {"vocab_size": 128259},
            "vision_config": _SIGLIP | {"image_size": 384, "patch_size": 14},
            "scale_factor": 3,
        },
        {"size": {"longest_edge": 1152}, "max_image_size": {"longest_edge": 384}, "image_seq_len": 81},
    ),
    "qwen2_5_vl": (
        "Qwen2_5_VL",
        {
            "text_config": _qwen("Qwen2.5-7B", mrope_section=[16, 24, 24]),
            "vision_config": {"depth": 2, "hidden_size": 1280, "fullatt_block_indexes": [1]},
        },
        {"patch_size": 14, "min_pixels": 56**2, "max_pixels": 3584**2},
    ),
    "qwen3_vl": (
        "Qwen3VL",
        {
            "text_config": _qwen("Qwen3-8B", mrope_section=[24, 20, 20], mrope_interleaved=True),
            "vision_config": {"depth": 2, "deepstack_visual_indexes": [0], "out_hidden_size": 4096},
        },
        _QWEN3_PIXELS,
    ),
    "qwen3_5": (
        "Qwen3_5",
        {
            "text_config": QWEN3_5_0_8B["text_config"]
            | _LAYERS
            | {"layer_types": ["linear_attention", "full_attention"]},
            "vision_config": QWEN3_5_0_8B["vision_config"] | {"depth": 2},
        },
        _QWEN3_PIXELS,
    ),
    "gemma3": (
        "Gemma3",
        {
            "text_config": CUT_SHORT["gemma-3-1b"] | {"vocab_size": 262208},
            "vision_config": _SIGLIP | {"image_size": 896, "patch_size": 14, "vision_use_head": False},
        },
        {"size": {"height": 896, "width": 896}, "image_seq_length": 256},
    ),
    "gemma4": (
        "Gemma4",
        {
            "text_config": _LAYERS
            | {
                "layer_types": ["sliding_attention", "full_attention"],
                "use_bidirectional_attention": "vision",
            },
            "vision_config": _LAYERS,
        },
        {"patch_size": 16, "pooling_kernel_size": 3, "max_soft_tokens": 280},
    ),
    "mistral3": (
        "Mistral3",
        {
            "text_config": CUT_SHORT["Mistral-7B-v0.1"] | {"sliding_window": None},
            "vision_config": _LARGE | {"image_size": 1540, "head_dim": 64},
        },
        {"patch_size": 14, "size": {"longest_edge": 1540}},
    ),
    "llava": (
        "Llava",
        {
            "text_config": _LLAMA,
            "vision_config": _LARGE | {"model_type": "clip_vision_model", "image_size": 336},
        },
        {"patch_size": 14, "size": {"shortest_edge": 336}, "crop_size": {"height": 336, "width": 336}},
    ),
}

# A plan is costly, so each family takes one chip, and one takes all three.
TARGETS = ["v5e-4", "v6e-1", "v7x-8"]
CASES = [*zip(MODELS, itertools.cycle(TARGETS)), *(("idefics3", target) for target in TARGETS[1:])]


@pytest.fixture
def plan(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(devices, "has_tpu_compiler", lambda: False)

    def plan(model_type, *flags):
        family, config, options = MODELS[model_type]
        names = {"architectures": [f"{family}ForConditionalGeneration"], "model_type": model_type}
        write_processor(folder_of(config | names | {"dtype": "bfloat16"}, tmp_path), model_type)
        for file in tmp_path.glob("*processor_config.json"):
            tiny = json.loads(file.read_text())
            file.write_text(json.dumps({key: options.get(key, value) for key, value in tiny.items()}))
        assert main(["plan", str(tmp_path), *flags, "--json"]) == 0
        return json.loads(capsys.readouterr().out)

    return plan


@pytest.mark.slow
@pytest.mark.parametrize(("model_type", "target"), CASES)
def test_it_lowers(model_type, target, plan):
    planned = plan(model_type, f"--target={target}")
    assert any("splash" in kernel for kernel in planned["kernels"])
    assert min(planned[f"{part}_bytes"] for part in ("tower", "tower_scratch", "encoder_cache")) > 0


@pytest.mark.slow
def test_the_pool_leaves_room_for_the_tower_and_its_cache(plan):
    flags = "--target=v5e-1", "--kv-staging-tokens=0"
    whole, text = plan("llava", *flags), plan("llava", *flags, "--language-model-only")
    assert text["tower_bytes"] == text["tower_scratch_bytes"] == text["encoder_cache_bytes"] == 0
    assert whole["weight_bytes"] - text["weight_bytes"] == whole["tower_bytes"]
    assert whole["encoder_cache_bytes"] >= 8192 * _LLAMA["hidden_size"] * 2
    taken = whole["tower_bytes"] + whole["tower_scratch_bytes"] + whole["encoder_cache_bytes"]
    assert text["kv_cache_bytes"] - whole["kv_cache_bytes"] >= taken / 2  # A pool's size is rounded.


def test_every_architecture_whose_tower_is_built_has_a_family():
    plugin.activate()
    from tercet_runtime.vllm_bridge.vision.families import FAMILIES

    assert set(VISION_ARCHITECTURES) == set(FAMILIES)
