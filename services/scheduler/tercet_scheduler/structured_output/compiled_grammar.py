"""Builds llguidance's tokenizer and matchers, the same way in the scheduler and in a trial process."""

import re
from collections.abc import Collection
from dataclasses import dataclass

from llguidance import LLMatcher, LLParserLimits, LLTokenizer

from tercet_scheduler.structured_output.llguidance_grammar import define
from tercet_scheduler.structured_output.spec import GrammarError, GrammarSpec

# Sets of tokens that llguidance allows whole when it can, in place of trying each token. Its own have only
# the lengths 10 and 30, so most masks within a string that has a `maxLength` would try thousands more.
_STRING_CHAR = r'[^"\\\x00-\x1F\x7F]'
_SLICES = [r"[ \n\r\t]+", *(f"{_STRING_CHAR}{{1,{n}}}" for n in (6, 10, 14, 30)), f"{_STRING_CHAR}+"]
# The ends of llguidance's errors that advise changing its options, which are not Tercet's.
_ADVICE = re.compile(r"(; either increase limits\.|\. Enable 'coerce_one_of').*")


@dataclass
class CompiledGrammar:
    """A matcher at its start. Even deep copies share its lexer, which stays failed once it hits a limit."""

    matcher: LLMatcher  # Copy it before use.
    has_failed: bool = False  # A copy has failed, so the grammar must be compiled anew.


def load_vocabulary(tokenizer_json: bytes, eos_token_ids: Collection[int]) -> LLTokenizer:
    """Build llguidance's tokenizer. This is slow, and holds the GIL throughout."""
    if not eos_token_ids:
        raise GrammarError("the model has no end token")
    try:
        return LLTokenizer(tokenizer_json.decode(), eos_token=sorted(eos_token_ids), slices=_SLICES)
    except ValueError as error:
        raise GrammarError(f"llguidance cannot use the model's tokenizer: {error}") from error


def define_for(vocabulary: LLTokenizer, spec: GrammarSpec) -> str:
    """Write a spec's grammar for a vocabulary. llguidance treats some ordinary added tokens as special."""
    added = spec.chat_format.added_tokens + (spec.format.added_tokens if spec.format else ())
    return define(
        spec, {marker: token_id for marker, token_id in added if vocabulary.is_special_token(token_id)}
    )


def make_matcher(vocabulary: LLTokenizer, definition: str) -> LLMatcher:
    matcher = LLMatcher(vocabulary, definition, log_level=0, limits=LLParserLimits(verbose_errors=False))
    matcher.compute_bitmask()  # A grammar that matches nothing fails only here.
    if matcher.is_error():
        raise GrammarError(describe_error(matcher))
    return matcher


def describe_error(matcher: LLMatcher) -> str:
    error = matcher.get_error().removesuffix("<non-verbose/>")
    error = _ADVICE.sub("", error)
    return "nothing satisfies it" if error.startswith("NoExtension") else " ".join(error.split())
