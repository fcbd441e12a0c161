"""Tercet's own platforms pass the tests that a plug-in is held to. Accelerators run on the CPU."""

import dataclasses

import pytest

from tercet_kernels import cpu
from tercet_runtime.conformance import NonconformanceError, checks_for
from tercet_runtime.platforms import select_platform
from tests.runtime.accelerators import gpu, tpu


@pytest.mark.parametrize(
    "make", [lambda: select_platform("cpu"), lambda: gpu(dtype="float16")], ids=["cpu", "gpu"]
)
def test_every_check_passes(make):
    for check in checks_for(make()).values():
        check()


def test_the_tpu_passes_all_but_one_that_the_kernels_upstream_reference_fails():
    checks = checks_for(tpu("TPU_V5E"))
    with pytest.raises(NonconformanceError, match="error of nan"):  # It gives unused slots a weight of zero.
        checks.pop("attention among NaN")()
    for check in checks.values():
        check()


def test_a_platform_that_promises_the_same_bits_is_held_to_it():
    def matmul(x, *arguments, **options):
        return cpu.matmul(x, *arguments, **options) * (1 + 2e-8 * len(x))

    platform = select_platform("cpu")
    platform.kernels = dataclasses.replace(platform.kernels, matmul=matmul)
    with pytest.raises(NonconformanceError, match="other bits alone"):
        checks_for(platform)["model"]()
