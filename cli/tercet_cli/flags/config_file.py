"""Reads the YAML file of --config as the command line that it stands for."""

import json
import re
from collections.abc import Iterator, Mapping
from pathlib import Path

import yaml

from tercet_cli.errors import UsageError
from tercet_cli.flags.spellings import respell
from tercet_common import flag_types
from tercet_common.dataclass_flags import Arity, Flag

_TAG = "tag:yaml.org,2002:"


class _Loader(yaml.SafeLoader):  # type: ignore[misc]
    """YAML 1.1 takes 1e6 for text, where JSON and whoever wrote it mean a number."""


_Loader.add_implicit_resolver(f"{_TAG}float", re.compile(r"[-+]?\d+(\.\d*)?[eE][-+]?\d+$"), "-+0123456789")


def read_arguments(path: str, flags: Mapping[str, Flag]) -> list[str]:
    """`flags` has the command's flags by each of their spellings."""
    try:
        loader = _Loader(Path(path).expanduser().read_bytes())
        if (root := loader.get_single_node()) is None:
            return []
        if not isinstance(root, yaml.MappingNode) or not all(
            isinstance(key, yaml.ScalarNode) for key, _ in root.value
        ):
            raise UsageError(f"--config {path} must have a line such as `max-model-len: 8192` for each flag")
        loader.flatten_mapping(root)
        entries = {key.value.removeprefix("--"): value for key, value in root.value}
        return [each for key, node in entries.items() for each in _arguments(loader, key, node, flags)]
    except OSError as error:
        raise UsageError(f"--config {path} cannot be read: {error.strerror}") from error
    except yaml.MarkedYAMLError as error:  # Its own message quotes the line, which may hold a key.
        line = f"line {error.problem_mark.line + 1}: " if error.problem_mark else ""
        raise UsageError(f"--config {path} is not valid YAML: {line}{error.problem}") from None
    except yaml.YAMLError:
        raise UsageError(f"--config {path} is not text in UTF-8 or UTF-16") from None
    except (ValueError, RecursionError) as error:
        raise UsageError(f"--config {path} is not valid YAML: {error}") from None


def _arguments(loader: _Loader, key: str, node: yaml.Node, flags: Mapping[str, Flag]) -> Iterator[str]:
    if node.tag == f"{_TAG}null":
        return
    if not re.fullmatch(r"[A-Za-z][^\s=]*", key):
        raise ValueError(f"line {node.start_mark.line + 1}: {key.split('=')[0]!r} is not a flag's name")
    if "." in key:
        yield f"--{key}={_text(loader, node) if key.endswith('+') else _json(loader, node)}"
        return
    name = next(iter(respell([f"--{key}"], flags).known), None)
    if name is None:
        yield f"--{key}"  # The reader explains it.
    elif (flag := flags[name]).arity is Arity.SWITCH:
        try:
            is_on = flag_types.boolean.parse(_text(loader, node))
        except ValueError as error:
            raise ValueError(f"line {node.start_mark.line + 1}: {key} {error}") from None
        yield flag.name if is_on == (name != flag.negation) else flag.negation
    else:
        items = node.value if flag.arity is Arity.MANY and isinstance(node, yaml.SequenceNode) else [node]
        yield from (f"{name}={_text(loader, item)}" for item in items)


def _text(loader: _Loader, node: yaml.Node) -> str:
    """A scalar is taken as it is written, so that a revision 1.10 or a key 0123 keeps its digits."""
    if not isinstance(node, yaml.ScalarNode):
        return _json(loader, node)
    return node.value.replace("_", "") if node.tag == f"{_TAG}int" else node.value


def _json(loader: _Loader, node: yaml.Node) -> str:
    return json.dumps(loader.construct_object(node, deep=True), default=str)  # `default` is for dates.
