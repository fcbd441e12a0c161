"""The types of flag values: how each is parsed, checked and written back."""

import ipaddress
import json
import math
import re
from collections.abc import Callable
from fractions import Fraction
from typing import Any, NamedTuple
from urllib.parse import urlsplit

_MAX_INT32 = 2**31 - 1
_MULTIPLIERS = {"": 1, "k": 10**3, "m": 10**6, "g": 10**9, "K": 2**10, "M": 2**20, "G": 2**30}
_BOOLEANS = {
    **dict.fromkeys(("true", "1", "yes", "on"), True),
    **dict.fromkeys(("false", "0", "no", "off"), False),
}
# A page that was opened from a file has the origin "null".
_ORIGIN = re.compile(r"\*|null|[a-z][a-z\d+.-]*://([\w.-]+|\[[\da-f:]+\])(:\d+)?", re.ASCII | re.IGNORECASE)
_DEFAULT_PORT = re.compile(r"^(?:(http://.*):80|(https://.*):443)$")


class FlagType(NamedTuple):
    metavar: str  # Stands for the value in --help.
    # Returns None to leave the setting unset. A ValueError's message must read well after the flag's name.
    parse: Callable[[str], Any]
    format: Callable[[Any], str] = str  # The inverse of `parse`.


def _checked[T](
    metavar: str, convert: Callable[[str], T], expected: str, is_allowed: Callable[[T], object]
) -> FlagType:
    def parse(value: str) -> T:
        try:
            if is_allowed(parsed := convert(value)):
                return parsed
        except (ValueError, KeyError):
            pass
        raise ValueError(f"must be {expected}, not {value!r}")

    return FlagType(metavar, parse)


def text(metavar: str) -> FlagType:
    return _checked(metavar, str, "text that is not empty", bool)


def integer_between(low: int, high: int, metavar: str = "N") -> FlagType:
    return _checked(metavar, int, f"a whole number from {low} to {high}", lambda value: low <= value <= high)


def number_between(low: float, high: float, metavar: str, noun: str = "a number") -> FlagType:
    checked = _checked(metavar, float, f"{noun} from {low} to {high}", lambda value: low <= value <= high)
    return checked._replace(format=lambda value: str(value).removesuffix(".0"))


def positive_up_to(high: float, metavar: str) -> FlagType:
    return _checked(metavar, float, f"above 0 and at most {high:g}", lambda value: 0 < value <= high)


def one_of(*choices: str, **synonyms: str) -> FlagType:
    def parse(value: str) -> str:
        if value not in choices and value not in synonyms:
            raise ValueError(f"{value!r} is not supported by this version; use {' or '.join(choices)}")
        return synonyms.get(value, value)

    return FlagType(f"{{{','.join(choices)}}}", parse)


def unset_by(word: str, flag_type: FlagType) -> FlagType:
    """Extends a type with a word, such as "auto", that leaves the setting at its default."""
    return flag_type._replace(parse=lambda value: None if value == word else flag_type.parse(value))


def parse_json(value: str, kind: type, expected: str) -> Any:
    try:
        parsed = json.loads(value)
    except (ValueError, RecursionError):
        parsed = None
    if not isinstance(parsed, kind):
        raise ValueError(f"must be {expected}, not {value!r}")
    return parsed


def parse_suffixed(value: str) -> int:
    """Parses a count as vLLM does: 8k is 8,000 and 8K is 8,192, and only lower case takes a fraction."""
    if not (match := re.fullmatch(r"(\d+|\d+\.\d+(?=[kmg]))([kmgKMG]?)", value.strip())):
        raise ValueError(value)
    return int(Fraction(match[1]) * _MULTIPLIERS[match[2]])


def _parse_key(value: str) -> str:
    if not re.fullmatch(r"[!-~]+", value):
        raise ValueError("must be printable ASCII with no spaces")  # A secret must not reach the log.
    return value


