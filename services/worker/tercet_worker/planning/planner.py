"""Weighs a model against a slice, as a worker there would size its KV pool."""

import dataclasses
import functools
import logging
import math
from dataclasses import dataclass

import jax

from tercet_runtime.adapter.loader import abstract_model
from tercet_runtime.cache.programs import steady
from tercet_runtime.platforms.accelerator import DEFAULT_UTILIZATION
from tercet_serving import checkpoint
from tercet_serving.errors import StartupError
from tercet_serving.parallelism import Parallelism
from tercet_serving.settings import WorkerSettings
from tercet_worker.capacity import largest_capacity
from tercet_worker.planning import devices, sizes
from tercet_worker.planning.sizes import Sizes
from tercet_worker.planning.slices import CHIPS, Slice, slices_of
from tercet_worker.planning.spreading import WholeModel

logger = logging.getLogger(__name__)

_USABLE_SHARE = 0.97  # The TPU's runtime keeps the rest.


@dataclass(frozen=True, kw_only=True)
class Plan:
    """Bytes are for one device. The fields are those of `tercet plan --json`."""

    target: str
    fits: bool
    compiled: bool  # Otherwise the sizes come from the arrays' shapes, and scratch is not known.
    context_tokens: int
    streams_wanted: int
    streams: int  # That fit, each with the whole context.
    memory_bytes: int
    weight_bytes: int
    scratch_bytes: int | None
    kv_cache_bytes: int
    kv_cache_tokens: int  # For each data rank.
    flags: list[str]  # Of `tercet serve`. Empty if it does not fit.
    longest_context_tokens: int  # For the streams wanted.
    alternatives: list[str]  # If it does not fit: the smallest slice of each chip that would, by shapes.


@dataclass(frozen=True, kw_only=True)
class _Demand:
    streams: int
    context_tokens: int
    block_size: int
    utilization: float
    staging_share: float

    def pool_blocks(self, target: Slice, own: Sizes) -> int:
        memory = devices.memory_bytes(target.chip)
        spare = min(memory * self.utilization, memory * _USABLE_SHARE - own.scratch) - own.weights
        return steady(max(0, int(spare * (1 - self.staging_share))) // own.block)

    @property
    def blocks_per_stream(self) -> int:
        return math.ceil(self.context_tokens / self.block_size)

    def streams_on_rank(self, parallelism: Parallelism) -> int:
        return math.ceil(self.streams / parallelism.ranks)

    def best_spread(self, target: Slice, whole: WholeModel) -> Parallelism | None:
        for spread in whole.spreads(target):
            needed = self.streams_on_rank(spread) * self.blocks_per_stream
            if self.pool_blocks(target, whole.estimate(spread)) >= needed:
                return spread
        return None


def plan(settings: WorkerSettings, target: Slice, *, choose_parallelism: bool) -> Plan:
    """`settings.max_num_seqs` is the streams wanted of the whole slice; None is one."""
    if settings.parallelism.num_devices > target.num_devices:
        raise StartupError(
            f"{' '.join(settings.parallelism.flags)} takes {settings.parallelism.num_devices} devices, "
            f"but a {target.name} has {target.num_devices}."
        )
    build = functools.partial(
        abstract_model,
        checkpoint.fetch(settings.source, weights=False),
        max_model_len=settings.max_model_len,
        max_num_batched_tokens=settings.max_num_batched_tokens,
    )
    platform, all_devices = devices.open_slice(target, settings)
    model = build(platform)
    capacity = largest_capacity(model, platform, settings)
    whole = WholeModel.of(model, sizes.by_shapes(model, platform, capacity))
    demand = _Demand(
        streams=settings.max_num_seqs or 1,
        context_tokens=model.max_model_len,
        block_size=capacity.block_size,
        utilization=settings.gpu_memory_utilization or DEFAULT_UTILIZATION,
        staging_share=platform.staging_share,
    )

    parallelism = settings.parallelism
    if choose_parallelism:
        parallelism = demand.best_spread(target, whole) or whole.spreads(target)[-1]
    if parallelism.num_devices > 1:
        platform = platform.across(all_devices[: parallelism.num_devices], parallelism)
        model = build(platform)
    if settings.max_num_seqs:
        settings = dataclasses.replace(settings, max_num_seqs=demand.streams_on_rank(parallelism))
    capacity = largest_capacity(model, platform, settings)
    own = sizes.by_shapes(model, platform, capacity)
    block_size, demand = demand.block_size, dataclasses.replace(demand, block_size=capacity.block_size)

    # The compiler gives no analysis of a program that does not fit.
    if compiled := devices.has_tpu_compiler() and demand.pool_blocks(target, own) > 0:
        logger.info("Compiling a step of %d tokens for %s", capacity.token_buckets[-1], target.name)
        try:
            own = sizes.by_compiler(model, platform, capacity)
        except jax.errors.JaxRuntimeError as error:
            if "RESOURCE_EXHAUSTED" not in str(error):
                raise
            own = own._replace(scratch=devices.memory_bytes(target.chip) - own.weights)

    blocks = demand.pool_blocks(target, own)
    streams = parallelism.ranks * (blocks // demand.blocks_per_stream)
    fits, pool_tokens = streams >= demand.streams, blocks * capacity.block_size
    return Plan(
        target=target.name,
        fits=fits,
        compiled=compiled,
        context_tokens=demand.context_tokens,
        streams_wanted=demand.streams,
        streams=streams,
        memory_bytes=devices.memory_bytes(target.chip),
        weight_bytes=own.weights,
        scratch_bytes=own.scratch if compiled else None,
        kv_cache_bytes=blocks * own.block,
        kv_cache_tokens=pool_tokens,
        flags=_flags(settings, target, parallelism, demand.context_tokens, pool_tokens) if fits else [],
        longest_context_tokens=blocks // demand.streams_on_rank(parallelism) * capacity.block_size,
        alternatives=[] if fits else _alternatives(dataclasses.replace(demand, block_size=block_size), whole),
    )


def _flags(
    settings: WorkerSettings, target: Slice, parallelism: Parallelism, context: int, pool_tokens: int
) -> list[str]:
    num_hosts = math.ceil(parallelism.num_devices / (target.num_devices // target.num_hosts))
    values = {
        "--nnodes": num_hosts if num_hosts > 1 else None,
        "--max-model-len": context,
        "--max-num-seqs": settings.max_num_seqs,
        "--max-num-batched-tokens": settings.max_num_batched_tokens,
        "--kv-cache-tokens": pool_tokens,
    }
    return [*parallelism.flags, *(f"{name} {value}" for name, value in values.items() if value)]


def _alternatives(demand: _Demand, whole: WholeModel) -> list[str]:
    fitting = ([each.name for each in slices_of(chip) if demand.best_spread(each, whole)] for chip in CHIPS)
    return [names[0] for names in fitting if names]
