"""Decodes base64, and the data URLs in which clients send images."""

import binascii
import re

_DATA_URL = re.compile(r"data:([^,]{0,256}),", re.IGNORECASE)
_FROM_URL_SAFE = bytes.maketrans(b"-_", b"+/")


def is_data_url(url: str) -> bool:
    return url[:5].lower() == "data:"


def decode_data_url(url: str) -> bytes:
    """Raises ValueError. The file's own header decides its format, since clients often name the wrong one."""
    if not (match := _DATA_URL.match(url)) or not match[1].lower().endswith(";base64"):
        raise ValueError("a data URL must begin like data:image/png;base64,")
    if (kind := match[1].lower().partition("/")[0]) in ("audio", "video"):
        raise ValueError(f"{kind} is not supported")
    return decode_base64(url[match.end() :])


def decode_base64(text: str) -> bytes:
    """Raises ValueError. Line breaks, the URL-safe alphabet and missing padding are accepted."""
    digits = text.encode(errors="replace").translate(_FROM_URL_SAFE, b" \t\r\n")
    try:
        return binascii.a2b_base64(digits + b"=" * (-len(digits) % 4), strict_mode=True)
    except binascii.Error:
        raise ValueError("the data is not valid base64") from None
