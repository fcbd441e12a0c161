"""Rewrites vLLM's other spellings of flags as the plain ones, and sets aside the flags that are unknown."""

import json
import logging
import re
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

from tercet_cli.errors import UsageError
from tercet_cli.flags.vllm_flags import ALIASES
from tercet_common.flag_types import parse_suffixed

logger = logging.getLogger(__name__)

# Negative numbers, and text with a space in it, are values even though they begin with a dash.
_FLAG = re.compile(r"(--?[A-Za-z][^\s=.]*)(?:\.([^\s=]*))?(?:=(.*))?", re.DOTALL)
_OPTIMIZATION_LEVEL = re.compile(r"^-O(?=\d$)")


class Arguments(NamedTuple):
    known: list[str]  # With the positional ones.
    unknown_flags: list[str]


def respell(arguments: Sequence[str], spellings: Collection[str]) -> Arguments:
    """`spellings` are the command's own. Flags such as `--name.key value` become one `--name=JSON`."""
    known: list[str] = []
    unknown: list[str] = []
    objects: dict[str, dict[str, Any]] = {}
    remaining = iter(arguments)
    for argument in remaining:
        if argument == "--":
            known += [argument, *remaining]
        elif not (match := _FLAG.fullmatch(_OPTIMIZATION_LEVEL.sub("-O=", argument))):
            known.append(argument)
        elif (name := _plain_name(match[1], spellings)) not in spellings:
            unknown.append(match[1].replace("_", "-"))
        elif match[2] is None:
            known.append(name if match[3] is None else f"{name}={match[3]}")
        else:
            value = next(remaining, "--") if match[3] is None else match[3]
            if match[3] is None and value.startswith("--"):
                raise UsageError(f"{name}.{match[2]} needs a value")
            if name not in objects:
                known.append(f"{name}.")  # Keeps its place, which may end another flag's list of values.
            _set_key(objects.setdefault(name, {}), name, match[2], value)
    return Arguments(_with_objects(known, objects), list(dict.fromkeys(unknown)))


def _plain_name(given: str, spellings: Collection[str]) -> str:
    """In vLLM, --disable-x turns off --enable-x, and --enable-x turns off --disable-x."""
    name = given.replace("_", "-")
    if name in spellings:
        return name
    for prefix, opposite in (("--enable-", "--no-disable-"), ("--disable-", "--no-enable-")):
        if name.startswith(prefix):
            return opposite + name.removeprefix(prefix)
    return ALIASES.get(name, name)


def _set_key(target: dict[str, Any], name: str, path: str, text: str) -> None:
    """A path that ends with + appends to a list, and its text has commas between the items."""
    *parents, key = keys = path.removesuffix("+").split(".")
    if not all(keys):
        raise UsageError(f"{name}.{path} has an empty key")
    for parent in parents:
        if not isinstance(target := target.setdefault(parent, {}), dict):
            raise UsageError(f"{name}.{path} is within {parent!r}, which was given a value of its own")
    _merge(target, {key: text.split(",") if path.endswith("+") else _read_value(text)})


def _merge(target: dict[str, Any], given: dict[str, Any]) -> None:
    for key, value in given.items():
        match target.get(key), value:
            case dict(earlier), dict():
                _merge(earlier, value)
            case list(earlier), list():
                earlier.extend(value)
            case _:
                target[key] = value


def _read_value(text: str) -> Any:
    """Recipes write True and False, and a template would take the text "False" for true."""
    for read in (json.loads, parse_suffixed):
        try:
            return read(text)
        except (ValueError, RecursionError):
            continue
    return {"True": True, "False": False}.get(text, text)


def _with_objects(arguments: list[str], objects: dict[str, dict[str, Any]]) -> list[str]:
    """As in vLLM, a flag's dotted keys replace any whole value that it has, wherever that is given."""
    for name in objects.keys() & {argument.partition("=")[0] for argument in arguments}:
        logger.warning("%s is given both whole and by its keys, and only the keys count", name)
    written = {f"{name}.": f"{name}={json.dumps(value)}" for name, value in objects.items()}
    arguments = [written.get(argument, argument) for argument in arguments]
    end = arguments.index("--") if "--" in arguments else len(arguments)
    return [*arguments[:end], *written.values(), *arguments[end:]]
