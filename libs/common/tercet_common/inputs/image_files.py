"""Reads an image file: its size from the header alone, or its pixels as transformers' loader sees them."""

import contextlib
import io
import re
import struct
import warnings
from collections.abc import Iterator

from PIL import ExifTags, Image, ImageFile, JpegImagePlugin, PngImagePlugin, UnidentifiedImageError

from tercet_common.protocol import MAX_IMAGE_ASPECT_RATIO, MAX_IMAGE_PIXELS, MAX_IMAGE_SIDE

# Pillow has some forty more readers, and one of them runs Ghostscript.
_FORMATS = ("JPEG", "PNG", "GIF", "BMP", "WEBP")
_QUARTER_TURNS = (5, 6, 7, 8)  # The EXIF orientations that swap width and height.
_PNG_METADATA = (b"eXIf", b"tEXt", b"zTXt", b"iTXt")
_PNG_CHUNK = struct.Struct(">I4s")  # Its length and its type. The data and a checksum of 4 bytes follow.
# The end of the image, or a marker that a length follows. Compressed pixels never spell one.
_JPEG_MARKER = re.compile(rb"\xff[\xc0-\xcf\xd9-\xfe]")
_JPEG_END, _JPEG_SCAN = b"\xff\xd9", b"\xff\xda"
_MAX_JPEG_SCANS = 100  # A progressive file has about ten. Each is a pass over the image, however short it is.
_MAX_HEADER_READS = 16384

# Pillow warns of odd metadata and of large images, which would let a client write to the log.
warnings.filterwarnings("ignore", module=r"PIL\.")


class ImageError(ValueError):
    """An image cannot be used. The message continues a sentence that names it: "is truncated"."""


def read_size(file: bytes) -> tuple[int, int]:
    """Returns the width and height that `open_image` would give, without decoding a pixel."""
    stream = _HeaderStream(file)
    with _opened(stream) as image:
        if isinstance(image, PngImagePlugin.PngImageFile):
            _read_png_to_its_end(image, stream)
        elif isinstance(image, JpegImagePlugin.JpegImageFile):  # So is a phone's MPO.
            _read_jpeg_to_its_end(file, stream)
        # The PNG class's own method would decode the image, to reach metadata that follows the pixels.
        orientation = Image.Image.getexif(image).get(ExifTags.Base.Orientation)
        return (image.height, image.width) if orientation in _QUARTER_TURNS else image.size


def open_image(file: bytes) -> Image.Image:
    """Decodes the image, upright and in RGB. Of an animation, this is the first frame."""
    from transformers.image_utils import load_image  # Late, so that the scheduler can hide torch first.

    with _opened(io.BytesIO(file)) as image:
        return load_image(image)


class _HeaderStream(io.BytesIO):
    """Headers are parsed in Python, so one of a million empty segments would take seconds."""

    _num_reads = 0

    def read(self, size: int | None = -1, /) -> bytes:
        self._num_reads += 1
        if self._num_reads > _MAX_HEADER_READS:
            raise ImageError("is cut into too many segments; save it again")
        return super().read(size)


@contextlib.contextmanager
def _opened(stream: io.BytesIO) -> Iterator[ImageFile.ImageFile]:
    """Yields an image within the limits, and turns any failure to read it into an ImageError."""
    try:
        image = Image.open(stream, formats=_FORMATS)
        _check_size(*image.size)
        yield image
    except ImageError:
        raise
    except UnidentifiedImageError:
        raise ImageError("is not a JPEG, PNG, WebP, GIF or BMP image, or its header is damaged") from None
    except Image.DecompressionBombError:
        raise ImageError(f"has more pixels than the limit, which is {MAX_IMAGE_PIXELS}") from None
    except Exception as error:  # A damaged file can make Pillow raise anything.
        raise ImageError(f"is truncated or damaged: {error}") from error


def _check_size(width: int, height: int) -> None:
    size = f"is {width} by {height} pixels"
    if width * height > MAX_IMAGE_PIXELS:
        raise ImageError(f"{size}, but the limit is {MAX_IMAGE_PIXELS} in all")
    if max(width, height) > MAX_IMAGE_SIDE:
        raise ImageError(f"{size}, but the limit is {MAX_IMAGE_SIDE} a side")
    # Some processors scale the shorter side to a fixed length, which would make a thin strip enormous.
    if max(width, height) > MAX_IMAGE_ASPECT_RATIO * min(width, height):
        raise ImageError(f"{size}, but one side may be at most {MAX_IMAGE_ASPECT_RATIO} times the other")


def _read_jpeg_to_its_end(file: bytes, stream: io.BytesIO) -> None:
    """Counts the scans of the first picture. What follows it, such as a motion photo's video, is not read."""
    position = num_scans = 0
    while marker := _JPEG_MARKER.search(file, position):
        if marker[0] == _JPEG_END:
            return
        if (num_scans := num_scans + (marker[0] == _JPEG_SCAN)) > _MAX_JPEG_SCANS:
            raise ImageError(f"is a JPEG of more than {_MAX_JPEG_SCANS} scans; save it again")
        stream.seek(marker.end())
        position = marker.end() + int.from_bytes(stream.read(2))
    raise ImageError("is truncated")


def _read_png_to_its_end(image: PngImagePlugin.PngImageFile, stream: io.BytesIO) -> None:
    """Adds the metadata that follows the first frame's pixels to `image.info`, as decoding would."""
    assert image.png
    position, has_seen_pixels = 8, False
    while True:
        stream.seek(position)
        if len(header := stream.read(_PNG_CHUNK.size)) < _PNG_CHUNK.size:
            raise ImageError("is truncated")
        length, kind = _PNG_CHUNK.unpack(header)
        if kind == b"IEND" or (kind == b"fcTL" and has_seen_pixels and image.is_animated):
            return
        if has_seen_pixels and kind in _PNG_METADATA:
            image.png.call(kind, stream.tell(), length)
        has_seen_pixels |= kind == b"IDAT"
        position += _PNG_CHUNK.size + length + 4
