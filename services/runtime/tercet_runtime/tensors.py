"""The tensors in a checkpoint's files. Files are read from start to end, and never mapped or written.

A folder may be a mounted bucket, where each page fault of a mapping would be a request of its own.
"""

import itertools
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import ml_dtypes  # noqa: F401  (It gives NumPy bfloat16.)
import numpy as np
from safetensors import SafetensorError, safe_open

from tercet_serving.checkpoint import read_json
from tercet_serving.errors import StartupError

_INDEX = "model.safetensors.index.json"


class StoredTensor(NamedTuple):
    path: Path
    name: str
    dtype: str  # As safetensors spells it.
    shape: list[int]


# By the names that the model knows, in the order in which they are stored.
type Tensors = Mapping[str, StoredTensor]


def list_tensors(folder: Path) -> Tensors:
    tensors = {}
    for path in _weight_files(folder):
        with _open(path) as file:
            for name in file.offset_keys():
                header = file.get_slice(name)
                tensors[name] = StoredTensor(path, name, header.get_dtype(), header.get_shape())
    return tensors


def read_tensors(tensors: Tensors) -> Iterator[tuple[str, np.ndarray[Any, Any]]]:
    for path, own in itertools.groupby(tensors.items(), lambda item: item[1].path):
        with _open(path) as file:
            for name, stored in own:
                yield name, file.get_tensor(stored.name)


def _weight_files(folder: Path) -> list[Path]:
    """An index leaves out the files that hold the same weights in another form."""
    paths = sorted(folder.glob("*.safetensors"))
    files_by_tensor = read_json(folder / _INDEX).get("weight_map")
    if isinstance(files_by_tensor, dict):
        return [path for path in paths if path.name in files_by_tensor.values()] or paths
    return paths


@contextmanager
def _open(path: Path) -> Iterator[Any]:
    try:
        with safe_open(path, framework="numpy", backend="pread") as file:
            yield file
    # NumPy has no type for some of the format's, and says so with the last two.
    except (OSError, SafetensorError, AttributeError, TypeError) as error:
        raise StartupError(f"Cannot read {path}: {error}") from error
