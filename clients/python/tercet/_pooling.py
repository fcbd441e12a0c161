"""Builds the requests of `embed`, `classify`, `score` and `rerank`."""

from collections.abc import Mapping
from numbers import Number
from typing import Any

from tercet._chat import build_chat
from tercet._errors import invalid
from tercet._fields import as_list, build, build_field, json_text, known_items, truncation_side
from tercet._options import ClassifyOptions, EmbedOptions, PoolingOptions, RerankOptions, ScoreOptions
from tercet.v1 import inference_pb2 as pb

_CHAT_KEYS = ("messages", "add_generation_prompt", "continue_final_message", "chat_template_kwargs")


def embed(inputs: Any, options: Mapping[str, Any]) -> pb.EmbedRequest:
    fields = _fields(options, EmbedOptions.__optional_keys__)
    prompts = _prompts(inputs, fields.pop("add_special_tokens", None))
    return build(pb.EmbedRequest, "", prompts=prompts, **fields)


def classify(inputs: Any, options: Mapping[str, Any]) -> pb.ClassifyRequest:
    fields = _fields(options, ClassifyOptions.__optional_keys__)
    prompts = _prompts(inputs, fields.pop("add_special_tokens", None))
    return build(pb.ClassifyRequest, "", prompts=prompts, **fields)


def score(queries: Any, documents: Any, options: Mapping[str, Any]) -> pb.ScoreRequest:
    fields = _fields(options, ScoreOptions.__optional_keys__)
    return build(pb.ScoreRequest, "", queries=_texts(queries), documents=_texts(documents), **fields)


def rerank(query: Any, documents: Any, options: Mapping[str, Any]) -> pb.RerankRequest:
    fields = _fields(options, RerankOptions.__optional_keys__)
    if query is None:
        raise invalid("query", "must be Unicode text, not None")
    return build(pb.RerankRequest, "", query=query, documents=_texts(documents), **fields)


def _fields(options: Mapping[str, Any], names: frozenset[str]) -> dict[str, Any]:
    """Returns the request's own fields, with those that all four calls have as one, `options`."""
    fields = known_items(options, "", names)
    common = {name: fields.pop(name) for name in PoolingOptions.__optional_keys__ & fields.keys()}
    if (side := common.get("truncation_side")) is not None:
        common["truncation_side"] = truncation_side(side)
    variables = json_text(common.pop("chat_template_kwargs", None), "chat_template_kwargs")
    return fields | {"options": build(pb.PoolingOptions, "", chat_template_kwargs_json=variables, **common)}


def _texts(texts: Any) -> Any:
    return [texts] if isinstance(texts, str) else texts


def _prompts(inputs: Any, add_special_tokens: Any) -> list[pb.Prompt]:
    items = [inputs] if isinstance(inputs, str | Mapping) else as_list(inputs, "inputs", "text or a list")
    if items and isinstance(items[0], Number):
        items = [items]
    prompts = [_prompt(item, f"inputs[{index}]") for index, item in enumerate(items)]
    if add_special_tokens is not None:
        common = build(pb.Prompt, "", add_special_tokens=add_special_tokens)
        for prompt in prompts:
            prompt.MergeFrom(common)
    return prompts


def _prompt(item: Any, path: str) -> pb.Prompt:
    if isinstance(item, str):
        return build_field(pb.Prompt, "text", item, path)
    if isinstance(item, Mapping):
        return pb.Prompt(chat=build_chat(**{"messages": None} | known_items(item, path, _CHAT_KEYS)))
    ids = as_list(item, path, expected="text or a list of token ids")
    return pb.Prompt(token_ids=build_field(pb.TokenIds, "ids", ids, path))
