"""What the worker needs to know of a kind of input. A prompt is token ids, except where it has a span."""

from collections.abc import Mapping

import numpy as np

from tercet.v1 import worker_pb2
from tercet_runtime.execution.packing import Int32Array, Shape
from tercet_runtime.model import Model
from tercet_worker.errors import ProtocolError


class InputKind:
    """As it stands, this suits token ids and prompt embeddings."""

    def __init__(self, model: Model) -> None:
        self.model = model

    def rotary_positions(self, span: worker_pb2.InputSpan) -> Int32Array:
        """[*rotary axes, length], counted from the span's start. Raises ProtocolError for invalid data."""
        return np.arange(span.length, dtype=np.int32)


class RotaryPositions:
    """Those of a sequence with spans. The tokens after a span count on from its greatest position."""

    def __init__(self, new: worker_pb2.NewSequence, kinds: Mapping[str, InputKind], axes: Shape) -> None:
        self._prompt = np.tile(np.arange(new.num_prompt_tokens, dtype=np.int32), (*axes, 1))
        self._shift = end = 0  # After the last span, a rotary position is the position plus `_shift`.
        for span in new.spans:
            if span.kind not in kinds:
                raise ProtocolError(f"the model takes no input of kind {span.kind[:100]!r}")
            if not end <= span.start < span.start + span.length <= new.num_prompt_tokens:
                raise ProtocolError(
                    "spans must be in the prompt, in order, and neither empty nor overlapping"
                )
            own, end = kinds[span.kind].rotary_positions(span), span.start + span.length
            shift = int(own.max()) + 1 - span.length
            self._prompt[..., span.start : end] = span.start + self._shift + own
            self._prompt[..., end:] += shift
            self._shift += shift

    def apply(self, positions: Int32Array, start: int) -> None:
        """Turn a row's positions, which begin at `start`, into its rotary positions in place."""
        known = self._prompt[..., start : start + positions.shape[-1]]
        positions[..., : known.shape[-1]] = known
        positions[..., known.shape[-1] :] += self._shift
