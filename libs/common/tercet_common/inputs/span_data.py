"""The encodings of an InputSpan's `data`, for the kinds "image" and "prompt_embeds"."""

import struct
from typing import NamedTuple, Self

import numpy as np
import numpy.typing as npt

IMAGE = "image"
PROMPT_EMBEDS = "prompt_embeds"

# NumPy has no bfloat16, so those are read as their bits.
EMBEDS_DTYPES: dict[str, np.dtype] = {
    "float32": np.dtype("<f4"),
    "float16": np.dtype("<f2"),
    "bfloat16": np.dtype("<u2"),
}
EMBEDS_TOKEN_ID = 0  # The placeholder at each position of prompt embeddings, as in vLLM.

_IMAGE_HEADER = struct.Struct("<III")  # Width, height, and the length of the options.
_EMBEDS_HEADER = struct.Struct("<II")  # An index into EMBEDS_DTYPES, and the width.


class ImageData(NamedTuple):
    """One image. Its span runs from the first token that receives a feature to the last.

    The span's tokens that equal config.json's image token receive the features, in order. Any others are
    text, such as the marks between tiles. Outside a span, the image token is text too.
    """

    width: int  # After any EXIF rotation.
    height: int
    options: str  # The scheduler's --mm-processor-kwargs, as JSON.
    file: bytes  # As the client sent it. Only its header has been read, so it may fail to decode.

    def encode(self) -> bytes:
        options = self.options.encode()
        return b"".join((_IMAGE_HEADER.pack(self.width, self.height, len(options)), options, self.file))

    @classmethod
    def decode(cls, data: bytes) -> Self:
        width, height, num_option_bytes = _IMAGE_HEADER.unpack_from(data)
        file_start = _IMAGE_HEADER.size + num_option_bytes
        return cls(width, height, data[_IMAGE_HEADER.size : file_start].decode(), data[file_start:])

    @staticmethod
    def without_file(data: bytes) -> bytes:
        """Returns the encoding of the same image with an empty `file`."""
        return data[: _IMAGE_HEADER.size + _IMAGE_HEADER.unpack_from(data)[2]]


class EmbedsData(NamedTuple):
    """One row for each position of the span, which takes the place of the embedding layer's output."""

    dtype: str  # A key of EMBEDS_DTYPES.
    width: int
    values: bytes | memoryview  # Little-endian, row after row.

    @property
    def num_rows(self) -> int:
        return len(self.values) // (self.width * EMBEDS_DTYPES[self.dtype].itemsize)

    def rows(self, start: int = 0, stop: int | None = None) -> npt.NDArray[np.float32]:
        """Returns rows `start` to `stop`, as float32 [rows, width]."""
        stored = np.frombuffer(self.values, EMBEDS_DTYPES[self.dtype]).reshape(-1, self.width)[start:stop]
        if self.dtype == "bfloat16":
            return (stored.astype(np.uint32) << 16).view(np.float32)
        return stored.astype(np.float32, copy=False)

    def last_rows(self, count: int) -> Self:
        return self._replace(
            values=self.values[len(self.values) // self.num_rows * (self.num_rows - count) :]
        )

    def encode(self) -> bytes:
        return _EMBEDS_HEADER.pack(list(EMBEDS_DTYPES).index(self.dtype), self.width) + self.values

    @classmethod
    def decode(cls, data: bytes) -> Self:
        """The result is a view of `data`."""
        dtype_index, width = _EMBEDS_HEADER.unpack_from(data)
        return cls(list(EMBEDS_DTYPES)[dtype_index], width, memoryview(data)[_EMBEDS_HEADER.size :])
