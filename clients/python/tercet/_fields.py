"""Puts callers' values into messages, naming the field of any that does not fit."""

import json
import reprlib
from collections.abc import Collection, Mapping
from typing import Any

from google.protobuf.descriptor import FieldDescriptor
from google.protobuf.message import Message

from tercet._errors import invalid
from tercet.v1 import inference_pb2 as pb

_KINDS = {
    FieldDescriptor.TYPE_BOOL: "true or false",
    FieldDescriptor.TYPE_DOUBLE: "a number",
    FieldDescriptor.TYPE_INT32: "a 32-bit integer",
    FieldDescriptor.TYPE_INT64: "a 64-bit integer",
    FieldDescriptor.TYPE_UINT32: "an unsigned 32-bit integer",
    FieldDescriptor.TYPE_STRING: "Unicode text",
}


def join_path(path: str, name: str) -> str:
    return f"{path}.{name}" if path else name


def build[M: Message](kind: type[M], path: str, /, **fields: Any) -> M:
    """Makes a message. `path` is where the caller gave these values."""
    message = kind()
    for name, value in fields.items():
        message.MergeFrom(build_field(kind, name, value, join_path(path, name)))
    return message


def build_field[M: Message](kind: type[M], name: str, value: Any, path: str) -> M:
    """Makes a message with one field set, from the value that the caller gave at `path`."""
    field = kind.DESCRIPTOR.fields_by_name[name]
    expected = _KINDS.get(field.type)
    if expected and field.is_repeated and value is not None:
        value = as_list(value, path)
        expected = f"a list with each item {expected}"
    try:
        return kind(**{name: value})
    except (TypeError, ValueError, OverflowError):
        raise invalid(path, f"must be {expected}, not {reprlib.repr(value)}") from None


def as_list(value: Any, path: str, expected: str = "a list") -> list[Any]:
    if isinstance(value, str | bytes | Mapping) or not isinstance(value, Collection):
        raise invalid(path, f"must be {expected}, not {reprlib.repr(value)}")
    return list(value)


def as_mapping(value: Any, path: str) -> Mapping[Any, Any]:
    if not isinstance(value, Mapping):
        raise invalid(path, f"must be a mapping, not {reprlib.repr(value)}")
    return value


def known_items(value: Any, path: str, names: Collection[str]) -> dict[str, Any]:
    """Returns the items of a mapping that are not None, and refuses any whose key is not in `names`."""
    items = {key: item for key, item in as_mapping(value, path).items() if item is not None}
    for key in items:
        if key not in names:
            raise invalid(join_path(path, str(key)), "is not supported")
    return items


def truncation_side(side: Any) -> pb.TruncationSide.ValueType:
    if side not in ("left", "right"):
        raise invalid("truncation_side", f'must be "left" or "right", not {reprlib.repr(side)}')
    return pb.TRUNCATION_SIDE_LEFT if side == "left" else pb.TRUNCATION_SIDE_RIGHT


def json_text(value: Any, path: str) -> str | None:
    """Returns `value` as JSON. A string is taken to be JSON already."""
    if value is None or isinstance(value, str):
        return value
    try:
        return json.dumps(value, ensure_ascii=False, allow_nan=False)
    except (TypeError, ValueError, RecursionError) as error:
        raise invalid(path, f"cannot be written as JSON: {error}") from None
