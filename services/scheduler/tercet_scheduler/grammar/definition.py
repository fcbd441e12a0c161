"""Writes a spec as an llguidance grammar: a Lark frame that refers to one grammar for each part.

A schema stays a grammar of its own, so its `$ref`s resolve as its author meant.
"""

import json
from collections.abc import Mapping
from typing import Any

import llguidance
from llguidance.gbnf_to_lark import any_to_lark

from tercet_scheduler.grammar.schema import check_schema
from tercet_scheduler.grammar.spec import Calls, Format, GrammarError, GrammarSpec
from tercet_scheduler.text.markers import AFTER_THINKING, CALL_CLOSE, CALL_OPEN, THINK_CLOSE

TAGS = (THINK_CLOSE, CALL_OPEN, CALL_CLOSE)

# Left free to write whitespace, a small model writes it until `max_tokens`.
_JSON_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}
# Forcing works out all the text that must follow, which can take seconds within one mask.
_OPTIONS = '%llguidance {"no_forcing": true}'


def define(spec: GrammarSpec, tag_ids: Mapping[str, int]) -> str:
    """`tag_ids` has those of `TAGS` that are tokens of their own, which no text in a grammar matches."""
    parts: dict[str, dict[str, Any]] = {}
    rules, answers = [], []
    if spec.format:
        parts["format"] = _format_grammar(spec.format)
        answers.append("@format")
    if spec.calls:
        for index, (_, schema) in enumerate(spec.calls.parameters):
            parts[f"arguments_{index}"] = _schema_grammar(schema)
        rules += _call_rules(spec.calls, tag_ids)
        answers.append("calls")
    start = f"({' | '.join(answers)})"
    if spec.after_thinking:
        rules += _thinking_rules(tag_ids)
        start = f"thinking {_literal(AFTER_THINKING)} {start}"
    frame = {"lark_grammar": "\n".join([_OPTIONS, f"start: {start}", *rules])}
    return json.dumps({"grammars": [frame, *({"name": name, **part} for name, part in parts.items())]})


def _format_grammar(format: Format) -> dict[str, Any]:
    match format.kind:
        case "json":
            return _schema_grammar(format.text)
        case "regex":
            lark = _regex_lark(format.text)
        case "choice":
            lark = "start: CHOICE\nCHOICE: " + " | ".join(map(_literal, json.loads(format.text)))
        case "grammar":
            try:
                lark = any_to_lark(format.text)
            except Exception as error:  # The GBNF parser raises nothing narrower.
                raise GrammarError(f"it is neither Lark nor GBNF: {error}") from error
    return {"lark_grammar": lark}


def _regex_lark(regex: str) -> str:
    if (len(regex) - len(regex.rstrip("\\"))) % 2:  # llguidance would drop it unseen.
        raise GrammarError("the regex ends in a lone backslash")
    return f"start: /{llguidance.regex_to_lark(regex, use_ascii='d')}/" if regex else "start:"


def _schema_grammar(text: str) -> dict[str, Any]:
    schema = json.loads(text)
    if isinstance(schema, bool):
        schema = {"allOf": [schema]}
    check_schema(schema)
    return {"json_schema": schema | {"x-guidance": _JSON_LAYOUT}}


def _call_rules(calls: Calls, tag_ids: Mapping[str, int]) -> list[str]:
    heads = [f'\n{{"name": {_literal(name)}, "arguments": ' for name, _ in calls.parameters]
    functions = " | ".join(f"{_literal(head)} @arguments_{index}" for index, head in enumerate(heads))
    return [
        'calls: call ("\\n" call)*' if calls.parallel else "calls: call",
        f'call: {_tag(CALL_OPEN, tag_ids)} ({functions}) "}}\\n" {_tag(CALL_CLOSE, tag_ids)}',
    ]


def _thinking_rules(tag_ids: Mapping[str, int]) -> list[str]:
    """The reply's parser ends the thinking at the tag's first appearance, as one token or as several."""
    anything, close = "/(?s:.*)/", _literal(THINK_CLOSE)
    if THINK_CLOSE not in tag_ids:
        return [f"thinking[lazy]: {anything} {close}"]
    return [
        f"thinking: THOUGHT {_tag(THINK_CLOSE, tag_ids)}",
        f"THOUGHT: {anything} & ~({anything} {close} {anything})",
    ]


def _tag(tag: str, tag_ids: Mapping[str, int]) -> str:
    return f"<[{tag_ids[tag]}]>" if tag in tag_ids else _literal(tag)


def _literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", r"\u007f")
