"""Closes idle connections to make room for others, before the process runs out of file descriptors.

It works on the process's sockets, because neither gRPC nor an unfinished TLS handshake shows its connections
to Python. A socket is only shut down here. Its owner then reads the end of the stream, and closes it.
"""

import asyncio
import enum
import os
import resource
import socket
import struct
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple, Self

from tercet_scheduler.errors import Reason, RequestError
from tercet_scheduler.tenant_shares import NO_TENANT, TenantShares

type Peer = tuple[str, int]  # A client's IP address and port.

_OPEN_FILES = Path("/proc/self/fd")
_MIN_OPEN_FILES = 8192
# Python is not told of gRPC's accepts, so checks are frequent enough that this rate cannot exhaust files.
_MAX_CONNECTIONS_PER_SECOND = 25_000
# tcpi_last_data_recv and tcpi_bytes_received, in Linux's struct tcp_info.
_TCP_INFO = struct.Struct("=52xI72xQ")


class DropCause(enum.Enum):
    """Why the scheduler gave up on a client. The value is the label in the metrics."""

    SILENT = "silent"
    SLOW_UPLOAD = "slow_upload"
    STALLED_READER = "stalled_reader"


class _Socket(NamedTuple):
    fd: int
    peer: Peer
    has_sent_data: bool
    silent_ms: int


def raise_open_file_limit() -> int:
    """Raise the soft limit, which is often 1,024, to the hard limit. Returns the resulting limit."""
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError, OSError):  # A sandbox may forbid it.
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
    return resource.getrlimit(resource.RLIMIT_NOFILE)[0]


def peer_of(host: str, port: int) -> Peer:
    """Normalize an address, which a socket and gRPC spell differently."""
    return host.removeprefix("::ffff:").partition("%")[0], port


class ConnectionTracker:
    def __init__(self, max_open_files: int) -> None:
        self.ports: set[int] = set()  # The ports on which the servers listen.
        self.drops = dict.fromkeys(DropCause, 0)
        self.max_open_files = max_open_files
        self.open_files = TenantShares(max_open_files, 1)  # Those of all the cell's fronts.
        self._requests: Counter[Peer | None] = Counter()  # How many are being answered on each connection.
        self._to_close: set[Peer] = set()
        self._fewest_files = 0  # The fewest that were open at a check since the last search.
        self._num_closing = 0  # Shut down since the last periodic check.
        self._num_accepted = 0

    @classmethod
    def for_queue(cls, max_queued_sequences: int) -> Self:
        """Every sequence may come on a connection of its own, and idle ones beyond that only cost memory."""
        return cls(min(raise_open_file_limit(), max(_MIN_OPEN_FILES, 2 * max_queued_sequences)))

    @contextmanager
    def in_use(self, peer: Peer | None) -> Iterator[None]:
        """Protect a connection from being closed while a request on it is being answered."""
        self._requests[peer] += 1
        try:
            yield
        finally:
            self._requests[peer] -= 1
            if not self._requests[peer]:
                del self._requests[peer]

    def drop_slow_upload(self, seconds: float) -> RequestError:
        """Count a request that did not arrive in time, and return its error."""
        self.drops[DropCause.SLOW_UPLOAD] += 1
        return RequestError(
            Reason.TIMED_OUT, f"the request did not arrive within {seconds:g} s (--client-timeout)"
        )

    def close_when_unused(self, peer: Peer) -> None:
        self._to_close.add(peer)

    def note_accepted(self) -> None:
        """Make room after every few accepted connections. Counting open files for each would be slow."""
        self._num_accepted += 1
        if not self._num_accepted % max(1, self.max_open_files // 64):
            self.make_room()

    async def watch(self) -> None:
        while True:
            await asyncio.sleep(self.max_open_files / 4 / _MAX_CONNECTIONS_PER_SECOND)
            self._fewest_files -= self._num_closing
            self._num_closing = 0
            self.make_room()
            if unused := {peer for peer in self._to_close if peer not in self._requests}:
                self._to_close -= unused
                self._shut_down(each for each in self._unused_sockets() if each.peer in unused)

    def make_room(self) -> None:
        """If three quarters of the allowed files are open, close idle connections down to five eighths.

        Those that never sent a byte go first, except the newest, whose first bytes may be on their way.
        Then come those that have been silent longest. Among several fronts, the cell's files count, and a
        front closes only what it has beyond an equal share.
        """
        num_files, shares = _count_open_files(), self.open_files
        if change := num_files - (shares.used - shares.used_elsewhere):
            shares.add(NO_TENANT, change)
        most = max(shares.capacity // shares.num_fronts, shares.capacity - shares.used_elsewhere * 4 // 3)
        self._fewest_files = min(self._fewest_files, num_files)
        # A search is slow, so one that found too little to close is repeated only after more has opened.
        if num_files <= most * 3 // 4 or num_files < self._fewest_files + most // 32:
            return
        unused = sorted(self._unused_sockets(), key=lambda each: (-each.silent_ms, each.fd))
        never_sent = set([each for each in unused if not each.has_sent_data][: -(most // 16)])
        unused.sort(key=lambda each: each not in never_sent)
        closing = unused[: num_files - most * 5 // 8]
        self._shut_down(closing)
        self.drops[DropCause.SILENT] += len(closing)
        self._fewest_files = num_files
        self._num_closing += len(closing)

    def _unused_sockets(self) -> list[_Socket]:
        sockets = map(self._inspect, _open_files())
        return [each for each in sockets if each and each.peer not in self._requests]

    def _inspect(self, fd: int) -> _Socket | None:
        """Describe a file descriptor, or return None if it is not a client's connection."""
        with suppress(OSError), _borrowed(fd) as sock:
            if sock.family in (socket.AF_INET, socket.AF_INET6) and sock.getsockname()[1] in self.ports:
                info = sock.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _TCP_INFO.size)
                silent_ms, received_bytes = _TCP_INFO.unpack(info.ljust(_TCP_INFO.size, b"\0"))
                return _Socket(fd, peer_of(*sock.getpeername()[:2]), received_bytes > 0, silent_ms)
        return None

    def _shut_down(self, sockets: Iterable[_Socket]) -> None:
        for each in sockets:
            with suppress(OSError), _borrowed(each.fd) as sock:
                # gRPC's threads may have closed the file since it was inspected, and reused its number.
                if sock.family != socket.AF_UNIX and peer_of(*sock.getpeername()[:2]) == each.peer:
                    # Closing then also discards what the kernel has yet to send.
                    sock.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
                    sock.shutdown(socket.SHUT_RDWR)


@contextmanager
def _borrowed(fd: int) -> Iterator[socket.socket]:
    """Wrap a descriptor without owning it. Duplicating it would need a free one, and there may be none."""
    sock = socket.socket(fileno=fd)
    try:
        yield sock
    finally:
        sock.detach()


def _open_files() -> list[int]:
    try:
        return list(map(int, os.listdir(_OPEN_FILES)))  # noqa: PTH208  # Making paths is far slower.
    except OSError:  # Listing needs a file too, so all of them are open.
        return list(range(resource.getrlimit(resource.RLIMIT_NOFILE)[0]))


def _count_open_files() -> int:
    return _OPEN_FILES.stat().st_size or len(_open_files())  # Linux reports the size from 6.2 on.
