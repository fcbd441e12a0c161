"""Cell keys that Tercet makes up, and the files that pass them on. Only a file's owner can read it.

Roles that start apart share a --cell-key-file. `tercet serve` passes its key to the same user's
`tercet profile`: while the cell runs, each worker's address names a file that holds it.
"""

import logging
import os
import secrets
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from urllib.parse import quote

from tercet_common import flag_types
from tercet_common.errors import StartupError

logger = logging.getLogger(__name__)


def read_key_file(path: Path, *, may_create: bool) -> str:
    """Returns the key in a --cell-key-file. Roles that create it at the same time all get one key."""
    try:
        if may_create and not path.exists():
            _create_key_file(path)
        return str(flag_types.key.parse(path.read_text("utf-8-sig").strip()))
    except OSError as error:
        raise StartupError(f"cannot use --cell-key-file {path}: {error.strerror}") from None
    except ValueError:
        raise StartupError(f"--cell-key-file {path} must hold one word of printable ASCII") from None


def _create_key_file(path: Path) -> None:
    with tempfile.NamedTemporaryFile("w", dir=path.parent) as file:
        print(secrets.token_urlsafe(), file=file, flush=True)
        os.fsync(file.fileno())
        with suppress(FileExistsError):  # Unlike a rename, a link never replaces another role's file.
            os.link(file.name, path)


@contextmanager
def saved_key(key: str, worker_addresses: Iterable[str]) -> Iterator[None]:
    """Keeps the key on disk until the block ends. A cell serves even if that fails."""
    paths = []
    try:
        for address in worker_addresses:
            paths.append(path := _key_file(address))
            path.parent.mkdir(0o700, parents=True, exist_ok=True)
            path.unlink(missing_ok=True)  # A cell that was killed may have left it.
            with os.fdopen(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "w") as file:
                file.write(key)
    except (OSError, RuntimeError) as error:  # The second is for a user with no home folder.
        logger.warning("cannot save the cell key, so `tercet profile` cannot trace this cell: %s", error)
    try:
        yield
    finally:
        for path in paths:
            with suppress(OSError):
                path.unlink()


def find_key(worker_address: str) -> str | None:
    """Returns the key of the worker at that address, if this user's `tercet serve` has saved one."""
    try:
        return _key_file(worker_address).read_text()
    except (OSError, RuntimeError):
        return None


def _key_file(worker_address: str) -> Path:
    state = os.environ.get("XDG_STATE_HOME") or Path.home() / ".local" / "state"
    return Path(state, "tercet", "cell-keys", quote(worker_address, safe=":[]"))
