"""`tercet plan`: works out what a slice holds of a model, as a worker there would size its KV pool."""

import dataclasses
import functools
import logging
import shlex
from dataclasses import dataclass
from pathlib import Path

import jax

from tercet_common import model_files
from tercet_common.errors import StartupError
from tercet_common.inputs.image_processor import NO_OPTIONS
from tercet_common.kv_cache.block_counts import bytes_of
from tercet_common.parallelism import Parallelism
from tercet_common.pooling.reading import read_pooling
from tercet_common.settings import WorkerSettings
from tercet_platform import Platform
from tercet_platform.interface import DEFAULT_UTILIZATION
from tercet_runtime.model import Model
from tercet_runtime.vllm_bridge.loader import abstract_model
from tercet_worker.inputs.enabling import wants_text_only, with_inputs
from tercet_worker.kinds import HEADS
from tercet_worker.kv_transfer.sizes import staging_bytes
from tercet_worker.planning import devices, sizes
from tercet_worker.planning.demand import Demand
from tercet_worker.planning.lowering import lower_kernels
from tercet_worker.planning.parallelism import WholeModel
from tercet_worker.planning.slices import CHIPS, GPUS, Slice, slices_of
from tercet_worker.sizing import largest_capacity

logger = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class SlicePlan:
    """Bytes are for one device. The fields are those of `tercet plan --json`."""

    target: str
    fits: bool
    compiled: bool  # Otherwise the sizes come from the arrays' shapes, and scratch is not known.
    # The Pallas kernels in a step, which has been lowered. None if the weights alone are too large.
    kernels: list[str] | None
    context_tokens: int
    streams_wanted: int
    streams: int  # How many fit, each with the whole context.
    memory_bytes: int
    weight_bytes: int
    scratch_bytes: int | None
    sampler_bytes: int  # Kept free for logits and sampling. `scratch_bytes` has the compiler's own count.
    tower_bytes: int  # The vision tower's part of `weight_bytes`.
    tower_scratch_bytes: int  # Kept free to encode the largest image, like `sampler_bytes`.
    encoder_cache_bytes: int  # With any room for a step's prompt embeddings.
    block_size_tokens: int
    kv_cache_bytes: int
    kv_cache_tokens: int  # For each data-parallel rank, in the layers that see furthest.
    window_cache_tokens: dict[int, int]  # The same for each attention window.
    recurrent_states: int  # The pool of any recurrent layers, for each data-parallel rank.
    recurrent_state_bytes: int  # One of them. `kv_cache_bytes` includes the pool.
    slice_cache_tokens: int  # The `kv_cache_tokens` of all ranks together.
    staging_bytes: int  # Kept free for KV blocks in transit.
    staging_tokens: int  # How many those hold at once, for all ranks together.
    handover_tokens: int  # The most that one hand-over can move through them.
    flags: list[str]  # The flags for `tercet serve`. Empty if it does not fit.
    longest_context_tokens: int  # For the streams wanted.
    alternatives: list[str]  # If it does not fit: the smallest slice of each chip that would, by shapes.


