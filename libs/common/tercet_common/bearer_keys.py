"""Secrets that a caller presents as a bearer token."""

import hashlib
import hmac
from collections.abc import Iterable


class BearerKeys:
    def __init__(self, keys: Iterable[str], admin_key: str | None = None) -> None:
        """If there are any keys, `admin_key` passes for the first, since a request carries only one."""
        self._digests = list(enumerate(map(_digest, dict.fromkeys(keys))))
        if self._digests and admin_key:
            self._digests.append((0, _digest(admin_key)))

    def __bool__(self) -> bool:
        return bool(self._digests)

    def find(self, authorization: str) -> int | None:
        """Returns the index of the key in an Authorization header, or None. Compares in constant time."""
        scheme, _, token = authorization.partition(" ")
        given = _digest(token.strip())
        matches = [index for index, each in self._digests if hmac.compare_digest(given, each)]
        return matches[0] if matches and scheme.lower() == "bearer" else None


def _digest(key: str) -> bytes:
    return hashlib.sha256(key.encode(errors="replace")).digest()
