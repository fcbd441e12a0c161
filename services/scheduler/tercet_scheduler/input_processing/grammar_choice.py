"""Chooses the grammar, if any, that constrains a prompt's output."""

import json
from collections.abc import Mapping
from typing import Literal

from tercet.v1 import inference_pb2 as pb
from tercet_scheduler import limits
from tercet_scheduler.errors import bad_field, quoted
from tercet_scheduler.input_processing.chat_rendering import AssistantTurn
from tercet_scheduler.input_processing.tools import Function, ToolUse
from tercet_scheduler.input_processing.validation import check_size, parse_json, parse_json_object
from tercet_scheduler.structured_output.spec import ANY_OBJECT, Calls, Format, Grammar, GrammarSpec

_NO_PARAMETERS = {"additionalProperties": False}


def read_grammar(outputs: pb.StructuredOutputs, added_tokens: Mapping[str, int]) -> Grammar | None:
    kind = outputs.WhichOneof("format")
    field = f"structured_outputs.{kind}"
    if kind is None or (kind == "json_object" and not outputs.json_object):
        return None
    if kind == "json_object":
        format = Format("json", ANY_OBJECT)
    elif kind == "choice":
        format = _choice(field, outputs.choice)
    elif kind == "structural_tag":
        format = _structural_tag(field, outputs.structural_tag, added_tokens)
    else:
        format = _written_format(field, kind, getattr(outputs, kind))
    return Grammar(GrammarSpec(format=format), field)


def chat_grammar(field: str, turn: AssistantTurn, requested: Grammar | None) -> Grammar | None:
    """Combine the requested format with the tools and the reasoning of the chat at `field`."""
    tool_use, tools_field = turn.tool_use, f"{field}.tools"
    requires_call = tool_use is not None and tool_use.required
    if requested and requires_call:
        raise bad_field(requested.field, f"cannot apply: {field} requires a tool call")
    allows_text = not (requested or requires_call)
    if allows_text and not (turn.forbids_calls or (tool_use and tool_use.has_strict_tools)):
        return None
    if tool_use and not turn.chat_format.calls:
        raise bad_field(
            tools_field,
            "cannot be enforced, since the model's response_template gives no grammar for its calls: "
            "leave out `strict`, a required call and a format, or start the server with --tool-call-parser",
        )
    spec = GrammarSpec(
        format=requested.spec.format if requested else None,
        calls=_calls(tools_field, tool_use, only_strict=allows_text) if tool_use else None,
        allows_text=allows_text,
        position=turn.position,
        chat_format=turn.chat_format,
    )
    return Grammar(spec, requested.field if requested else tools_field)


def _written_format(field: str, kind: Literal["json", "regex", "grammar"], text: str) -> Format:
    check_size(field, len(text), limits.MAX_GRAMMAR_CHARS, "characters")
    if kind == "json" and not isinstance(parse_json(field, text), dict | bool):
        raise bad_field(field, f"is {quoted(text)}, but a schema must be a JSON object")
    return Format(kind, text)


def _structural_tag(field: str, text: str, added_tokens: Mapping[str, int]) -> Format:
    check_size(field, len(text), limits.MAX_GRAMMAR_CHARS, "characters")
    text = json.dumps(parse_json_object(field, text), ensure_ascii=False)
    spelled = (each for each in added_tokens.items() if each[0].strip() and each[0] in text)
    return Format("structural_tag", text, tuple(sorted(spelled)))


def _choice(field: str, choices: pb.Strings) -> Format:
    if not choices.values:
        raise bad_field(field, "is empty, but needs at least 1 text")
    check_size(field, len(choices.values), limits.MAX_CHOICES, "texts")
    check_size(field, sum(map(len, choices.values)), limits.MAX_GRAMMAR_CHARS, "characters")
    return Format("choice", json.dumps(list(choices.values), ensure_ascii=False))


def _calls(field: str, tool_use: ToolUse, *, only_strict: bool) -> Calls:
    parameters = tuple(
        (each.name, _arguments_schema(field, each) if each.strict or not only_strict else ANY_OBJECT)
        for each in tool_use.functions
    )
    num_chars = sum(len(schema) for _, schema in parameters)
    check_size(field, num_chars, limits.MAX_GRAMMAR_CHARS, "characters of schemas to enforce")
    return Calls(parameters, tool_use.parallel)


def _arguments_schema(field: str, function: Function) -> str:
    schema = {"type": "object"} | (function.parameters or _NO_PARAMETERS)
    if schema["type"] != "object":
        raise bad_field(
            field,
            f"gives the parameters of {quoted(function.name)} "
            f"the type {quoted(str(schema['type']))}, but it must be 'object'",
        )
    return json.dumps(schema, ensure_ascii=False, separators=(",", ":"))
