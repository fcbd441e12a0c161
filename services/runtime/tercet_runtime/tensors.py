"""The tensors in a checkpoint's files. Files are read from start to end, and never mapped or written.

A folder may be a mounted bucket, where each page fault of a mapping would be a request of its own.
"""

import itertools
import json
import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import ml_dtypes
import numpy as np
from safetensors import SafetensorError, safe_open

from tercet_serving.checkpoint import read_json
from tercet_serving.errors import StartupError

if TYPE_CHECKING:
    from tercet_runtime.quantization.encodings import Encoding

_INDEX = "model.safetensors.index.json"
_HEADER_LENGTH_BYTES = 8

FLOAT_DTYPES = ("BF16", "F16", "F32")  # Those of a weight that is not quantized, and of most scales.
# Of the parts of quantized weights.
NUMPY_DTYPES: dict[str, np.dtype[Any]] = {
    "BF16": np.dtype(ml_dtypes.bfloat16),
    "F16": np.dtype(np.float16),
    "F32": np.dtype(np.float32),
    "F8_E4M3": np.dtype(ml_dtypes.float8_e4m3fn),
    "F8_E8M0": np.dtype(np.uint8),
    "I32": np.dtype(np.int32),
    "I8": np.dtype(np.int8),
    "U8": np.dtype(np.uint8),
}


class StoredTensor(NamedTuple):
    path: Path
    name: str
    dtype: str  # As safetensors spells it.
    shape: list[int]
    start: int = 0  # In the file.
    encoding: "Encoding | None" = None  # With one, it stands for the tensors that store a quantized weight.


# By the names that the model knows, in the order in which they are stored.
type Tensors = Mapping[str, StoredTensor]


def list_tensors(folder: Path) -> Tensors:
    tensors = {}
    for path in _weight_files(folder):
        with _open(path) as file, path.open("rb") as raw:
            # The library has checked the header, but does not tell where a tensor is.
            headers = json.loads(raw.read(int.from_bytes(raw.read(_HEADER_LENGTH_BYTES), "little")))
            for name in file.offset_keys():
                header = headers[name]
                start = raw.tell() + header["data_offsets"][0]
                tensors[name] = StoredTensor(path, name, header["dtype"], header["shape"], start)
    return tensors


def read_tensor(stored: StoredTensor) -> np.ndarray[Any, Any]:
    """One of `NUMPY_DTYPES`, some of which the library cannot give to NumPy."""
    dtype = NUMPY_DTYPES[stored.dtype]
    try:
        content = np.fromfile(
            stored.path, np.uint8, math.prod(stored.shape) * dtype.itemsize, offset=stored.start
        )
        return content.view(dtype).reshape(stored.shape)
    except (OSError, ValueError) as error:
        raise StartupError(f"Cannot read {stored.path}: {error}") from error


def read_tensors(tensors: Tensors) -> Iterator[tuple[str, Any]]:
    """Arrays, and a `Quantized` for each that has an encoding."""
    for path, own in itertools.groupby(tensors.items(), lambda item: item[1].path):
        with _open(path) as file:
            for name, stored in own:
                yield name, stored.encoding.read() if stored.encoding else file.get_tensor(stored.name)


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
