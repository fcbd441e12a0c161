"""The draft head's KV cache on the device, and the calls that use it."""

from collections.abc import Iterator, Sequence

import jax
import numpy as np

from tercet_drafter.draft_head import programs
from tercet_drafter.draft_head.capacity import Capacity
from tercet_drafter.draft_head.packing import Row, pack, step_packing
from tercet_drafter.draft_head.step import NO_DRAFT
from tercet_platform import Platform
from tercet_runtime.compilation_cache.entry import CacheEntry
from tercet_runtime.execution.programs import ProgramKey, Programs
from tercet_runtime.model import DraftHead, KVCache


class Device:
    def __init__(
        self, head: DraftHead, platform: Platform, capacity: Capacity, cache: CacheEntry | None
    ) -> None:
        self._capacity = capacity
        self._weights = programs.flat_weights(head)
        self._packings = {bucket: step_packing(capacity, bucket) for bucket in capacity.token_buckets}
        lowered = programs.lower_programs(head, platform, capacity)
        self._programs = Programs(platform, cache and cache.under(capacity), lowered)
        self._cache: KVCache = []
        self.allocate_cache()

    def allocate_cache(self) -> None:
        for layer in self._cache:  # There may be no room for a new cache beside the old.
            if not layer.is_deleted():
                layer.delete()
        self._cache = jax.block_until_ready(self._programs.compiled[ProgramKey("allocate")]())

    def copy_block(self, source: int, destination: int) -> None:
        block_ids = np.array([source, destination], np.int32)
        self._cache = self._programs.run(ProgramKey("copy"), self._cache, block_ids)

    def run(self, rows: Sequence[Row]) -> list[list[int]]:
        """Return each row's drafts, running as many steps as the rows need."""
        drafts: list[list[int]] = [[] for _ in rows]
        for step in _cut_into_steps(rows, self._capacity.token_buckets[-1], self._capacity.max_num_seqs):
            for index, proposed in zip(step, self._run_step(list(step.values())), strict=True):
                drafts[index] = proposed
        return drafts

    def _run_step(self, rows: list[Row]) -> list[list[int]]:
        bucket = self._capacity.token_bucket(sum(len(row.token_ids) for row in rows))
        key, packed = ProgramKey("draft_step", bucket), pack(self._packings[bucket], rows)
        drafts, self._cache = self._programs.run(key, self._weights, self._cache, packed)
        padded = np.asarray(drafts)[: len(rows)].tolist()
        return [[token_id for token_id in row if token_id != NO_DRAFT] for row in padded]


def _cut_into_steps(rows: Sequence[Row], max_tokens: int, max_rows: int) -> Iterator[dict[int, Row]]:
    """Yield each step's chunks of rows, by the rows' indices. Only a row's last chunk drafts."""
    step: dict[int, Row] = {}
    room = max_tokens
    for index, row in enumerate(rows):
        while len(row.token_ids) > room:
            step[index] = row._replace(token_ids=row.token_ids[:room], states=row.states[:room], num_drafts=0)
            yield step
            row = row._replace(
                token_ids=row.token_ids[room:], states=row.states[room:], start=row.start + room
            )
            step, room = {}, max_tokens
        step[index] = row
        room -= len(row.token_ids)
        if room == 0 or len(step) == max_rows:
            yield step
            step, room = {}, max_tokens
    if step:
        yield step
