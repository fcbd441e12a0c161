"""Tercet's own platforms pass the tests that a plug-in is held to. The TPU's are in tests/interpreter."""

import jax.numpy as jnp
import pytest

from tercet_kernels import cpu, reference
from tercet_runtime.conformance import NonconformanceError, checks_for
from tercet_runtime.platforms import select_platform
from tests.runtime.accelerators import gpu


@pytest.mark.slow_after(1)
@pytest.mark.parametrize(
    "make",
    [lambda: select_platform("cpu"), lambda: gpu(dtype="float16")],
    ids=["cpu", "gpu"],
)
def test_every_check_passes(make):
    for check in checks_for(make()).values():
        check()


@pytest.mark.slow
def test_a_platform_that_promises_the_same_bits_is_held_to_it():
    def matmul(x, *arguments, **options):
        return cpu.matmul(x, *arguments, **options) * (1 + 2e-8 * len(x))

    platform = select_platform("cpu")
    platform.fused_matmul = matmul
    with pytest.raises(NonconformanceError, match="other bits alone"):
        checks_for(platform)["model"]()


@pytest.mark.slow
def test_a_kernel_that_lets_one_sequences_nan_reach_another_fails():
    def attention(q, k, v, cache, layout, **options):
        output, cache = reference.paged_attention(q, k, v, cache, layout, **options)
        is_real = (jnp.arange(len(v)) < layout.num_tokens)[:, None, None]
        return output + 0 * jnp.where(is_real, v, 0).max(), cache

    platform = gpu(dtype="float16")
    platform.paged_attention = attention
    with pytest.raises(NonconformanceError, match="error of nan"):
        checks_for(platform)["attention among NaN"]()


@pytest.mark.parametrize(
    ("option", "check"),
    [
        ("window", "a window"),
        ("soft_cap", "a soft cap"),
        ("sinks", "sinks"),
        ("key_ends", "tokens that see ahead"),
    ],
)
@pytest.mark.slow_after(1)
def test_a_kernel_that_ignores_an_option_fails(option, check):
    platform = gpu()
    platform.attention_options = [option]
    platform.paged_attention = lambda *inputs, scale, **_: reference.paged_attention(*inputs, scale=scale)
    with pytest.raises(NonconformanceError, match="is wrong in"):
        checks_for(platform)[f"attention with {check}"]()


@pytest.mark.slow
def test_an_fp8_cache_does_not_excuse_a_wrong_scale():
    platform = gpu(kv_cache_dtype="fp8_e5m2")
    for name in ("attention", "model"):
        checks_for(platform)[name]()
    platform.paged_attention = lambda *inputs, scale: reference.paged_attention(*inputs, scale=1.2 * scale)
    with pytest.raises(NonconformanceError, match="is wrong in"):
        checks_for(platform)["attention"]()
