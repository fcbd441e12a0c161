"""The TPU's recurrent kernels, in cases that `check-platform` leaves out."""

import pytest

from tercet_runtime.conformance.recurrent import check_layer
from tercet_runtime.conformance.recurrent_layers import DeltaNet, Mamba2
from tercet_runtime.platforms.selection import simulate_platform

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
