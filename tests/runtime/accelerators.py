"""The accelerators' platforms, with the CPU standing in for their devices."""

import jax
import pytest

from tercet_runtime.platforms.gpu import GpuPlatform


def tpu(chip="TPU_V6E", **dtypes):
    pytest.importorskip("tokamax")
    from jax.experimental.pallas.tpu import ChipVersion

    from tercet_runtime.platforms.tpu import TpuPlatform

    return TpuPlatform(jax.devices()[0], emulated_chip=ChipVersion[chip], **dtypes)


def gpu(**dtypes):
    return GpuPlatform(jax.devices()[0], **dtypes)
