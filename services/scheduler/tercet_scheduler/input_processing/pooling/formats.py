"""How a text or a pair becomes a model's input: between special tokens, or by a template."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Protocol

from tercet_scheduler.errors import bad_field, invalid, quoted
from tercet_scheduler.text.pooling_tokenizer import Frame, PoolingTokenizer

type Row = tuple[str, ...]  # A text, or a query and a document.

_ROLES = {1: ("user",), 2: ("query", "document")}  # By the length of a row.
_FILLERS = ("0", "1 2 3 4")  # What their renderings have in common is the template's own.
_MARK = "Tercet0sample0"


class Encoded(NamedTuple):
    token_ids: Sequence[int]
    full_length: int  # Before any truncation.
    second_segment_start: int = 0
    num_skipped_tokens: int = 0


class Truncation(NamedTuple):
    max_tokens: int
    cuts_left: bool = False

    def keep(self, token_ids: Sequence[int], count: int) -> Sequence[int]:
        if len(token_ids) <= count:
            return token_ids
        return token_ids[len(token_ids) - count :] if self.cuts_left else token_ids[:count]

    def room(self, num_fixed_tokens: int, num_texts: int = 1) -> int:
        """Return how many tokens are left for the texts, beside those that are never cut."""
        if (room := self.max_tokens - num_fixed_tokens) < num_texts:
            cause = f"the model's special tokens or template take {num_fixed_tokens} of {self.max_tokens}"
            raise bad_field("options.truncate_prompt_tokens", f"leaves no room for text, since {cause}")
        return room

    def frame_text(self, token_ids: Sequence[int], frame: Frame, num_skipped_tokens: int = 0) -> Encoded:
        kept = self.keep(token_ids, self.room(frame.num_tokens))
        full_length = frame.num_tokens + len(token_ids)
        return Encoded([*frame.before, *kept, *frame.after], full_length, 0, num_skipped_tokens)

    def frame_pair(self, first: Sequence[int], second: Sequence[int], frame: Frame) -> Encoded:
        """Cut the longer text first, as Hugging Face's "longest_first" does."""
        full_length = frame.num_tokens + len(first) + len(second)
        if full_length > self.max_tokens:
            room = self.room(frame.num_tokens, 2)
            for_shorter = min(len(first), len(second), room // 2)
            for_first = for_shorter if len(first) <= len(second) else room - for_shorter
            first, second = self.keep(first, for_first), self.keep(second, room - for_first)
        token_ids = [*frame.before, *first, *frame.between, *second, *frame.after]
        if frame.second_type_offset is None:
            return Encoded(token_ids, full_length)
        start = len(frame.before) + len(first) + frame.second_type_offset
        return Encoded(token_ids, full_length, start if start < len(token_ids) else 0)


class Format(Protocol):
    def encode(self, rows: Sequence[Row], truncation: Truncation) -> list[Encoded]: ...


class PlainFormat:
    """The prompt goes before the first text, and the frame around the whole."""

    def __init__(self, tokenizer: PoolingTokenizer, frame: Frame, prompt: str, *, pools_prompt: bool) -> None:
        self._tokenizer, self._frame, self._prompt = tokenizer, frame, prompt
        self._num_skipped_tokens = 0
        if prompt and not pools_prompt:
            token_ids = [*frame.before, *tokenizer.encode([prompt])[0], *frame.after]
            ends_specially = bool(token_ids) and token_ids[-1] in tokenizer.pretrained.all_special_ids
            self._num_skipped_tokens = len(token_ids) - ends_specially

    def encode(self, rows: Sequence[Row], truncation: Truncation) -> list[Encoded]:
        firsts = self._tokenizer.encode([self._prompt + row[0] for row in rows])
        if len(rows[0]) == 1:
            return [truncation.frame_text(each, self._frame, self._num_skipped_tokens) for each in firsts]
        seconds = self._tokenizer.encode([row[1] for row in rows])
        return [truncation.frame_pair(*pair, self._frame) for pair in zip(firsts, seconds, strict=True)]


class TemplateFormat:
    """The prompt is a system message. A cut input keeps the template's ending, where the model answers."""

    def __init__(
        self, tokenizer: PoolingTokenizer, num_texts: int, prompt: str, keywords: Mapping[str, Any]
    ) -> None:
        """`keywords` are for transformers' `apply_chat_template`."""
        self._tokenizer, self._roles, self._keywords = tokenizer, _ROLES[num_texts], keywords
        self._prompt = prompt
        self._takes_parts = self._reads_only_parts()
        first, second = tokenizer.encode([self._render((each,) * num_texts) for each in _FILLERS])
        self._opening = _common_start(first, second)
        self._ending = _common_start(first[::-1], second[::-1])[::-1]

    def encode(self, rows: Sequence[Row], truncation: Truncation) -> list[Encoded]:
        encoded = self._tokenizer.encode([self._render(row) for row in rows])
        return [Encoded(self._fit(token_ids, truncation), len(token_ids)) for token_ids in encoded]

    def _fit(self, token_ids: list[int], truncation: Truncation) -> list[int]:
        if len(token_ids) <= truncation.max_tokens:
            return token_ids
        room = truncation.room(len(self._opening) + len(self._ending))
        if truncation.cuts_left:
            return self._opening + token_ids[-room - len(self._ending) :]
        return token_ids[: len(self._opening) + room] + self._ending

    def _reads_only_parts(self) -> bool:
        """Find the form of content with which the template shows every text, or raise a RequestError."""
        marks = tuple(_MARK + role for role in self._roles)
        for takes_parts in (False, True):
            try:
                text = self._apply(marks, takes_parts=takes_parts)
            except Exception as error:  # A template is a program, and may raise anything.
                problem = f"fails with {quoted(str(error))}"
                continue
            # Given parts, a template that expects a string would print them as Python does.
            if not all(mark in text and repr(mark) not in text * takes_parts for mark in marks):
                problem = "leaves out the text"
            elif self._prompt.strip() not in text:
                raise invalid("", "the model's chat template has no place for an instruction or a prompt")
            else:
                return takes_parts
        roles = " and ".join(self._roles)
        cause = f"start the server with a --chat-template that takes the roles {roles}"
        raise invalid("", f"{cause}, since the model's chat template {problem}")

    def _render(self, row: Row) -> str:
        try:
            return self._apply(row, takes_parts=self._takes_parts)
        except Exception as error:
            raise invalid("", f"the chat template fails on an input: {quoted(str(error))}") from error

    def _apply(self, row: Row, *, takes_parts: bool) -> str:
        turns = [*[("system", self._prompt)] * bool(self._prompt), *zip(self._roles, row, strict=True)]
        messages = [
            {"role": role, "content": [{"type": "text", "text": text}] if takes_parts else text}
            for role, text in turns
        ]
        return self._tokenizer.pretrained.apply_chat_template(messages, tokenize=False, **self._keywords)


def _common_start(first: list[int], second: list[int]) -> list[int]:
    pairs = enumerate(zip(first, second, strict=False))
    return first[: next((index for index, (one, other) in pairs if one != other), 0)]
