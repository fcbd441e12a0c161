"""Before a step's forward pass, queues what fills the feature array, and says which row each token takes."""

import struct
from collections import defaultdict
from itertools import zip_longest
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from tercet.v1 import worker_pb2
from tercet_common.inputs.span_data import PROMPT_EMBEDS, EmbedsData
from tercet_common.kv_cache.block_counts import cdiv
from tercet_common.protocol import FEATURE_BLOCK_SIZE
from tercet_runtime.execution.packing import Int32Array
from tercet_runtime.execution.programs import ProgramKey
from tercet_runtime.model import Model
from tercet_worker.errors import ProtocolError
from tercet_worker.input_batch import InputBatch
from tercet_worker.inputs.image_loader import ImageLoader, LoadedView
from tercet_worker.sequences import Row, Step

if TYPE_CHECKING:
    from tercet_worker.device import Device


class _Embeds(NamedTuple):
    positions: range
    data: EmbedsData


class _Encoding(NamedTuple):
    view: LoadedView
    rows: Int32Array  # Of the feature array.


type _Encodings = dict[int, list[list[_Encoding]]]  # By bucket, and then by data-parallel rank.


class FeatureFeeder:
    """It serves one step stream. `programs/features.py` explains the array that it adds to a batch."""

    def __init__(self, model: Model, device: "Device", images: ImageLoader) -> None:
        assert device.capacity.features
        self._sizes = device.capacity.features
        self._num_ranks = device.capacity.num_dp_ranks
        self._tower, self._hidden_size = model.tower, model.hidden_size
        self._device, self._images = device, images
        self._embeds: dict[int, list[_Embeds]] = {}  # By sequence id.

    async def feed(self, step: Step, batch: InputBatch) -> InputBatch:
        self._track_embeds(step.plan)
        sources = np.zeros((self._num_ranks, 2, batch.token_bucket), np.int32)
        encodings = self._place_views(step, batch, sources) if step.plan.views else {}
        for bucket, by_rank in encodings.items():
            for together in zip_longest(*by_rank):
                await self._device.wait_for_copy_queue(1)
                self._encode(bucket, together)
        if self._embeds and (values := self._place_embeds(step, batch, sources)) is not None:
            self._device.fill_features(ProgramKey("embed", batch.token_bucket, stage=0), values)
        return batch._replace(feature_sources=sources.reshape(-1, batch.token_bucket))

    def _place_views(self, step: Step, batch: InputBatch, sources: Int32Array) -> _Encodings:
        assert self._tower
        rows = {row.sequence.id: row for row in step.rows}
        encodings: _Encodings = defaultdict(lambda: [[] for _ in range(self._num_ranks)])
        for view in step.plan.views:
            if (row := rows.get(view.sequence_id)) is None:
                raise ProtocolError(f"sequence {view.sequence_id} has a view, and no row")
            token_ids = row.sequence.token_ids[view.start : view.end]
            positions = view.start + np.flatnonzero(token_ids == self._tower.feature_token_id)
            array_rows, rank = self._array_rows(view, len(positions)), row.sequence.dp_rank
            is_computed = (row.start <= positions) & (positions < row.end)
            tokens = positions[is_computed] + batch.offsets[row.sequence] - row.start
            sources[rank, 0, tokens] = array_rows[is_computed] + 1
            if self._tower.is_bidirectional:
                if view.start < row.start or row.end < view.end:
                    raise ProtocolError(f"sequence {view.sequence_id}: a row may not split a view")
                sources[rank, 1, tokens] = view.end
            if view.HasField("image_id"):
                if (loaded := self._images.next_claimed()).num_features != len(positions):
                    raise ProtocolError(f"view {view.index} of image {view.image_id} does not fit its tokens")
                encodings[loaded.bucket][rank].append(_Encoding(loaded, array_rows))
        return encodings

    def _array_rows(self, view: worker_pb2.View, num_features: int) -> Int32Array:
        blocks, num_blocks = view.block_ids[:], self._sizes.num_cache_blocks
        if len(blocks) != cdiv(num_features, FEATURE_BLOCK_SIZE) or max(blocks, default=0) >= num_blocks:
            raise ProtocolError(
                f"a view's blocks must hold its {num_features} features, and be below {num_blocks}"
            )
        rows = np.array(blocks, np.int32)[:, None] * FEATURE_BLOCK_SIZE + np.arange(FEATURE_BLOCK_SIZE)
        return rows.ravel()[:num_features].astype(np.int32)

    def _encode(self, bucket: int, by_rank: tuple[_Encoding | None, ...]) -> None:
        """Each rank encodes one view, or padding. So a view's bucket, and its bits, are its own."""
        assert self._tower
        rows, inputs = np.full((self._num_ranks, bucket), self._sizes.num_rows, np.int32), []
        for own_rows, encoding in zip(rows, by_rank, strict=True):
            if encoding:
                own_rows[: len(encoding.rows)] = encoding.rows
            inputs.append(
                encoding.view.arrays
                if encoding
                else self._tower.views.padded(None, bucket, self._device.dtype)
            )
        joined = inputs[0]
        if self._num_ranks > 1:
            joined = {name: np.concatenate([each[name] for each in inputs]) for name in joined}
        self._device.fill_features(ProgramKey("encode", bucket, stage=0), (joined, rows.ravel()))

    def _track_embeds(self, plan: worker_pb2.Plan) -> None:
        for sequence_id in plan.removed_sequence_ids:
            self._embeds.pop(sequence_id, None)
        for new in plan.added:
            if spans := [self._read_embeds(span) for span in new.spans if span.kind == PROMPT_EMBEDS]:
                self._embeds[new.sequence_id] = spans

    def _read_embeds(self, span: worker_pb2.InputSpan) -> _Embeds:
        try:
            data = EmbedsData.decode(span.data)
            shape = data.rows(0, 0).shape[1], data.num_rows
        except (struct.error, IndexError, ValueError, ZeroDivisionError) as error:
            raise ProtocolError(f"a span of prompt embeddings is invalid: {error}") from None
        if shape != (self._hidden_size, span.length):
            raise ProtocolError(f"prompt embeddings must have {span.length} rows of {self._hidden_size}")
        return _Embeds(range(span.start, span.start + span.length), data)

    def _place_embeds(self, step: Step, batch: InputBatch, sources: Int32Array) -> np.ndarray | None:
        """Return the embeddings that the step computes, if any, each at its token's index."""
        values = None
        for row in step.rows:
            for positions, data in self._embeds.get(row.sequence.id, ()):
                start, end = max(row.start, positions.start), min(row.end, positions.stop)
                if start >= end:
                    continue
                if values is None:
                    values = np.zeros((*sources[:, 0].shape, self._hidden_size), self._device.dtype)
                rank, tokens = row.sequence.dp_rank, _tokens(row, batch, start, end)
                values[rank, tokens] = data.rows(start - positions.start, end - positions.start)
                sources[rank, 0, tokens] = self._sizes.first_embeds_row + tokens + 1
        return None if values is None else values.reshape(-1, self._hidden_size)


def _tokens(row: Row, batch: InputBatch, start: int, end: int) -> Int32Array:
    """The indices, among the tokens of a row's rank, of its positions from `start` up to `end`."""
    return np.arange(start, end, dtype=np.int32) + batch.offsets[row.sequence] - row.start
