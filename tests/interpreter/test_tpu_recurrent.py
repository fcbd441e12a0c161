"""The TPU's recurrent kernels, in cases that `check-platform` leaves out."""

import numpy as np
import pytest

from tercet_common.parallelism import Parallelism
from tercet_runtime.conformance.recurrent import check_layer
from tercet_runtime.conformance.recurrent_layers import DeltaNet, Mamba2
from tercet_runtime.conformance.stepper import Stepper
from tercet_runtime.platforms.selection import simulate_platform
from tercet_runtime.vllm_bridge.loader import load_model
from tests.interpreter.test_models import errors_of
from tests.support.checkpoints import tiny_checkpoint, transformers_logits
from tests.support.families import RECURRENT

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    ("layer", "max_window", "kernel"),
    [
        (DeltaNet(3, 1, 128, 256, has_bias=True), 1, "fused_conv1d_gdn_batched"),
        (DeltaNet(2, 2, 128, 128, decays_by_channel=True), 2, "fused_conv1d_kda_batched"),
    ],
)
def test_the_delta_rule_with_and_without_drafts(layer, max_window, kernel):
    platform, simulator = simulate_platform("v7x")
    check_layer(platform, layer, max_window)
    assert any(name.startswith(kernel) for name in simulator.executed)


@pytest.mark.parametrize(
    ("layer", "words", "kernels"),
    [
        (
            DeltaNet(1, 1, 96, 192),
            "heads of 96 by 192 are no multiples of 128",
            {"ragged_causal_conv1d_kernel"},
        ),
        (
            Mamba2(3, 1, 16, 24),
            "104 channels are no multiple of 128",
            {"ssd_chunk_state_pallas", "ssd_chunk_scan_pallas"},
        ),
    ],
)
def test_what_a_kernel_cannot_take_runs_in_plain_jax_and_is_logged(layer, words, kernels, caplog):
    platform, simulator = simulate_platform("v6e")
    check_layer(platform, layer, max_window=2)
    assert caplog.text.count(words) == 1
    assert set(simulator.executed) == kernels


def test_a_hybrid_on_two_shards_is_as_close_as_transformers_own_in_bfloat16(tmp_path):
    widths = {"linear_key_head_dim": 128, "linear_value_head_dim": 128}
    folder = tiny_checkpoint(tmp_path, "qwen3_5_text", **RECURRENT["qwen3_5_text"] | widths)
    platform, simulator = simulate_platform("v6e", parallelism=Parallelism(shards=2))
    tokens, chunks = np.random.default_rng(0).integers(0, 300, 30), [16, 11, 1, 1, 1]
    _, logits = Stepper(load_model(folder, platform), platform).run(tokens, chunks, 16)

    exact = transformers_logits(folder, tokens)
    ours, theirs = (
        errors_of(each, exact) for each in (logits, transformers_logits(folder, tokens, "bfloat16"))
    )
    assert (np.quantile(ours, [0.5, 1]) < 1.5 * np.quantile(theirs, [0.5, 1])).all()
    assert simulator.executed["fused_conv1d_gdn_per_seq_b1_c16"] == 2 * 2 * len(chunks)
