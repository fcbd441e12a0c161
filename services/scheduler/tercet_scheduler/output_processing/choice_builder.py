"""Builds one choice from its tokens: detokenizes them, parses them and applies the stop rules."""

from collections.abc import Iterator, Sequence

from tercet.v1 import inference_pb2 as pb
from tercet_scheduler.engine.interface import TokenOutput
from tercet_scheduler.errors import bad_field
from tercet_scheduler.input_processing.prompts import Prompt
from tercet_scheduler.input_processing.resuming import Resumed
from tercet_scheduler.input_processing.sampling_params import RequestOptions
from tercet_scheduler.output_processing.chat_parser import ChatParser
from tercet_scheduler.output_processing.delta import REASONING, TEXT, ChoiceDelta
from tercet_scheduler.output_processing.json_values import JsonValueCollector
from tercet_scheduler.text.detokenizer import Detokenizer
from tercet_scheduler.text.stop_strings import StopScanner
from tercet_scheduler.text.tokenizer import Tokenizer


class ChoiceBuilder:
    """The result does not depend on how tokens are batched, or on when deltas are taken.

    Resuming relies on this: replaying the tokens that a client has rebuilds the builder's state.
    """

    def __init__(self, index: int, prompt: Prompt, options: RequestOptions, tokenizer: Tokenizer) -> None:
        spec = prompt.grammar.spec if prompt.grammar else None
        self._options = options
        self._min_tokens = options.sampling.min_tokens
        self._max_tokens = min(options.max_tokens, prompt.room)
        self._end_token_ids = options.end_token_ids(constrained=spec is not None)
        self._chat = ChatParser(prompt.turn, spec) if prompt.turn else None
        hidden_ids = tokenizer.special_ids if options.skip_special_tokens else frozenset()
        if self._chat and not hidden_ids.isdisjoint(self._chat.visible_ids):
            hidden_ids -= self._chat.visible_ids
        self._detokenizer = Detokenizer(tokenizer, prompt.token_ids, hidden_ids)
        self._stops = StopScanner(options.stop, keep_stop=options.include_stop)

        # If the prompt ends inside a character, the output writes that character.
        echo = prompt.echo.rstrip("\ufffd") if self._detokenizer.holds_prompt_bytes else prompt.echo
        self.json_values = JsonValueCollector(prompt.grammar, len(echo)) if prompt.grammar else None
        self._delta = ChoiceDelta(index, prompt_token_ids=prompt.token_ids)
        self._delta.append(TEXT, echo)
        self.echo_omits_bos = prompt.echo_omits_bos
        self.has_listed_ids = bool(options.sampling.logprob_token_ids)
        self.num_prompt_tokens = len(prompt.token_ids)
        self.num_cached_tokens = 0
        self.num_output_tokens = 0
        self.num_reasoning_tokens = 0
        self.finished = False
        self.is_cut = False  # It finished for want of room.
        self._has_advanced = False

    def replay(self, resumed: Resumed) -> Iterator[None]:
        """Consume tokens that the client has, yielding after each. Only a finish reason is sent again."""
        field, num_tokens = resumed.field, len(resumed.token_ids)
        for position, token_id in enumerate(resumed.token_ids):
            if self.finished:
                raise bad_field(field, f"has {num_tokens} tokens, but the first {position} end the choice")
            self._add_token(token_id)
            if self.num_output_tokens == self._max_tokens and not self.finished:
                self._finish(pb.FINISH_REASON_LENGTH)
            seen = self.take_delta()
            self._delta.finish_reason, self._delta.stop_reason = seen.finish_reason, seen.stop_reason
            yield

    def skip(self, num_tokens: int) -> None:
        """Finish a choice that the client has in full. It counts only towards the usage."""
        self.num_output_tokens = num_tokens
        self.finished = True

    def advance(self, output: TokenOutput) -> None:
        """Add the engine's new tokens. Any that follow a stop string are dropped."""
        delta = self._delta
        if not self._has_advanced:
            self._has_advanced = True
            # The cache may have supplied resumed tokens too.
            self.num_cached_tokens = min(output.num_cached_tokens, self.num_prompt_tokens)
            if self._options.sampling.HasField("prompt_logprobs") and not self.num_output_tokens:
                delta.prompt_scores = [None, *output.prompt_scores]
        if not self._options.max_tokens:
            self._finish(pb.FINISH_REASON_LENGTH)
            return
        count = self._add_tokens(output.token_ids)
        delta.token_ids.extend(output.token_ids[:count])
        if output.scores:
            delta.scores += output.scores[:count]
        if output.finished and not self.finished:
            self._finish(pb.FINISH_REASON_LENGTH)

    def abort(self) -> None:
        self._finish(pb.FINISH_REASON_ABORT)

    def compact_delta(self) -> None:
        self._delta.compact()

    def take_delta(self) -> ChoiceDelta:
        delta = self._delta
        if self.json_values:
            self.json_values.add(delta)
        self._delta = ChoiceDelta(delta.index, delta.num_blocks, delta.open_block)
        return delta

    def _add_tokens(self, token_ids: Sequence[int]) -> int:
        """Add tokens and return how many were kept. If no rule reads their text, decode them together."""
        needs_scanning = self._options.stop or (self._chat and not self._chat.only_answers)
        if not needs_scanning and self._end_token_ids.isdisjoint(token_ids):
            self.num_output_tokens += len(token_ids)
            self._delta.append(TEXT, self._detokenizer.push(*token_ids))
            return len(token_ids)
        for count, token_id in enumerate(token_ids, 1):
            self._add_token(token_id)
            if self.finished:
                return count
        return len(token_ids)

    def _add_token(self, token_id: int) -> None:
        self.num_output_tokens += 1
        ends = token_id in self._end_token_ids
        has_text = not ends or self._options.include_stop
        if self._chat and (marker := self._chat.markers.get(token_id)):
            self._emit_held()  # Neither a stop string nor a character spans a marker.
            shown = marker if has_text and not self._options.skip_special_tokens else ""
            self._chat.mark(marker, shown, self._delta)
        elif self._chat and self._chat.in_header:
            self._emit(self._stops.flush() + self._detokenizer.push(token_id))
        elif has_text:
            text = self._detokenizer.push(token_id)
            self._emit(self._stops.push(text, may_stop=self.num_output_tokens > self._min_tokens))
            self.num_reasoning_tokens += self._delta.open_block is REASONING
        if self._stops.found is not None:
            self._delta.stop_reason = self._stops.found
            self._finish(pb.FINISH_REASON_STOP)
        elif ends:
            if token_id in self._options.stop_token_ids:
                self._delta.stop_reason = token_id
            self._finish(pb.FINISH_REASON_STOP)

    def _emit(self, text: str) -> None:
        if self._chat:
            self._chat.push(text, self._delta)
        else:
            self._delta.append(TEXT, text)

    def _emit_held(self) -> None:
        self._emit(self._stops.flush() + self._detokenizer.flush())

    def _finish(self, reason: pb.FinishReason.ValueType) -> None:
        if self._stops.found is None:
            self._emit_held()
        self.is_cut = reason == pb.FINISH_REASON_LENGTH
        if self._chat:
            is_stopped = self._delta.stop_reason is not None
            self._chat.finish(self._delta, is_cut=reason != pb.FINISH_REASON_STOP, is_stopped=is_stopped)
            if self._chat.has_calls and reason == pb.FINISH_REASON_STOP:
                reason = pb.FINISH_REASON_TOOL_CALLS
        self._delta.finish_reason = reason
        self.finished = True
