"""The chunked forms of recurrent layers, in float32 against float64. A GPU runs them."""

import numpy as np
import pytest

from tercet_runtime.conformance.recurrent import check_layer, run_steps
from tercet_runtime.conformance.recurrent_layers import DeltaNet, Mamba2, ShortConv
from tests.runtime.accelerators import gpu


@pytest.mark.slow_after(1)
@pytest.mark.parametrize(
    ("layer", "max_window"),
    [
        (DeltaNet(6, 3, 21, 10, beta_scale=2.0), 3),
        (DeltaNet(2, 2, 21, 10, decays_by_channel=True, kernel_size=2), 1),
        (Mamba2(6, 2, 19, 7, has_bias=True), 4),
        (ShortConv(37, is_gated=False, has_bias=True), 2),
    ],
)
def test_a_layer_is_right_through_chunks_decodes_and_drafts(layer, max_window):
    check_layer(gpu(dtype="float32"), layer, max_window)


@pytest.mark.slow
def test_many_sequences_with_decays_that_underflow_are_right():
    layer, rng = DeltaNet(2, 1, 8, 8, decays_by_channel=True), np.random.default_rng(0)
    inputs = [layer.random_rows(rng, length, np.float32) for length in [200, *range(1, 40)]]
    inputs[0][:, -sum(layer.widths[1:]) :] *= 20
    outputs = run_steps(gpu(dtype="float32"), layer, inputs, bucket=512, max_window=2)
    for rows, output in zip(inputs, outputs, strict=True):
        np.testing.assert_allclose(output, layer.exact_output(rows), atol=1e-4)
