"""Decides which devices and how much memory a worker lends to its own drafter."""

import logging
from functools import partial

import jax

from tercet_common.settings import WorkerSettings
from tercet_platform import Platform
from tercet_platform.meshes import Meshes, device_bytes
from tercet_runtime.compilation_cache.programs import round_num_blocks
from tercet_runtime.execution.capacity import most_within
from tercet_runtime.execution.drafter_host import DrafterHost
from tercet_runtime.model import Model
from tercet_worker.kv_cache_sizes import cache_bytes_with_first
from tercet_worker.sizing import block_bytes_by_stage, largest_capacity

logger = logging.getLogger(__name__)

# If every layer is recurrent, the worker's pool sets no limit on tokens for the drafter's to follow.
_TOKENS_FOR_A_STATE = 512


def drafter_host(model: Model, platform: Platform, settings: WorkerSettings) -> DrafterHost:
    """Call it once the model's weights are on the devices, and before the worker sizes its KV pool."""
    return DrafterHost(
        devices=_devices(platform.meshes, settings.nnodes),
        max_model_len=model.max_model_len,
        pool_tokens=partial(_pool_tokens, model, platform, settings),
    )


def _devices(meshes: Meshes, num_hosts: int) -> list[jax.Device]:
    """The tensor shards of the last stage's first data rank. One drafter there serves all ranks."""
    last = meshes.stages[-1]
    if num_hosts > 1:
        # The other hosts repeat only the worker's own programs, so they would never join a collective.
        logger.info("The replica spans hosts, so its drafter is not sharded, and runs on one device here")
        return last.local_devices[:1]
    return list(last.devices.flat[: meshes.parallelism.shards])


def _pool_tokens(
    model: Model, platform: Platform, settings: WorkerSettings, draft_weight_bytes: int, token_bytes: float
) -> int:
    """Size the drafter's pool to hold as many tokens as the worker's pools will, in all data ranks."""
    meshes, capacity = platform.meshes, largest_capacity(model, platform, settings)
    block_tokens = _TOKENS_FOR_A_STATE if capacity.groups[0].state.is_whole_state else capacity.block_size
    tokens_per_block = capacity.num_dp_ranks * block_tokens
    block_bytes = block_bytes_by_stage(model, platform, capacity.block_size)

    def bytes_of_both(num_blocks: int) -> int:
        own = meshes.footprint([cache_bytes_with_first(capacity, num_blocks, stage) for stage in block_bytes])
        return own + int(num_blocks * tokens_per_block * token_bytes)

    if settings.kv_cache_tokens is None:
        weight_bytes = meshes.footprint(list(map(device_bytes, model.weights_by_stage))) + draft_weight_bytes
        memory_bytes = platform.kv_memory_bytes(settings.gpu_memory_utilization, weight_bytes)
        num_blocks = round_num_blocks(most_within(memory_bytes, bytes_of_both))
    else:
        affordable = most_within(platform.least_free_memory().free_bytes, bytes_of_both)
        num_blocks = min(settings.kv_cache_tokens // block_tokens, affordable)
    return min(num_blocks, capacity.num_blocks) * tokens_per_block
