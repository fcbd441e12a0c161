"""Counts the tokens of a reply's reasoning, and says which token must close it once its budget is spent.

It reads text, as the reply's parser does, so a marker counts however it is tokenized.
"""

from dataclasses import dataclass
from itertools import accumulate
from typing import NamedTuple

from tercet_scheduler.chat_formats.reasoning_formats import MAX_LEADING_WHITESPACE


class Progress(NamedTuple):
    """Where a reply stands, until its reasoning has ended or can no longer begin."""

    num_tokens: int | None = None  # Of reasoning. None until the opener is whole.
    tail: bytes = b""  # The latest text, in which a marker may have begun.


@dataclass(frozen=True, kw_only=True)
class ThinkingBudget:
    max_tokens: int
    opener: bytes  # It counts only at the start of the output.
    enders: tuple[bytes, ...]  # The closer, and the openers of any tool calls.
    closer: tuple[tuple[int, bytes], ...]  # The id and the text of each token to force.
    start: Progress  # Where the prompt leaves off.

    def advance(self, progress: Progress, token_text: bytes) -> Progress | None:
        """Return the progress after one more token, or None if the budget can no longer apply."""
        text = progress.tail + token_text
        if progress.num_tokens is not None:
            return self._thinking(progress.num_tokens + 1, text)
        begun = text.lstrip()
        if len(text) - len(begun) > MAX_LEADING_WHITESPACE:
            return None
        if begun.startswith(self.opener):
            return self._thinking(0, begun.removeprefix(self.opener))
        return Progress(None, text) if self.opener.startswith(begun) else None

    def forced_token(self, progress: Progress) -> int | None:
        """The closer's next token, if the budget is spent. What the model has written of it stands."""
        if progress.num_tokens is None or progress.num_tokens < self.max_tokens:
            return None
        written = accumulate((text for _, text in self.closer[:-1]), initial=b"")
        place = max(place for place, text in enumerate(written) if progress.tail.endswith(text))
        return self.closer[place][0]

    def _thinking(self, num_tokens: int, text: bytes) -> Progress | None:
        if any(ender in text for ender in self.enders):
            return None
        longest = max(sum(len(text) for _, text in self.closer), *map(len, self.enders))
        return Progress(num_tokens, text[-longest:])
