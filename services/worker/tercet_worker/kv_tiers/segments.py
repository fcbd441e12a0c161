"""The files of the disk tier. A segment holds some blocks of one kind, and never changes once written.

Its first page has a checksum of itself, a count, and each block's hash and checksum. The blocks follow.
A file for each block would take ten times the processor's time to write, and as much more to list.
"""

import errno
import os
import re
import secrets
import struct
from collections.abc import Iterator, Mapping
from itertools import groupby
from typing import NamedTuple, Self

import numpy as np
from blake3 import blake3
from xxhash import xxh3_128_digest

from tercet_common.protocol import BLOCK_HASH_BYTES
from tercet_worker.kv_tiers.block_format import PAGE_BYTES, BlockFormat, Bytes, aligned_bytes

MAX_BLOCKS = 64  # Their entries fit the first page.
DRAFT_SUFFIX = ".draft"
# Nothing else in a folder is ever counted, read or deleted.
FILE_NAME = re.compile(r"([0-9a-f]{32})-(\d{1,20})-[0-9a-f]{16}\.tercet-kv(\.draft)?", re.ASCII)

_VERSION = 1
_CHECKSUM_BYTES = 16
_HEAD = struct.Struct(f"<{_CHECKSUM_BYTES}sI")
_ENTRY = struct.Struct(f"<{BLOCK_HASH_BYTES}s{_CHECKSUM_BYTES}s")


class DamagedError(Exception):
    """A file does not hold what its name says. The message continues "the file ..."."""


class SegmentName(NamedTuple):
    prefix: str  # A `SegmentFormat`'s.
    epoch: int
    is_draft: bool  # It is being written, or was left by a killed worker.

    @classmethod
    def parse(cls, name: str) -> Self | None:
        """Return None for a file that is not Tercet's."""
        match = FILE_NAME.fullmatch(name)
        return cls(match[1], int(match[2]), bool(match[3])) if match else None


class Segment(NamedTuple):
    name: str
    entries: bytes

    @property
    def hashes(self) -> list[bytes]:
        return [block_hash for block_hash, _ in _ENTRY.iter_unpack(self.entries)]


class SegmentFormat:
    """The segments of one kind of block. A checksum covers a block's name too, so it passes as no other."""

    def __init__(self, identity: str, block_format: BlockFormat) -> None:
        """`identity` covers all that decides a block's bits, apart from its hash and its format."""
        self.block_bytes = block_format.num_bytes
        facts = _VERSION, PAGE_BYTES, identity, block_format.description
        self.prefix = blake3(repr(facts).encode()).hexdigest(16)

    def file_bytes(self, num_blocks: int) -> int:
        return PAGE_BYTES + num_blocks * self.block_bytes

    def encode(self, blocks: Mapping[bytes, Bytes], epoch: int) -> tuple[Segment, list[Bytes]]:
        """Return a new segment, and the content of its file."""
        name = f"{self.prefix}-{epoch}-{secrets.token_hex(8)}.tercet-kv"
        entries = b"".join(_ENTRY.pack(each, self._checksum(each, data)) for each, data in blocks.items())
        head = _HEAD.pack(self._checksum(name.encode(), entries), len(blocks))
        page = aligned_bytes(PAGE_BYTES)
        page[:] = np.frombuffer((head + entries).ljust(PAGE_BYTES, b"\0"), np.uint8)
        return Segment(name, entries), [page, *blocks.values()]

    def read_segment(self, file: int, name: str) -> Segment:
        """Read a file's first page. Raises DamagedError."""
        _read(file, [page := aligned_bytes(PAGE_BYTES)], 0)
        checksum, count = _HEAD.unpack_from(page.data)
        entries = page[_HEAD.size :][: count * _ENTRY.size].tobytes()
        if count > MAX_BLOCKS or checksum != self._checksum(name.encode(), entries):
            raise DamagedError("has a list of blocks with a wrong checksum")
        if os.fstat(file).st_size != self.file_bytes(count):
            raise DamagedError("has a wrong length")
        return Segment(name, entries)

    def read_blocks(self, file: int, segment: Segment, blocks: Mapping[bytes, Bytes]) -> None:
        """Fill `blocks`, which are all in the segment. Raises DamagedError."""
        entries = list(_ENTRY.iter_unpack(segment.entries))
        for first, run in _runs([block_hash for block_hash, _ in entries], blocks):
            _read(file, run, self.file_bytes(first))
        for block_hash, checksum in entries:
            if block_hash in blocks and checksum != self._checksum(block_hash, blocks[block_hash]):
                raise DamagedError("has a block with a wrong checksum")

    def _checksum(self, subject: bytes, content: Bytes | bytes) -> bytes:
        """XXH3 reads several times as fast as BLAKE3, and is enough against damage."""
        digest = xxh3_128_digest(content if isinstance(content, bytes) else content.data)
        return blake3(self.prefix.encode() + subject + digest).digest(_CHECKSUM_BYTES)


def write_all(file: int, content: list[Bytes]) -> None:
    if os.writev(file, [each.data for each in content]) != sum(map(len, content)):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))  # What cuts a write to a file short.


def _read(file: int, buffers: list[Bytes], offset: int) -> None:
    if os.preadv(file, [each.data for each in buffers], offset) != sum(map(len, buffers)):
        raise DamagedError("is truncated")


def _runs(hashes: list[bytes], wanted: Mapping[bytes, Bytes]) -> Iterator[tuple[int, list[Bytes]]]:
    """Yield each run of neighbours that are wanted, with the place of its first."""
    for is_wanted, places in groupby(range(len(hashes)), lambda place: hashes[place] in wanted):
        if is_wanted:
            run = list(places)
            yield run[0], [wanted[hashes[place]] for place in run]
