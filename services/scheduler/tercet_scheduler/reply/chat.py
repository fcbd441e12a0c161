"""Sorts a chat model's text into reasoning, content and tool calls."""

from tercet_scheduler.intake.chat import Turn
from tercet_scheduler.reply.hermes import HermesParser
from tercet_scheduler.reply.piece import Piece
from tercet_scheduler.reply.reasoning import ReasoningSplitter
from tercet_scheduler.text.markers import CALL_CLOSE, CALL_OPEN, THINK_CLOSE, THINK_OPEN


class ChatParser:
    def __init__(self, turn: Turn, *, constrained: bool) -> None:
        self.tags: list[str] = []  # These must reach the parser even if they are special tokens.
        self._reasoning = self._calls = None
        # Under a format, a <think> that the prompt did not open is part of what the format asked for.
        if turn.thinking or not constrained:
            self._reasoning = ReasoningSplitter(thinking=turn.thinking)
            self.tags += [THINK_OPEN, THINK_CLOSE]
        if turn.tool_use:
            self._calls = HermesParser(parallel=turn.tool_use.parallel, only_calls=turn.tool_use.required)
            self.tags += [CALL_OPEN, CALL_CLOSE]

    @property
    def has_calls(self) -> bool:
        return self._calls is not None and self._calls.num_calls > 0

    @property
    def only_answers(self) -> bool:
        """From here on, all text is content as it stands."""
        return self._calls is None and (self._reasoning is None or self._reasoning.is_answering)

    def push(self, text: str, piece: Piece) -> None:
        reasoning, answer = self._reasoning.push(text) if self._reasoning else ("", text)
        self._add(reasoning, answer, piece)

    def flush(self, piece: Piece) -> None:
        if self._reasoning:
            self._add(*self._reasoning.flush(), piece)
        if self._calls:
            self._calls.flush(piece)

    def _add(self, reasoning: str, answer: str, piece: Piece) -> None:
        if reasoning:
            piece.reasoning.append(reasoning)
        if self._calls:
            self._calls.push(answer, piece)
        else:
            piece.text.append(answer)
