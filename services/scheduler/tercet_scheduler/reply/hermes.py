"""Reads tool calls in the Hermes format as the text arrives:

    <tool_call>
    {"name": "get_weather", "arguments": {"city": "Oslo"}}
    </tool_call>

A call is announced as soon as its name is known and its arguments begin. Until then, text that turns
out not to be a call goes back to being content.
"""

import re
import uuid
from collections.abc import Callable

import orjson

from tercet_scheduler.reply.piece import CallPiece, Piece
from tercet_scheduler.text.markers import CALL_CLOSE, CALL_OPEN, split_before_partial

_NAME_THEN_ARGUMENTS = re.compile(
    r'\s*\{\s*"name"\s*:\s*("(?:[^"\\]|\\.)*")\s*,\s*"(?:arguments|parameters)"\s*:\s*\{'
)


class _Nesting:
    """Follows JSON just far enough to tell strings from structure."""

    def __init__(self) -> None:
        self.depth = 0
        self.in_string = False
        self._escaped = False

    def meets_tag(self, char: str) -> bool:
        return char == "<" and not self.in_string

    def step(self, char: str) -> None:
        if self._escaped:
            self._escaped = False
        elif char == '"':
            self.in_string = not self.in_string
        elif self.in_string:
            self._escaped = char == "\\"
        else:
            self.depth += (char in "{[") - (char in "}]")


class HermesParser:
    """Each state reads from the start of a text, and gives back what it leaves for the next state."""

    def __init__(self, *, parallel: bool, only_calls: bool) -> None:
        self._parallel = parallel
        self._only_calls = only_calls
        self.num_calls = 0
        self._state: Callable[[str, Piece], str] = self._read_content
        self._partial_tag = ""
        self._blanks: (
            list[str] | None
        ) = []  # Content since the start or the last call, while it is all blank.
        self._head: list[str] = []  # What follows the opening tag of a call that is not yet announced.
        self._nesting = _Nesting()
        self._may_stream = False

    def push(self, text: str, piece: Piece) -> None:
        text, self._partial_tag = self._partial_tag + text, ""
        while text:
            text = self._state(text, piece)

    def flush(self, piece: Piece) -> None:
        if self._state == self._read_head:
            self._give_up_call(piece)
        elif self._state == self._read_content:
            self._add_content(self._partial_tag, piece)
        if self._blanks and not self.num_calls:
            piece.text += self._blanks

    def _read_content(self, text: str, piece: Piece) -> str:
        content, opened, rest = text.partition(CALL_OPEN)
        if opened:
            self._state, self._head, self._nesting, self._may_stream = self._read_head, [], _Nesting(), True
        else:
            content, self._partial_tag = split_before_partial(content, CALL_OPEN)
        self._add_content(content, piece)
        return rest

    def _read_head(self, text: str, piece: Piece) -> str:
        nesting = self._nesting
        for index, char in enumerate(text):
            if nesting.meets_tag(char) or not (nesting.depth or char == "{" or char.isspace()):
                self._give_up_call(piece)
                return text[index:]
            self._head.append(char)
            nesting.step(char)
            if nesting.depth == 2 and self._may_stream:
                self._may_stream = False
                if name := _leading_name("".join(self._head)):
                    self._announce(name, "{", piece)
                    self._state = self._read_arguments
                    return text[index + 1 :]
            elif not nesting.depth and not char.isspace():
                if call := _whole_call("".join(self._head)):
                    self._announce(*call, piece)
                    self._state = self._read_closing
                else:
                    self._give_up_call(piece)
                return text[index + 1 :]
        return ""

    def _read_arguments(self, text: str, piece: Piece) -> str:
        end = 0
        while end < len(text) and self._nesting.depth > 1 and not self._nesting.meets_tag(text[end]):
            self._nesting.step(text[end])
            end += 1
        if end and self._shows_call():
            piece.calls.setdefault(self.num_calls - 1, CallPiece()).arguments.append(text[:end])
        if end < len(text):
            self._state = self._read_closing
        return text[end:]

    def _read_closing(self, text: str, piece: Piece) -> str:
        """Skips what is left of the call's object, and the closing tag if the model wrote one."""
        for index, char in enumerate(text):
            if self._nesting.meets_tag(char) or not (self._nesting.depth > 0 or char.isspace()):
                rest = text[index:]
                if rest != CALL_CLOSE and CALL_CLOSE.startswith(rest):
                    self._partial_tag = rest
                    return ""
                self._state = self._read_content
                return rest.removeprefix(CALL_CLOSE)
            self._nesting.step(char)
        return ""

    def _announce(self, name: str, arguments: str, piece: Piece) -> None:
        self._blanks = []
        self.num_calls += 1
        if self._shows_call():
            piece.calls[self.num_calls - 1] = CallPiece(f"call_{uuid.uuid4().hex[:24]}", name, [arguments])

    def _shows_call(self) -> bool:
        return self._parallel or self.num_calls == 1

    def _give_up_call(self, piece: Piece) -> None:
        self._state = self._read_content
        self._add_content(CALL_OPEN + "".join(self._head), piece)

    def _add_content(self, content: str, piece: Piece) -> None:
        """Blanks that only surround calls are dropped, so that a reply of calls has no content."""
        if not content or self._only_calls:
            return
        if self._blanks is not None and content.isspace():
            self._blanks.append(content)
        else:
            piece.text += [*(self._blanks or ()), content]
            self._blanks = None


def _leading_name(head: str) -> str | None:
    match = _NAME_THEN_ARGUMENTS.fullmatch(head)
    try:
        return orjson.loads(match[1]) if match else None
    except orjson.JSONDecodeError:
        return None


def _whole_call(text: str) -> tuple[str, str] | None:
    """Reads a call that could not be streamed: its name comes last, or it has no arguments."""
    try:
        call = orjson.loads(text)
        name, arguments = call.get("name"), call.get("arguments", call.get("parameters")) or {}
        if isinstance(arguments, str):
            arguments = orjson.loads(arguments)
        if name and isinstance(name, str) and isinstance(arguments, dict):
            return name, orjson.dumps(arguments).decode()
    except (orjson.JSONDecodeError, orjson.JSONEncodeError):
        pass
    return None
