"""An image file is seen as transformers' loader sees it, and a bad one is refused from its header."""

import base64
import io
import struct
import zlib

import numpy as np
import pytest
from PIL import Image, ImageFile
from transformers.image_utils import load_image

from tercet_common.inputs.image_files import ImageError, open_image, read_size
from tests.support.image_samples import SAMPLES, png_chunk, png_header
from tests.support.tiny_processors import image_file, picture


@pytest.mark.parametrize("name", SAMPLES)
def test_the_size_and_the_pixels_are_those_of_transformers_loader(name, monkeypatch):
    file = SAMPLES[name]
    expected = load_image(base64.b64encode(file).decode())
    assert expected.size == ((30, 50) if "turned" in name else (50, 30))
    opened = open_image(file)
    np.testing.assert_array_equal(opened, expected)
    assert opened.info.get("transparency") == expected.info.get("transparency")  # Processors read it.
    monkeypatch.delattr(ImageFile.ImageFile, "load")
    monkeypatch.delattr(Image.Image, "load")
    assert read_size(file) == expected.size


@pytest.mark.parametrize("read", [read_size, open_image])
@pytest.mark.parametrize(
    ("file", "cause"),
    [
        (png_header(60_000, 60_000), "more pixels than the limit"),
        (png_header(8000, 8000), "is 8000 by 8000 pixels, but the limit is 52428800 in all"),
        (png_header(20_000, 200), "16384 a side"),
        (png_header(1, 201), "at most 200 times the other"),
        (b"", "is not a JPEG, PNG"),
        (image_file(picture(8, 8), "EPS"), "is not a JPEG, PNG"),
        (image_file(picture(8, 8), "TIFF"), "is not a JPEG, PNG"),
        *((image_file(picture(90, 90), each)[:-200], "truncated") for each in ("PNG", "JPEG", "WEBP")),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_file_is_refused(read, file, cause):
    with pytest.raises(ImageError, match=cause):
        read(file)


def test_a_header_of_endless_segments_is_not_read_to_its_end():
    file = png_header(8, 8)
    with pytest.raises(ImageError, match="too many segments"):
        read_size(file[:33] + png_chunk(b"abCd", b"") * 100_000 + file[33:])


def saved(**options):
    picture(90, 60).save(file := io.BytesIO(), **options)
    return file.getvalue()


@pytest.mark.parametrize("between", [b"", b"\xff\xfe\0\4\xff\xd9"], ids=["", "a comment spells the end"])
def test_a_jpeg_of_endless_scans_is_refused(between):
    file = saved(format="JPEG", progressive=True, restart_marker_rows=1)
    last_scan = file[file.rindex(b"\xff\xda") : -2]
    assert read_size(file + last_scan * 1000) == (90, 60)
    with pytest.raises(ImageError, match="more than 100 scans"):
        read_size(file[:-2] + between + last_scan * 1000 + file[-2:])


def test_a_photo_with_a_second_picture_is_read_as_far_as_its_first():
    file = saved(format="MPO", save_all=True, append_images=[picture(8, 8)])
    assert Image.open(io.BytesIO(file)).format == "MPO"
    assert read_size(file[:-20]) == open_image(file[:-20]).size == (90, 60)
    with pytest.raises(ImageError, match="truncated"):
        read_size(file[: file.index(b"\xff\xd9") - 20])


def test_damage_among_the_pixels_is_found_when_they_are_decoded():
    file = png_header(8, 8, pixels=zlib.compress(bytes(8))[:2] + struct.pack("Q", 2**64 - 1))
    assert read_size(file) == (8, 8)
    with pytest.raises(ImageError, match="truncated or damaged"):
        open_image(file)
