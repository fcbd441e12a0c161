"""Validates allowed_token_ids, bad_words and thinking_token_budget, and turns them into rules for masks."""

import bisect
import itertools
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace

from tercet.v1 import inference_pb2 as pb
from tercet_scheduler import limits
from tercet_scheduler.chat_formats import harmony
from tercet_scheduler.chat_formats.chat_format import ChatFormat, Position
from tercet_scheduler.errors import bad_field
from tercet_scheduler.input_processing.chat_rendering import AssistantTurn
from tercet_scheduler.input_processing.text_config import TextConfig
from tercet_scheduler.input_processing.validation import check_size, check_token_ids
from tercet_scheduler.structured_output.spec import Grammar
from tercet_scheduler.structured_output.thinking_budget import Progress, ThinkingBudget
from tercet_scheduler.structured_output.token_rules import TokenRules, token_set
from tercet_scheduler.text.tokenizer import Tokenizer

_BUDGET = "thinking_token_budget"
_UNLIMITED = -1


class RuleReader:
    """Reads the rules of one request, for each of its prompts."""

    def __init__(self, request: pb.GenerateRequest, text: TextConfig, vocab_size: int) -> None:
        self._tokenizer, self._chat_format, self._vocab_size = text.tokenizer, text.chat_format, vocab_size
        self._shared = _read_word_rules(request, text, vocab_size)
        self._max_thinking_tokens = _read_budget(request, text.chat_format)

    def rules_for(
        self, token_ids: Sequence[int], turn: AssistantTurn | None, grammar: Grammar | None
    ) -> TokenRules | None:
        if self._max_thinking_tokens is None or not (start := self._start(token_ids, turn, grammar)):
            return self._shared
        opener, closer = _markers(self._chat_format)
        closer_ids = self._tokenizer.encode_continuation(closer)
        pieces = list(map(self._tokenizer.token_bytes, closer_ids))
        if closer.encode() not in b"".join(pieces) or max(closer_ids) >= self._vocab_size:
            raise bad_field(_BUDGET, f"cannot be enforced, since the model cannot write {closer!r}")
        budget = ThinkingBudget(
            max_tokens=self._max_thinking_tokens,
            opener=opener.encode(),
            enders=tuple(each.encode() for each in (closer, *_call_openers(turn))),
            closer=tuple(zip(closer_ids, pieces, strict=True)),
            start=start,
        )
        return replace(self._shared or TokenRules(allowed=_everything(self._vocab_size)), budget=budget)

    def _start(
        self, token_ids: Sequence[int], turn: AssistantTurn | None, grammar: Grammar | None
    ) -> Progress | None:
        """Find where a prompt leaves the reasoning. None if the reply can have none."""
        has_format = bool(grammar and grammar.spec.format)
        if turn is None:
            return None if has_format else Progress(self._count_thinking(token_ids))
        if turn.position is Position.THINKING:
            return Progress(self._count_thinking(token_ids) or 0)
        if turn.position is Position.ANSWER and (has_format or turn.chat_format.is_harmony):
            return None
        return Progress()

    def _count_thinking(self, token_ids: Sequence[int]) -> int | None:
        """Count a prompt's tokens after its last opener. None if it has none, or a closer follows."""
        opener, closer = (marker.encode() for marker in _markers(self._chat_format))
        pieces = list(map(self._tokenizer.token_bytes, token_ids))
        text = b"".join(pieces)
        if (start := text.rfind(opener)) < 0 or closer in text[start:]:
            return None
        ends = list(itertools.accumulate(map(len, pieces)))
        return len(pieces) - 1 - bisect.bisect_left(ends, start + len(opener))


def _everything(vocab_size: int) -> int:
    return (1 << vocab_size) - 1


def _markers(chat_format: ChatFormat) -> tuple[str, str]:
    if chat_format.is_harmony:
        return f"{harmony.CHANNEL}analysis{harmony.MESSAGE}", harmony.END
    return chat_format.reasoning.opener.rstrip(), chat_format.reasoning.closer


def _call_openers(turn: AssistantTurn | None) -> list[str]:
    """Some models call a tool without closing their reasoning, and a closer must not cut into the call."""
    if not (turn and turn.tool_use and (calls := turn.chat_format.calls)):
        return []
    return [opener for each in calls.syntaxes if each.in_grammar and (opener := each.opener.strip())]


def _read_budget(request: pb.GenerateRequest, chat_format: ChatFormat) -> int | None:
    budget = request.thinking_token_budget
    if not request.HasField("thinking_token_budget") or budget == _UNLIMITED:
        return None
    if budget < 0:
        raise bad_field(_BUDGET, f"is {budget}, but must be 0 or more, or -1 for no limit")
    if not chat_format.is_known_to_reason:
        cause = "cannot be enforced, since Tercet knows of no reasoning in this model"
        raise bad_field(_BUDGET, f"{cause}: leave it out, or start the server with --reasoning-parser")
    return budget


def _read_word_rules(request: pb.GenerateRequest, text: TextConfig, vocab_size: int) -> TokenRules | None:
    has_list = request.HasField("allowed_token_ids")
    if not (has_list or request.bad_words):
        return None
    field = "allowed_token_ids" if has_list else "bad_words"
    allowed = (
        _allowed_tokens(request.allowed_token_ids.ids, vocab_size) if has_list else _everything(vocab_size)
    )
    endings = defaultdict(list)
    for *before, last in _bad_words(request.bad_words, text.tokenizer):
        if last < vocab_size:  # A tokenizer can have added tokens that the model lacks.
            endings[tuple(before)].append(last)
    allowed &= ~token_set(endings.pop((), ()))
    if not allowed:
        raise bad_field("bad_words", "leaves no token to sample")
    end_token_ids = {*request.stop_token_ids, *(() if request.ignore_eos else text.eos_token_ids)}
    if request.min_tokens and not allowed & ~token_set(end_token_ids):
        raise bad_field(field, "leaves only tokens that end a choice, which min_tokens forbids")
    bad_endings = {before: tuple(lasts) for before, lasts in endings.items()}
    return TokenRules(allowed=allowed, field_name=field, bad_endings=bad_endings)


def _allowed_tokens(token_ids: Collection[int], vocab_size: int) -> int:
    field = "allowed_token_ids"
    if not token_ids:
        raise bad_field(field, "is empty, which leaves no token to sample")
    check_size(field, len(token_ids), vocab_size, "entries")
    check_token_ids(field, token_ids, vocab_size)
    return token_set(token_ids)


def _bad_words(words: Sequence[str], tokenizer: Tokenizer) -> Iterator[list[int]]:
    """Tokenize each word as vLLM does: as it is, and after a space if that takes as many tokens."""
    check_size("bad_words", len(words), limits.MAX_BAD_WORDS, "entries")
    most_chars = limits.MAX_BAD_WORD_TOKENS * tokenizer.max_token_chars
    check_size("bad_words", sum(map(len, words)), most_chars, "characters")
    num_tokens = 0
    for index, word in enumerate(words):
        if not (word := word.lstrip()) or not (plain := tokenizer.encode(word, add_special_tokens=False)):
            raise bad_field(f"bad_words[{index}]", "is empty or only whitespace, so it has no token to ban")
        num_tokens += len(plain)
        check_size("bad_words", num_tokens, limits.MAX_BAD_WORD_TOKENS, "tokens or more")
        yield plain
        spaced = tokenizer.encode(f" {word}", add_special_tokens=False)
        if len(spaced) == len(plain) and spaced[0] != plain[0]:
            yield spaced