def plan(
    settings: WorkerSettings, target: Slice, *, choose_parallelism: bool, by_expert: bool | None
) -> SlicePlan:
    """`settings.max_num_seqs` is the streams wanted of the whole slice; None is one.

    A `by_expert` of None leaves expert parallelism to be chosen with the parallel sizes.
    """
    if not choose_parallelism:
        _check_parallelism(settings.parallelism, target)
    build = functools.partial(_build, model_files.fetch(settings.source, weights=False), settings)
    platform, all_devices = devices.open_slice(target, settings)
    model = build(platform)
    capacity = largest_capacity(model, platform, settings)
    whole = WholeModel.of(model, platform, capacity, by_expert=by_expert)
    sampler_bytes = HEADS[model.head_kind].reserved_bytes
    demand = Demand(
        streams=settings.max_num_seqs or 1,
        capacity=capacity,
        utilization=settings.gpu_memory_utilization or DEFAULT_UTILIZATION,
        staging_share=platform.staging_share if settings.kv_staging_tokens is None else None,
        sampler_bytes=sampler_bytes(capacity, platform),
    )

    parallelism = settings.parallelism
    if choose_parallelism:
        lightest = min(whole.candidates(target), key=lambda each: whole.estimate(each).weights)
        parallelism = demand.best_parallelism(target, whole) or lightest
    if parallelism.num_devices > 1:
        platform = platform.across(all_devices[: parallelism.num_devices], parallelism)
        model = build(platform)
    if settings.max_num_seqs:
        settings = dataclasses.replace(settings, max_num_seqs=demand.streams_on_rank(parallelism))
    capacity = largest_capacity(model, platform, settings)
    own = sizes.by_shapes(model, platform, capacity)
    of_any_slice = demand
    demand = dataclasses.replace(demand, capacity=capacity, sampler_bytes=sampler_bytes(capacity, platform))

    # The compiler gives no analysis of a program that does not fit.
    weights_fit = demand.kv_cache_budget(target, own).has_room
    kernels = lower_kernels(model, platform, capacity, target) if weights_fit else None
    if compiled := devices.has_compiler(target) and weights_fit:
        logger.info("Compiling a step of %d tokens for %s", capacity.token_buckets[-1], target.name)
        try:
            with devices.lowering_for(target):
                own = sizes.by_compiler(model, platform, capacity)
        except jax.errors.JaxRuntimeError as error:
            if "RESOURCE_EXHAUSTED" not in str(error) or "hbm" not in str(error).lower():
                raise StartupError(f"The step does not compile for {target.with_article}: {error}") from error
            own = own._replace(scratch=devices.memory_bytes(target.chip) - own.weights)

    budget = demand.kv_cache_budget(target, own)
    most_on_rank = budget.most_streams()
    if not settings.max_num_seqs and not budget.holds(most_on_rank):
        # The windows of the default number of streams would leave too little for so many contexts.
        settings = dataclasses.replace(settings, max_num_seqs=most_on_rank)
        budget = budget.with_limits(most_on_rank)
    if settings.has_kv_tiers and capacity.has_cache and not budget.capacity.staging_blocks:
        most_on_rank = 0  # On the devices, tiers take only the staging area. A worker with none is refused.
    streams = parallelism.dp_ranks * most_on_rank
    fits, state_groups = streams >= demand.streams, capacity.whole_state_groups
    pool_tokens = [
        0 if group in state_groups else blocks * capacity.block_size
        for group, blocks in enumerate(budget.blocks)
    ]
    num_states = sum(budget.blocks[group] for group in state_groups)
    settings = dataclasses.replace(settings, recurrent_states=num_states or None)
    return SlicePlan(
        target=target.name,
        fits=fits,
        compiled=compiled,
        kernels=kernels,
        context_tokens=model.max_model_len,
        streams_wanted=demand.streams,
        streams=streams,
        memory_bytes=devices.memory_bytes(target.chip),
        weight_bytes=own.weights,
        scratch_bytes=own.scratch if compiled else None,
        sampler_bytes=demand.sampler_bytes,
        tower_bytes=sizes.tower_bytes(model),
        tower_scratch_bytes=own.tower_scratch,
        encoder_cache_bytes=own.features,
        block_size_tokens=capacity.block_size,
        kv_cache_bytes=bytes_of(budget.blocks, own.block),
        kv_cache_tokens=pool_tokens[0],
        window_cache_tokens={
            group.state.window_tokens: tokens
            for group, tokens in zip(capacity.groups, pool_tokens, strict=True)
            if group.state.window_tokens
        },
        recurrent_states=num_states,
        recurrent_state_bytes=sum(own.block[group] for group in state_groups),
        slice_cache_tokens=parallelism.dp_ranks * pool_tokens[0],
        staging_bytes=staging_bytes(budget.capacity, own.block),
        staging_tokens=budget.capacity.staging_blocks * capacity.block_size,
        handover_tokens=budget.longest_handover(),
        flags=_flags(settings, target, parallelism, model.max_model_len, pool_tokens[0]) if fits else [],
        longest_context_tokens=budget.longest_context(demand.streams_on_rank(parallelism)),
        alternatives=[] if fits else _alternatives(of_any_slice, whole, target),
    )


