"""Refuses a folder that the disk tier cannot use, at start-up."""

import logging
import os
from pathlib import Path

from tercet_common.errors import StartupError
from tercet_common.settings import WorkerSettings
from tercet_runtime.compilation_cache.ownership import UntrustedPathError, make_folder
from tercet_worker.kv_tiers.disk_health import DaemonThreads
from tercet_worker.kv_tiers.folder import list_names

logger = logging.getLogger(__name__)

PATIENCE_SECONDS = 10.0


def folder_path(settings: WorkerSettings) -> Path | None:
    return Path(settings.kv_offloading_dir).expanduser().absolute() if settings.kv_offloading_dir else None


def check_folder(path: Path) -> set[str]:
    """Create the folder if there is none, and return the names in it. Raises StartupError.

    A disk that hangs does not stop the start. Its folder is checked again at each use.
    """
    thread = DaemonThreads(1, "kv-disk-check")
    listing = thread.submit(_create_and_list, path)
    thread.close()
    try:
        return listing.result(PATIENCE_SECONDS)
    except TimeoutError:
        logger.warning("Starting without --kv-offloading-dir %s, until it answers", path)
        return set()
    except UntrustedPathError as error:
        raise StartupError(
            f"--kv-offloading-dir must be private, since its blocks decide replies, but {error}."
        ) from None
    except OSError as error:
        raise StartupError(f"Cannot use --kv-offloading-dir {path}: {error.strerror}.") from None


def _create_and_list(path: Path) -> set[str]:
    make_folder(path, 0o700)
    names = list_names(path)
    if not os.access(path, os.W_OK | os.X_OK):
        raise StartupError(f"Cannot write to --kv-offloading-dir {path}.")
    return names