def _parse_origins(value: str) -> tuple[str, ...]:
    """Parses vLLM's JSON list, and spells each origin as a browser would send it."""
    expected = """a JSON list, such as '["https://chat.example"]'"""
    items = parse_json(value, list, expected)
    if not all(isinstance(item, str) for item in items):
        raise ValueError(f"must be {expected}, not {value!r}")
    for item in items:
        if not _ORIGIN.fullmatch(item):
            raise ValueError(f'has {item!r}, but an origin is SCHEME://HOST[:PORT] with no path, or "*"')
    return tuple(_DEFAULT_PORT.sub(r"\1\2", item.lower()) for item in items)


def _parse_url_prefix(value: str) -> str | None:
    if not re.fullmatch(r"/?([\w~-][\w.~-]*(/|$))*", value, re.ASCII):
        raise ValueError(f"must be a path such as /llm/v2, not {value!r}")
    return f"/{value.strip('/')}" if value.strip("/") else None


def _is_address(value: str) -> bool:
    match = re.fullmatch(r"(?:[\w.-]+|\[[\w:.%]+\]):(\d{1,5})", value, re.ASCII)
    return match is not None and 0 < int(match[1]) <= 65535


def _is_url(value: str) -> bool:
    parts = urlsplit(value)
    is_plain = not (parts.query or parts.fragment or "@" in parts.netloc)
    return parts.scheme in ("http", "https") and bool(parts.hostname) and parts.port != 0 and is_plain


def _strip_brackets(value: str) -> str:
    return value.removeprefix("[").removesuffix("]")


name, file, folder = text("NAME"), text("FILE"), text("FOLDER")
key = FlagType("KEY", _parse_key)
json_object = FlagType("JSON", lambda value: json.dumps(parse_json(value, dict, "a JSON object")))
url_prefix = FlagType("PATH", _parse_url_prefix)
origins = FlagType("JSON", _parse_origins, json.dumps)
boolean = _checked("", lambda value: _BOOLEANS[value.lower()], "true or false", lambda _: True)._replace(
    format=lambda value: "on" if value else "off"
)

host = _checked("HOST", _strip_brackets, "a host name or address", bool)
port = integer_between(0, 65535, "PORT")
address = _checked("HOST:PORT", str, "HOST:PORT, such as 127.0.0.1:50051 or [::1]:50051", _is_address)
local_ip = _checked(
    "IP",
    _strip_brackets,
    "one IP address of this host, not a name or a wildcard",
    lambda value: not ipaddress.ip_address(value).is_unspecified,
)
url = _checked(
    "URL", lambda value: value.rstrip("/").removesuffix("/v1"), "a URL such as http://127.0.0.1:8000", _is_url
)

integer = _checked("N", int, "a whole number", lambda _: True)
positive = integer_between(1, _MAX_INT32)
number = _checked("X", float, "a number", math.isfinite)
seconds = number_between(0, 10**6, "SECONDS", "a number of seconds")
# Workers get these in whole milliseconds, where 0 would mean no limit.
timeout = number_between(0.001, 10**6, "SECONDS", "a number of seconds")
token_count = _checked(
    "TOKENS",
    parse_suffixed,
    "a count from 1 to 2147483647, such as 8192, 8K or 8.2k",
    lambda count: 0 < count <= _MAX_INT32,
)
token_count_or_zero = _checked(
    "TOKENS",
    parse_suffixed,
    "a count from 0 to 2147483647, such as 0, 8192 or 8K",
    lambda count: 0 <= count <= _MAX_INT32,
)
context_length = FlagType(
    "TOKENS", lambda value: None if value.lower() in ("auto", "-1") else token_count.parse(value)
)
memory_size = _checked(
    "BYTES", parse_suffixed, "a number of bytes from 32M, such as 512M or 2G", lambda size: size >= 2**25
)._replace(format=lambda size: str(size) if size % 2**20 or not size else f"{size >> 20}M")
memory_size_or_zero = _checked(
    "BYTES", parse_suffixed, "a number of bytes, such as 0 or 512M", lambda size: size >= 0
)._replace(format=memory_size.format)
