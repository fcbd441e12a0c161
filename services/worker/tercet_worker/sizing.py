"""Chooses a worker's capacity from its model, its settings and the memory that is free."""

import dataclasses
import logging
from collections.abc import Callable

from tercet_common.errors import StartupError
from tercet_common.kv_cache.block_counts import cdiv
from tercet_common.parallelism import Parallelism
from tercet_common.protocol import MAX_SPECULATIVE_TOKENS
from tercet_common.settings import WorkerSettings
from tercet_platform import Platform
from tercet_platform.meshes import device_bytes
from tercet_runtime.compilation_cache.entry import CacheEntry
from tercet_runtime.compilation_cache.programs import round_num_blocks
from tercet_runtime.execution.capacity import check_requested_pool, mebibytes, most_within
from tercet_runtime.kv_cache import choose_block_size, layer_cache_shape
from tercet_runtime.model import Model
from tercet_runtime.state import StateSpec, cache_groups
from tercet_worker.capacity import Capacity
from tercet_worker.heads.sample.burst import choose_burst_tokens
from tercet_worker.inputs.feature_sizes import FeatureSizes
from tercet_worker.kinds import HEADS
from tercet_worker.kv_cache_sizes import KVCacheGroup, cache_bytes_with_first, largest_pools
from tercet_worker.kv_tiers.sizes import bytes_beside_pool, check_host_memory, host_tier_bytes, leave_room
from tercet_worker.kv_transfer.sizes import staging_bytes, wanted_staging_blocks, with_staging_within
from tercet_worker.logprobs_config import LogprobsConfig
from tercet_worker.lora.banks import BankLayout
from tercet_worker.lora.sizes import LoraSizes
from tercet_worker.step_memory import measure_step

logger = logging.getLogger(__name__)

# A later turn recomputes up to this many tokens. A prompt that is longer takes one step more, to save there.
_DEFAULT_SAVE_INTERVAL = 64
# An n-gram lookup costs the same however much it proposes. The other methods run a model for each draft.
_DEFAULT_DRAFTS_PER_ROW = {"ngram": 7, "draft": 5, "eagle3": 3, "mtp": 3}
# Every large step has a row of logits for each draft that it might hold, so a step's drafts are limited: to
# a multiple of the platform's `doubling_tokens`, past which they gain little, and to a fixed number.
_MAX_DOUBLINGS = 4
_MAX_DRAFTS_PER_STEP = 256
# A small pool narrows block tables no further, since kernels in plain JAX size their passes by a narrow one.
_NARROWEST_TABLE_TOKENS = 32768


