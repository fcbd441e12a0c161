"""One file of the cache. Its name is a digest of all that its content depends on."""

import hashlib
import logging
import os
import pickle
import time
import uuid
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tercet_runtime.compilation_cache.ownership import (
    UntrustedPathError,
    make_folder,
    open_trusted_folder,
    read_trusted,
)

logger = logging.getLogger(__name__)

_SUFFIX = ".tercet-cache"
_DIGEST_BYTES = 32
_MAX_IDLE_SECONDS = 30 * 24 * 3600


@dataclass(frozen=True)
class CacheEntry:
    """A cache file, which holds a checksum and a pickle. Failing to read or write it never stops a start.

    The checksum finds damage, and `ownership` keeps other writers out.
    """

    folder: Path
    key: str = ""

    def under(self, *facts: object) -> "CacheEntry":
        """Return the entry whose key also covers `facts`. Their `repr` must not vary between processes."""
        return CacheEntry(self.folder, hashlib.sha256(repr((self.key, facts)).encode()).hexdigest())

    def read[T](self, restore: Callable[[Any], T]) -> T | None:
        """Return `restore` of the stored value, or None if the entry is missing or unusable."""
        try:
            content = memoryview(read_trusted(self._path))
            if content[:_DIGEST_BYTES] != self._checksum(content[_DIGEST_BYTES:]):
                raise ValueError("its checksum is wrong")
            value = restore(pickle.loads(content[_DIGEST_BYTES:]))
        except (FileNotFoundError, NotADirectoryError):
            return None
        except UntrustedPathError as error:
            logger.warning("Not loading from the compilation cache, which holds code to run: %s", error)
            return None
        except Exception as error:  # Unpickling, and loading a program, can raise anything.
            logger.warning("Rebuilding %s of the compilation cache: %s", self._path, error)
            return None
        with suppress(OSError):
            os.utime(self._path)
        return value

    def write(self, make: Callable[[], object]) -> bool:
        """Store `make()` atomically, so that processes may share the folder. Return whether it was stored."""
        self._remove_idle_entries()
        try:
            make_folder(self.folder, 0o700)
            with open_trusted_folder(self.folder) as folder:
                self._write_file(folder, pickle.dumps(make(), pickle.HIGHEST_PROTOCOL))
        except Exception as error:  # A platform may be unable to serialize its programs.
            logger.warning(
                "Cannot write to --compilation-cache-dir, so the next start is slow too: %s", error
            )
            return False
        return True

    def _write_file(self, folder: int, payload: bytes) -> None:
        draft = f"{uuid.uuid4().hex}.draft{_SUFFIX}"
        # The mode is explicit so that no umask leaves a file that the next start would refuse.
        descriptor = os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o644, dir_fd=folder)
        try:
            with os.fdopen(descriptor, "wb") as file:
                file.writelines([self._checksum(payload), payload])
            os.replace(draft, self._path.name, src_dir_fd=folder, dst_dir_fd=folder)
        except OSError:
            os.unlink(draft, dir_fd=folder)
            raise

    @property
    def _path(self) -> Path:
        return self.folder / f"{self.key}{_SUFFIX}"

    def _checksum(self, payload: bytes | memoryview) -> bytes:
        """Hash the payload with the key, so that a renamed file is not mistaken for this entry."""
        digest = hashlib.sha256(self.key.encode())
        digest.update(payload)
        return digest.digest()

    def _remove_idle_entries(self) -> None:
        with suppress(OSError):  # The folder is closed to us, or another process is doing the same.
            for path in self.folder.glob(f"*{_SUFFIX}"):
                if time.time() - path.stat().st_mtime > _MAX_IDLE_SECONDS:
                    path.unlink()
