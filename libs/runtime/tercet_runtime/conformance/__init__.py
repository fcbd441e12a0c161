"""The tests that every platform must pass, Tercet's own included. Their references are NumPy in float64."""

from collections.abc import Callable
from functools import partial

from tercet_common.parallelism import ONE_DEVICE
from tercet_platform import Platform
from tercet_runtime.conformance import attention, encoders, matmuls, model, recurrent, sizes, sparse
from tercet_runtime.conformance.tolerances import NonconformanceError

__all__ = ["NonconformanceError", "cache_checks_for", "checks_for"]


def checks_for(platform: Platform) -> dict[str, Callable[[], None]]:
    """Return the checks by name, quickest first. A failure raises NonconformanceError or the platform's
    error.
    """
    single = _on_one_device(platform)
    return {
        "memory": partial(sizes.check_memory, single),
        "buckets": partial(sizes.check_buckets, platform),
        "cache shape": partial(sizes.check_cache_shape, platform),
        "matmul": partial(matmuls.check_matmul, single),
        "embedding": partial(matmuls.check_embedding, single),
        "quantized weights": partial(matmuls.check_quantized, single),
        "experts": partial(matmuls.check_stacks, single),
        **encoders.encoder_checks(single),
        "hyper-connection": partial(sparse.check_hyper_connection, single),
        **cache_checks_for(platform),
        **recurrent.recurrent_checks(single),
        "model": partial(model.check_model, platform),
    }


def cache_checks_for(platform: Platform) -> dict[str, Callable[[], None]]:
    """Return the checks of the kernels that read and write the KV cache."""
    single = _on_one_device(platform)
    return {
        "attention": partial(attention.check_attention, single),
        "attention among NaN": partial(attention.check_among_nan, single),
        "attention on moved blocks": partial(attention.check_moved_blocks, single),
        **attention.option_checks(single),
        "attention at a published shape": partial(attention.check_published_shape, single),
        "latent attention": partial(attention.check_latent_attention, single),
        "sparse index": partial(sparse.check_index, single),
        "sparse attention": partial(sparse.check_rows, single),
    }


def _on_one_device(platform: Platform) -> Platform:
    return platform.across(platform.meshes.local_devices[:1], ONE_DEVICE)
