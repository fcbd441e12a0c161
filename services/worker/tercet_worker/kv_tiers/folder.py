"""The disk tier's folder: its files of every build, and the limit on their total size.

Other workers may write and delete there too, and anyone may delete the folder. No lock is shared with them,
since a frozen one would keep it: each finds the others' changes by listing the folder.
"""

import errno
import fcntl
import heapq
import os
import stat
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from tercet_runtime.compilation_cache.ownership import make_folder, open_trusted_file, open_trusted_folder
from tercet_worker.kv_tiers.block_format import Bytes
from tercet_worker.kv_tiers.segments import DRAFT_SUFFIX, FILE_NAME, write_all

_FULL = (errno.ENOSPC, errno.EDQUOT)
_LISTING_SHARE = 0.002  # Of a core. So a larger folder is listed less often.


def list_names(path: Path) -> set[str]:
    """Every name in the folder, if there is one."""
    try:
        with open_trusted_folder(path) as folder:
            listing = os.open(".", os.O_RDONLY | os.O_DIRECTORY, dir_fd=folder)
    except FileNotFoundError:
        return set()
    try:
        return set(os.listdir(listing))  # noqa: PTH208  # A path could be swapped after its check.
    finally:
        os.close(listing)


@contextmanager
def reading(path: Path) -> Iterator[int]:
    with open_trusted_folder(path.parent) as folder:
        file = open_trusted_file(folder, path)
    try:
        _bypass_page_cache(file)
        yield file
    finally:
        os.close(file)


class Folder:
    """For one thread. Its methods raise OSError and UntrustedPathError."""

    def __init__(self, path: Path, limit_bytes: int) -> None:
        self.path = path
        self.limit_bytes = limit_bytes
        self.sizes: dict[str, int] = {}  # Of Tercet's files, by name.
        self._used_bytes = 0
        self._by_age: list[tuple[int, str]] = []  # A heap. A file may have been used since, or be gone.
        self._gone: list[str] = []
        self._next_listing = 0.0

    def take_gone(self) -> list[str]:
        """The names of the files that have gone since the last call, whoever deleted them."""
        gone, self._gone = self._gone, []
        return gone

    def refresh(self, *, at_once: bool = False) -> list[str]:
        """List the folder if that is due. Return the files that are new, the most recently used last."""
        if not at_once and time.monotonic() < self._next_listing:
            return []
        started = time.thread_time()
        names = list_names(self.path)
        new, gone = list(filter(FILE_NAME.fullmatch, names - self.sizes.keys())), self.sizes.keys() - names
        self._next_listing = time.monotonic() + (time.thread_time() - started) / _LISTING_SHARE
        self.forget(gone)
        if not new:
            return []
        with open_trusted_folder(self.path) as folder:
            found = [(status, name) for name in new if (status := _status_if_own(folder, name))]
        found.sort(key=lambda each: each[0].st_mtime_ns)
        for status, name in found:
            self._note(name, status)
        return [name for _, name in found]

    def write(self, name: str, content: list[Bytes]) -> None:
        """Add a file. If the disk is full before the limit is reached, older files make way there too."""
        size = sum(map(len, content))
        self.trim_to(self.limit_bytes - size)
        try:
            self._write(name, content)
        except OSError as error:
            if error.errno not in _FULL or not self.sizes:
                raise
            self.trim_to(self._used_bytes - 2 * size)
            self._write(name, content)

    def touch(self, names: Iterable[str]) -> None:
        """Mark files as used, in turn. A file's time of change is what all workers evict by."""
        with suppress(FileNotFoundError), open_trusted_folder(self.path) as folder:
            for name in names:
                with suppress(FileNotFoundError):
                    now = time.time_ns()
                    os.utime(name, ns=(now, now), dir_fd=folder, follow_symlinks=False)

    def trim_to(self, num_bytes: int) -> None:
        """Delete the least recently used files until the rest take no more."""
        while self._used_bytes > num_bytes and self.sizes:
            known_time, name = self._by_age[0]
            status = None
            with suppress(FileNotFoundError), open_trusted_folder(self.path) as folder:
                status = _status_if_own(folder, name) if name in self.sizes else None
            if status and status.st_mtime_ns != known_time:
                heapq.heapreplace(self._by_age, (status.st_mtime_ns, name))
            else:
                self.delete([name])
                heapq.heappop(self._by_age)

    def delete(self, names: Iterable[str]) -> None:
        known = self.sizes.keys() & names  # A name may come twice.
        with suppress(FileNotFoundError), open_trusted_folder(self.path) as folder:
            for name in known:
                with suppress(FileNotFoundError):
                    if _status_if_own(folder, name):
                        os.unlink(name, dir_fd=folder)
        self.forget(known)

    def forget(self, names: Iterable[str]) -> None:
        for name in list(names):
            self._used_bytes -= self.sizes.pop(name)
            self._gone.append(name)

    def _write(self, name: str, content: list[Bytes]) -> None:
        """Nothing is synced: what a power cut leaves half written fails its checksum."""
        make_folder(self.path, 0o700)
        draft = name + DRAFT_SUFFIX
        with open_trusted_folder(self.path) as folder:
            file = os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600, dir_fd=folder)
            try:
                _bypass_page_cache(file)
                write_all(file, content)
                now = time.time_ns()  # The kernel's own stamp is coarser, and may be before an earlier touch.
                os.utime(file, ns=(now, now))
                os.rename(draft, name, src_dir_fd=folder, dst_dir_fd=folder)
                self._note(name, os.fstat(file))
            except OSError:
                with suppress(OSError):
                    os.unlink(draft, dir_fd=folder)
                raise
            finally:
                os.close(file)

    def _note(self, name: str, status: os.stat_result) -> None:
        self.sizes[name] = status.st_size
        self._used_bytes += status.st_size
        if len(self._by_age) > 2 * len(self.sizes):  # Others have deleted most of them.
            self._by_age = sorted(each for each in self._by_age if each[1] in self.sizes)
        heapq.heappush(self._by_age, (status.st_mtime_ns, name))


def _status_if_own(folder: int, name: str) -> os.stat_result | None:
    """Tercet makes no links, and no files for other users."""
    try:
        status = os.stat(name, dir_fd=folder, follow_symlinks=False)
    except FileNotFoundError:
        return None
    return status if stat.S_ISREG(status.st_mode) and status.st_uid == os.geteuid() else None


def _bypass_page_cache(file: int) -> None:
    """The page cache would cost one more copy, and hold what the host tier holds already."""
    with suppress(OSError):  # Not every file system can.
        fcntl.fcntl(file, fcntl.F_SETFL, os.O_DIRECT)
