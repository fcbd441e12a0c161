"""Reads the fields of a JSON object, and refuses one of the wrong type by its name."""

from collections.abc import Iterable
from typing import Any, NoReturn

from tercet_common.errors import StartupError

_NOUNS = {bool: "true or false", int: "a whole number", str: "text", list: "a list", dict: "an object"}


class Fields:
    """A field that is null counts as absent."""

    def __init__(self, source: str, values: dict[str, Any]) -> None:
        """`source` names the file or the flag."""
        self.source = source
        self.values = {name: value for name, value in values.items() if value is not None}

    def get[T, Default](self, name: str, kind: type[T], default: Default) -> T | Default:
        if name not in self.values:
            return default
        if type(value := self.values[name]) is not kind:
            raise StartupError(f"`{name}` in {self.source} must be {_NOUNS[kind]}, not {value!r}.")
        return value

    def items[T](self, name: str, kind: type[T]) -> tuple[T, ...]:
        """Read a list, which is empty if it is absent."""
        values: list[T] = self.get(name, list, [])
        if not all(type(each) is kind for each in values):
            raise StartupError(f"Each of `{name}` in {self.source} must be {_NOUNS[kind]}.")
        return tuple(values)

    def size(self, name: str, default: int | None = None) -> int:
        """Read a positive number, which is required unless it has a default."""
        size = self.get(name, int, default)
        if size is None or (size < 1 and name in self.values):
            raise StartupError(f"{self.source} needs a positive `{name}`.")
        return size

    def nested(self, name: str) -> "Fields":
        return Fields(f"`{name}` of {self.source}", self.get(name, dict, {}))

    def allow_only(self, names: Iterable[str]) -> None:
        """Refuse any other field, unless it is empty."""
        for name in sorted(self.values.keys() - set(names)):
            if self.values[name] not in ({}, []):
                self.refuse(f"`{name}`")

    def require(self, name: str, *allowed: str) -> None:
        """Refuse a field that is present with another value."""
        if (value := self.get(name, str, allowed[0])) not in allowed:
            self.refuse(f"`{name}` {value!r}")

    def refuse(self, what: str) -> NoReturn:
        raise StartupError(f"{self.source} has {what}, which Tercet does not support.")
