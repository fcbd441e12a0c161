"""`tercet plan` takes the step of every family, at its published widths, to Mosaic for each chip."""

import dataclasses
import functools
import json

import jax
import jax.numpy as jnp
import pytest
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from tercet_cli.main import main
from tercet_common.errors import StartupError
from tercet_kernels import tpu
from tercet_kernels.quantized import INT4, Quantized
from tercet_worker.planning import devices
from tercet_worker.planning.kernel_memory import check_kernel_memory
from tests.support.published_configs import CUT_SHORT, SPARSE_CUT_SHORT, folder_of
from tests.support.tpu_chips import DEVICE_KINDS, directly, on_chip

WITH_EXPERTS = {"Mixtral-8x7B", "Qwen3-30B-A3B", "gpt-oss-20b", "DeepSeek-V3"}
V6E = pltpu.get_tpu_info_for_chip(pltpu.ChipVersion.TPU_V6E, 1)
V7X = pltpu.get_tpu_info_for_chip(pltpu.ChipVersion.TPU_7X, 1)


@pytest.fixture(autouse=True)
def no_compiler(monkeypatch):
    monkeypatch.setattr(devices, "has_tpu_compiler", lambda: False)


@pytest.mark.slow_after(1)
@pytest.mark.parametrize("target", ["v5e-8", "v6e-4", "v7x-8"])
@pytest.mark.parametrize("name", CUT_SHORT)
def test_every_family_lowers_for_every_chip(name, target, tmp_path, capsys):
    assert main(["plan", str(folder_of(CUT_SHORT[name], tmp_path)), f"--target={target}", "--json"]) == 0
    kernels = " ".join(json.loads(capsys.readouterr().out)["kernels"]).lower()
    is_latent = name == "DeepSeek-V3"
    expected = {"rpa": not is_latent, "mla": is_latent and target == "v7x-8", "gmm": name in WITH_EXPERTS}
    assert {kernel: kernel in kernels for kernel in expected} == expected


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "flags"),
    [
        ("DeepSeek-V3", ["--target=v7x-8", "-dp=8", "--enable-expert-parallel", "--quantization=fp8"]),
        ("Qwen3-8B", ["--target=v6e-4", "-tp=2", "-pp=2", "--enable-lora", "--kv-cache-dtype=fp8"]),
    ],
)
def test_other_layouts_and_formats_lower(name, flags, tmp_path, capsys):
    assert main(["plan", str(folder_of(CUT_SHORT[name], tmp_path)), *flags]) == 0
    assert "Its step lowers to Mosaic, with " in capsys.readouterr().out


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "target", "token_bytes"),
    [
        ("DeepSeek-V3.2", "v7x-8", 2 * (2 * 576 + 256)),
        ("DeepSeek-V3.2", "v6e-8", 2 * (2 * 576 + 2 * 128)),
        ("DeepSeek-V4-Flash", "v7x-8", 2 * (512 + 128) // 4 + 2 * 512 // 128),
        ("MiniMax-M3", "v7x-8", 2 * (2 * 2 * 128 + 128)),
    ],
)
def test_a_sparse_model_lowers_and_its_index_is_counted(name, target, token_bytes, tmp_path, capsys):
    folder = folder_of(SPARSE_CUT_SHORT[name], tmp_path)
    assert main(["plan", str(folder), f"--target={target}", "-tp=8", "--max-model-len=4096", "--json"]) == 0
    plan = json.loads(capsys.readouterr().out)
    has_indexer = any("StreamIdx" in kernel for kernel in plan["kernels"])
    assert has_indexer == ((name, target) == ("DeepSeek-V3.2", "v7x-8"))
    # A window of DeepSeek-V4 has each layer's entry, and the values and gates of three compressors.
    window_bytes = sum(plan["window_cache_tokens"].values()) * 2 * (2 * 512 + 4 * 512 + 4 * 128 + 2 * 512)
    assert plan["kv_cache_bytes"] == plan["kv_cache_tokens"] * token_bytes + window_bytes


def test_a_step_that_a_kernel_refuses_fails_the_plan(tmp_path, caplog, monkeypatch):
    monkeypatch.setattr("tercet_worker.sizing.choose_block_size", lambda *_: 384)
    assert main(["plan", str(folder_of(CUT_SHORT["Qwen3-8B"], tmp_path)), "--target=v6e-1"]) == 3
    assert "cannot run on a v6e-1" in caplog.text
    assert "needs blocks of a power of two tokens, not 384" in caplog.text


@pytest.mark.parametrize(
    ("space", "name", "capacity"),
    [(pltpu.VMEM, "vector", V6E.vmem_capacity_bytes), (pltpu.SMEM, "scalar", V6E.smem_capacity_bytes)],
)
def test_a_kernels_scratch_and_nested_scopes_must_fit_the_chip(space, name, capacity):
    def traced(share):
        buffer = space((int(capacity * share) // 512, 128), jnp.int32)

        def kernel(out, scratch):
            def copy(scoped):
                scoped[0, 0] = scratch[0, 0]
                out[0, 0] = scoped[0, 0]

            for _ in range(2):  # One scope after another holds no more than one.
                pl.run_scoped(copy, buffer)

        shape = jax.ShapeDtypeStruct((8, 128), jnp.int32)
        return jax.make_jaxpr(jax.jit(pl.pallas_call(kernel, shape, scratch_shapes=[buffer])))().jaxpr

    check = functools.partial(check_kernel_memory, chip=V6E)
    check(traced(0.45))
    with pytest.raises(StartupError, match=f"bytes of {name} memory, and has {capacity:,}"):
        check(traced(0.55))


def traced_experts(depth, width, *, has_zeros=False):
    """The grouped matmul of 256 rows on a v7x: in bfloat16, or in int4 with zero points."""
    shaped, groups = jax.ShapeDtypeStruct, (8, depth // 128, width)
    stack = shaped((8, depth, width), INT4 if has_zeros else jnp.bfloat16)
    if has_zeros:
        stack = Quantized(stack, shaped(groups, jnp.bfloat16), shaped(groups, jnp.int8))
    multiply = functools.partial(tpu.grouped_matmul, launch=directly, reads_fp4=True)
    with on_chip(DEVICE_KINDS["TPU_7X"]):
        return jax.make_jaxpr(multiply)(shaped((256, depth), jnp.bfloat16), stack, shaped((8,), jnp.int32))


def test_the_grouped_matmuls_buffers_count_too():
    with pytest.raises(StartupError, match=r"the kernel gmm_v2\S* holds .* of vector memory"):
        check_kernel_memory(traced_experts(1024, 512), dataclasses.replace(V7X, vmem_capacity_bytes=1 << 20))


@pytest.mark.parametrize(
    ("depth", "width", "has_zeros"),
    [
        pytest.param(4096, 7168, True, id="Mixtral-8x7B in 4, up, AWQ"),
        pytest.param(1024, 7168, False, id="DeepSeek-V3 in 2, down"),
    ],
)
def test_experts_fit_where_tokamaxs_own_tiles_would_not(depth, width, has_zeros):
    check_kernel_memory(traced_experts(depth, width, has_zeros=has_zeros), V7X)
