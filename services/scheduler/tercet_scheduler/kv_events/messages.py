"""vLLM's KV events as they are on the wire. A batch is a MessagePack array, and an event is a tagged map."""

from msgspec import Struct

type ExtraKeys = tuple[str | tuple[str, int], ...]


class BlockStored(Struct, tag=True, omit_defaults=True, gc=False):
    """Consecutive blocks of one prefix."""

    block_hashes: list[int]
    parent_block_hash: int | None
    token_ids: list[int]
    block_size: int
    lora_id: int | None  # Deprecated by vLLM, but its decoder requires the key.
    medium: str
    lora_name: str | None
    extra_keys: list[ExtraKeys | None]
    group_idx: int
    kv_cache_spec_kind: str
    kv_cache_spec_sliding_window: int | None = None


class BlockRemoved(Struct, tag=True, gc=False):
    block_hashes: list[int]
    medium: str
    group_idx: int


class AllBlocksCleared(Struct, tag=True, gc=False):
    pass


type Event = BlockStored | BlockRemoved | AllBlocksCleared


class EventBatch(Struct, array_like=True, gc=False):
    ts: float
    events: list[Event]
    data_parallel_rank: int = 0  # A cell is one engine, whatever its workers and ranks.
