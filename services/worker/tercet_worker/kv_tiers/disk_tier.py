"""The blocks on a disk. One thread of its own writes, lists and deletes, and callers' threads read."""

import threading
from collections.abc import Iterable, Mapping
from contextlib import suppress
from itertools import islice

from tercet_runtime.compilation_cache.ownership import UntrustedPathError
from tercet_worker.errors import TransferError
from tercet_worker.kv_tiers.arenas import HostBlock
from tercet_worker.kv_tiers.block_format import Bytes
from tercet_worker.kv_tiers.disk_health import DiskHealth
from tercet_worker.kv_tiers.disk_index import DiskIndex
from tercet_worker.kv_tiers.folder import Folder, reading
from tercet_worker.kv_tiers.journal import BlockKind, Journal
from tercet_worker.kv_tiers.segments import MAX_BLOCKS, DamagedError, Segment, SegmentFormat, SegmentName

# Blocks wait until they fill half a segment, or for this long. A kill loses those that are waiting.
TICK_SECONDS = 0.5
_SEGMENT_BYTES = 32 << 20
_LEAST_SEGMENTS = 16  # A segment is evicted whole, so a small limit has smaller ones.
_FILES_LISTED_AT_ONCE = 64
_DISK_ERRORS = (OSError, UntrustedPathError, DamagedError)


