"""Secrets that a caller presents as a bearer token."""

import hashlib
import hmac
from collections.abc import Iterable


class Keys:
    def __init__(self, keys: Iterable[str]) -> None:
        self._digests = [_digest(key) for key in keys]

    def __bool__(self) -> bool:
        return bool(self._digests)

    def accept(self, authorization: str) -> bool:
        """Its time tells nothing of a key, not even its length."""
        scheme, _, token = authorization.partition(" ")
        given = _digest(token.strip())
        return scheme.lower() == "bearer" and any(hmac.compare_digest(given, each) for each in self._digests)


def _digest(key: str) -> bytes:
    return hashlib.sha256(key.encode(errors="replace")).digest()
