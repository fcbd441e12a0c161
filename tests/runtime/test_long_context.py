"""A very long published context costs only as much as is served of it, and changes no angle."""

from contextlib import nullcontext

import pytest
import torch

from tercet_runtime.checkpoint import read_checkpoint
from tercet_runtime.platforms import select_platform
from tercet_runtime.vllm_bridge import plugin
from tests.support.checkpoints import tiny_config
from tests.support.families import FAMILIES, LLAMA4

SETTINGS = FAMILIES | {"llama4_text": LLAMA4}
CONTEXT, SERVED = 2**19, 70_001
ORIGINAL = {"original_max_position_embeddings": CONTEXT // 4, "factor": 4.0}


def build(folder, max_model_len):
    plugin.activate()
    from tercet_runtime.vllm_bridge.model_builder import build_model

    checkpoint = read_checkpoint(folder, with_weights=False)
    built = build_model(checkpoint, select_platform(dtype="float32"), max_model_len, None, (), 1)
    (table,) = (each for name, each in built.module.named_buffers() if name.endswith("cos_sin_cache"))
    return built.config.model_config.max_model_len, table


@pytest.mark.slow_after(1)
@pytest.mark.parametrize(
    ("family", "rope"),
    [
        ("llama4_text", {"rope_type": "yarn"} | ORIGINAL),
        ("llama4_text", {"rope_type": "default"}),
        ("llama4_text", {"rope_type": "linear", "factor": 3.0}),
        ("llama4_text", {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0} | ORIGINAL),
        ("deepseek_v3", {"rope_type": "yarn"} | ORIGINAL),
    ],
)
def test_a_rotary_table_is_the_first_rows_of_vllms(family, rope, tmp_path, monkeypatch):
    settings = {"max_position_embeddings": CONTEXT, "rope_parameters": rope | {"rope_theta": 1e6}}
    tiny_config(family, **SETTINGS[family] | settings).save_pretrained(tmp_path)
    _, table = build(tmp_path, SERVED)
    monkeypatch.setattr("tercet_runtime.vllm_bridge.patches.shorten_rotary_tables", nullcontext)
    _, whole = build(tmp_path, SERVED)

    assert SERVED < len(table) <= SERVED + 4 < CONTEXT <= len(whole)
    assert torch.equal(table, whole[: len(table)])


@pytest.mark.slow_after(1)
@pytest.mark.parametrize(("asked", "expected"), [(None, 2**20), (2**20 + 5, 2**20 + 5)])
def test_a_context_of_more_than_a_million_tokens_must_be_asked_for(asked, expected, tmp_path):
    tiny_config("llama4_text", **LLAMA4, max_position_embeddings=10 * 2**20).save_pretrained(tmp_path)
    context, table = build(tmp_path, asked)
    assert (context, len(table)) == (expected, expected + 1)
