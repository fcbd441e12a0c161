"""Describes a grammar as plain data. Equal specs share one compiled grammar."""

from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from tercet_scheduler.chat_formats.chat_format import ChatFormat, Position

ANY_OBJECT = '{"type": "object"}'  # A grammar holds all of this schema, so it needs no final check.


class Format(NamedTuple):
    kind: Literal["json", "regex", "choice", "grammar", "structural_tag"]
    text: str  # For a choice, a JSON list of strings.
    added_tokens: tuple[tuple[str, int], ...] = ()  # The spellings and ids of those in a structural tag.


class Calls(NamedTuple):
    parameters: tuple[tuple[str, str], ...]  # Each function's name and JSON schema.
    parallel: bool


@dataclass(frozen=True, kw_only=True)
class GrammarSpec:
    """A format, tool calls or both. With both, the model picks one of the two."""

    format: Format | None
    calls: Calls | None = None
    # The model writes freely, and is bound only once it opens a call. Without `calls`, it cannot open one.
    allows_text: bool = False
    position: Position = Position.ANSWER
    chat_format: ChatFormat = field(default_factory=ChatFormat)

    @property
    def num_chars(self) -> int:
        texts = [schema for _, schema in self.calls.parameters] if self.calls else []
        return sum(map(len, texts)) + (len(self.format.text) if self.format else 0)


class Grammar(NamedTuple):
    spec: GrammarSpec
    field: str  # Named in the error if the spec cannot be enforced.


class GrammarError(Exception):
    """Why a spec cannot be enforced."""
