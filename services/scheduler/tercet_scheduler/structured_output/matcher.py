"""Tracks one sequence's position in its grammar, and computes the mask of tokens that may come next."""

import contextlib
from collections.abc import Collection, Iterator, Sequence
from functools import cached_property

from llguidance import LLMatcher

from tercet_scheduler.errors import RequestError, bad_field, quoted
from tercet_scheduler.structured_output.compiled_grammar import CompiledGrammar, describe_error


class GrammarMatcher:
    def __init__(
        self,
        compiled: CompiledGrammar,
        field: str,
        vocab_size: int,
        eos_token_ids: Collection[int],
        ignore_eos: bool,
    ) -> None:
        self._compiled = compiled
        self._field = field
        self._vocab_size = vocab_size
        self._eos_bits = [(each // 8, 1 << each % 8) for each in eos_token_ids if each < vocab_size]
        self._ignore_eos = ignore_eos

    @cached_property
    def _matcher(self) -> LLMatcher:
        """Copy the compiled matcher on first use: off the event loop, and not for queued sequences."""
        return self._compiled.matcher.deep_copy()

    def replay(self, token_ids: Sequence[int], field: str) -> Iterator[None]:
        """Consume resumed tokens, yielding after each. Raises a RequestError if the grammar forbids one."""
        for position, token_id in enumerate(token_ids):
            # A mask also refills llguidance's budget of work, which a long run of tokens alone would use up.
            if not _allows(self._mask(self._matcher), token_id):
                cause = f"has the token id {token_id} at position {position}, which the format forbids"
                raise bad_field(field, cause)
            self._matcher.consume_token(token_id)
            yield

    def consume(self, token_ids: list[int]) -> None:
        self._matcher.consume_tokens(token_ids)

    def next_masks(self, new_token_ids: list[int], drafts: Sequence[int] = ()) -> list[bytes]:
        """Consume the new tokens. Return the next token's mask, and one after each leading valid draft."""
        self.consume(new_token_ids)
        masks = [self._mask(self._matcher)]
        ahead = None
        # A dead end after a draft matters only if the draft is accepted, and then it is found again.
        with contextlib.suppress(RequestError):
            for draft in drafts:
                if not _allows(masks[-1], draft):
                    break
                # A copy, since a matcher that has met an error cannot be rolled back.
                ahead = ahead or self._matcher.deep_copy()
                ahead.consume_token(draft)
                masks.append(self._mask(ahead))
        return masks

    def _mask(self, matcher: LLMatcher) -> bytes:
        mask = self._fit_to_model(matcher.compute_bitmask())
        for byte, bit in self._eos_bits:
            mask[byte] &= ~bit
        can_go_on = mask != bytes(len(mask))
        can_end = matcher.is_accepting()
        if matcher.is_error() or not (can_go_on or can_end):
            self._compiled.has_failed |= matcher.is_error()
            cause = describe_error(matcher) or "no token of the model fits"
            raise bad_field(self._field, f"cannot be enforced past this output: {quoted(cause)}")
        if can_end and not (can_go_on and self._ignore_eos):
            for byte, bit in self._eos_bits:
                mask[byte] |= bit
        return bytes(mask)

    def _fit_to_model(self, bitmask: bytes) -> bytearray:
        """Pad or cut a bitmask to the model's vocabulary, which may differ in size from the tokenizer's."""
        whole_bytes, extra_bits = divmod(self._vocab_size, 8)
        mask = bytearray(bitmask[:whole_bytes])
        if extra_bits and whole_bytes < len(bitmask):
            mask.append(bitmask[whole_bytes] & (1 << extra_bits) - 1)
        return mask.ljust((self._vocab_size + 31) // 32 * 4, b"\0")


def _allows(mask: bytes, token_id: int) -> bool:
    return bool(mask[token_id // 8] >> token_id % 8 & 1)
