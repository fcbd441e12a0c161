"""Writes a spec as an llguidance grammar: a Lark frame that refers to one grammar for each part.

A schema stays a grammar of its own, so its `$ref`s resolve as its author meant.
"""

import json
from collections.abc import Mapping
from typing import Any

from tercet_scheduler.structured_output.lark import Lark, as_lark, literal, regex_terminal, with_json_layout
from tercet_scheduler.structured_output.reply_grammar import write_reply_rules
from tercet_scheduler.structured_output.schema_rewriting import enforceable_schema
from tercet_scheduler.structured_output.spec import Format, GrammarSpec
from tercet_scheduler.structured_output.structural_tag import structural_tag_lark

# Forcing works out all the text that must follow, which can take seconds within one mask.
_OPTIONS = '%llguidance {"no_forcing": true}'


def define(spec: GrammarSpec, marker_ids: Mapping[str, int]) -> str:
    """Return the grammar as JSON. `marker_ids` has the markers that are special tokens."""
    lark = Lark(marker_ids)
    write_reply_rules(lark, spec)
    parts = {name: _json_grammar(schema) for name, schema in lark.schemas.items()}
    if spec.format:
        parts["format"] = _format_grammar(spec.format, marker_ids)
    frame = {"lark_grammar": "\n".join([_OPTIONS, *lark.lines])}
    return json.dumps({"grammars": [frame, *({"name": name, **part} for name, part in parts.items())]})


def _format_grammar(format: Format, marker_ids: Mapping[str, int]) -> dict[str, Any]:
    match format.kind:
        case "json":
            return _json_grammar(enforceable_schema(json.loads(format.text)))
        case "regex":
            lark = f"start: {regex_terminal(format.text)}"
        case "choice":
            lark = "start: CHOICE\nCHOICE: " + " | ".join(map(literal, json.loads(format.text)))
        case "grammar":
            lark = as_lark(format.text)
        case "structural_tag":
            lark = structural_tag_lark(json.loads(format.text), marker_ids)
    return {"lark_grammar": lark}


def _json_grammar(schema: dict[str, Any]) -> dict[str, Any]:
    return {"json_schema": with_json_layout(schema)}
