"""Masks for allowed_token_ids, bad_words and thinking_token_budget, within those of any grammar.

A set of tokens is an integer here, with a bit for each id.
"""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from tercet_scheduler.errors import bad_field
from tercet_scheduler.structured_output.matcher import GrammarMatcher
from tercet_scheduler.structured_output.thinking_budget import Progress, ThinkingBudget


def token_set(token_ids: Collection[int]) -> int:
    bits = bytearray(max(token_ids, default=0) // 8 + 1)
    for token_id in token_ids:
        bits[token_id // 8] |= 1 << token_id % 8
    return int.from_bytes(bits, "little")


@dataclass(frozen=True, kw_only=True)
class TokenRules:
    """Plain data, which a prompt's choices share."""

    allowed: int  # At any position: without the bad words that are one token.
    field_name: str = ""  # Named in the error if no token is left.
    # The last tokens of longer bad words, by the tokens that come before them.
    bad_endings: Mapping[tuple[int, ...], tuple[int, ...]] = field(default_factory=dict)
    budget: ThinkingBudget | None = None


class _State(NamedTuple):
    recent: tuple[int, ...]  # As much of the output's end as a bad word may need.
    thinking: Progress | None


class RuleMatcher:
    """Follows one sequence's output. Its methods are those of a GrammarMatcher."""

    def __init__(
        self,
        rules: TokenRules,
        grammar: GrammarMatcher | None,
        vocab_size: int,
        eos_token_ids: Collection[int],
        token_bytes: Callable[[int], bytes],
    ) -> None:
        self._rules = rules
        self._grammar = grammar
        self._num_mask_bytes = (vocab_size + 31) // 32 * 4
        self._eos_token_ids = eos_token_ids
        self._token_bytes = token_bytes
        self._prefix_lengths = set(map(len, rules.bad_endings))
        self._state = _State((), rules.budget.start if rules.budget else None)

    def replay(self, token_ids: Sequence[int], field: str) -> Iterator[None]:
        """Consume resumed tokens, yielding after each. Raises a RequestError if one is forbidden."""
        for position, token_id in enumerate(token_ids):
            if not self._next_sets(())[0] >> token_id & 1:
                cause = (
                    f"has the token id {token_id} at position {position}, which the request's rules forbid"
                )
                raise bad_field(field, cause)
            self._consume([token_id])
            yield

    def next_masks(self, new_token_ids: list[int], drafts: Sequence[int] = ()) -> list[bytes]:
        """Consume the new tokens. Return the next token's mask, and one after each leading valid draft.

        Once no rule can apply any more, there are none.
        """
        self._consume(new_token_ids)
        if not (self._grammar or self._rules.field_name or self._state.thinking):
            return []
        return [each.to_bytes(self._num_mask_bytes, "little") for each in self._next_sets(drafts)]

    def _consume(self, token_ids: list[int]) -> None:
        if self._grammar:
            self._grammar.consume(token_ids)
        for token_id in token_ids:
            self._state = self._after(self._state, token_id)

    def _next_sets(self, drafts: Sequence[int]) -> list[int]:
        masks = self._grammar.next_masks([], drafts) if self._grammar else [None] * (1 + len(drafts))
        state, sets = self._state, []
        for mask, draft in zip(masks, [*drafts, None], strict=False):
            # A dead end after a draft matters only if the draft is accepted, and then it is found again.
            if not (allowed := self._allowed(state, mask)):
                break
            sets.append(allowed)
            if draft is None or not allowed >> draft & 1:
                break
            state = self._after(state, draft)
        if not sets:
            within = " that the format allows" if self._grammar else ""
            raise bad_field(self._rules.field_name, f"leaves no token to sample{within} after this output")
        return sets

    def _after(self, state: _State, token_id: int) -> _State:
        longest, budget = max(self._prefix_lengths, default=0), self._rules.budget
        return _State(
            (*state.recent, token_id)[-longest:] if longest else (),
            budget.advance(state.thinking, self._token_bytes(token_id))
            if budget and state.thinking
            else None,
        )

    def _allowed(self, state: _State, grammar_mask: bytes | None) -> int:
        fitting = -1 if grammar_mask is None else int.from_bytes(grammar_mask, "little")
        budget = self._rules.budget
        forced = budget.forced_token(state.thinking) if budget and state.thinking else None
        if forced is not None and fitting >> forced & 1:  # A grammar may first need a character completed.
            return 1 << forced
        allowed = fitting & self._rules.allowed
        if banned := set(self._bad_endings(state.recent)):
            allowed &= ~token_set(banned)
        if not allowed and grammar_mask is not None:  # A complete format may always end the choice.
            return fitting & token_set(self._eos_token_ids)
        return allowed

    def _bad_endings(self, recent: tuple[int, ...]) -> Iterable[int]:
        for length in self._prefix_lengths:
            yield from self._rules.bad_endings.get(recent[-length:], ())


type Matcher = GrammarMatcher | RuleMatcher
