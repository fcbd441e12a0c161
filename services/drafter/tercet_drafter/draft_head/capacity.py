"""How much the drafter can hold and run at once. These sizes fix the shape of every program."""

from dataclasses import dataclass

from tercet_common.errors import StartupError
from tercet_common.kv_cache.block_counts import cdiv
from tercet_common.settings import DrafterSettings
from tercet_platform import Platform
from tercet_platform.meshes import device_bytes
from tercet_runtime.compilation_cache.programs import round_num_blocks
from tercet_runtime.execution.capacity import StepCapacity, check_requested_pool
from tercet_runtime.execution.drafter_host import DrafterHost
from tercet_runtime.kv_cache import choose_block_size, kv_cache_shapes
from tercet_runtime.model import DraftHead

# Only a prompt fills a step, and it may as well take several. Fewer buckets start sooner.
_SHARE_OF_A_WORKERS_STEP = 1 / 4


@dataclass(frozen=True, kw_only=True)
class Capacity(StepCapacity):
    """`max_num_seqs` bounds the rows of one step. A larger batch takes several."""

    state_size: int  # The width of the target's hidden states for one position.


def choose_capacity(
    head: DraftHead,
    platform: Platform,
    settings: DrafterSettings,
    pool_share: float,
    host: DrafterHost | None,
) -> Capacity:
    """Fill in what the settings leave open. Call it once the weights are on the device.

    `pool_share` is the default pool's memory, as a share of a worker's. A `host` sizes the pool itself.
    """
    if any(layer.state.is_whole_state for layer in head.attention_layers):
        raise StartupError(
            "The draft model has recurrent layers, and a drafter cannot undo a rejected draft in those. "
            "Use one that has only attention, or --speculative mtp, eagle3 or ngram."
        )
    max_num_seqs = settings.max_num_seqs or platform.default_max_num_seqs
    block_size = choose_block_size(platform, head.attention_layers, head.max_model_len, max_num_seqs)
    block_bytes = pool_bytes(head, platform, 1, block_size)
    if host:
        num_tokens = host.pool_tokens(weight_bytes(head, platform), block_bytes / block_size)
        num_blocks = max(1, cdiv(num_tokens, block_size))
    elif settings.kv_cache_tokens is None:
        affordable = int(platform.kv_memory_bytes(None) * pool_share) // block_bytes
        num_blocks = max(
            1, min(round_num_blocks(affordable), max_num_seqs * cdiv(head.max_model_len, block_size))
        )
    else:
        num_blocks = check_requested_pool(
            settings.kv_cache_tokens,
            block_size,
            lambda count: count * block_bytes,
            platform.least_free_memory().free_bytes,
        )
    return Capacity(
        state_size=head.target.state_size,
        max_model_len=head.max_model_len,
        max_num_seqs=max_num_seqs,
        token_buckets=platform.token_buckets(
            int(platform.default_max_num_batched_tokens * _SHARE_OF_A_WORKERS_STEP)
        ),
        block_size=block_size,
        num_blocks=num_blocks,
    )


def weight_bytes(head: DraftHead, platform: Platform) -> int:
    return platform.meshes.footprint([device_bytes([head.weights, head.target_token_ids])])


def pool_bytes(head: DraftHead, platform: Platform, num_blocks: int, block_size: int) -> int:
    shapes = kv_cache_shapes(platform, head.attention_layers, num_blocks, block_size)
    return platform.meshes.footprint([device_bytes(shapes)])
