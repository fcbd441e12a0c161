"""Turns callers' images and arrays into the messages that carry them. It needs neither NumPy nor Pillow."""

import io
import os
import struct
import sys
from pathlib import Path
from typing import Any

from tercet._errors import invalid
from tercet._fields import as_list, build_field, known_items
from tercet.v1 import inference_pb2 as pb

_DTYPES = {
    "float32": pb.EMBEDS_DTYPE_FLOAT32,
    "float16": pb.EMBEDS_DTYPE_FLOAT16,
    "bfloat16": pb.EMBEDS_DTYPE_BFLOAT16,
}


def image_at_url(value: Any, path: str) -> pb.Image:
    """Reads OpenAI's `image_url`: {"url": URL}, or the URL alone."""
    url = value if isinstance(value, str) else known_items(value, path, ("url", "detail")).get("url")
    if not url:
        raise invalid(path, "must have a url")
    return build_field(pb.Image, "url", url, path)


def image(value: Any, path: str) -> pb.Image:
    """A string is never taken for a file's name, since messages may come from someone else."""
    if isinstance(value, bytes | bytearray | memoryview):
        return pb.Image(data=bytes(value))
    try:
        if isinstance(value, os.PathLike):
            return pb.Image(data=Path(value).read_bytes())
        if hasattr(value, "getexif"):
            return pb.Image(data=_as_png(value))
    except OSError as error:
        raise invalid(path, f"cannot be read: {error}") from None
    raise invalid(path, "must be a file's bytes, a pathlib.Path or a PIL image")


def _as_png(picture: Any) -> bytes:
    file, exif = io.BytesIO(), picture.getexif()
    if picture.mode not in ("1", "L", "LA", "I;16", "P", "RGB", "RGBA"):
        picture = picture.convert("RGB")
    picture.save(file, "PNG", exif=exif)
    return file.getvalue()


def prompt_embeds(value: Any, path: str) -> pb.PromptEmbeds:
    """Packs an array or a tensor of [tokens, width], or a list of rows."""
    if isinstance(value, pb.PromptEmbeds):
        return value
    if (shape := getattr(value, "shape", None)) is None:
        return _from_rows(value, path)
    if len(shape) != 2 and not (len(shape) == 3 and shape[0] == 1):
        raise invalid(path, f"must have the shape [tokens, width], not {list(shape)}")
    dtype = str(value.dtype).removeprefix("torch.")
    if dtype == "float64":
        return _from_rows(value.reshape(shape[-2:]).tolist(), path)
    if dtype not in _DTYPES:
        raise invalid(path, f"must hold floats, not {dtype}")
    if hasattr(value, "detach"):  # NumPy has no bfloat16, so a tensor crosses over as bytes.
        value = value.detach().cpu().contiguous().view(sys.modules["torch"].uint8).numpy()
    return pb.PromptEmbeds(data=value.tobytes(), dtype=_DTYPES[dtype], width=shape[-1])


def _from_rows(value: Any, path: str) -> pb.PromptEmbeds:
    rows = as_list(value, path, expected="an array, or a list of rows")
    try:
        width = len(rows[0])
        data = b"".join(struct.pack(f"<{width}f", *row) for row in rows)
    except (IndexError, TypeError, OverflowError, struct.error):
        raise invalid(path, "must have rows of numbers, all of one length") from None
    return pb.PromptEmbeds(data=data, dtype=pb.EMBEDS_DTYPE_FLOAT32, width=width)
