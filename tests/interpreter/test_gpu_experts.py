"""A tiny model with quantized and sharded experts on a GPU's real kernels, against transformers."""

import pytest

from tercet_common.parallelism import Parallelism
from tercet_runtime.platforms.selection import simulate_platform
from tests.interpreter.test_models import assert_as_close_as_transformers, settings_of, steps_for
from tests.support import quantized_checkpoints
from tests.support.checkpoints import tiny_checkpoint

STEPS = steps_for(64)[:4]


@pytest.mark.slow
@pytest.mark.parametrize(("card", "by_expert"), [("h100", False), ("a100", True)])
def test_gpt_oss_on_two_devices(card, by_expert, tmp_path):
    """Its experts have biases and a clamped activation, and are published in MXFP4."""
    source = tiny_checkpoint(tmp_path / "source", "gpt_oss", **settings_of("gpt_oss"))
    folder, dequantized = quantized_checkpoints.quantize_checkpoint(
        source, tmp_path, quantized_checkpoints.mxfp4()
    )
    platform, simulator = simulate_platform(card, parallelism=Parallelism(shards=2, by_expert=by_expert))

    assert_as_close_as_transformers(folder, "gpt_oss", platform, STEPS, dequantized)

    assert simulator.executed["grouped_matmul"] == 2 * 2 * 2 * len(STEPS)  # Devices, layers and projections.
