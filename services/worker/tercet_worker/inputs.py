"""Builds the host arrays for one step's programs. Each is new, since the device may read it much later."""

import itertools
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tercet.v1 import worker_pb2
from tercet_kernels.sampling import NO_TOKEN, RowOptions
from tercet_worker.errors import ProtocolError
from tercet_worker.packing import NO_ROW, ForwardPacking, Int32Array
from tercet_worker.sampling_setup import row_options
from tercet_worker.sequences import Row, Sequence

# Padding asks for no stage, since an accelerator runs each one that any row asks for.
_PADDING_OPTIONS = row_options(worker_pb2.SamplingParams(top_p=1, repetition_penalty=1), NO_ROW, 0)
_POSITION_COLUMN = RowOptions._fields.index("position")
_DRAFT_COLUMN = RowOptions._fields.index("draft")
_ALL_ALLOWED = 0xFFFFFFFF
_NEVER_SAMPLED = 2**31 - 1


class Sample(NamedTuple):
    """One row of a step's logits."""

    sequence: Sequence
    position: int  # Where the sampled token will stand.
    draft: int  # The draft just before it, or NO_TOKEN.
    token_index: int  # Of the token just before it, in the step.


def forward_input(rows: list[Row], packing: ForwardPacking) -> tuple[Int32Array, list[int]]:
    """The packed input, and for each of `rows` the index of its first token in the step."""
    packed = np.zeros(packing.size, np.int32)
    token_ids, positions, query_starts, kv_lens, counts, block_tables = packing.split(packed)
    offsets = [0] * len(rows)
    offset = num_decodes = 0
    # Attention kernels want rows of a single token first.
    order = sorted(range(len(rows)), key=lambda index: rows[index].num_tokens > 1)
    for place, index in enumerate(order):
        row = rows[index]
        sequence, start, count = row.sequence, row.start, row.num_tokens
        if start < len(sequence.token_ids):
            token_ids[offset : offset + count] = sequence.token_ids[start : row.end]
        else:
            token_ids[offset] = ~sequence.slot
        if row.drafts:
            token_ids[offset + 1 : offset + count] = row.drafts
        if count == 1:
            positions[offset] = start
            num_decodes += 1
        else:
            positions[offset : offset + count] = np.arange(start, start + count)
        offsets[index] = query_starts[place] = offset
        kv_lens[place] = start + count
        block_tables[place, : len(row.block_ids)] = row.block_ids
        offset += count
    query_starts[len(rows) :] = offset
    counts[:] = len(rows), num_decodes, offset
    return packed, offsets


def samples_of(rows: list[Row], offsets: list[int]) -> list[Sample]:
    """For each row that samples: after its last known token, and then after each draft."""
    return [
        Sample(row.sequence, row.end + depth, draft, offset + row.end - row.start - 1 + depth)
        for row, offset in zip(rows, offsets, strict=True)
        if row.samples
        for depth, draft in enumerate((NO_TOKEN, *row.drafts))
    ]


def places_input(samples: list[Sample], bucket: int) -> Int32Array:
    """All that the greedy sampler is told: each row's slot and draft."""
    packed = np.full((bucket, 2), (NO_ROW, NO_TOKEN), np.int32)
    packed[: len(samples)] = [(sample.sequence.slot, sample.draft) for sample in samples]
    return packed


def options_input(samples: list[Sample], bucket: int) -> Int32Array:
    packed = np.empty((bucket, len(RowOptions._fields)), np.int32)
    packed[: len(samples)] = [sample.sequence.options for sample in samples]
    packed[: len(samples), _POSITION_COLUMN] = [sample.position for sample in samples]
    packed[: len(samples), _DRAFT_COLUMN] = [sample.draft for sample in samples]
    packed[len(samples) :] = _PADDING_OPTIONS
    return packed


def bitmasks_input(
    masks: worker_pb2.Masks, rows: list[Row], samples: list[Sample], shape: tuple[int, int]
) -> tuple[NDArray[np.uint32], list[Sample]]:
    """A mask for each sample, and the samples again: one past its row's last mask cannot be kept."""
    given = {key: iter(own) for key, own in _masks_by_sequence(masks, rows, shape[1]).items()}
    packed, limited = np.zeros(shape, np.uint32), list(samples)
    for index, sample in enumerate(samples):
        if sample.sequence.id not in given:
            packed[index] = _ALL_ALLOWED
        elif (mask := next(given[sample.sequence.id], None)) is not None:
            packed[index] = mask
        else:
            packed[index] = _ALL_ALLOWED
            limited[index] = sample._replace(draft=_NEVER_SAMPLED)
    return packed, limited


def _masks_by_sequence(masks: worker_pb2.Masks, rows: list[Row], words: int) -> dict[int, NDArray[np.uint32]]:
    bitmasks = masks.bitmasks
    if len(bitmasks) != 4 * words * len(masks.sequence_ids):
        raise ProtocolError(f"bitmasks must hold {4 * words} bytes for each entry")
    entries = np.frombuffer(bitmasks, "<u4").reshape(-1, words)
    most = {row.sequence.id: 1 + len(row.drafts) for row in rows}
    given, taken = {}, 0
    for sequence_id, run in itertools.groupby(masks.sequence_ids):
        count = len(list(run))
        if count > most.pop(sequence_id, 0):
            raise ProtocolError(
                f"masks must come together for each row of step {masks.step_id}, one for each sample at most"
            )
        given[sequence_id] = entries[taken : taken + count]
        taken += count
    return given
