"""The types of the flags about images, which take vLLM's values."""

import json
import re

from tercet_common.flag_types import FlagType, parse_json

_DEFAULT_IMAGE_LIMIT = 999  # vLLM's.
_PROFILING_HINTS = {"width", "height", "num_frames", "length"}  # They size only vLLM's dummy inputs.


def _parse_image_limit(text: str) -> int:
    limits = parse_json(text, dict, """a JSON object, such as '{"image": 4}'""")
    counts = {name: _count(name, limit) for name, limit in limits.items()}
    for name, count in counts.items():
        if name not in ("image", "audio", "video"):
            raise ValueError(f"has {name!r}, but the kinds of input are image, audio and video")
        if name != "image" and count:
            raise ValueError(f"allows {name}, which this version does not support; give 0, or leave it out")
    return counts.get("image", _DEFAULT_IMAGE_LIMIT)


def _count(name: str, limit: object) -> int:
    if isinstance(limit, dict) and limit.keys() <= {"count", *_PROFILING_HINTS}:
        limit = limit.get("count", _DEFAULT_IMAGE_LIMIT)
    if type(limit) is not int or limit < 0:
        raise ValueError(f"must give {name!r} a count from 0, not {json.dumps(limit)}")
    return limit


def _parse_processor_options(text: str) -> str:
    """Returns the JSON in one form however it was typed, since roles compare it."""
    return json.dumps(parse_json(text, dict, "a JSON object"), sort_keys=True)


def _parse_domain(text: str) -> str:
    if not re.fullmatch(r"[\w-]+(\.[\w-]+)*|\[[\da-f:]+\]|(?=.*:.*:)[\da-f:]+", text.lower(), re.ASCII):
        raise ValueError(f"must be a host, such as images.example, with no scheme, port or *, not {text!r}")
    return text.lower().strip("[]")


image_limit = FlagType("JSON", _parse_image_limit, lambda count: f'{{"image":{count}}}')
processor_options = FlagType("JSON", _parse_processor_options)
domain = FlagType("HOST", _parse_domain)