def _build(folder: Path, settings: WorkerSettings, platform: Platform) -> Model:
    model = abstract_model(
        folder,
        platform,
        max_model_len=settings.max_model_len,
        max_num_batched_tokens=settings.max_num_batched_tokens,
        language_model_only=wants_text_only(settings),
        pooling=read_pooling(folder, settings),
    )
    return with_inputs(model, folder, settings)


def _check_parallelism(parallelism: Parallelism, target: Slice) -> None:
    """A worker can have some of a lone host's devices, and otherwise only the whole slice."""
    asked, on_host = parallelism.num_devices, target.num_devices // target.num_hosts
    sizes = (
        [target.num_devices] if target.num_hosts > 1 else [size for size in (1, 2, 4, 8) if size <= on_host]
    )
    if asked not in sizes:
        raise StartupError(
            f"The parallel sizes multiply to {asked}, but {target.with_article} has {target.num_devices} "
            f"devices, of which a worker can take {' or '.join(map(str, sizes))}."
        )
    if on_host % parallelism.stages:
        raise StartupError(f"--pipeline-parallel-size must divide the {on_host} devices of each host.")


def _flags(
    settings: WorkerSettings, target: Slice, parallelism: Parallelism, context: int, pool_tokens: int
) -> list[str]:
    values = {
        "--nnodes": target.num_hosts if target.num_hosts > 1 else None,
        "--runner": None if settings.runner == "auto" else settings.runner,
        "--convert": None if settings.convert == "auto" else settings.convert,
        "--pooler-config": settings.pooler_config and shlex.quote(settings.pooler_config),
        "--hf-overrides": settings.source.hf_overrides and shlex.quote(settings.source.hf_overrides),
        "--dtype": None if settings.dtype == "auto" else settings.dtype,
        "--quantization": settings.quantization,
        "--quantization-rules": shlex.join(settings.quantization_rules),
        "--kv-cache-dtype": None if settings.kv_cache_dtype == "auto" else settings.kv_cache_dtype,
        "--max-model-len": context,
        "--max-num-seqs": settings.max_num_seqs,
        "--max-num-batched-tokens": settings.max_num_batched_tokens,
        "--gpu-memory-utilization": settings.gpu_memory_utilization,
        "--kv-cache-tokens": pool_tokens,
        "--recurrent-states": settings.recurrent_states,
        "--kv-staging-tokens": None
        if settings.kv_staging_tokens is None
        else str(settings.kv_staging_tokens),
    }
    given = (f"{name} {value}" for name, value in values.items() if value)
    return [
        *parallelism.flags,
        *given,
        *_tier_flags(settings),
        *_input_flags(settings),
        *_lora_flags(settings),
    ]


def _tier_flags(settings: WorkerSettings) -> list[str]:
    size, folder = settings.kv_offloading_size, settings.kv_offloading_dir
    flags = [f"--kv-offloading-size {size:g}"] if size else []
    if folder:
        limit = settings.kv_offloading_disk_size
        flags += [f"--kv-offloading-dir {shlex.quote(folder)}", f"--kv-offloading-disk-size {limit:g}"]
    return flags


def _input_flags(settings: WorkerSettings) -> list[str]:
    options, cache_tokens = settings.mm_processor_kwargs, settings.encoder_cache_tokens
    flags = {
        "--language-model-only": wants_text_only(settings),
        f"--mm-processor-kwargs {shlex.quote(options)}": options != NO_OPTIONS,
        f"--encoder-cache-tokens {cache_tokens}": cache_tokens,
        "--enable-prompt-embeds": settings.enable_prompt_embeds,
    }
    return [flag for flag, is_given in flags.items() if is_given]


def _lora_flags(settings: WorkerSettings) -> list[str]:
    if not settings.enable_lora:
        return []
    sizes = [f"--max-loras {settings.max_loras}", f"--max-lora-rank {settings.max_lora_rank}"]
    dtype = [] if settings.lora_dtype == "auto" else [f"--lora-dtype {settings.lora_dtype}"]
    return ["--enable-lora", *sizes, *dtype]


def _alternatives(demand: Demand, whole: WholeModel, target: Slice) -> list[str]:
    kinds = GPUS if target.is_gpu else CHIPS
    fitting = (
        [each.name for each in slices_of(chip) if demand.best_parallelism(each, whole)] for chip in kinds
    )
    return [names[0] for names in fitting if names]
