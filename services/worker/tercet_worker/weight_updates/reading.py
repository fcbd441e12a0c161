"""Reads one host's part of new weights, from a folder within --weights-dir."""

import logging
import os
import shutil
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from tercet_common import model_files
from tercet_common.errors import StartupError
from tercet_common.pooling.config import PoolingConfig
from tercet_common.pooling.reading import read_pooling
from tercet_common.settings import WorkerSettings

if TYPE_CHECKING:
    from tercet_runtime.model import FlatWeights, Model
    from tercet_runtime.weight_reloading import WeightReloader

logger = logging.getLogger(__name__)

_FILES_READ = ("*.json", "*.safetensors")


class WeightsError(Exception):
    """The weights cannot be used. The message is for the trainer."""


class OutsideError(WeightsError):
    pass


class NewWeights(NamedTuple):
    path: str  # Relative to --weights-dir, and free of links, which may come to lead elsewhere.
    fingerprint: str
    by_stage: "tuple[FlatWeights, ...]"


def weights_root(settings: WorkerSettings) -> Path | None:
    if settings.weights_dir is None:
        return None
    if not (root := Path(settings.weights_dir).expanduser().resolve()).is_dir():
        raise StartupError(f"--weights-dir {settings.weights_dir} is not a folder.")
    return root


class WeightReader:
    def __init__(
        self, root: Path, reloader: "WeightReloader", pooling: PoolingConfig | None, settings: WorkerSettings
    ) -> None:
        self._root = root
        self._reloader = reloader
        self._pooling = pooling
        self._settings = settings

    def __call__(self, path: str) -> NewWeights:
        """Load and place the weights. Any failure is a WeightsError, and leaves nothing behind."""
        try:
            return self._read(self._resolve(self._root / path))
        except WeightsError:
            raise
        except (StartupError, OSError) as error:
            cause = str(error)
        except Exception as error:  # Such as a device that is out of memory. The weights in use are whole.
            logger.exception("Loading new weights failed")
            cause = f"{type(error).__name__}: {error}"
        raise WeightsError(cause)  # With no context, whose frames would keep the arrays placed so far.

    def _read(self, folder: Path) -> NewWeights:
        if not folder.is_dir():
            raise WeightsError("It is not a folder.")
        before = self._file_versions(folder)
        overridden = model_files.apply_flags(folder, self._settings.source)
        try:
            model = self._load(overridden)
        finally:
            if overridden != folder:  # Or each update would leave a temporary folder behind.
                shutil.rmtree(overridden, ignore_errors=True)
        if self._file_versions(folder) != before:
            raise WeightsError("Its files changed while they were read. Finish saving them first.")
        path = str(folder.relative_to(self._root))
        return NewWeights(path, model.weights_fingerprint, model.weights_by_stage)

    def _load(self, folder: Path) -> "Model":
        if read_pooling(folder, self._settings) != self._pooling:
            raise WeightsError(
                "It would be pooled in another way. Save its tokenizer and sentence-transformers files too."
            )
        return self._reloader.load(folder)

    def _resolve(self, path: Path) -> Path:
        """A path that leads outside gets the same error whether or not anything is there."""
        if not (resolved := Path(os.path.realpath(path))).is_relative_to(self._root):
            raise OutsideError("It leads outside --weights-dir.")
        return resolved

    def _file_versions(self, folder: Path) -> dict[Path, tuple[int, int, int]]:
        """Check the files that may be read, and return what any write to one of them would change."""
        versions = {}
        patterns = [*_FILES_READ, *(f"*/{each}" for each in _FILES_READ if self._pooling)]
        for path in (path for pattern in patterns for path in folder.glob(pattern)):
            if not self._resolve(path).is_file():  # Opening a pipe would wait for a writer.
                raise WeightsError(f"Its {path.name} is not a regular file.")
            status = path.stat()
            versions[path] = status.st_ino, status.st_size, status.st_mtime_ns
        return versions
