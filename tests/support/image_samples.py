"""One picture of 50 by 30 pixels in every form that clients send. Those named "turned" show as 30 by 50."""

import struct
import zlib

import numpy as np
from PIL import ExifTags, Image

from tests.support.tiny_processors import image_file, picture


def png_chunk(kind, data):
    return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))


def png_header(width, height, pixels=b""):
    """A whole PNG file that claims this size, whatever its `pixels` hold."""
    header = png_chunk(b"IHDR", struct.pack(">IIBBBBB", width, height, 8, 0, 0, 0, 0))
    return b"\x89PNG\r\n\x1a\n" + header + png_chunk(b"IDAT", pixels) + png_chunk(b"IEND", b"")


def _exif(orientation):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    return exif


def _with_chunk_after_pixels(file, kind, data):
    return file[:-12] + png_chunk(kind, data) + file[-12:]


_RGB = picture(50, 30)
_RGBA = Image.merge("RGBA", [*_RGB.split(), picture(50, 30, seed=1).convert("L")])
_ANIMATED = {"save_all": True, "append_images": [picture(50, 30, seed=2)]}
_XMP = b'<x tiff:Orientation="8"/>'

SAMPLES = {
    "jpeg": image_file(_RGB, "JPEG"),
    "progressive jpeg": image_file(_RGB, "JPEG", progressive=True),
    "jpeg with a trailer": image_file(_RGB, "JPEG") + b"a motion photo's video \xff\xda",
    "jpeg upside down": image_file(_RGB, "JPEG", exif=_exif(3)),
    **{f"jpeg turned {each}": image_file(_RGB, "JPEG", exif=_exif(each)) for each in (5, 6, 7, 8)},
    "jpeg turned by xmp": image_file(_RGB, "JPEG", xmp=_XMP),
    "mpo turned": image_file(_RGB, "MPO", exif=_exif(6), **_ANIMATED),
    "cmyk": image_file(_RGB.convert("CMYK"), "JPEG"),
    "png turned": image_file(_RGB, exif=_exif(6)),
    "png turned after its pixels": _with_chunk_after_pixels(
        image_file(_RGB), b"eXIf", _exif(6).tobytes()[6:]
    ),
    "png turned by xmp after its pixels": _with_chunk_after_pixels(
        image_file(_RGB), b"iTXt", b"XML:com.adobe.xmp\0\0\0\0\0" + _XMP
    ),
    "animated png": _with_chunk_after_pixels(image_file(_RGB, **_ANIMATED), b"eXIf", _exif(6).tobytes()[6:]),
    "grey": image_file(_RGB.convert("L")),
    "black and white": image_file(_RGB.convert("1")),
    "palette": image_file(_RGB.quantize(16)),
    "transparent palette": image_file(_RGB.quantize(16), transparency=3),
    "transparent": image_file(_RGBA),
    "16 bits": image_file(Image.fromarray(np.asarray(_RGB.convert("L")).astype(np.uint16) * 2)),
    "webp": image_file(_RGBA, "WEBP"),
    "webp turned": image_file(_RGB, "WEBP", exif=_exif(8)),
    "animated gif": image_file(_RGB, "GIF", **_ANIMATED),
    "bmp": image_file(_RGB, "BMP"),
}
