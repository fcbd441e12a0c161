"""The TPU's step, lowered as far as JAX goes with no libtpu: kernels become Mosaic, and stop there."""

import dataclasses
import functools
import re

import jax
import jax.numpy as jnp
import pytest
from jax._src import core, tpu_info
from jax.experimental.pallas import tpu as pltpu

from tercet_common.parallelism import Parallelism
from tercet_kernels.layout import TokenLayout
from tercet_platform.meshes import BY_DEVICE, WHOLE, specs_of
from tercet_runtime.draft_head_checkpoint import read_mtp_head
from tercet_runtime.kv_cache import kv_cache_shapes
from tercet_runtime.platforms import create_platform
from tercet_runtime.platforms.tpu import TpuPlatform
from tercet_runtime.quantization.formats import read_format
from tercet_runtime.vllm_bridge.loader import abstract_draft_head, abstract_model
from tercet_worker.lora.banks import BankLayout
from tercet_worker.lora.sizes import LoraSizes
from tests.support.published_configs import CUT_SHORT, folder_of
from tests.support.quantized_checkpoints import USUAL_CONFIGS

TOKENS, CONTEXT = 16, 8192


@pytest.fixture(scope="module")
def platform():
    """The only chip that has every kernel."""
    v7x = pltpu.get_tpu_info_for_chip(pltpu.ChipVersion.TPU_7X, 1)
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(tpu_info.registry, "cpu", lambda: v7x)
        yield create_platform(TpuPlatform, jax.devices()[0]).across(jax.devices()[:2], Parallelism(shards=2))
    jax.clear_caches()