class DiskTier:
    """Only `read` and `close` wait for the disk."""

    def __init__(
        self, folder: Folder, formats: Mapping[BlockKind, SegmentFormat], journal: Journal, queue_bytes: int
    ) -> None:
        """`queue_bytes` bounds the host memory of the blocks that are waiting to be written."""
        self.index = DiskIndex(formats, journal)
        self.health = DiskHealth(folder.path)
        self._folder = folder
        self._formats = formats
        self._kinds = {each.prefix: kind for kind, each in formats.items()}
        self._journal = journal
        self._queue_bytes = queue_bytes
        self._segment_bytes = min(_SEGMENT_BYTES, folder.limit_bytes // _LEAST_SEGMENTS, queue_bytes)
        # These four are under the journal's lock.
        self._epoch = journal.epoch
        self._queued: dict[BlockKind, dict[bytes, HostBlock]] = {kind: {} for kind in formats}
        self._used: dict[str, None] = {}  # Names of files, in order of their last use.
        self._damaged: list[str] = []
        self._unread: list[str] = []  # Files that are not in the index yet, the most recently used last.
        self._is_closing = False
        self._wake = threading.Event()
        self._wake.set()
        journal.is_listing = True
        self._thread = threading.Thread(target=self._run, name="kv-disk", daemon=True)
        self._thread.start()

    def write(self, kind: BlockKind, blocks: Mapping[bytes, HostBlock]) -> None:
        """Queue those that it lacks, or drop them if the disk is not keeping up."""
        self.touch((kind, block_hash) for block_hash in blocks)
        with self._journal.lock:
            if self.health.is_hung():
                self._drop_queue()
            elif self._queued_bytes() >= self._queue_bytes:
                self.health.warn("Not writing some", "the disk is slower than they come")
            else:
                self._queued[kind] |= {
                    key: each for key, each in blocks.items() if not self.index.find(kind, key)
                }
                if self._queued_bytes() >= self._segment_bytes // 2:
                    self._wake.set()

    def read(self, kind: BlockKind, segment: Segment, blocks: Mapping[bytes, Bytes]) -> None:
        """Fill `blocks`. If it raises TransferError, all of the segment's have left the index."""
        try:
            with self.health.watching(), reading(self._folder.path / segment.name) as file:
                self._formats[kind].read_blocks(file, segment, blocks)
        except _DISK_ERRORS as error:
            raise TransferError(f"cannot read the disk: {self._give_up(segment.name, error)}") from None

    def touch(self, keys: Iterable[tuple[BlockKind, bytes]]) -> None:
        with self._journal.lock:
            for key in keys:
                if segment := self.index.find(*key):
                    self._used.pop(segment.name, None)
                    self._used[segment.name] = None

    def begin_epoch(self, epoch: int) -> None:
        """Forget every block. The journal has the epoch once their files are deleted."""
        with self._journal.lock:
            self._epoch = epoch
            self._drop_queue()
            self.index.clear()
        self._wake.set()

    def close(self, seconds: float) -> None:
        """Write what is queued, for up to so long."""
        self._is_closing = True
        self._wake.set()
        self._thread.join(seconds)

    def _run(self) -> None:
        while True:
            self._wake.wait(TICK_SECONDS)
            self._wake.clear()
            is_closing = self._is_closing
            with self.health.watching():
                self._keep_folder()
                has_more = any([self._write_segment(kind) for kind in self._formats])  # noqa: C419  # All run.
                self.index.remove(self._folder.take_gone())
            if is_closing and not has_more:
                return
            if has_more or self._unread:
                self._wake.set()

    def _keep_folder(self) -> None:
        with self._journal.lock:
            epoch, used, damaged = self._epoch, self._used, self._damaged
            self._used, self._damaged = {}, []
        is_new_epoch = epoch > self._journal.epoch
        try:
            self._unread += self._folder.refresh(at_once=is_new_epoch)
            if used:
                self._folder.touch(used)
            if damaged:
                self._folder.delete(damaged)
            if is_new_epoch:
                self._end_epochs_before(epoch)
            self._folder.trim_to(self._folder.limit_bytes)
        except (OSError, UntrustedPathError) as error:
            self.health.warn("Cannot list or delete", error)
            if isinstance(error, UntrustedPathError):
                self._folder.forget(self._folder.sizes)
        self.index.remove(self._folder.take_gone())
        self._list_some()

    def _end_epochs_before(self, epoch: int) -> None:
        parsed = {name: SegmentName.parse(name) for name in self._folder.sizes}
        own = {name: each.epoch for name, each in parsed.items() if each and each.prefix in self._kinds}
        self._folder.delete(name for name, its_epoch in own.items() if its_epoch < epoch)
        segment, content = next(iter(self._formats.values())).encode({}, epoch)
        with suppress(OSError):  # Its name keeps the epoch until there are blocks, whose names do too.
            self._folder.write(segment.name, content)
        with self._journal.lock:
            self._journal.epoch = epoch
            self._journal.tell()

    def _list_some(self) -> None:
        """Index some of the files that were there at the start, or that other workers have written."""
        epoch, segments = self._epoch, list[tuple[BlockKind, Segment]]()
        while self._unread and len(segments) < _FILES_LISTED_AT_ONCE:
            parsed = SegmentName.parse(name := self._unread.pop())
            if not parsed or parsed.is_draft or parsed.epoch < epoch:
                continue
            kind = self._kinds.get(parsed.prefix)
            if kind is None or name not in self._folder.sizes:
                continue
            try:
                with reading(self._folder.path / name) as file:
                    segments.append((kind, self._formats[kind].read_segment(file, name)))
            except _DISK_ERRORS as error:
                self._give_up(name, error)
        with self._journal.lock:
            if epoch == self._epoch:
                self.index.add(segments)
            if self._journal.is_listing and not self._unread:
                self._journal.is_listing = False
                self._journal.tell()

    def _write_segment(self, kind: BlockKind) -> bool:
        """Write some of a kind's queue, and return whether that left any."""
        form = self._formats[kind]
        count = max(1, min(MAX_BLOCKS, self._segment_bytes // form.block_bytes))
        with self._journal.lock:
            epoch, queued = self._epoch, self._queued[kind]
            blocks = {key: queued.pop(key) for key in list(islice(queued, count))}
            has_more = bool(queued)
        if not blocks:
            return False
        segment, content = form.encode({key: block.data for key, block in blocks.items()}, epoch)
        try:
            self._folder.write(segment.name, content)
        except (OSError, UntrustedPathError) as error:
            self.health.warn("Cannot write", error)
            return has_more
        with self._journal.lock:
            if epoch == self._epoch:
                self.index.remove(self._folder.take_gone())
                self.index.add([(kind, segment)])
        return has_more

    def _give_up(self, name: str, error: Exception) -> str:
        """Take a file that cannot be read out of the index, and return the cause."""
        is_damaged = isinstance(error, DamagedError)
        cause = f"{name} {error}" if is_damaged else str(error)
        if not isinstance(error, FileNotFoundError):  # Anyone may delete a file.
            self.health.warn("Cannot read", cause)
        with self._journal.lock:
            self.index.remove([name])
            self._damaged += [name] * is_damaged
        return cause

    def _queued_bytes(self) -> int:
        return sum(len(own) * self._formats[kind].block_bytes for kind, own in self._queued.items())

    def _drop_queue(self) -> None:
        self._queued = {kind: {} for kind in self._queued}
