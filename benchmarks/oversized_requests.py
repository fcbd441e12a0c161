"""Requests that go ten times past one of the stated limits."""

import json
from collections.abc import Iterator
from typing import Any, NamedTuple

from tercet_common.protocol import DEFAULT_MAX_LOGPROBS
from tercet_scheduler import limits
from tercet_scheduler.frontend.http import body_parsing, server

TIMES = 10

_MEDIA_LIMITS = {
    *("MAX_IMAGE_PIXELS", "MAX_IMAGE_SIDE", "MAX_IMAGE_ASPECT_RATIO", "MAX_TOTAL_IMAGE_PIXELS"),
    *("MAX_MEDIA_TOKENS", "MAX_TOTAL_MEDIA_BYTES"),
    *("MAX_IMAGE_URLS", "MAX_URL_CHARS", "MAX_REDIRECTS", "MAX_FETCHED_BYTES", "MAX_FETCH_SECONDS"),
}

_POOLING_LIMITS = {"MAX_POOLED_INPUTS", "MAX_TOTAL_POOLED_CHARS", "MAX_INSTRUCTION_CHARS"}

type _Fields = dict[str, Any]


class Oversized(NamedTuple):
    limit: str  # The constant's name.
    route: str
    body: _Fields
    call: str | None = None  # None for a limit that only HTTP has.
    message: _Fields = {}  # noqa: RUF012
    headers: dict[str, str] = {}  # noqa: RUF012


def _completion(limit: str, prompts: list[Any], **fields: Any) -> Oversized:
    kinds = [{"text": each} if isinstance(each, str) else {"token_ids": {"ids": each}} for each in prompts]
    return Oversized(
        limit, "/v1/completions", {"prompt": prompts, **fields}, "Generate", {"prompts": kinds, **fields}
    )


def _chat(limit: str, num_messages: int, schemas: list[_Fields]) -> Oversized:
    messages = [{"role": "user", "content": "a"}] * num_messages
    functions = [{"name": f"f{index}", "parameters": schema} for index, schema in enumerate(schemas)]
    body = {"messages": messages, "tools": [{"type": "function", "function": each} for each in functions]}
    tools = [{"name": each["name"], "parameters_json": json.dumps(each["parameters"])} for each in functions]
    chat = {"messages": messages, "tools": tools}
    return Oversized(limit, "/v1/chat/completions", body, "Generate", {"prompts": [{"chat": chat}]})


def _nested(depth: int) -> _Fields:
    schema: _Fields = {}
    for _ in range(depth - 1):
        schema = {"items": schema}
    return schema


def oversized_requests() -> Iterator[Oversized]:
    """One at a time, as some take hundreds of megabytes."""
    stated = {**vars(limits), **vars(body_parsing), **vars(server)}
    for name in stated:
        if name.startswith("MAX_") and (request := _exceeding(name, TIMES * stated[name])):
            yield request


def _exceeding(limit: str, size: int) -> Oversized | None:
    most_n, context = limits.MAX_N, 8000
    match limit:
        case "MAX_REQUEST_BYTES" | "MAX_PROMPT_CHARS":
            return _completion(limit, ["a" * size])
        case "MAX_HEAD_BYTES":
            return Oversized(limit, "/v1/completions", {"prompt": "a"}, headers={"x-padding": "a" * size})
        case "MAX_JSON_VALUES":
            return Oversized(limit, "/v1/completions", {"prompt": [1] * size})
        case "MAX_JSON_STRINGS_AND_CONTAINERS":
            return Oversized(limit, "/v1/completions", {"prompt": [[]] * size})
        case "MAX_UNUSED_FIELDS":
            unused = {f"unused_{index}": 1 for index in range(size)}
            return Oversized(limit, "/v1/completions", {"prompt": "a"} | unused)
        case "MAX_LABEL_CHARS":
            return _completion(limit, ["a"], request_id="a" * size)
        case "MAX_PROMPTS":
            return _completion(limit, ["a"] * size)
        case "MAX_N":
            return _completion(limit, ["a"], n=size)
        case "MAX_TOTAL_PROMPT_TOKENS":
            return _completion(limit, [[1] * context] * (size // most_n // context + 1), n=most_n)
        case "MAX_TOTAL_ECHO_CHARS":
            text = "-" * (size // most_n // 16)
            return _completion(limit, [text] * 16, n=most_n, echo=True, max_tokens=1)
        case "MAX_TOTAL_PROMPT_LOGPROBS":
            top = DEFAULT_MAX_LOGPROBS
            return _completion(limit, [[1] * (size // most_n // top)], n=most_n, prompt_logprobs=top)
        case "MAX_TOTAL_RESUMED_TOKENS":
            return _completion(limit, ["a"], seed=1, resume_token_ids=[1] * size)
        case "MAX_LOGPROB_TOKEN_IDS":
            return _completion(limit, ["a"], logprobs=0, logprob_token_ids=list(range(size)))
        case "MAX_BAD_WORDS":
            return _completion(limit, ["a"], bad_words=list(map(str, range(size))))
        case "MAX_BAD_WORD_TOKENS":
            return _completion(limit, ["a"], bad_words=["a " * size])
        case "MAX_BIAS_ENTRIES":
            return _completion(limit, ["a"], logit_bias=dict.fromkeys(range(size), 1.0))
        case "MAX_STOP_TOKEN_IDS":
            return _completion(limit, ["a"], stop_token_ids=list(range(size)))
        case "MAX_STOP_STRINGS":
            return _completion(limit, ["a"], stop=list(map(str, range(size))))
        case "MAX_STOP_STRING_CHARS":
            return _completion(limit, ["a"], stop=["a" * size])
        case "MAX_MESSAGES":
            return _chat(limit, size, [])
        case "MAX_TOOLS":
            return _chat(limit, 1, [{}] * size)
        case "MAX_JSON_CHARS":
            return _chat(limit, 1, [{"description": "a" * size}])
        case "MAX_JSON_DEPTH":
            return _chat(limit, 1, [_nested(size)])
        case "MAX_GRAMMAR_CHARS":
            return _completion(limit, ["a"], structured_outputs={"regex": "a" * size})
        case "MAX_CHOICES":
            texts = list(map(str, range(size)))
            request = _completion(limit, ["a"], structured_outputs={"choice": texts})
            return request._replace(
                message=request.message | {"structured_outputs": {"choice": {"values": texts}}}
            )
        case "MAX_DETOKENIZE_TOKENS":
            return Oversized(
                limit, "/detokenize", {"tokens": [1] * size}, "Detokenize", {"token_ids": [1] * size}
            )
        case "MAX_COMPILE_SECONDS":
            return None  # No one request's size passes this.
        case "MAX_VALIDATE_SECONDS":
            return None  # It applies to a reply, so there is no request to refuse.
        case "MAX_ADAPTERS" | "MAX_TOTAL_ADAPTER_BYTES":
            return None  # These bound the operator's files.
        case _ if limit in _MEDIA_LIMITS:
            return None  # The benchmark's model takes only text, so it would refuse these for that reason.
        case _ if limit in _POOLING_LIMITS:
            return None  # And it generates, so it would refuse any request to pool.
    raise LookupError(f"no request is known that passes {limit}")
