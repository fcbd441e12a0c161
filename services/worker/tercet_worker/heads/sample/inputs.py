"""Builds the samplers' inputs for a step. Each array is new, since the device may read it much later."""

import itertools
from collections import Counter, abc
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tercet.v1 import worker_pb2
from tercet_common.protocol import MAX_LOGPROB_TOKEN_IDS
from tercet_kernels.sampling import NO_TOKEN, RowOptions
from tercet_runtime.execution.packing import Int32Array
from tercet_worker.capacity import Capacity
from tercet_worker.errors import ProtocolError
from tercet_worker.heads.sample.params import SampledSequence, row_options, sampled
from tercet_worker.input_batch import InputBatch
from tercet_worker.sequences import Row

NO_ROW = -1  # Marks a row of padding, in place of a seq slot, a token's index or a number of alternatives.

# Padding enables no logits processor, since an accelerator runs each one that any row enables.
_PADDING_OPTIONS = row_options(worker_pb2.SamplingParams(top_p=1, repetition_penalty=1), NO_ROW, 0)
_POSITION_COLUMN = RowOptions._fields.index("position")
_DRAFT_COLUMN = RowOptions._fields.index("draft")
_ALL_ALLOWED = 0xFFFFFFFF
_NEVER_SAMPLED = 2**31 - 1


class Sample(NamedTuple):
    """One row of a step's logits."""

    sequence: SampledSequence
    position: int  # Where the sampled token will stand.
    draft: int  # The draft just before it, or NO_TOKEN.
    token_index: int  # The index of the token just before it, among its rank's tokens in the step.


class Samples(NamedTuple):
    """A step's samples, in the order of its rows."""

    each: list[Sample]
    places: list[int]  # For each sample, its row in the sampler's arrays.
    bucket: int  # The number of those rows for each rank.
    num_places: int


def samples_of(rows: list[Row], batch: InputBatch) -> list[Sample]:
    """List the samples of each row that has an output: after its last known token, then after each draft."""
    samples = []
    for row in rows:
        if row.has_output:
            sequence = sampled(row.sequence)
            last = batch.offsets[sequence] + row.end - row.start - 1
            for depth, draft in enumerate((NO_TOKEN, *row.drafts)):
                samples.append(Sample(sequence, row.end + depth, draft, last + depth))
    return samples


def most_on_a_rank(samples: list[Sample], capacity: Capacity) -> int:
    if capacity.num_dp_ranks == 1:
        return len(samples)
    return max(Counter(sample.sequence.dp_rank for sample in samples).values(), default=0)


def place_samples(samples: list[Sample], bucket: int, capacity: Capacity) -> Samples:
    """Give each sample one of its rank's `bucket` rows."""
    counters = [itertools.count(dp_rank * bucket) for dp_rank in range(capacity.num_dp_ranks)]
    places = [next(counters[sample.sequence.dp_rank]) for sample in samples]
    return Samples(samples, places, bucket, len(counters) * bucket)


def pad_rows(values: abc.Sequence[int], places: abc.Sequence[int], num_rows: int) -> Int32Array:
    padded = np.full(num_rows, NO_ROW, np.int32)
    padded[places] = values
    return padded


def greedy_input(samples: Samples) -> Int32Array:
    """The greedy sampler's only input besides logits and masks: each row's seq slot and draft."""
    packed = np.full((samples.num_places, 2), (NO_ROW, NO_TOKEN), np.int32)
    packed[samples.places] = [(sample.sequence.seq_slot, sample.draft) for sample in samples.each]
    return packed


def options_input(samples: Samples) -> Int32Array:
    packed = np.tile(_PADDING_OPTIONS, (samples.num_places, 1))
    packed[samples.places] = [sample.sequence.options for sample in samples.each]
    packed[samples.places, _POSITION_COLUMN] = [sample.position for sample in samples.each]
    packed[samples.places, _DRAFT_COLUMN] = [sample.draft for sample in samples.each]
    return packed


def listed_ids_input(num_rows: int, by_row: abc.Iterable[tuple[int, abc.Sequence[int]]] = ()) -> Int32Array:
    """Each row's `logprob_token_ids`."""
    listed = np.full((num_rows, MAX_LOGPROB_TOKEN_IDS), NO_TOKEN, np.int32)
    for row, token_ids in by_row:
        if token_ids:
            listed[row, : len(token_ids)] = token_ids
    return listed


def score_inputs(samples: Samples) -> tuple[Int32Array, Int32Array]:
    """How many of the likeliest tokens each row wants, and the tokens that it lists in their place."""
    sequences = [sample.sequence for sample in samples.each]
    listed = [sequence.logprob_token_ids for sequence in sequences]
    counts = [
        NO_ROW if sequence.logprobs is None else 0 if own else sequence.logprobs
        for sequence, own in zip(sequences, listed, strict=True)
    ]
    places, num_rows = samples.places, samples.num_places
    return pad_rows(counts, places, num_rows), listed_ids_input(num_rows, zip(places, listed, strict=True))


def free_bitmasks(capacity: Capacity, rows: int) -> NDArray[np.uint32]:
    return np.full((capacity.num_dp_ranks * rows, capacity.mask_words), _ALL_ALLOWED, np.uint32)


def bitmasks_input(
    masks: worker_pb2.Masks, rows: list[Row], samples: Samples, words: int
) -> tuple[NDArray[np.uint32], Samples]:
    """Return a mask for each sample, and the samples with any past its row's last mask made unkeepable."""
    given = {key: iter(own) for key, own in _masks_by_sequence(masks, rows, words).items()}
    packed, limited = np.zeros((samples.num_places, words), np.uint32), list(samples.each)
    for index, (sample, place) in enumerate(zip(samples.each, samples.places, strict=True)):
        if sample.sequence.id not in given:
            packed[place] = _ALL_ALLOWED
        elif (mask := next(given[sample.sequence.id], None)) is not None:
            packed[place] = mask
        else:
            packed[place] = _ALL_ALLOWED
            limited[index] = sample._replace(draft=_NEVER_SAMPLED)
    return packed, samples._replace(each=limited)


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
