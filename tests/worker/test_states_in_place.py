"""On the CPU, a real hybrid's steps and bursts leave its states to the native kernels."""

import re

import pytest

from tercet_runtime.platforms import select_platform
from tercet_runtime.state.recurrent import RecurrentSpec
from tercet_runtime.vllm_bridge.loader import load_model
from tercet_worker.replica import Replica
from tests.support.checkpoints import tiny_checkpoint
from tests.support.families import RECURRENT
from tests.support.toy_model import toy_settings


@pytest.mark.slow
@pytest.mark.parametrize("model_type", ["qwen3_5_text", "lfm2"])
def test_no_step_or_burst_copies_a_state(model_type, tmp_path):
    platform = select_platform("cpu")
    model = load_model(tiny_checkpoint(tmp_path, model_type, **RECURRENT[model_type]), platform)
    settings = toy_settings(max_num_seqs=4, max_num_batched_tokens=4, recurrent_states=77, max_burst_tokens=4)
    device = Replica(model, platform, settings, weights_fingerprint="w", tokenizer_fingerprint="t")._device
    pools = zip(model.attention_layers, device.caches, strict=True)
    shapes = {",".join(map(str, pool.shape)) for layer, pool in pools if isinstance(layer, RecurrentSpec)}
    programs = {key.name: each for key, each in device.compiled.items() if key.name in ("forward", "burst")}
    assert len(programs) == 2
    for program in programs.values():
        makers = re.findall(rf"= f32\[(?:{'|'.join(shapes)})\]\S* ([\w-]+)\(", program.as_text())
        assert set(makers) - {"bitcast"} == {"parameter", "get-tuple-element"}
