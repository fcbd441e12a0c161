"""Turns output tokens into text as they come, at a fixed cost for each."""

import codecs
from collections.abc import Sequence

from tercet_scheduler.text.tokenizer import Tokenizer

_Utf8Decoder = codecs.getincrementaldecoder("utf-8")
_REPLACEMENT = "\ufffd"
_MAX_UNFINISHED_BYTES = 3


class Detokenizer:
    """Decodes bytes, since the library's stream decodes a run of invalid or skipped tokens again and again.

    A character that the prompt leaves unfinished belongs to the output, if the output finishes it.
    """

    def __init__(self, tokenizer: Tokenizer, prompt: Sequence[int], hidden_ids: frozenset[int]) -> None:
        self._token_bytes = tokenizer.token_bytes
        self._hidden_ids = hidden_ids
        self._decoder = _Utf8Decoder(errors="replace")
        self._decoder.decode(b"".join(map(self._token_bytes, prompt[-_MAX_UNFINISHED_BYTES:])))
        self.holds_prompt_bytes = bool(self._decoder.getstate()[0])

    def push(self, token_id: int) -> str:
        """Gives the characters that the token completes."""
        if token_id in self._hidden_ids:
            return ""
        text = self._decoder.decode(self._token_bytes(token_id))
        return self._without_prompt_bytes(text) if self.holds_prompt_bytes else text

    def flush(self) -> str:
        """Gives U+FFFD if the output ends inside a character."""
        text = self._decoder.decode(b"", final=True)
        return self._without_prompt_bytes(text) if self.holds_prompt_bytes else text

    def _without_prompt_bytes(self, text: str) -> str:
        self.holds_prompt_bytes = not text
        return text.removeprefix(_REPLACEMENT)