def choose_capacity(
    model: Model,
    platform: Platform,
    settings: WorkerSettings,
    drafter_bytes: int = 0,
    cache: CacheEntry | None = None,
) -> Capacity:
    """Fill in what the settings leave open. Call it once the weights and any drafter are on the devices."""
    capacity = largest_capacity(model, platform, settings)
    step_bytes = _reserve_step(model, platform, capacity, cache, has_drafter=drafter_bytes > 0)
    if not capacity.has_cache:
        if settings.has_kv_tiers:
            logger.warning("This model has no KV cache, so there are no KV tiers.")
        return capacity
    check_host_memory(tier_bytes := host_tier_bytes(capacity, settings))
    beside_pool = bytes_beside_pool(tier_bytes, platform)
    head_bytes = platform.meshes.footprint([HEADS[model.head_kind].reserved_bytes(capacity, platform)])
    _check_free(
        platform, head_bytes, f"Sampling for {capacity.max_num_seqs} sequences needs", "--max-num-seqs"
    )
    bank_bytes = platform.meshes.footprint(BankLayout(model, platform.meshes, capacity.lora).bytes_by_stage())
    _check_free(platform, bank_bytes, "The slots for adapters need", "--max-loras or --max-lora-rank")
    sampling_bytes = head_bytes if platform.reserves_sampler_memory else 0
    exchange = expert_exchange_bytes(model, platform, capacity, platform.meshes.parallelism)
    exchange_bytes = platform.meshes.footprint([exchange] * capacity.num_stages)
    _check_free(platform, exchange_bytes, "Sending tokens to experts needs", "--max-num-batched-tokens")
    step_bytes = max(step_bytes, exchange_bytes)  # The compiler's count includes the exchange.
    reserved = bank_bytes + sampling_bytes + step_bytes + _reserve_features(capacity, platform)
    weight_bytes = platform.meshes.footprint(list(map(device_bytes, model.weights_by_stage)))
    if settings.weights_dir:
        remedy = "their size with --quantization, or leave out --weights-dir"
        _check_free(platform, weight_bytes, "New weights beside the old would need", remedy)
        # A CPU's default pool is a small share of the host, so there they count only against a utilization.
        reserved += weight_bytes if platform.reserves_sampler_memory else 0
        weight_bytes *= 2
    block_size = capacity.block_size
    block_bytes = block_bytes_by_stage(model, platform, block_size)

    def cache_bytes(num_blocks: int) -> int:
        by_stage = [cache_bytes_with_first(capacity, num_blocks, stage) for stage in block_bytes]
        return platform.meshes.footprint(by_stage)

    one_block = [platform.meshes.footprint(by_stage) for by_stage in zip(*block_bytes, strict=True)]
    share = platform.staging_share
    if share and settings.kv_staging_tokens is not None:
        asked = staging_bytes(capacity, one_block)
        _check_free(platform, asked, "KV transfers need", "--kv-staging-tokens")
        reserved, share = reserved + asked, 0
    num_tokens = _requested_tokens(capacity, settings)
    if capacity.num_states:
        least = cache_bytes(1 if len(capacity.groups) > 1 else capacity.num_states)
        _check_free(platform, least + reserved, f"{capacity.num_states} states need", "--recurrent-states")
    if num_tokens is None:
        weight_bytes += drafter_bytes + beside_pool
        utilization = settings.gpu_memory_utilization
        memory_bytes = platform.kv_memory_bytes(utilization, weight_bytes)
        memory_bytes = leave_room(memory_bytes, beside_pool, 1 if utilization else 1 / 2) - reserved
        if share:
            capacity = with_staging_within(capacity, one_block, memory_bytes * share)
            memory_bytes -= staging_bytes(capacity, one_block)
        affordable = _blocks_in(max(0, memory_bytes), cache_bytes, capacity, bank_bytes, sampling_bytes)
        num_blocks = min(round_num_blocks(affordable), capacity.num_blocks)
    else:
        memory_bytes = max(0, leave_room(platform.least_free_memory().free_bytes, beside_pool) - reserved)
        num_tokens = min(num_tokens, capacity.num_blocks * block_size)
        num_blocks = check_requested_pool(num_tokens, block_size, cache_bytes, memory_bytes)
        if share:
            spare = min(memory_bytes - cache_bytes(num_blocks), memory_bytes * share)
            capacity = with_staging_within(capacity, one_block, spare)
    _check_staging(capacity, settings)
    return dataclasses.replace(
        capacity, num_blocks=num_blocks, table_width=_table_width(capacity, num_blocks)
    )


