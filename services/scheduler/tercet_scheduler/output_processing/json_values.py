"""Collects the JSON values of a choice that a schema binds, for the final check."""

import io

from tercet.v1 import inference_pb2 as pb
from tercet_scheduler.content import Text, ToolCall
from tercet_scheduler.output_processing.delta import ChoiceDelta
from tercet_scheduler.structured_output.spec import ANY_OBJECT, Grammar, GrammarSpec
from tercet_scheduler.structured_output.validator import JsonValue


class JsonValueCollector:
    """A call's arguments end when the next block opens. The text ends with the choice."""

    def __init__(self, grammar: Grammar, num_echo_chars: int) -> None:
        self._field = grammar.field
        self._schemas = _schemas(grammar.spec)
        self._num_echo_chars = num_echo_chars
        self._text = io.StringIO()
        self._call: ToolCall | None = None  # The open one.
        self._arguments = io.StringIO()
        self._has_calls = False
        self._has_finished = False
        self._ended: list[JsonValue] = []

    def add(self, delta: ChoiceDelta) -> None:
        """Read the choice's next delta. Those that a resumed stream does not send again count too."""
        if self._has_finished or not self._schemas:
            return
        for each in delta.blocks:
            if each.opens:
                self._end_call(may_be_cut=False)
            if isinstance(each.block, ToolCall):
                self._call, self._has_calls = each.block, True
                self._arguments.writelines(each.parts)
            elif isinstance(each.block, Text) and None in self._schemas:
                self._text.writelines(each.parts)
        if delta.finish_reason:
            self._has_finished = True
            is_cut = delta.finish_reason in (pb.FINISH_REASON_LENGTH, pb.FINISH_REASON_ABORT)
            may_be_cut = is_cut or delta.stop_reason is not None
            self._end_call(may_be_cut)
            if not self._has_calls:  # With both a format and tools, the reply is one or the other.
                self._end(None, self._text.getvalue()[self._num_echo_chars :], may_be_cut)

    def take_ended(self) -> list[JsonValue]:
        ended, self._ended = self._ended, []
        return ended

    def _end_call(self, may_be_cut: bool) -> None:
        if self._call:
            self._end(self._call.name, self._arguments.getvalue(), may_be_cut)
            self._call, self._arguments = None, io.StringIO()

    def _end(self, tool_name: str | None, text: str, may_be_cut: bool) -> None:
        if schema := self._schemas.get(tool_name):
            self._ended.append(JsonValue(text, schema, self._field, tool_name, may_be_cut))


def _schemas(spec: GrammarSpec) -> dict[str | None, str]:
    """Return the schemas to check, by tool name. The format's is under None."""
    schemas: dict[str | None, str] = dict(spec.calls.parameters) if spec.calls else {}
    if spec.format and spec.format.kind == "json":
        schemas[None] = spec.format.text
    return {name: schema for name, schema in schemas.items() if schema != ANY_OBJECT}
