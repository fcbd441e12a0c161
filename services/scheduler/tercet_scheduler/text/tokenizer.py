"""A checkpoint's tokenizer, with the exact bytes of each token."""

import functools
import json
import re
from collections.abc import Sequence
from pathlib import Path

import tokenizers

from tercet_common.text.loading import load_tokenizer

_FALLBACK_BYTE = re.compile(r"<0x([0-9A-Fa-f]{2})>")


def _byte_level_alphabet() -> dict[str, int]:
    """Byte-level vocabularies spell a printable byte as itself, and the rest as U+0100 onwards."""
    letters = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    printable = [ord(letter) for letter in letters if ord(letter) < 256]
    others = sorted(set(range(256)) - set(printable))
    return dict(zip(letters, printable + others, strict=True))


_BYTE_OF_LETTER = _byte_level_alphabet()


class Tokenizer:
    """Wraps a Hugging Face tokenizer. Safe to use from several threads.

    transformers builds the pipeline, which is then called directly: its own `encode` also computes offsets,
    and writes truncation and padding settings that all threads share.
    """

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.pretrained = load_tokenizer(folder)
        self._backend: tokenizers.Tokenizer = self.pretrained.backend_tokenizer
        self._backend.no_truncation()
        self._backend.no_padding()

        vocabulary = self._backend.get_vocab()
        self.vocab_size: int = max(vocabulary.values()) + 1
        self.max_token_chars: int = max(map(len, vocabulary))
        added = self._backend.get_added_tokens_decoder()
        self._added_ids = frozenset(added)
        self.added_tokens = {token.content: token_id for token_id, token in added.items()}
        self.special_ids = frozenset(token_id for token_id, token in added.items() if token.special)
        plain = (
            token for token in added.values() if not (token.normalized or token.rstrip or token.single_word)
        )
        self._separator: str = next((token.content for token in plain if token.special), "")

        decoder = json.loads(self._backend.decoder.__getstate__()) if self._backend.decoder else {}
        self._decoder_steps = {step.get("type") for step in decoder.get("decoders", [decoder])}
        self.token_bytes = functools.cache(self._token_bytes)

    def encode(self, text: str, *, add_special_tokens: bool, repeated: str = "") -> list[int]:
        """`repeated` is an added token that comes in long runs, which are then counted and not tokenized."""
        if repeated not in self.added_tokens:
            return self._encode(text, add_special_tokens)
        runs, repeated_id = re.compile(f"(?:{re.escape(repeated)})++"), self.added_tokens[repeated]
        lengths = (len(run[0]) // len(repeated) for run in runs.finditer(text))
        token_ids = []
        for token_id in self._encode(runs.sub(lambda _: repeated, text), add_special_tokens):
            token_ids += [token_id] * (next(lengths, 1) if token_id == repeated_id else 1)
        return token_ids

    def encode_continuation(self, text: str, *, repeated: str = "") -> list[int]:
        """Encode a text as if it followed a special token. At the start, it might be given a space."""
        if not self._separator:
            return self.encode(text, add_special_tokens=False, repeated=repeated)
        return self.encode(self._separator + text, add_special_tokens=False, repeated=repeated)[1:]

    def _encode(self, text: str, add_special_tokens: bool) -> list[int]:
        # Unlike `encode`, the batch call releases the GIL.
        [encoding] = self._backend.encode_batch_fast([text], add_special_tokens=add_special_tokens)
        return encoding.ids

    def decode(self, token_ids: Sequence[int]) -> str:
        [text] = self._backend.decode_batch([token_ids], skip_special_tokens=False)
        return text

    def to_json(self) -> bytes:
        """Serialize the whole pipeline, in the format of tokenizer.json."""
        return self._backend.to_str().encode()

    def token_id(self, spelling: str) -> int | None:
        return self._backend.token_to_id(spelling)

    def spelling(self, token_id: int) -> str:
        """Return a token's vocabulary entry, or "" for an id that only pads the model's embedding."""
        return self._backend.id_to_token(token_id) or ""

    def token_text(self, token_id: int) -> str:
        """Return a token's text, as logprobs show it. Part of a character reads as U+FFFD."""
        return self.token_bytes(token_id).decode(errors="replace")

    def _token_bytes(self, token_id: int) -> bytes:
        """Return the bytes that a token adds in the middle of a text."""
        spelling = self.spelling(token_id)
        if "ByteFallback" in self._decoder_steps and (byte := _FALLBACK_BYTE.fullmatch(spelling)):
            return bytes.fromhex(byte[1])
        if not spelling or token_id in self.special_ids or self._backend.decoder is None:
            return spelling.encode()
        if "ByteLevel" not in self._decoder_steps:
            # Decoders trim the start of a text, so the token is decoded behind another.
            return self._backend.decoder.decode(["a", spelling])[1:].encode()
        if token_id in self._added_ids or not _BYTE_OF_LETTER.keys() >= set(spelling):
            return spelling.encode()
        return bytes(_BYTE_OF_LETTER[letter] for letter in spelling)
