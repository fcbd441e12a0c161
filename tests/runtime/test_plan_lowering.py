"""`tercet plan` takes the step of every family, at its published widths, to Mosaic for each chip."""

import functools
import json

import jax
import jax.numpy as jnp
import pytest
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from tercet_cli.main import main
from tercet_common.errors import StartupError
from tercet_worker.planning import devices
from tercet_worker.planning.kernel_memory import check_kernel_memory
from tests.support.published_configs import CUT_SHORT, folder_of

WITH_EXPERTS = {"Mixtral-8x7B", "Qwen3-30B-A3B", "gpt-oss-20b", "DeepSeek-V3"}
V6E = pltpu.get_tpu_info_for_chip(pltpu.ChipVersion.TPU_V6E, 1)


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
