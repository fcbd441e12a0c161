"""Builds the forward pass's input for a step. Each array is new, since the device may read it much later."""

from collections import abc
from typing import NamedTuple

import numpy as np

from tercet_runtime.execution.packing import Int32Array, Packing, StepInputs
from tercet_worker.capacity import Capacity
from tercet_worker.recurrent_states import RecurrentStates
from tercet_worker.sequences import Row, Sequence


class InputBatch(NamedTuple):
    token_bucket: int
    packed: Int32Array  # Each data-parallel rank's input in turn.
    offsets: dict[Sequence, int]  # Where each row's tokens begin among those of its rank.
    feature_sources: Int32Array | None = None  # See `FeatureInputs`.

    def first_token(self, row: Row) -> int:
        """The index of a row's first token among the hidden states of all ranks."""
        return row.sequence.dp_rank * self.token_bucket + self.offsets[row.sequence]


def forward_packing(capacity: Capacity, tokens: int) -> Packing:
    """The packing of one rank's input. A token id of ~s stands for the last token sampled in seq slot s.

    Its extras are each token's LoRA slot plus one, so that 0 is the base model, and whether the head reads
    its hidden state. Each is empty where it is not needed.
    """
    skips_rows = capacity.skips_unwanted_rows and tokens > capacity.row_bucket(tokens)
    extras = (tokens if capacity.lora else 0,), (tokens if skips_rows else 0,)
    return Packing(
        capacity,
        tokens,
        *extras,
        num_groups=len(capacity.groups),
        rotary_axes=capacity.rotary_axes,
        max_window=1 + capacity.max_drafts_per_row if capacity.whole_state_groups else 0,
    )


class InputBatchBuilder:
    def __init__(self, capacity: Capacity, trackers: abc.Sequence[RecurrentStates] = ()) -> None:
        self._trackers = trackers
        self._capacity = capacity
        self._packings = {bucket: forward_packing(capacity, bucket) for bucket in capacity.token_buckets}

    def build(self, rows: list[Row]) -> InputBatch:
        """The busiest rank decides the bucket. A rank with no rows runs padding."""
        by_rank: list[list[Row]] = [[] for _ in range(self._capacity.num_dp_ranks)]
        for row in rows:
            by_rank[row.sequence.dp_rank].append(row)
        bucket = self._capacity.token_bucket(max(sum(row.num_tokens for row in own) for own in by_rank))
        packing = self._packings[bucket]
        packed = np.zeros((len(by_rank), packing.size), np.int32)
        offsets: dict[Sequence, int] = {}
        for own_rows, own in zip(by_rank, packed, strict=True):
            own_rows.sort(key=_kernel_order)
            offsets |= _fill(inputs := packing.split(own), own_rows)
            for tracker in self._trackers:
                tracker.fill(inputs, own_rows)
        return InputBatch(bucket, packed.reshape(-1), offsets)


def _kernel_order(row: Row) -> int:
    """Attention kernels want rows of a single token first, and recurrent ones those with drafts next."""
    if row.drafts:
        return 1
    return 0 if row.end - row.start == 1 else 2


def _fill(inputs: StepInputs, rows: list[Row]) -> dict[Sequence, int]:
    token_ids, (lora_slots, is_wanted) = inputs.token_ids, inputs.extras
    offsets, with_spans = {}, []
    offset = num_decodes = 0
    for index, row in enumerate(rows):
        sequence, start, count = row.sequence, row.start, row.num_tokens
        if start < len(sequence.token_ids):
            token_ids[offset : offset + count] = sequence.token_ids[start : row.end]
        else:
            token_ids[offset] = ~sequence.seq_slot if row.sampled_token is None else row.sampled_token
        if row.drafts:
            token_ids[offset + 1 : offset + count] = row.drafts
        if sequence.lora_slot is not None:
            lora_slots[offset : offset + count] = sequence.lora_slot + 1
        if sequence.rotary_positions:
            with_spans.append((sequence.rotary_positions, start, slice(offset, offset + count)))
        inputs.set_row(index, offset, start, count, row.block_tables)
        offsets[sequence] = offset
        num_decodes += count == 1
        offset += count
    inputs.end_rows(len(rows), num_decodes, offset)
    for rotary_positions, start, tokens in with_spans:
        rotary_positions.apply(inputs.rotary_positions[..., tokens], start)
    if len(is_wanted):
        _mark_wanted(is_wanted, rows, offsets)
    return offsets


def _mark_wanted(is_wanted: Int32Array, rows: list[Row], offsets: dict[Sequence, int]) -> None:
    for row in rows:
        first = offsets[row.sequence]
        end = first + row.num_tokens
        if row.is_wholly_read:
            is_wanted[first : min(end, first + row.sequence.read_until - row.start)] = True
        if row.has_output:
            is_wanted[end - 1 - len(row.drafts) : end] = True
