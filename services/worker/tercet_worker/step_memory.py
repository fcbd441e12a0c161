"""Asks the compiler how much memory a step takes besides the weights and the KV cache."""

import dataclasses
import logging
from collections.abc import Iterable
from typing import Any

from jax.stages import Compiled

from tercet_common.kv_cache.block_counts import cdiv
from tercet_platform import Platform
from tercet_runtime.compilation_cache.entry import CacheEntry
from tercet_runtime.execution.capacity import mebibytes
from tercet_runtime.execution.programs import compile_programs
from tercet_runtime.model import Model
from tercet_runtime.platforms import missing_kernels
from tercet_worker.capacity import Capacity
from tercet_worker.programs.forward import ForwardPass
from tercet_worker.shapes import DeviceShapes

logger = logging.getLogger(__name__)

_SLACK_BYTES = 256 << 20  # For gaps between the allocator's blocks, and the arrays of small programs.


def measure_step(model: Model, platform: Platform, capacity: Capacity, cache: CacheEntry | None) -> int:
    """Return the bytes to keep free on each device. They cover whatever runs in plain JAX."""
    capacity = largest_step_alone(capacity)
    (tokens,), entry = capacity.token_buckets, cache and cache.under("step memory", capacity)
    if saved := entry and entry.read(tuple):
        num_bytes, messages = saved
        for message in messages:
            missing_kernels.log_once(message)
    else:
        logger.info("Compiling a step of %d tokens, to learn how much memory it takes", tokens)
        stages = compile_programs(ForwardPass(DeviceShapes(model, platform, capacity)).lower(tokens))
        num_bytes = step_bytes(stages.values(), capacity)
        if entry:
            entry.write(lambda: (num_bytes, missing_kernels.logged))
    logger.info("Keeping %s free for a step of %d tokens", mebibytes(num_bytes), tokens)
    return num_bytes


def largest_step_alone(capacity: Capacity) -> Capacity:
    """Keep only the largest bucket, and a pool that holds its tokens.

    The cache is updated in place, so the pool's size changes nothing else.
    """
    tokens = capacity.token_buckets[-1]
    return dataclasses.replace(
        capacity, num_blocks=cdiv(tokens, capacity.block_size), token_buckets=(tokens,), staging_blocks=0
    )


def step_bytes(stages: Iterable[Compiled], capacity: Capacity) -> int:
    """The most that any stage's forward pass takes: its temporaries, and the results of steps in flight."""
    analyses: list[Any] = [stage.memory_analysis() for stage in stages]
    return _SLACK_BYTES + max(
        each.temp_size_in_bytes
        + (each.output_size_in_bytes - each.alias_size_in_bytes) * capacity.max_steps_in_flight
        for each in analyses
    )
