"""The TPU's step, lowered as far as JAX goes with no libtpu: kernels become Mosaic, and stop there."""

import dataclasses
import re

import jax
import jax.numpy as jnp
import pytest
from jax._src import tpu_info
from jax.experimental.pallas import tpu as pltpu

from tercet_kernels.layout import TokenLayout
from tercet_runtime.adapter.loader import abstract_head, abstract_model
from tercet_runtime.head_checkpoint import read_mtp_head
from tercet_runtime.meshes import BY_DEVICE, WHOLE, specs_of
from tercet_runtime.platforms.tpu import TpuPlatform
from tercet_serving.parallelism import Parallelism
from tests.support.published_configs import CUT_SHORT, folder_of

TOKENS, CONTEXT = 16, 8192


@pytest.fixture(scope="module")
def platform():
    """The only chip that has every kernel."""
    v7x = pltpu.get_tpu_info_for_chip(pltpu.ChipVersion.TPU_7X, 1)
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(tpu_info.registry, "cpu", lambda: v7x)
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


# Between them: a window, a soft cap, sinks, experts of both layouts, and MLA.
@pytest.mark.parametrize(
    ("name", "kernels"),
    [("gemma-2-9b", ["rpa"]), ("gpt-oss-20b", ["rpa", "gmm"]), ("DeepSeek-V3", ["mla", "gmm"])],
)
def test_a_sharded_step_lowers_to_mosaic(name, kernels, platform, tmp_path):
    model = abstract_model(folder_of(CUT_SHORT[name], tmp_path), platform, max_model_len=CONTEXT)
    text = lowered_text(model, platform)
    names = " ".join(re.findall(r'@tpu_custom_call.*kernel_name = "([^"]*)"', text)).lower()
    assert all(kernel in names for kernel in kernels), names
    assert (text.count("stablehlo.all_reduce"), text.count("stablehlo.all_gather")) == (5, 0)


def test_a_sharded_mtp_layer_lowers_to_mosaic(platform, tmp_path):
    folder = folder_of(CUT_SHORT["DeepSeek-V3"] | {"num_nextn_predict_layers": 1}, tmp_path)
    head = abstract_head(read_mtp_head(folder, with_weights=False), platform, max_model_len=CONTEXT)

    def forward(weights, cache, token_ids, layout):
        states = head.combine(weights, jnp.ones((TOKENS, head.target.state_size)), layout.num_tokens)
        (hidden, _), cache = head.forward(weights, cache, token_ids, states, layout)
        return head.logits(weights, hidden, layout.num_tokens), cache

    text = lowered_text(dataclasses.replace(head, forward=forward), platform)
    names = " ".join(re.findall(r'@tpu_custom_call.*kernel_name = "([^"]*)"', text)).lower()
    assert all(kernel in names for kernel in ("mla", "gmm")), names
