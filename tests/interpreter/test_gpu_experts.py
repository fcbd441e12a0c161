"""Whole models with quantized experts on a GPU: a tiny one in the interpreter, and a real one lowered."""

import jax
import jax.numpy as jnp
import pytest

from tercet_common.parallelism import Parallelism
from tercet_runtime.platforms.selection import simulate_platform
from tests.interpreter.test_gpu_matmul import H100, largest_wide_result
from tests.interpreter.test_models import assert_as_close_as_transformers, settings_of, steps_for
from tests.runtime.test_gpu_lowering import NUM_BLOCKS, lowered_step, step_shapes
from tests.support import quantized_checkpoints
from tests.support.checkpoints import tiny_checkpoint
from tests.support.gpu_lowering import lower_for
from tests.support.published_configs import CUT_SHORT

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


@pytest.mark.slow
def test_qwen3_30b_in_int4_expands_no_weight_in_its_step_or_its_head(tmp_path):
    config = CUT_SHORT["Qwen3-30B-A3B"]
    shapes = step_shapes(config, simulate_platform("h100", quantization="int4")[0], tmp_path)
    weights = jax.tree.map(lambda each: jax.ShapeDtypeStruct(each.shape, each.dtype), shapes.model.weights)
    hidden = jax.ShapeDtypeStruct((16, config["hidden_size"]), jnp.bfloat16)

    step = lowered_step(shapes, 16).as_text()
    head = lower_for(H100, shapes.model.logits, weights, hidden, jnp.int32(16)).as_text()

    assert 'name = "grouped_matmul"' in step and all(
        'name = "quantized_matmul"' in each for each in (step, head)
    )
    all_but_the_cache = "\n".join(line for line in step.splitlines() if f"<{NUM_BLOCKS}x" not in line)
    least_weight = 2048 * 4096  # `o_proj`.
    assert largest_wide_result(all_but_the_cache) < least_weight and largest_wide_result(head) < least_weight
