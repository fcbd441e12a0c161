"""What an event says of a block, kept for as long as the block or any that follows it is cached."""

import hashlib
from collections.abc import Iterator

from msgspec import Struct

from tercet_scheduler.core.sequence import Sequence
from tercet_scheduler.kv_events.messages import ExtraKeys


class Block(Struct, gc=False):  # A cell may have millions, which the garbage collector need not visit.
    # Unlike the scheduler's hash, it covers only what events show. A router cannot tell API keys apart, so
    # their blocks of one prefix share this hash. Otherwise evicting either would hide both from the router.
    event_hash: int
    parent: bytes | None  # The scheduler's hash of the block before it.
    token_ids: bytes
    extra_keys: ExtraKeys | None
    lora_name: str | None
    cache_salt: str  # The engine's, which shows whether a request can still hit it. Never published.
    num_children: int = 0


class BlockTree:
    """The blocks by the scheduler's hash. A parent comes before its children, and outlives them."""

    def __init__(self, *, reveals_salts: bool) -> None:
        self.blocks: dict[bytes, Block] = {}
        self._reveals_salts = reveals_salts

    def add(self, sequence: Sequence, index: int, block_size: int) -> list[bytes]:
        """Describe a sequence's blocks up to the one at `index`. Return the hashes of those that are new."""
        first = index + 1
        while first and sequence.block_hash(first - 1, block_size) not in self.blocks:
            first -= 1
        added = []
        for each in range(first, index + 1):
            added.append(block_hash := sequence.block_hash(each, block_size))
            self.blocks[block_hash] = self._describe(sequence, each, block_size)
        return added

    def remove(self, block_hash: bytes) -> bytes | None:
        """Drop a block that has no child. Return its parent's hash if that now has none either."""
        block = self.blocks.pop(block_hash)
        if parent := self.parent_of(block):
            parent.num_children -= 1
        return block.parent if parent and not parent.num_children else None

    def parent_of(self, block: Block) -> Block | None:
        return self.blocks[block.parent] if block.parent else None

    def ancestors(self, block: Block) -> Iterator[Block]:
        """Yield the blocks before this one, from the nearest."""
        while block.parent:
            yield (block := self.blocks[block.parent])

    def _describe(self, sequence: Sequence, index: int, block_size: int) -> Block:
        start = index * block_size
        token_ids = sequence.token_ids[start : start + block_size].tobytes()
        extra_keys = self._extra_keys(sequence, start, start + block_size)
        parent_hash = sequence.block_hash(index - 1, block_size) if index else None
        if parent_hash:
            parent = self.blocks[parent_hash]
            parent.num_children += 1
            lora_name, context = parent.lora_name, parent.event_hash.to_bytes(8)
        else:
            lora_name = sequence.adapter.name if sequence.adapter else None
            context = hashlib.sha256((lora_name or "").encode()).digest()
        content = context + token_ids + (repr(extra_keys).encode() if extra_keys else b"")
        event_hash = int.from_bytes(hashlib.sha256(content).digest()[:8])
        return Block(event_hash, parent_hash, token_ids, extra_keys, lora_name, sequence.cache_salt)

    def _extra_keys(self, sequence: Sequence, start: int, end: int) -> ExtraKeys | None:
        """The spans that overlap the block, with their offsets from its start, and then any salt.

        vLLM puts an adapter's name first. llm-d takes that for an image's hash, and so would never match.
        """
        keys: list[str | tuple[str, int]] = [
            (content_hash.hex(), span.start - start)
            for span, content_hash, _ in sequence.spans
            if span.start < end and start < span.start + span.length
        ]
        if not start and (salt := sequence.client_salt):
            keys.append(salt if self._reveals_salts else hashlib.sha256(salt.encode()).hexdigest())
        return tuple(keys) or None
