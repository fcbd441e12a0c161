"""Describes a GPU to XLA, so that JAX's CUDA plug-in compiles for it on a host that has none."""

from contextlib import AbstractContextManager
from typing import Any
from unittest import mock

import jax
from jax.experimental import topologies
from jax.experimental.mosaic.gpu import utils as mosaic_utils

from tercet_kernels.gpu.cards import Card
from tercet_runtime.gpu_ratings import RATINGS

# By compute capability, from NVIDIA's tables: a multiprocessor's threads and float32 units, and the L2 cache.
_GENERATIONS = {80: (2048, 64, 40 << 20), 89: (1536, 128, 48 << 20), 90: (2048, 128, 50 << 20)}
_RESERVED_SHARED_BYTES = 1024


def compile_only_devices(card: Card, count: int) -> list[jax.Device]:
    return topologies.get_topology_desc(
        card.name, "cuda", target_config=_target_config(card), topology=f"1x1x{count}"
    ).devices


def mosaic_for(card: Card) -> AbstractContextManager[Any]:
    """Return a context in which Mosaic lowers for this card. It would take any absent GPU for Hopper."""
    return mock.patch.object(mosaic_utils, "_infer_arch", lambda: divmod(card.compute_capability, 10))


def _target_config(card: Card) -> str:
    """XLA's `GpuTargetConfigProto`, as text."""
    threads, float_units, l2_bytes = _GENERATIONS[card.compute_capability]
    (major, minor), rating = divmod(card.compute_capability, 10), RATINGS[card.name]
    return f"""
        platform_name: "CUDA"
        device_description_str: "{card.device_kind}"
        gpu_device_info {{
            cuda_compute_capability {{
                major: {major} minor: {minor}
                feature_extension: {"ACCELERATED_FEATURES" if major >= 9 else "NONE"}
            }}
            core_count: {card.multiprocessors} fpus_per_core: {float_units} clock_rate_ghz: 1.7
            device_memory_size: {rating.memory_bytes} memory_bandwidth: {rating.bytes_per_second:.0f}
            l2_cache_size: {l2_bytes}
            shared_memory_per_block: 49152 shared_memory_per_block_optin: {card.shared_memory_bytes}
            shared_memory_per_core: {card.shared_memory_bytes + _RESERVED_SHARED_BYTES}
            threads_per_warp: 32 threads_per_block_limit: 1024 threads_per_core_limit: {threads}
            registers_per_core_limit: 65536 registers_per_block_limit: 65536
            thread_dim_limit_x: 1024 thread_dim_limit_y: 1024 thread_dim_limit_z: 64
            block_dim_limit_x: 2147483647 block_dim_limit_y: 65535 block_dim_limit_z: 65535
        }}
    """
