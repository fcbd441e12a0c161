"""A checkpoint's tokenizer as sentence-transformers sets it up, with its special tokens kept apart."""

import itertools
import json
from collections.abc import Sequence
from typing import NamedTuple

import tokenizers
from tokenizers import normalizers

from tercet_scheduler.text.tokenizer import Tokenizer

_SAMPLE = "a 1"


class Frame(NamedTuple):
    """The special tokens that go around a text, or around and between the two of a pair."""

    before: Sequence[int] = ()
    between: Sequence[int] = ()
    after: Sequence[int] = ()
    # How far past the first text's end the tokens of type 1 begin. None if there are none.
    second_type_offset: int | None = None

    @property
    def num_tokens(self) -> int:
        return len(self.before) + len(self.between) + len(self.after)


class PoolingTokenizer:
    """Safe to use from several threads. Callers add the frame, so that cutting a text does not remove it."""

    def __init__(self, tokenizer: Tokenizer, *, lowers_case: bool) -> None:
        self.pretrained = tokenizer.pretrained
        self.max_token_chars = tokenizer.max_token_chars
        self._backend: tokenizers.Tokenizer = self.pretrained.backend_tokenizer
        if lowers_case:
            self._backend = _with_lowercase(self._backend)
        has_types = "token_type_ids" in self.pretrained.model_input_names
        self.text_frame = _frame_of(self._backend.encode(_SAMPLE), has_types=False)
        self.pair_frame = _frame_of(self._backend.encode(_SAMPLE, _SAMPLE), has_types=has_types)

    def encode(self, texts: Sequence[str]) -> list[list[int]]:
        """Tokenize without the GIL, and without special tokens. A repeated text is tokenized once."""
        distinct = list(dict.fromkeys(texts))
        encodings = self._backend.encode_batch_fast(distinct, add_special_tokens=False)
        token_ids = {text: encoding.ids for text, encoding in zip(distinct, encodings, strict=True)}
        return [token_ids[text] for text in texts]

    def shorten(self, texts: Sequence[str], max_tokens: int) -> list[str]:
        """Cut each text after its first `max_tokens` tokens. 0 cuts none."""
        long = list({text for text in texts if 0 < max_tokens <= len(text.encode())})
        encodings = self._backend.encode_batch(long, add_special_tokens=False)
        shortened = {
            text: text[: encoding.offsets[max_tokens - 1][1]]
            for text, encoding in zip(long, encodings, strict=True)
            if len(encoding) > max_tokens
        }
        return [shortened.get(text, text) for text in texts]


def _with_lowercase(backend: tokenizers.Tokenizer) -> tokenizers.Tokenizer:
    """Return a tokenizer that lowers the case. Other threads are using `backend`, so it is not changed."""
    own = json.loads(backend.normalizer.__getstate__()) if backend.normalizer else {}
    if any(step.get("type") == "Lowercase" for step in own.get("normalizers", [own])):
        return backend
    copy = tokenizers.Tokenizer.from_str(backend.to_str())
    copy.encode_special_tokens = backend.encode_special_tokens
    copy.normalizer = normalizers.Sequence([normalizers.Lowercase(), *([copy.normalizer] if own else [])])
    return copy


def _frame_of(sample: tokenizers.Encoding, *, has_types: bool) -> Frame:
    runs: list[list[int]] = [[]]  # The special tokens before, between and after the texts.
    text_ends = []
    for text, group in itertools.groupby(range(len(sample)), sample.sequence_ids.__getitem__):
        positions = list(group)
        if text is None:
            runs[-1] = [sample.ids[position] for position in positions]
        else:
            runs.append([])
            text_ends.append(positions[-1] + 1)
    offset = sample.type_ids.index(1) - text_ends[0] if has_types and 1 in sample.type_ids else None
    return Frame(runs[0], runs[1] if len(runs) > 2 else (), runs[-1], offset)
