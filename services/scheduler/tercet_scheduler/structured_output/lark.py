"""Collects the rules of a grammar in llguidance's Lark, and the JSON schemas that they refer to.

llguidance's lexer takes the longest match and never backtracks. So text that is free up to a marker must be
one terminal with that marker, and must be unable to run past it.
"""

import json
import re
from collections.abc import Iterable, Mapping
from typing import Any

import llguidance
from llguidance.gbnf_to_lark import any_to_lark

from tercet_scheduler.chat_formats.call_syntax import OPTIONAL_WHITESPACE
from tercet_scheduler.structured_output.spec import GrammarError

ANYTHING = "/(?s:.*)/"
# Bounded, since a small model that is free to write whitespace writes it until `max_tokens`.
WHITESPACE = r"/[ \n]{1,12}/?"
_JSON_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}


def with_json_layout(schema: dict[str, Any]) -> dict[str, Any]:
    return schema | {"x-guidance": _JSON_LAYOUT}


def regex_terminal(regex: str) -> str:
    if (len(regex) - len(regex.rstrip("\\"))) % 2:  # llguidance would drop it unseen.
        raise GrammarError("the regex ends in a lone backslash")
    return f"/{llguidance.regex_to_lark(regex, use_ascii='d')}/" if regex else ""


def as_lark(grammar: str) -> str:
    """Convert a client's grammar, if it is GBNF."""
    try:
        return any_to_lark(grammar)
    except Exception as error:  # The GBNF parser raises nothing narrower.
        raise GrammarError(f"it is neither Lark nor GBNF: {error}") from error


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", r"\u007f")


def either(alternatives: Iterable[str]) -> str:
    return f"({' | '.join(dict.fromkeys(alternatives))})"


def without(markers: Iterable[str], text: str = ANYTHING) -> str:
    """Write a terminal's expression for those matches of `text` that contain none of the markers."""
    literals = [literal(marker) for marker in markers]
    return f"({text} & ~({ANYTHING} {either(literals)} {ANYTHING}))" if literals else text


class Lark:
    def __init__(self, marker_ids: Mapping[str, int]) -> None:
        """`marker_ids` has the tokens that llguidance takes as special, which text cannot spell."""
        self.lines: list[str] = []
        self.schemas: dict[str, dict[str, Any]] = {}  # By name. llguidance can compile each as it is.
        self.marker_ids = marker_ids
        spellings = "|".join(map(re.escape, sorted(marker_ids, key=len, reverse=True)))
        self._tokens = re.compile(f"({spellings or '(?!)'})")
        self._names: dict[tuple[str, str], str] = {}

    def rule(self, body: str) -> str:
        return self._named("rule", body)

    def terminal(self, body: str) -> str:
        return self._named("TERMINAL", body)

    def new_rule_name(self) -> str:
        """Reserve a name for a rule that refers to itself. Complete it with `define`."""
        name = f"rule_{len(self._names)}"
        self._names["reserved", name] = name
        return name

    def define(self, name: str, body: str) -> None:
        self.lines.append(f"{name}: {body}")

    def json(self, schema: dict[str, Any]) -> str:
        """Refer to a schema as a grammar of its own, so that its `$ref`s resolve as its author meant."""
        name = self._names.setdefault(("json", json.dumps(schema)), f"schema_{len(self._names)}")
        self.schemas[name] = schema
        return f"@{name}"

    def exactly(self, text: str) -> str:
        """Match a text, with each special token in it as that token."""
        parts = filter(None, self._tokens.split(text))
        return " ".join(
            f"<[{self.marker_ids[each]}]>" if each in self.marker_ids else literal(each) for each in parts
        )

    def loosely(self, text: str) -> str:
        """Match a declared text, whose line breaks and outer spaces are optional."""
        return f" {WHITESPACE} ".join(map(self.exactly, OPTIONAL_WHITESPACE.split(text))).strip()

    def up_to(self, marker: str, text: str) -> str:
        """Match the terminal's expression `text`, which cannot contain the marker, and then the marker."""
        start = self._tokens.split(marker)[0]
        first = self.terminal(f"{text} {literal(start)}" if start else text)
        return f"{first} {self.exactly(marker.removeprefix(start))}"

    def lazily_up_to(self, marker: str, text: str) -> str:
        """Like `up_to`, for a `text` that could contain the marker. Its first appearance ends the match."""
        if self._tokens.search(marker):
            return self.up_to(marker, text)
        return self._named("lazy", f"{self.terminal(text)} {literal(marker)}", "[lazy]")

    def _named(self, kind: str, body: str, options: str = "") -> str:
        if (kind, body) not in self._names:
            self._names[kind, body] = name = f"{kind}_{len(self._names)}"
            self.define(name + options, body)
        return self._names[kind, body]
