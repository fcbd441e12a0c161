"""Builds the host arrays for one step's programs. Each is new, since the device may read it much later."""

import numpy as np
from numpy.typing import NDArray

from tercet.v1 import worker_pb2
from tercet_kernels.sampling import RowOptions
from tercet_worker.errors import ProtocolError
from tercet_worker.packing import NO_ROW, ForwardPacking, Int32Array
from tercet_worker.sampling_setup import row_options
from tercet_worker.sequences import Row

# Padding asks for no stage, since an accelerator runs each one that any row asks for.
_PADDING_OPTIONS = row_options(worker_pb2.SamplingParams(top_p=1, repetition_penalty=1), NO_ROW, 0)
_POSITION_COLUMN = RowOptions._fields.index("position")
_ALL_ALLOWED = 0xFFFFFFFF


def forward_input(rows: list[Row], packing: ForwardPacking) -> tuple[Int32Array, list[int]]:
    """The packed input, and for each of `rows` the index of its first token in the step."""
    packed = np.zeros(packing.size, np.int32)
    token_ids, positions, query_starts, kv_lens, counts, block_tables = packing.split(packed)
    offsets = [0] * len(rows)
    offset = num_decodes = 0
    # Attention kernels want rows of a single token first.
    order = sorted(range(len(rows)), key=lambda index: rows[index].end - rows[index].start > 1)
    for place, index in enumerate(order):
        sequence, start, end, block_ids, _ = rows[index]
        if end - start == 1:
            is_on_host = start < len(sequence.token_ids)
            token_ids[offset] = sequence.token_ids[start] if is_on_host else ~sequence.slot
            positions[offset] = start
            num_decodes += 1
        else:
            token_ids[offset : offset + end - start] = sequence.token_ids[start:end]
            positions[offset : offset + end - start] = np.arange(start, end)
        offsets[index] = query_starts[place] = offset
        kv_lens[place] = end
        block_tables[place, : len(block_ids)] = block_ids
        offset += end - start
    query_starts[len(rows) :] = offset
    counts[:] = len(rows), num_decodes, offset
    return packed, offsets


def options_input(rows: list[Row], row_bucket: int) -> Int32Array:
    packed = np.empty((row_bucket, len(RowOptions._fields)), np.int32)
    packed[: len(rows)] = [row.sequence.options for row in rows]
    packed[: len(rows), _POSITION_COLUMN] = [row.end for row in rows]
    packed[len(rows) :] = _PADDING_OPTIONS
    return packed


def bitmasks_input(
    masks: worker_pb2.Masks, rows: list[Row], row_bucket: int, words: int
) -> NDArray[np.uint32]:
    """A mask for each of the step's `rows` that samples."""
    bitmasks = masks.bitmasks
    if len(bitmasks) != 4 * words * len(masks.sequence_ids):
        raise ProtocolError(f"bitmasks must hold {4 * words} bytes for each sequence")
    given = dict(zip(masks.sequence_ids, np.frombuffer(bitmasks, "<u4").reshape(-1, words), strict=True))
    if len(given) != len(masks.sequence_ids) or given.keys() - (row.sequence.id for row in rows):
        raise ProtocolError(f"each mask must be for a different row of step {masks.step_id}")
    packed = np.zeros((row_bucket, words), np.uint32)
    for index, row in enumerate(row for row in rows if row.samples):
        packed[index] = given.get(row.sequence.id, _ALL_ALLOWED)
    return packed
