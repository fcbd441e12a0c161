"""Lists and reads the tensors in a checkpoint's safetensors files.

Files are read from start to end and never mapped: in a mounted bucket, each page fault would be a request.
"""

import itertools
import json
import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

import ml_dtypes
import numpy as np
from blake3 import blake3
from safetensors import SafetensorError, safe_open

from tercet_common.errors import StartupError
from tercet_common.model_files import CONSOLIDATED_WEIGHTS, read_json
from tercet_kernels.quantized import Quantized
from tercet_kernels.quantizing import Scheme

_INDEX = "model.safetensors.index.json"
_HEADER_LENGTH_BYTES = 8
_PARALLEL_HASH_BYTES = 1 << 20  # Below this, more threads cost more than they save.

FLOAT_DTYPES = ("BF16", "F16", "F32")  # For unquantized weights, and most scales.
# Every dtype that a weight, or a part of a quantized weight, may have.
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


class QuantizedStorage(Protocol):
    """The tensors that together store one quantized weight. `quantization/encodings.py` has the kinds."""

    @property
    def is_transposed(self) -> bool:
        """Whether a 16-bit checkpoint has the weight's last two axes swapped."""

    @property
    def parts(self) -> list["StoredTensor"]: ...

    @property
    def scheme(self) -> Scheme: ...

    def read(self) -> Quantized: ...


@dataclass
class StoredTensor:
    path: Path
    name: str
    dtype: str  # As safetensors spells it.
    shape: list[int]
    start: int = 0  # Its byte offset in the file.
    encoding: QuantizedStorage | None = None  # Set if this stands for the tensors of a quantized weight.
    digest: str | None = None  # The hash of its bytes, once they have been read.


# By the names that the model knows, in the order in which they are stored.
type Tensors = Mapping[str, StoredTensor]


def list_tensors(folder: Path) -> Tensors:
    tensors: dict[str, StoredTensor] = {}
    index = read_json(folder / _INDEX).get("weight_map")
    files_by_tensor = index if isinstance(index, dict) else {}
    for path in _weight_files(folder, files_by_tensor):
        with _open(path) as file, path.open("rb") as raw:
            # The library has checked the header, but does not tell where a tensor is.
            headers = json.loads(raw.read(int.from_bytes(raw.read(_HEADER_LENGTH_BYTES), "little")))
            for name in file.offset_keys():
                if other := tensors.get(name):
                    if _choose_file(name, other.path, path, files_by_tensor) == other.path:
                        continue
                    del tensors[name]  # So that it takes its place in the order of this file.
                header = headers[name]
                start = raw.tell() + header["data_offsets"][0]
                tensors[name] = StoredTensor(path, name, header["dtype"], header["shape"], start)
    return tensors


def read_tensor(stored: StoredTensor) -> np.ndarray[Any, Any]:
    """Read one tensor without the safetensors library, which cannot give NumPy every dtype."""
    dtype = NUMPY_DTYPES[stored.dtype]
    try:
        content = np.fromfile(
            stored.path, np.uint8, math.prod(stored.shape) * dtype.itemsize, offset=stored.start
        )
        return _hashed(stored, content.view(dtype).reshape(stored.shape))
    except (OSError, ValueError) as error:
        raise StartupError(f"Cannot read {stored.path}: {error}") from error


def read_tensors(tensors: Tensors) -> Iterator[tuple[str, Any]]:
    """Yield each name with its array, or with a `Quantized` if it has an encoding."""
    for path, own in itertools.groupby(tensors.items(), lambda item: item[1].path):
        with _open(path) as file:
            for name, stored in own:
                if stored.encoding:
                    yield name, stored.encoding.read()
                else:
                    yield name, _hashed(stored, file.get_tensor(stored.name))


def _hashed(stored: StoredTensor, values: np.ndarray[Any, Any]) -> np.ndarray[Any, Any]:
    """Note the digest of the values that were just read for `stored`, and pass them on."""
    threads = blake3.AUTO if values.nbytes >= _PARALLEL_HASH_BYTES else 1
    digest = blake3(values.reshape(-1).view(np.uint8).data, max_threads=threads).hexdigest()
    if stored.digest not in (None, digest):
        raise StartupError(f"Tensor {stored.name!r} in {stored.path} changed while the model was loading.")
    stored.digest = digest
    return values


def _weight_files(folder: Path, files_by_tensor: Mapping[str, object]) -> list[Path]:
    """Return the files that the index names, or else all but Mistral's consolidated copy."""
    paths = sorted(folder.glob("*.safetensors"))
    indexed = [path for path in paths if path.name in files_by_tensor.values()]
    return indexed or [path for path in paths if not path.match(CONSOLIDATED_WEIGHTS)] or paths


def _choose_file(name: str, first: Path, second: Path, files_by_tensor: Mapping[str, object]) -> Path:
    """Return whichever of two files the index names for a tensor that is in both."""
    for path in (first, second):
        if path.name == files_by_tensor.get(name):
            return path
    raise StartupError(
        f"Tensor {name!r} is in both {first.name} and {second.name}. "
        f"Remove the file that does not belong in {first.parent}, or add a {_INDEX}."
    )


@contextmanager
def _open(path: Path) -> Iterator[Any]:
    try:
        with safe_open(path, framework="numpy", backend="pread") as file:
            yield file
    # NumPy has no type for some of the format's, and says so with the last two.
    except (OSError, SafetensorError, AttributeError, TypeError) as error:
        raise StartupError(f"Cannot read {path}: {error}") from error
