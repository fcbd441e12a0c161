"""What the scheduler needs to know of a kind of input. A prompt is token ids, except where it has a span."""

import hashlib
from typing import NamedTuple


class InputSpan(NamedTuple):
    """Consecutive positions of a prompt that hold one input. The token ids there are placeholders."""

    kind: str
    start: int
    length: int
    data: bytes  # Only the kind reads it.


class InputKind:
    """As it stands, this suits token ids, and any input that is wholly described by its span's data."""

    can_split = True  # Whether a prefill chunk or a prefix hit may end inside a span.

    def content_hash(self, span: InputSpan) -> bytes:
        """A cryptographic hash of all that the span's state depends on, besides the token ids."""
        return hashlib.sha256(span.data).digest()

    def for_worker(self, span: InputSpan, num_computed_tokens: int) -> InputSpan | None:
        """What a worker is told of the span, when it is given a sequence with so many tokens computed."""
        return span


class HashedSpan(NamedTuple):
    span: InputSpan
    content_hash: bytes
    kind: InputKind