def abstract_layout(block_size):
    shapes = (TOKENS,), (TOKENS + 1,), (TOKENS,), (TOKENS, CONTEXT // block_size), (), (), ()
    return TokenLayout(*(jax.ShapeDtypeStruct(shape, jnp.int32) for shape in shapes))


def lowered_text(model, platform):
    block_size = platform.block_size
    cache = kv_cache_shapes(platform, model.attention_layers, 64, block_size)
    layout = abstract_layout(block_size)
    step = platform.meshes.per_device(
        model.forward, (specs_of(model.weights), BY_DEVICE, WHOLE, WHOLE), (WHOLE, BY_DEVICE)
    )
    traced = jax.jit(step).trace(model.weights, cache, layout.positions, layout)
    return traced.lower(lowering_platforms=("tpu",)).as_text()


# Between them: a window, a soft cap, sinks, experts of both layouts, and MLA.
@pytest.mark.slow_after(1)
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


def operands_of_kernels(function, *arguments):
    text = jax.jit(function).trace(*arguments).lower(lowering_platforms=("tpu",)).as_text()
    return " ".join(re.findall(r"@tpu_custom_call.* : \((.*)\) ->", text))


@pytest.mark.parametrize(
    ("name", "code"),
    [
        ("W8A8", "i8"),
        ("FP8 blocks", "f8E4M3FN"),
        ("AWQ", "i4"),
        ("MXFP4", "f4E2M1FN"),
        ("GPTQ", "i4"),
        ("NVFP4", "f4E2M1FN"),
    ],
)
def test_quantized_weights_lower_and_experts_enter_the_kernel_as_codes(name, code, platform):
    (target,) = read_format({"quantization_config": USUAL_CONFIGS[name]}, name).targets
    blank = target.scheme.blank

    def multiply(x, matrix, stack, sizes):
        return platform.grouped_matmul(platform.matmul(x, matrix, TOKENS), stack, sizes)

    weights = platform.pack_weight(blank((512, 512))), platform.pack_stack(blank((4, 256, 512)))
    x, sizes = jax.ShapeDtypeStruct((TOKENS, 512), jnp.bfloat16), jax.ShapeDtypeStruct((4,), jnp.int32)
    assert f"<4x512x256x{code}>" in operands_of_kernels(multiply, x, *weights, sizes)


@pytest.mark.slow
@pytest.mark.usefixtures("platform")
def test_attention_on_an_fp8_cache_lowers():
    fp8 = create_platform(TpuPlatform, jax.devices()[0], kv_cache_dtype="fp8")
    q, k = (jax.ShapeDtypeStruct((TOKENS, heads, 128), jnp.bfloat16) for heads in (8, 1))
    cache = jax.ShapeDtypeStruct(fp8.cache_shape(64, 256, 1, 128), jnp.float8_e4m3fn)
    attend = functools.partial(fp8.paged_attention, scale=1.0)
    assert "xf8E4M3FN>" in operands_of_kernels(attend, q, k, k, cache, abstract_layout(256))


@pytest.mark.slow
def test_a_sharded_mtp_layer_lowers_to_mosaic(platform, tmp_path):
    folder = folder_of(CUT_SHORT["DeepSeek-V3"] | {"num_nextn_predict_layers": 1}, tmp_path)
    head = abstract_draft_head(read_mtp_head(folder, with_weights=False), platform, max_model_len=CONTEXT)

    def forward(weights, cache, token_ids, layout):
        states = head.combine(weights, jnp.ones((TOKENS, head.target.state_size)), layout.num_tokens)
        (hidden, _), cache = head.forward(weights, cache, token_ids, states, layout)
        return head.logits(weights, hidden, layout.num_tokens), cache

    text = lowered_text(dataclasses.replace(head, forward=forward), platform)
    names = " ".join(re.findall(r'@tpu_custom_call.*kernel_name = "([^"]*)"', text)).lower()
    assert all(kernel in names for kernel in ("mla", "gmm")), names


@pytest.mark.slow
def test_a_step_with_adapters_lowers_with_no_more_collectives(platform, tmp_path):
    model = abstract_model(folder_of(CUT_SHORT["Llama-3.1-8B"], tmp_path), platform, max_model_len=CONTEXT)
    banks = BankLayout(
        model, platform.meshes, LoraSizes(num_lora_slots=4, max_lora_rank=16, dtype="bfloat16")
    )

    def forward(weights, cache, token_ids, layout):
        return model.forward(weights[0], cache, token_ids, layout, banks.adapters(weights[1], token_ids))

    text = lowered_text(
        dataclasses.replace(model, weights=(model.weights, banks.shapes(0)), forward=forward), platform
    )
    assert len(re.findall(r"dot_general.*tensor<4x16x\d+xbf16>", text)) == 7 * len(model.attention_layers)
    assert (text.count("stablehlo.all_reduce"), text.count("stablehlo.all_gather")) == (5, 0)


def scoped_vector_bytes(jaxpr, is_scope=False):
    """The most vector memory that a kernel's nested scopes hold at once."""
    held = (each.aval for each in jaxpr.invars if is_scope and "vmem" in str(each.aval).lower())
    inner = (
        scoped_vector_bytes(body, equation.primitive.name == "run_scoped")
        for equation in jaxpr.eqns
        for body in core.jaxprs_in_params(equation.params)
    )
    return sum(each.size * each.dtype.itemsize for each in held) + max(inner, default=0)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("heads", "kv_heads", "size"), [(32, 32, 96), (16, 8, 256)], ids=["Phi-3", "Gemma 2"]
)
def test_attentions_tiles_fit_vector_memory(heads, kv_heads, size, platform):
    shapes = (
        (TOKENS, heads, size),
        (TOKENS, kv_heads, size),
        platform.cache_shape(64, 256, kv_heads, size),
    )
    q, k, cache = (jax.ShapeDtypeStruct(shape, jnp.bfloat16) for shape in shapes)
    attend = functools.partial(platform.paged_attention, scale=1.0)
    traced = jax.make_jaxpr(attend)(q, k, k, cache, abstract_layout(256))
    assert 2**20 < scoped_vector_bytes(traced.jaxpr) < pltpu.get_tpu_info().vmem_capacity_bytes


@pytest.mark.parametrize(("rows", "depth", "width"), [(1536, 2048, 704), (384, 256, 128), (128, 64, 7168)])
def test_the_grouped_matmul_takes_any_number_of_rows_and_narrow_experts(rows, depth, width, platform):
    x, weights = (jax.ShapeDtypeStruct(shape, jnp.bfloat16) for shape in ((rows, depth), (8, depth, width)))
    sizes = jax.ShapeDtypeStruct((8,), jnp.int32)
    assert jax.eval_shape(platform.grouped_matmul, x, weights, sizes).shape == (
        rows,
        width,
    )