def largest_capacity(model: Model, platform: Platform, settings: WorkerSettings) -> Capacity:
    """The capacity with all the blocks that its sequences could use, however much memory that takes."""
    limits = HEADS[model.head_kind].step_limits(model, platform, settings)
    max_num_seqs, max_num_batched_tokens, reads_every_token = limits
    drafts_per_row = _drafts_per_row(model, settings)
    block_size = choose_block_size(platform, model.attention_layers, model.max_model_len, max_num_seqs)
    states = cache_groups(model.attention_layers)
    capacity = Capacity(
        vocab_size=model.vocab_size,
        max_model_len=model.max_model_len,
        max_num_seqs=max_num_seqs,
        max_num_batched_tokens=max_num_batched_tokens,
        token_buckets=platform.token_buckets(max_num_batched_tokens),
        block_size=block_size,
        num_blocks=0,
        groups=tuple(
            KVCacheGroup(state=state, block_bytes=_whole_block_bytes(model, platform, block_size, state))
            for state in states
        ),
        num_states=settings.recurrent_states if any(state.is_whole_state for state in states) else None,
        rotary_axes=model.rotary_axes,
        max_drafts_per_row=drafts_per_row,
        max_drafts_per_step=min(
            max_num_seqs * drafts_per_row, _MAX_DOUBLINGS * platform.doubling_tokens, _MAX_DRAFTS_PER_STEP
        ),
        max_burst_tokens=choose_burst_tokens(model, platform, settings),
        num_dp_ranks=platform.meshes.parallelism.dp_ranks,
        num_stages=platform.meshes.parallelism.stages,
        lora=LoraSizes.of(settings, platform),
        features=FeatureSizes.of(
            model, platform, settings, platform.token_buckets(max_num_batched_tokens)[-1]
        ),
        logprobs=LogprobsConfig.of(settings, model.vocab_size),
        pooling=model.pooling,
        skips_unwanted_rows=platform.skips_padding and not reads_every_token,
        buckets_samples=not (platform.skips_padding and platform.sampler_tile_rows),
    )
    if not capacity.has_cache:
        return capacity
    return dataclasses.replace(
        capacity,
        num_blocks=largest_pools(capacity)[0],
        staging_blocks=wanted_staging_blocks(capacity, settings.kv_staging_tokens),
    )


def expert_exchange_bytes(
    model: Model, platform: Platform, capacity: Capacity, parallelism: Parallelism
) -> int:
    """What a device holds of the tokens of all ranks that share its experts: their inputs and results."""
    if (ranks := parallelism.expert_ranks(model.num_experts)) == 1:
        return 0
    return 2 * ranks * capacity.token_buckets[-1] * model.hidden_size * platform.dtype.itemsize


def block_bytes_by_stage(model: Model, platform: Platform, block_size: int) -> list[list[int]]:
    """What one block of each cache group takes on each device of each stage."""
    states = cache_groups(model.attention_layers)
    totals = [[0] * len(states) for _ in platform.meshes.stages]
    for layer in model.attention_layers:
        size = device_bytes([layer_cache_shape(platform, layer, 1, block_size)])
        totals[layer.stage][states.index(layer.state)] += size
    return totals


def _whole_block_bytes(model: Model, platform: Platform, block_size: int, state: StateSpec) -> int:
    """The size of a block in transit, with all of its group's layers and heads."""
    own = [layer for layer in model.attention_layers if layer.state == state]
    return sum(state.transfer_bytes(layer, platform, block_size) for layer in own)


def save_interval(block_size: int, settings: WorkerSettings) -> int:
    """The tokens between the positions at which recurrent state may be saved."""
    if (tokens := settings.mamba_block_size) is None:
        return cdiv(_DEFAULT_SAVE_INTERVAL, block_size) * block_size
    if tokens % block_size:
        raise StartupError(
            f"--mamba-block-size is {tokens}, but must be a multiple of the block size, {block_size}."
        )
    return tokens


