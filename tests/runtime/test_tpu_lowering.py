"""The TPU's step, lowered as far as JAX goes with no libtpu: kernels become Mosaic, and stop there."""

import jax
import jax.numpy as jnp
import pytest
from jax._src import tpu_info
from jax.experimental.pallas import tpu as pltpu

from tercet_kernels.layout import TokenLayout
from tercet_runtime.adapter.loader import abstract_model
from tercet_runtime.meshes import BY_DEVICE, WHOLE, specs_of
from tercet_runtime.platforms.tpu import TpuPlatform
from tercet_serving.parallelism import Parallelism
from tests.support.published_configs import LLAMA_8B, folder_of

TOKENS, CONTEXT = 16, 4096


@pytest.fixture
def platform(monkeypatch):
    v6e = pltpu.get_tpu_info_for_chip(pltpu.ChipVersion.TPU_V6E, 1)
    monkeypatch.setitem(tpu_info.registry, "cpu", lambda: v6e)
    yield TpuPlatform(jax.devices()[0]).across(jax.devices()[:2], Parallelism(shards=2))
    jax.clear_caches()


def lowered_text(model, platform):
    block_size = platform.block_size(CONTEXT, TOKENS)
    cache = platform.cache_shapes(model.attention_layers, 64, block_size)
    shapes = (TOKENS,), (TOKENS + 1,), (TOKENS,), (TOKENS, CONTEXT // block_size), (), (), ()
    layout = TokenLayout(*(jax.ShapeDtypeStruct(shape, jnp.int32) for shape in shapes))
    step = platform.meshes.per_device(
        model.forward, (specs_of(model.weights), BY_DEVICE, WHOLE, WHOLE), (WHOLE, BY_DEVICE)
    )
    traced = jax.jit(step).trace(model.weights, cache, layout.positions, layout)
    return traced.lower(lowering_platforms=("tpu",)).as_text()


def test_a_sharded_step_lowers_to_mosaic(platform, tmp_path):
    folder = folder_of(LLAMA_8B | {"num_hidden_layers": 2}, tmp_path)
    text = lowered_text(abstract_model(folder, platform, max_model_len=CONTEXT), platform)
    assert "@tpu_custom_call" in text
    assert (text.count("stablehlo.all_reduce"), text.count("stablehlo.all_gather")) == (5, 0)
