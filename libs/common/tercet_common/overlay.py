"""Makes a stand-in for a folder, in which some files are replaced and the rest are links to its own."""

import functools
import shutil
import tempfile
from collections.abc import Container, Mapping
from pathlib import Path

from tercet_common.errors import StartupError


@functools.cache
def _root() -> tempfile.TemporaryDirectory[str]:
    """It lasts as long as the process, since a model may be built from its files long after it has loaded."""
    return tempfile.TemporaryDirectory(prefix="tercet-overridden-")


def overlay(folder: Path, changes: Mapping[str, Path | str | None], copied: Container[str]) -> Path:
    """Each of `changes` is, by a file's name, another file, a new text, or None to leave it out.

    The subfolders in `copied` are copies, and not links.
    """
    try:
        stand_in = Path(tempfile.mkdtemp(prefix=f"{folder.name[:64]}-", dir=_root().name))
        for name, content in {**{path.name: path for path in folder.iterdir()}, **changes}.items():
            if name in copied:
                shutil.copytree(folder / name, stand_in / name)
            elif isinstance(content, Path):
                (stand_in / name).symlink_to(content.absolute())
            elif content is not None:
                (stand_in / name).write_text(content, "utf-8")
    except OSError as error:
        raise StartupError(f"--hf-overrides and --tokenizer need a temporary folder: {error}") from error
    return stand_in
