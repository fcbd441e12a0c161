"""Translates the engine's requests to and from the messages of the link."""

import functools
import json
from array import array
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import replace
from typing import Any

from tercet.v1 import front_pb2, worker_pb2
from tercet_scheduler.chat_formats.chat_format import ChatFormat, Position
from tercet_scheduler.core.inputs import InputSpan
from tercet_scheduler.engine.interface import EngineRequest
from tercet_scheduler.structured_output.spec import Calls, Format, Grammar, GrammarSpec
from tercet_scheduler.structured_output.thinking_budget import Progress, ThinkingBudget
from tercet_scheduler.structured_output.token_rules import TokenRules

# The fields that an EngineRequest and a QueuedRequest hold alike.
_PLAIN_FIELDS = (
    *("max_tokens", "head_kind", "head_params", "ignore_eos", "resumed_field", "weight_version"),
    *("check_only", "lora_name", "priority", "tenant", "is_urgent", "cache_salt", "client_salt"),
    "traceparent",
)
_NO_CHAT_FORMAT = ChatFormat()


def encode_requests(requests: Sequence[EngineRequest], message: front_pb2.AddRequests) -> None:
    """The choices of a prompt share its objects, and prompts share their grammars and most of their rules."""
    indices: dict[Hashable, int] = {}

    def index_in(table: Any, key: Hashable, fields: Callable[..., dict[str, Any]], value: object) -> int:
        if key not in indices:
            indices[key] = len(table)
            table.add(**fields(value))
        return indices[key]

    def prompt_fields(request: EngineRequest) -> dict[str, Any]:
        fields: dict[str, Any] = {"token_ids": _packed(request.prompt_token_ids)}
        fields["spans"] = [span._asdict() for span in request.spans]
        if grammar := request.grammar:
            fields["grammar"] = index_in(message.grammars, grammar, _grammar_fields, grammar)
        if rules := request.rules:
            key = rules.allowed, rules.field_name, id(rules.bad_endings) if rules.bad_endings else None
            fields["rules"] = index_in(message.rules, key, _rule_fields, rules)
            fields["budget"] = _budget_fields(rules.budget) if rules.budget else None
        return fields

    for each in requests:
        key = id(each.prompt_token_ids), id(each.spans), id(each.grammar), id(each.rules)
        message.requests.add(
            request_id=each.request_id,
            prompt=index_in(message.prompts, key, prompt_fields, each),
            sampling=each.sampling,
            stop_token_ids=each.stop_token_ids,
            resumed_token_ids=_packed(each.resumed_token_ids),
            **{name: getattr(each, name) for name in _PLAIN_FIELDS},
        )


def decode_requests(
    message: front_pb2.AddRequests, id_offset: int, chat_format: ChatFormat
) -> list[EngineRequest]:
    """`id_offset` is added to each id. `chat_format` is the model's."""
    grammars = [_decode_grammar(each, chat_format) for each in message.grammars]
    rules = list(map(_decode_rules, message.rules))
    prompts: list[dict[str, Any]] = [
        {
            "prompt_token_ids": array("I", each.token_ids),
            "spans": tuple(InputSpan(span.kind, span.start, span.length, span.data) for span in each.spans),
            "grammar": grammars[each.grammar] if each.HasField("grammar") else None,
            "rules": _with_budget(rules[each.rules], each) if each.HasField("rules") else None,
        }
        for each in message.prompts
    ]
    return [
        EngineRequest(
            request_id=id_offset + each.request_id,
            sampling=_copied(each.sampling),
            stop_token_ids=_shared_set(*each.stop_token_ids),
            resumed_token_ids=array("I", each.resumed_token_ids),
            **prompts[each.prompt],
            **{name: getattr(each, name) for name in _PLAIN_FIELDS},
        )
        for each in message.requests
    ]


@functools.lru_cache(maxsize=64)
def _shared_set(*token_ids: int) -> frozenset[int]:
    """Every token is looked up in its request's set. Most are equal, and one copy stays in the cache."""
    return frozenset(token_ids)


def _packed(token_ids: Sequence[int]) -> bytes:
    return array("I", token_ids).tobytes()


def _copied(sampling: worker_pb2.SamplingParams) -> worker_pb2.SamplingParams:
    """A part of a parsed message keeps all of its memory, and this part lasts as long as a sequence."""
    copy = worker_pb2.SamplingParams()
    copy.CopyFrom(sampling)
    return copy


def _grammar_fields(grammar: Grammar) -> dict[str, Any]:
    spec = grammar.spec
    return {
        "field": grammar.field,
        "format_json": json.dumps(spec.format),
        "calls_json": json.dumps(spec.calls),
        "allows_text": spec.allows_text,
        "position": spec.position.name,
        "has_chat_format": spec.chat_format != _NO_CHAT_FORMAT,
    }


def _decode_grammar(message: front_pb2.QueuedGrammar, chat_format: ChatFormat) -> Grammar:
    def pairs(lists: Iterable[list[Any]]) -> tuple[Any, ...]:
        return tuple(map(tuple, lists))

    format, calls = json.loads(message.format_json), json.loads(message.calls_json)
    spec = GrammarSpec(
        format=Format(format[0], format[1], pairs(format[2])) if format else None,
        calls=Calls(pairs(calls[0]), calls[1]) if calls else None,
        allows_text=message.allows_text,
        position=Position[message.position],
        chat_format=chat_format if message.has_chat_format else _NO_CHAT_FORMAT,
    )
    return Grammar(spec, message.field)


def _rule_fields(rules: TokenRules) -> dict[str, Any]:
    return {
        "allowed": rules.allowed.to_bytes(rules.allowed.bit_length() // 8 + 1, "little"),
        "field_name": rules.field_name,
        "bad_endings": [{"before": before, "lasts": lasts} for before, lasts in rules.bad_endings.items()],
    }


def _decode_rules(message: front_pb2.QueuedRules) -> TokenRules:
    return TokenRules(
        allowed=int.from_bytes(message.allowed, "little"),
        field_name=message.field_name,
        bad_endings={tuple(each.before): tuple(each.lasts) for each in message.bad_endings},
    )


def _budget_fields(budget: ThinkingBudget) -> dict[str, Any]:
    return {
        "max_tokens": budget.max_tokens,
        "opener": budget.opener,
        "enders": budget.enders,
        "closer_ids": [token_id for token_id, _ in budget.closer],
        "closer_texts": [text for _, text in budget.closer],
        "start_tokens": budget.start.num_tokens,
        "start_tail": budget.start.tail,
    }


def _with_budget(rules: TokenRules, prompt: front_pb2.QueuedPrompt) -> TokenRules:
    if not prompt.HasField("budget"):
        return rules
    message = prompt.budget
    budget = ThinkingBudget(
        max_tokens=message.max_tokens,
        opener=message.opener,
        enders=tuple(message.enders),
        closer=tuple(zip(message.closer_ids, message.closer_texts, strict=True)),
        start=Progress(
            message.start_tokens if message.HasField("start_tokens") else None, message.start_tail
        ),
    )
    return replace(rules, budget=budget)
