"""Drafting with a draft head or a draft model. All sessions share its weights and its KV cache."""

from collections.abc import Sequence

from tercet.v1 import drafter_pb2
from tercet_common.settings import DrafterSettings
from tercet_drafter.draft_head.capacity import choose_capacity, pool_bytes, weight_bytes
from tercet_drafter.draft_head.device import Device
from tercet_drafter.draft_head.kv_cache import DraftCache
from tercet_drafter.draft_head.packing import Row, pack_sampling
from tercet_drafter.draft_head.sequence import DraftSequence
from tercet_drafter.method import TargetMismatchError
from tercet_platform import Platform
from tercet_runtime import compilation_counter
from tercet_runtime.compilation_cache.entry import CacheEntry
from tercet_runtime.execution.drafter_host import DrafterHost
from tercet_runtime.model import DraftHead
from tercet_runtime.target_shape import TargetShape


class ModelMethod:
    def __init__(
        self,
        title: str,
        head: DraftHead,
        kv_cache: type[DraftCache],
        platform: Platform,
        settings: DrafterSettings,
        compilation_cache: CacheEntry,
        host: DrafterHost | None,
    ) -> None:
        self._capacity = capacity = choose_capacity(head, platform, settings, kv_cache.pool_share, host)
        self._name = settings.speculative
        self._target = head.target
        self._needs_hidden_states = capacity.state_size > 0
        self._device = Device(head, platform, capacity, compilation_cache)
        self._kv_cache = kv_cache(capacity, self._device)
        pool = pool_bytes(head, platform, capacity.num_blocks, capacity.block_size)
        self.memory_bytes = weight_bytes(head, platform) + pool
        self.description = (
            f"{title} on {' '.join([platform.description, *platform.meshes.parallelism.flags])}, "
            f"with a vocabulary of {head.draft_vocab_size:,}, a context of {head.max_model_len:,} "
            f"and a cache of {capacity.num_blocks * capacity.block_size:,} tokens"
        )

    def info(self) -> drafter_pb2.DrafterInfo:
        return drafter_pb2.DrafterInfo(
            method=self._name,
            needs_hidden_states=self._needs_hidden_states,
            compilations=compilation_counter.count(),
        )

    def open(self, target: drafter_pb2.Target) -> "ModelSession":
        shape = TargetShape(
            vocab_size=target.vocab_size,
            hidden_size=target.hidden_size,
            hidden_layer_ids=tuple(target.hidden_layer_ids),
        )
        if self._needs_hidden_states and (difference := self._target.difference_from(shape)):
            raise TargetMismatchError(difference)
        return ModelSession(self._device, self._kv_cache)

    def restart(self) -> None:
        """Empty the KV cache, which a failed step may have lost or half written. Close all sessions first."""
        self._device.allocate_cache()
        self._kv_cache = type(self._kv_cache)(self._capacity, self._device)


class ModelSession:
    def __init__(self, device: Device, kv_cache: DraftCache) -> None:
        self._device = device
        self._kv_cache = kv_cache
        self._sequences: dict[int, DraftSequence] = {}

    def propose(self, batch: drafter_pb2.DraftBatch) -> list[Sequence[int]]:
        for sequence_id in batch.removed_sequence_ids:
            self._kv_cache.release(self._sequences.pop(sequence_id))
        rows = {update.sequence_id: row for update in batch.updates if (row := self._apply(update))}
        drafts = dict(zip(rows, self._device.run(list(rows.values())), strict=True))
        for sequence_id, row in rows.items():
            self._kv_cache.publish(self._sequences[sequence_id], row)
        for update in batch.updates:
            if update.leaves:
                self._kv_cache.hand_over(self._sequences[update.sequence_id])
        return [drafts.get(update.sequence_id, ()) for update in batch.updates]

    def close(self) -> None:
        while self._sequences:
            self._kv_cache.release(self._sequences.popitem()[1])

    def _apply(self, update: drafter_pb2.DraftUpdate) -> Row | None:
        if (sequence := self._sequences.get(update.sequence_id)) is None:
            sequence = DraftSequence(update.options.cache_scope, pack_sampling(update.options))
            self._sequences[update.sequence_id] = sequence
        sequence.token_ids.extend(update.token_ids)
        return self._kv_cache.extend(sequence, update)
