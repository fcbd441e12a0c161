"""The whole set of a replica's programs."""

import logging
from collections.abc import Iterator

from tercet_platform.meshes import lower_zeros
from tercet_runtime.execution.programs import LoweredProgram, ProgramKey
from tercet_worker.kinds import HEADS
from tercet_worker.programs.block_copies import lower_copies
from tercet_worker.programs.features import lower_features
from tercet_worker.programs.forward import ForwardPass
from tercet_worker.programs.lora import lower_banks
from tercet_worker.shapes import DeviceShapes

logger = logging.getLogger(__name__)


def lower_programs(shapes: DeviceShapes) -> Iterator[LoweredProgram]:
    """Yield every program for every bucket, lowering each only when it is asked for."""
    capacity = shapes.capacity
    head_state = HEADS[shapes.model.head_kind].state_shapes(shapes)
    yield ProgramKey("allocate"), lower_zeros((shapes.last_tokens(), head_state))
    for stage in range(capacity.num_stages):
        yield ProgramKey("allocate", stage=stage), lower_zeros(shapes.cache(stage))
        if capacity.staging_blocks:
            yield from lower_copies(shapes, stage)
        if capacity.lora:
            yield from lower_banks(shapes, stage)
    yield from lower_features(shapes)
    for number, tokens in enumerate(capacity.token_buckets, 1):
        logger.info("Compiling %d/%d: steps of %d tokens", number, len(capacity.token_buckets), tokens)
        yield from lower_step(shapes, tokens)


def lower_step(shapes: DeviceShapes, tokens: int) -> Iterator[LoweredProgram]:
    """Yield the forward pass of one token bucket, stage by stage, and then the head's programs."""
    forward = ForwardPass(shapes)
    hidden = yield from forward.lower(tokens)
    yield from HEADS[shapes.model.head_kind].lower(forward, tokens, hidden)
