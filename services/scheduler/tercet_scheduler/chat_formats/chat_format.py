"""The formats in which one model writes its replies, with the tokens that its markers have."""

import enum
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property

from tercet_common.text.response_template import CALLS_FIELD, load_response_template
from tercet_common.text.tool_support import ToolSupport
from tercet_scheduler.chat_formats.call_formats import HARMONY
from tercet_scheduler.chat_formats.call_syntax import CallFormat, CallSyntax, with_texts
from tercet_scheduler.chat_formats.reasoning_formats import THINK, ReasoningFormat

_FIRST_SURROGATE = 0xD800


class Position(enum.Enum):
    """The part of a reply that the model writes first, given where its prompt ends."""

    HEADER = enum.auto()  # The header of a harmony message.
    THINKING = enum.auto()
    ANSWER = enum.auto()


@dataclass(frozen=True, kw_only=True)
class ChatFormat:
    calls: CallFormat | None = None  # None if no declared format fits the model.
    reasoning: ReasoningFormat = THINK
    is_known_to_reason: bool = False  # A flag, the template or the tokenizer shows that the model reasons.
    response_template: str = ""  # The checkpoint's own, as JSON.
    # Spellings and ids. The added tokens that occur in any marker:
    added_tokens: tuple[tuple[str, int], ...] = ()
    # Those of them that count only as tokens. Text that spells one of them is text.
    marker_tokens: tuple[tuple[str, int], ...] = ()

    @property
    def is_harmony(self) -> bool:
        return self.calls == HARMONY

    @cached_property
    def placeholders(self) -> dict[str, str]:
        """The character that stands for each marker token in a parser's input: a lone surrogate.

        Decoded output never has one, so a parser needs only text to tell a token from its spelling.
        """
        return {marker: chr(_FIRST_SURROGATE + i) for i, (marker, _) in enumerate(self.marker_tokens)}

    @cached_property
    def parsed_syntaxes(self) -> tuple[CallSyntax, ...]:
        """The syntaxes of calls as a parser sees them, with placeholders for marker tokens."""

        def convert(text: str) -> str:
            for marker in sorted(self.placeholders, key=len, reverse=True):
                text = text.replace(marker, self.placeholders[marker])
            return text

        return tuple(with_texts(each, convert) for each in self.calls.syntaxes) if self.calls else ()

    def reads_with_response_template(self, support: ToolSupport, *, with_calls: bool) -> bool:
        """A response_template reads only calls that the model's own chat template asks for."""
        if not self.response_template:
            return False
        fields = load_response_template(self.response_template).field_names
        return not with_calls or (support.lists_tools and CALLS_FIELD in fields)

    def token_ids_in(self, texts: Iterable[str]) -> frozenset[int]:
        joined = "\0".join(texts)
        return frozenset(token_id for spelling, token_id in self.added_tokens if spelling in joined)
