"""Declares flags that set nothing: each is either accepted with a line in the log, or refused with advice.

A declaration is a list of names with spaces between, as in "block-size ~enforce-eager cpu-offload-params+".
A switch begins with ~, and a flag that takes several values ends with +. A short form follows a slash.
"""

from collections.abc import Callable, Iterator
from typing import NamedTuple

from tercet_common import flag_types as types
from tercet_common.dataclass_flags import Arity, Flag

_UNSUPPORTED = "is not supported by this version"


class Ignored(NamedTuple):
    """What such a flag parses to if it asks for something that Tercet does not do."""

    reason: str


def _declare(names: str, parse: Callable[[str], Ignored | None]) -> Iterator[Flag]:
    for declared in names.split():
        name, _, short = declared.strip("~+").partition("/")
        arity = Arity.SWITCH if declared[0] == "~" else Arity.MANY if declared[-1] == "+" else Arity.ONE
        yield Flag(name.replace("-", "_"), types.FlagType("", parse), arity=arity, short=short or None)


def ignored(names: str, reason: str) -> Iterator[Flag]:
    """Flags that tune what Tercet lacks."""
    return _declare(names, lambda _: Ignored(reason))


def ignored_unless(names: str, value: str, reason: str) -> Iterator[Flag]:
    """Likewise, but `value` is what Tercet does anyway, and is not logged. A switch's is on or off."""
    return _declare(names, lambda text: None if _is_among(text, (value,)) else Ignored(reason))


def ignored_but_for_keys(names: str, keys: tuple[str, ...], reason: str, advice: str) -> Iterator[Flag]:
    """JSON flags that tune what Tercet lacks, apart from `keys`, which would change the output."""

    def parse(text: str) -> Ignored:
        given = types.parse_json(text, dict, "a JSON object")
        if refused := [key for key in keys if given.get(key)]:
            raise ValueError(f"has {refused[0]!r}, which {_UNSUPPORTED}: {advice}")
        return Ignored(reason)

    return _declare(names, parse)


def refused(names: str, advice: str) -> Iterator[Flag]:
    """Flags that would change the output or its safety. A switch among them may be turned off."""
    for name in names.split():
        yield from only(name, ("off",) if name[0] == "~" else (), advice)


def only(names: str, accepted: tuple[str, ...], advice: str) -> Iterator[Flag]:
    """Flags that are refused unless they ask for what Tercet does anyway."""

    def parse(text: str) -> None:
        if not _is_among(text, accepted):
            # A value that is never accepted may be a secret, and a switch's says nothing.
            shown = f"{text!r} " if set(accepted) - {"on", "off"} else ""
            raise ValueError(f"{shown}{_UNSUPPORTED}: {advice}")

    return _declare(names, parse)


def _is_among(text: str, values: tuple[str, ...]) -> bool:
    if values in (("on",), ("off",)):
        return types.boolean.format(types.boolean.parse(text)) in values
    return text in values
