"""Reads prompt embeddings from what `torch.save` wrote, without torch and without running the file.

The file is a zip archive with a pickle, which describes a tensor, and the storage that the tensor views.
The pickle may use only the few opcodes and names that such a description needs, and each name stands for a
function of this module. No result is larger than the file.
"""

import io
import math
import pickle
import pickletools
import zipfile
from typing import Any, NamedTuple

import numpy as np

from tercet.v1 import inference_pb2 as pb

_MAX_PICKLE_BYTES = 4096
_MAX_ENTRIES = 256
_ENTRY_SIGNATURE = b"PK\x01\x02"
# None of these builds an object, hashes a value, or makes the unpickler allocate by a number in the file.
_OPCODES = frozenset(
    "PROTO FRAME STOP MARK GLOBAL STACK_GLOBAL REDUCE BINPERSID BINPUT BINGET MEMOIZE NEWTRUE NEWFALSE "  # noqa: SIM905
    "BININT BININT1 BININT2 LONG1 BINUNICODE SHORT_BINUNICODE EMPTY_TUPLE TUPLE TUPLE1 TUPLE2 TUPLE3".split()
)
_EXPECTED = "must be one dense tensor of floats, as torch.save writes it"


class _StorageType(NamedTuple):
    stored_as: str  # NumPy's name. It has no bfloat16, whose bits are only moved.
    dtype: pb.EmbedsDtype.ValueType


class _Storage(NamedTuple):
    type: _StorageType
    key: str


class _Tensor(NamedTuple):
    storage: _Storage
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]  # Counted in values, as is the offset.


class _Refusal(ValueError):
    pass


def _rebuild_tensor(
    storage: Any, offset: Any, shape: Any, strides: Any, needs_grad: Any, hooks: Any
) -> _Tensor:
    if type(storage) is not _Storage or any(type(n) is not int or n < 0 for n in (offset, *shape, *strides)):
        raise _Refusal(_EXPECTED)
    return _Tensor(storage, offset, shape, strides)


_NAMES: dict[str, object] = {
    "torch._utils._rebuild_tensor_v2": _rebuild_tensor,
    "torch._utils._rebuild_parameter": lambda tensor, needs_grad, hooks: tensor,
    "collections.OrderedDict": lambda: None,  # The tensor's hooks, of which none is saved.
    "torch.FloatStorage": _StorageType("<f4", pb.EMBEDS_DTYPE_FLOAT32),
    "torch.DoubleStorage": _StorageType("<f8", pb.EMBEDS_DTYPE_FLOAT32),
    "torch.HalfStorage": _StorageType("<f2", pb.EMBEDS_DTYPE_FLOAT16),
    "torch.BFloat16Storage": _StorageType("<u2", pb.EMBEDS_DTYPE_BFLOAT16),
}


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> object:
        if (full_name := f"{module}.{name}") not in _NAMES:
            raise _Refusal(f"{_EXPECTED}, but its pickle names {full_name[:100]!r}")
        return _NAMES[full_name]

    def persistent_load(self, reference: Any) -> _Storage:
        _, storage_type, key, _device, _size = reference
        if type(storage_type) is not _StorageType or type(key) is not str:
            raise _Refusal(_EXPECTED)
        return _Storage(storage_type, key)


def read_torch_file(file: bytes) -> pb.PromptEmbeds:
    """Raises a ValueError whose message continues the field's name."""
    try:
        if file.count(_ENTRY_SIGNATURE) > _MAX_ENTRIES:  # zipfile would read the whole list of them.
            raise _Refusal(_EXPECTED)
        with zipfile.ZipFile(io.BytesIO(file)) as archive:
            tensor = _unpickle(_read_entry(archive, "data.pkl"))
            if _read_entry(archive, "byteorder", default=b"little") != b"little":
                raise _Refusal("must be saved on a little-endian machine")
            return _gather(tensor, _read_entry(archive, f"data/{tensor.storage.key}"))
    except _Refusal:
        raise
    except Exception:  # A damaged archive or pickle can raise anything.
        raise _Refusal(_EXPECTED) from None


def _read_entry(archive: zipfile.ZipFile, name: str, default: bytes = b"") -> bytes:
    """All entries are in one folder, whose name is the saver's choice."""
    for entry in archive.infolist():
        if entry.filename.partition("/")[2] == name:
            if entry.compress_type != zipfile.ZIP_STORED:
                raise _Refusal(f"{_EXPECTED}, which is not compressed")
            return archive.read(entry)
    return default


def _unpickle(source: bytes) -> _Tensor:
    if len(source) > _MAX_PICKLE_BYTES or any(
        op.name not in _OPCODES for op, _, _ in pickletools.genops(source)
    ):
        raise _Refusal(_EXPECTED)
    if type(tensor := _Unpickler(io.BytesIO(source)).load()) is not _Tensor:
        raise _Refusal(_EXPECTED)
    return tensor


def _gather(tensor: _Tensor, stored: bytes) -> pb.PromptEmbeds:
    shape, strides, kind = tensor.shape, tensor.strides, tensor.storage.type
    if len(shape) == 3 and shape[0] == 1:  # A batch of one, as a tokenizer and an embedding layer give.
        shape, strides = shape[1:], strides[1:]
    if len(shape) != 2 or 0 in shape:
        raise _Refusal(f"must have the shape [tokens, width], not {list(tensor.shape[:8])}")
    values = np.frombuffer(stored, kind.stored_as)
    last = tensor.offset + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
    if last >= len(values) or math.prod(shape) > len(values):
        raise _Refusal("has a shape with more values than it stores; save tensor.contiguous()")
    byte_strides = [stride * values.itemsize for stride in strides]
    rows = np.ndarray(shape, values.dtype, values, tensor.offset * values.itemsize, byte_strides)
    if rows.itemsize == 8:
        with np.errstate(all="ignore"):  # What overflows is refused later, as infinite.
            rows = rows.astype("<f4")
    return pb.PromptEmbeds(data=rows.tobytes(), dtype=kind.dtype, width=shape[1])