def _table_width(capacity: Capacity, num_blocks: int) -> int | None:
    """No sequence is longer than a pool that holds all of its tokens, so its block tables need not be."""
    whole, first, block_size = capacity.blocks_per_sequence, capacity.groups[0].state, capacity.block_size
    if first.is_whole_state or first.max_held_blocks(capacity.max_model_len, block_size, 1) < whole:
        return None
    # A table of recurrent states runs one token ahead.
    width = max(num_blocks + 1, _NARROWEST_TABLE_TOKENS // block_size)
    return width if width < whole else None


def _requested_tokens(capacity: Capacity, settings: WorkerSettings) -> int | None:
    """The size that a flag gives the first pool, counting `block_size` for each block."""
    if not capacity.groups[0].state.is_whole_state:
        return settings.kv_cache_tokens
    if settings.kv_cache_tokens:
        logger.warning("--kv-cache-tokens is of no use to recurrent layers. See --recurrent-states.")
    return capacity.num_states and capacity.num_states * capacity.block_size


def _drafts_per_row(model: Model, settings: WorkerSettings) -> int:
    if settings.speculative is None:
        return 0
    if not HEADS[model.head_kind].yields_tokens:
        raise StartupError(
            f"--speculative needs a model that generates tokens, not a {model.head_kind!r} head."
        )
    if (count := settings.num_speculative_tokens) is None:
        return _DEFAULT_DRAFTS_PER_ROW[settings.speculative]
    if not 1 <= count <= MAX_SPECULATIVE_TOKENS:
        raise StartupError(f"--num-speculative-tokens must be from 1 to {MAX_SPECULATIVE_TOKENS}.")
    return count


def _reserve_step(
    model: Model, platform: Platform, capacity: Capacity, cache: CacheEntry | None, *, has_drafter: bool
) -> int:
    """The worker's own drafter runs its smaller steps at the same time, so it gets as much again."""
    if not platform.reserves_step_memory:
        return 0
    total = measure_step(model, platform, capacity, cache) * (1 + has_drafter)
    subject = f"A step of {capacity.token_buckets[-1]:,} tokens needs"
    _check_free(platform, total, subject, "--max-num-batched-tokens, or raise --gpu-memory-utilization")
    return total


def _reserve_features(capacity: Capacity, platform: Platform) -> int:
    if (sizes := capacity.features) is None:
        return 0
    scratch_bytes = sizes.scratch_bytes if platform.reserves_sampler_memory else 0
    total = platform.meshes.footprint([sizes.array_bytes + scratch_bytes])
    flags = "--encoder-cache-tokens, or the largest image with --mm-processor-kwargs"
    _check_free(platform, total, "Encoding images and keeping their features needs", flags)
    return total


def _check_staging(capacity: Capacity, settings: WorkerSettings) -> None:
    if (settings.role != "both" or settings.has_kv_tiers) and not capacity.staging_blocks:
        cause = (
            "--kv-staging-tokens is 0"
            if settings.kv_staging_tokens == 0
            else "the KV cache leaves none. Lower --kv-cache-tokens, or give --kv-staging-tokens"
        )
        subject = "A worker with KV tiers" if settings.has_kv_tiers else f"A {settings.role} worker"
        raise StartupError(f"{subject} needs room for KV transfers, but {cause}.")


def _check_free(platform: Platform, num_bytes: int, subject: str, flags: str) -> None:
    if num_bytes and num_bytes > (free_bytes := platform.least_free_memory().free_bytes):
        raise StartupError(
            f"{subject} {mebibytes(num_bytes)} of memory, but only {mebibytes(free_bytes)} is free. "
            f"Lower {flags}."
        )


def _blocks_in(
    memory_bytes: int,
    cache_bytes: Callable[[int], int],
    capacity: Capacity,
    bank_bytes: int,
    sampling_bytes: int,
) -> int:
    if memory_bytes < cache_bytes(1):
        slots = (
            f" The slots for adapters take {mebibytes(bank_bytes)}: see --max-loras." if bank_bytes else ""
        )
        sampler = (
            f" Sampling takes {mebibytes(sampling_bytes)}: see --max-num-seqs." if sampling_bytes else ""
        )
        states = " That is with recurrent states: see --recurrent-states." * len(capacity.whole_state_groups)
        raise StartupError(
            f"Too little memory is left for the KV cache: {mebibytes(memory_bytes)}, and one block takes "
            f"{mebibytes(cache_bytes(1))}. Raise --gpu-memory-utilization, or serve a smaller model."
            f"{states}{slots}{sampler}"
        )
    return most_within(memory_bytes, cache_bytes)
