"""Checks that many fields share. Each error names the field, the value and the limit."""

from collections.abc import Collection
from typing import Any

import orjson

from tercet_scheduler import limits
from tercet_scheduler.errors import bad_field, quoted


def check_range(field: str, value: float, low: float, high: float) -> None:
    if not low <= value <= high:
        raise bad_field(field, f"is {value}, but must be from {low} to {high}")


def check_size(field: str, size: int, limit: int, unit: str) -> None:
    if size > limit:
        raise bad_field(field, f"has {size} {unit}, but the limit is {limit}")


def check_token_ids(field: str, token_ids: Collection[int], vocab_size: int) -> None:
    for token_id in (min(token_ids), max(token_ids)) if token_ids else ():
        if not 0 <= token_id < vocab_size:
            known = f"the model's {vocab_size} ids are from 0 to {vocab_size - 1}"
            raise bad_field(field, f"has the token id {token_id}, which is out of vocabulary: {known}")


def parse_json(field: str, text: str) -> Any:
    check_size(field, len(text), limits.MAX_JSON_CHARS, "characters")
    try:
        value = orjson.loads(text)
    except orjson.JSONDecodeError as error:
        raise bad_field(field, f"is not valid JSON: {error}") from error
    check_size(field, _depth(value), limits.MAX_JSON_DEPTH, "levels of nesting")
    return value


def parse_json_object(field: str, text: str) -> dict[str, Any]:
    value = parse_json(field, text)
    if not isinstance(value, dict):
        raise bad_field(field, f"is {quoted(text)}, but must be a JSON object")
    return value


def _depth(value: Any) -> int:
    depth, level = 0, [value]
    while containers := [item for item in level if isinstance(item, dict | list)]:
        depth += 1
        level = [item for each in containers for item in (each.values() if isinstance(each, dict) else each)]
    return depth
