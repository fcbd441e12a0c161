"""An image's span: its rotary positions."""

import struct

import numpy as np

from tercet.v1 import worker_pb2
from tercet_common.inputs.image_files import ImageError
from tercet_common.inputs.span_data import ImageData
from tercet_runtime.execution.packing import Int32Array
from tercet_worker.errors import ProtocolError
from tercet_worker.inputs import InputKind


class Images(InputKind):
    def rotary_positions(self, span: worker_pb2.InputSpan) -> Int32Array:
        """With M-RoPE, a feature's position has a time, which is 0, and its row and its column."""
        if not self.model.rotary_axes:
            return super().rotary_positions(span)
        assert self.model.tower
        assert self.model.tower.processor
        try:
            layout = self.model.tower.processor.layout(*ImageData.decode(span.data)[:2])
        except (ImageError, struct.error, UnicodeError, ArithmeticError) as error:
            raise ProtocolError(f"an image's span is invalid: {error}") from None
        if layout.num_features != span.length:
            raise ProtocolError(f"an image has {layout.num_features} features, and a span of {span.length}")
        return np.indices((1, layout.rows, layout.columns), np.int32).reshape(3, -1)
